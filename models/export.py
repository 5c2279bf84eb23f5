"""Export a Hugging Face model, with its tokenizer and generation files."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.models.auto import modeling_auto

from models.errors import ExportError, first_line
from models.folder import MODEL_FILE, save_model, staged
from models.pooling_files import copy_pooling_files
from models.tracing import trace


def export(source: str, folder: Path, *, dtype: str = "float32", random_weights: bool = False) -> Path:
    """Write `folder/model.onnx` from a hub name or a local folder, and return its path."""
    transformers.logging.set_verbosity_error()
    config = _read_config(source)
    if config.is_encoder_decoder:
        raise ExportError(f"{source} is an encoder-decoder model; only decoders and encoders can be exported")
    decoder = config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if decoder and config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ExportError(f"{source} is a {config.model_type} model; only text decoders and encoders can be exported")
    with staged(folder) as scratch:
        model = _load(source, config, decoder, getattr(torch, dtype), random_weights)
        save_model(trace(model, decoder=decoder), scratch)
        model.config.save_pretrained(scratch)
        if decoder:
            model.generation_config.save_pretrained(scratch)
        else:
            copy_pooling_files(source, scratch)
        _save_tokenizer(source, scratch)
    return folder / MODEL_FILE


def _read_config(source: str) -> Any:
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


def _load(source: str, config: Any, decoder: bool, dtype: Any, random_weights: bool) -> Any:
    auto = transformers.AutoModelForCausalLM if decoder else transformers.AutoModel
    if random_weights:
        torch.manual_seed(0)
        return auto.from_config(config, dtype=dtype).eval()
    try:
        model, report = auto.from_pretrained(
            source, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ExportError(f"cannot load {source}: {first_line(error)} (--random-weights needs no weights)") from error
    # transformers fills these with random numbers. An encoder's pooler is not exported.
    unloaded = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if names := sorted(name for name in unloaded if not name.startswith("pooler.")):
        raise ExportError(
            f"{source} does not match its config.json: weights are missing or of another shape "
            f"({len(names)} in all, such as {names[0]})"
        )
    return model.eval()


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
