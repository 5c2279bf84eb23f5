"""Export a Hugging Face model, with its tokenizer and generation files."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from models.errors import ExportError
from models.folder import MODEL_FILE, save_model, staged
from models.tracing import trace


def export(source: str, folder: Path, *, dtype: str = "float32", random_weights: bool = False) -> Path:
    """Write `folder/model.onnx` from a hub name or a local folder, and return its path."""
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise ExportError(f"{source} is not a model folder or a reachable hub name: {_first_line(error)}") from error
    if config.is_encoder_decoder:
        raise ExportError(f"{source} is an encoder-decoder model; only decoders and encoders can be exported")
    decoder = config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    with staged(folder) as scratch:
        model = _load(source, config, decoder, getattr(torch, dtype), random_weights)
        save_model(trace(model, decoder=decoder), scratch)
        config.save_pretrained(scratch)
        if decoder:
            model.generation_config.save_pretrained(scratch)
        _save_tokenizer(source, scratch)
    return folder / MODEL_FILE


def _load(source: str, config: Any, decoder: bool, dtype: Any, random_weights: bool) -> Any:
    auto = transformers.AutoModelForCausalLM if decoder else transformers.AutoModel
    try:
        if random_weights:
            torch.manual_seed(0)
            return auto.from_config(config, dtype=dtype).eval()
        return auto.from_pretrained(source, dtype=dtype).eval()
    except (OSError, ValueError) as error:
        raise ExportError(f"cannot load {source}: {_first_line(error)} (--random-weights needs no weights)") from error


def _save_tokenizer(source: str, folder: Path) -> None:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError, TypeError):
        tokenizer = None
    # Without tokenizer files, transformers may build one that holds only special tokens.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_tokens):
        print(f"note: {source} has no tokenizer, so `runtime generate` will need a tokenizer.json", file=sys.stderr)
    else:
        tokenizer.save_pretrained(folder)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
