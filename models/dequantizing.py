"""Have transformers turn MXFP4 and fp8 weights into plain ones as it loads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from models.errors import ExportError

_METHODS = ("mxfp4", "fp8")
_FP8_BLOCK = (128, 128)


@contextmanager
def dequantizing(source: str, config: Any) -> Iterator[None]:
    holders = [each for each in (config, config.get_text_config()) if getattr(each, "quantization_config", None)]
    if not holders:
        yield
        return
    stored = holders[0].quantization_config
    method = stored.get("quant_method")
    if method not in _METHODS:
        raise ExportError(f"{source} is quantized with {method}; only MXFP4, fp8 and unquantized weights can be read")
    for each in (config, config.get_text_config()):
        each.quantization_config = stored | {"dequantize": True}
    block = stored.get("weight_block_size") or _FP8_BLOCK
    unscaled: list[str] = []
    with patch.multiple(Fp8Dequantize, _dequantize_one=_with_partial_blocks(block), convert=_noting(unscaled)):
        yield
    if unscaled:
        raise ExportError(f"{source} has fp8 weights with no scales named weight_scale_inv, such as {unscaled[0]}")


def _noting(unscaled: list[str]) -> Any:
    """transformers takes an fp8 weight as it is if it finds no scales for it."""
    original = Fp8Dequantize.convert

    def convert(self: Any, parts: dict[str, Any], full_layer_name: str, **options: Any) -> Any:
        for name, tensors in parts.items():
            is_fp8 = any(tensor.dtype == torch.float8_e4m3fn for tensor in tree_leaves(tensors))
            if is_fp8 and f"{name}_scale_inv" not in parts:
                unscaled.append(full_layer_name)
        return original(self, parts, full_layer_name=full_layer_name, **options)

    return convert


def _with_partial_blocks(block: Sequence[int]) -> Any:
    """transformers divides a matrix evenly among its scales, which is wrong when the last block is cut short."""
    evenly = Fp8Dequantize._dequantize_one

    def dequantize(self: Any, weight: Any, scales: Any, **options: Any) -> Any:
        rows, columns = weight.shape[-2:]
        extra_rows, extra_columns = -rows % block[0], -columns % block[1]
        blocks = ((rows + extra_rows) // block[0], (columns + extra_columns) // block[1])
        if not weight.is_floating_point() or scales.shape[-2:] != blocks:  # packed, or scaled by row or as a whole
            return evenly(self, weight, scales, **options)
        padded = torch.nn.functional.pad(weight.float(), (0, extra_columns, 0, extra_rows))
        return evenly(self, padded, scales, **options)[..., :rows, :columns].contiguous()

    return dequantize
