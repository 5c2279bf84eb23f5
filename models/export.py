"""Export a Hugging Face model, with its tokenizer and generation files."""

from __future__ import annotations

import sys
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from models.errors import ExportError
from models.folder import MODEL_FILE, save_model, staged
from models.loading import load, read_config
from models.pooling_files import copy_pooling_files
from models.tracing import trace
from models.weights import spilled


def export(source: str, folder: Path, *, dtype: str = "float32", random_weights: bool = False) -> Path:
    """Write `folder/model.onnx` from a hub name or a local folder, and return its path."""
    transformers.logging.set_verbosity_error()
    config = read_config(source)
    if config.is_encoder_decoder:
        raise ExportError(f"{source} is an encoder-decoder model; only decoders and encoders can be exported")
    decoder = config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if decoder and config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ExportError(f"{source} is a {config.model_type} model; only text decoders and encoders can be exported")
    with staged(folder) as scratch:
        with spilled(scratch):
            model = load(source, config, decoder=decoder, dtype=getattr(torch, dtype), random_weights=random_weights)
        save_model(trace(model, decoder=decoder), scratch)
        model.config.save_pretrained(scratch)
        if decoder:
            model.generation_config.save_pretrained(scratch)
        else:
            copy_pooling_files(source, scratch)
        _save_tokenizer(source, scratch)
    return folder / MODEL_FILE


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
