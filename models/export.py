"""Export a Hugging Face model, with its tokenizer and generation files."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
import transformers
from transformers.models.auto import modeling_auto

from models import encoder_decoder, images
from models.errors import ExportError
from models.folder import MODEL_FILE, save_model, staged
from models.loading import load, read_config
from models.side_files import copy_pooling_files, copy_preprocessor_files
from models.tracing import trace
from models.weights import spilled


def export(source: str, folder: Path, *, dtype: str = "float32", random_weights: bool = False) -> Path:
    """Export a hub name or a local folder. Returns `folder/model.onnx`, or `folder` for an encoder-decoder's files."""
    transformers.logging.set_verbosity_error()
    config = read_config(source)
    auto = _auto_class(source, config)
    with staged(folder, encoder_decoder.ENCODER_FILE if config.is_encoder_decoder else MODEL_FILE) as scratch:
        with spilled(scratch):
            model = load(source, config, auto=auto, dtype=getattr(torch, dtype), random_weights=random_weights)
        for name, traced in _trace_files(model, decoder=auto is transformers.AutoModelForCausalLM):
            save_model(traced, scratch, name)
        model.config.save_pretrained(scratch)
        if model.can_generate():
            model.generation_config.save_pretrained(scratch)
        else:
            copy_pooling_files(source, scratch)
        if model.main_input_name != "input_ids":
            copy_preprocessor_files(source, scratch)
        if not images.is_image_encoder(config):
            _save_tokenizer(source, scratch)
    return folder if config.is_encoder_decoder else folder / MODEL_FILE


def _auto_class(source: str, config: Any) -> Any:
    family = config.model_type
    if config.is_encoder_decoder:
        if encoder_decoder.reads_speech(config):
            return transformers.AutoModelForSpeechSeq2Seq
        if family in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
            return transformers.AutoModelForSeq2SeqLM
    elif family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return transformers.AutoModel
    elif family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    elif images.is_image_encoder(config):
        return transformers.AutoModelForImageClassification if images.classifies(config) else transformers.AutoModel
    raise ExportError(f"{source} is a {family} model; only text models, Whisper and image encoders can be exported")


def _trace_files(model: Any, *, decoder: bool) -> Iterable[tuple[str, ir.Model]]:
    if model.config.is_encoder_decoder:
        return encoder_decoder.trace_files(model)
    if images.is_image_encoder(model.config):
        return [(MODEL_FILE, images.trace(model))]
    return [(MODEL_FILE, trace(model, decoder=decoder))]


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
