"""The JSON files that lie beside a model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from runtime.errors import FeedError, ModelError
from runtime.generation.sampling import Sampling
from runtime.io.folders import companion
from runtime.io.text_files import decoded

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SWITCHED_OFF = (("top_k", -1), ("top_p", 0), ("repetition_penalty", 0))  # as other runtimes spell it


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        found = json.loads(decoded(path.read_bytes(), path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); repair or remove it") from error
    if not isinstance(found, dict):
        raise ModelError(f"{path} does not hold a JSON object; repair or remove it")
    return found


def end_tokens(model: Path) -> frozenset[int]:
    for name in ("generation_config.json", "genai_config.json", "config.json"):
        fields = read_json(path := companion(model, name))
        sections = (each for each in (fields, fields.get("model"), fields.get("text_config")) if isinstance(each, dict))
        found = next((each["eos_token_id"] for each in sections if each.get("eos_token_id") is not None), None)
        if found is not None:
            tokens = found if isinstance(found, list) else [found]
            if not all(isinstance(token, int) for token in tokens):
                raise ModelError(f"eos_token_id in {path} must be a token id or a list of them, not {found!r}")
            return frozenset(tokens)
    return frozenset()


def max_new_tokens(model: Path) -> int | None:
    path = companion(model, "generation_config.json")
    count = _whole_if_possible(read_json(path).get("max_new_tokens"))
    if count is not None and not isinstance(count, int):
        raise ModelError(f"max_new_tokens in {path} must be a whole number, not {count!r}")
    return count if count and count > 0 else None


def sampling_file(model: Path) -> Path:
    path = companion(model, "generation_config.json")
    return path if read_json(path) else companion(model, "genai_config.json")


def sampling(model: Path) -> Sampling:
    """What the generation files ask for. It is greedy unless they set `do_sample`."""
    path = sampling_file(model)
    fields = read_json(path)
    if path.name == "genai_config.json":
        search = fields.get("search")
        fields = search if isinstance(search, dict) else {}
    given = {name: _whole_if_possible(fields[name]) for name in _SAMPLING if fields.get(name) is not None}
    given = {name: value for name, value in given.items() if (name, value) not in _SWITCHED_OFF}
    if not fields.get("do_sample"):
        given["temperature"] = 0.0
        if given.get("top_k") == 1:  # which only repeats that, and would undo the temperature of a request
            del given["top_k"]
    given.setdefault("temperature", 1.0)
    try:
        return Sampling(**given)
    except FeedError as error:
        raise ModelError(f"in {path}, {error}") from None


def _whole_if_possible(value: Any) -> Any:
    """JSON does not tell 50.0 from 50."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
