"""The JSON files that lie beside a model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from runtime.errors import ModelError
from runtime.io.folders import companion
from runtime.io.text_files import decoded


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
