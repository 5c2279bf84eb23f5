"""The JSON files that lie beside a model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from runtime.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON ({error}); repair or remove it") from error
    if not isinstance(found, dict):
        raise ModelError(f"{path} does not hold a JSON object; repair or remove it")
    return found


def end_tokens(folder: Path) -> frozenset[int]:
    for name in ("generation_config.json", "genai_config.json", "config.json"):
        fields = read_json(folder / name)
        found = (fields["model"] if isinstance(fields.get("model"), dict) else fields).get("eos_token_id")
        if found is not None:
            tokens = found if isinstance(found, list) else [found]
            if not all(isinstance(token, int) for token in tokens):
                raise ModelError(f"eos_token_id in {folder / name} must be a token id or a list of them, not {found!r}")
            return frozenset(tokens)
    return frozenset()
