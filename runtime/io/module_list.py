"""The `modules.json` of sentence-transformers, which lists the stages from a text to its embedding."""

from __future__ import annotations

import re
from pathlib import Path

from runtime.errors import ModelError
from runtime.io.json_values import parse_json
from runtime.io.text_files import decoded

MODULE_LIST = "modules.json"
ENCODER_CONFIG = "sentence_bert_config.json"
_FOLDER = re.compile(r"(\w[\w.-]*)?")  # one beside the list, or the list's own


def read_modules(path: Path) -> dict[str, str]:
    """For each kind of module, such as `Pooling`, the name of its folder."""
    try:
        listed = parse_json(decoded(path.read_bytes(), path))
        modules = {each["type"].rpartition(".")[2]: each["path"] for each in listed}
        if not all(map(_FOLDER.fullmatch, modules.values())):
            raise ValueError("a module's path must be the name of a folder beside it")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is not a list of modules with a type and a path: {error}") from error
    return modules
