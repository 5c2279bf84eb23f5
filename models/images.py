"""Export an image encoder, such as ViT, for images of the size that it was trained on."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
from transformers.models.auto import modeling_auto

from models.tracing import BATCH, trace_call


def is_image_encoder(config: Any) -> bool:
    has_shape = hasattr(config, "image_size") and hasattr(config, "num_channels")
    return has_shape and config.model_type in modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES


def classifies(config: Any) -> bool:
    return any("ForImageClassification" in name for name in config.architectures or ())


def trace(model: Any) -> ir.Model:
    config = model.config
    size = (config.image_size,) * 2 if isinstance(config.image_size, int) else config.image_size
    pixels = torch.zeros(BATCH, config.num_channels, *size, dtype=model.dtype)
    output = "logits" if classifies(config) else "last_hidden_state"
    inputs = {"pixel_values": (pixels, {0: "batch"})}
    return trace_call(model, lambda given: [model(**given)[output]], inputs, [output], slots=[])
