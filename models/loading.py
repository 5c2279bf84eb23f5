"""Read a Hugging Face checkpoint, or say what is wrong with it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

from models.dequantizing import dequantizing
from models.errors import ExportError, first_line


def read_config(source: str) -> Any:
    path = Path(source)
    if path.is_dir() and not (path / "config.json").is_file():
        raise ExportError(f"{source} holds no config.json, so it is not a Hugging Face model folder")
    if not path.is_dir() and (path.exists() or source.startswith(("/", "."))):
        raise ExportError(f"{source} is not a folder; name the one that holds config.json and the weights")
    try:
        config = transformers.AutoConfig.from_pretrained(source)
    except StrictDataclassError as error:
        raise ExportError(f"the config.json of {source} is invalid: {first_line(error.__cause__ or error)}") from error
    except (OSError, ValueError) as error:
        if path.is_dir():
            raise ExportError(f"cannot read {path / 'config.json'}: {first_line(error)}") from error
        raise ExportError(f"{source} is not a model folder or a reachable hub name: {first_line(error)}") from error
    # A multimodal model is loaded from its text configuration alone, which may not say that the head is tied.
    if getattr(config, "tie_word_embeddings", False):
        config.get_text_config().tie_word_embeddings = True
    return config


def load(source: str, config: Any, *, auto: Any, dtype: Any, random_weights: bool) -> Any:
    """The model with plain weights of `dtype`, which are converted one at a time. `auto` is its auto class."""
    if random_weights:
        torch.manual_seed(0)
        return auto.from_config(config, dtype=dtype).eval()
    one_at_a_time = patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")  # or threads would read all weights ahead
    with dequantizing(source, config), one_at_a_time:
        try:
            model, report = auto.from_pretrained(
                source, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
            )
        except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
            message = f"cannot load {source}: {first_line(error)} (--random-weights needs no weights)"
            raise ExportError(message) from error
    # transformers fills these with random numbers. An encoder's pooler is not exported.
    unloaded = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if names := sorted(name for name in unloaded if not name.startswith("pooler.")):
        raise ExportError(
            f"{source} does not match its config.json: weights are missing or of another shape "
            f"({len(names)} in all, such as {names[0]})"
        )
    return model.eval()
