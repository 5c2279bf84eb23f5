"""Make rotary embeddings exportable.

transformers chooses the frequencies of dynamic NTK scaling with an `if` on the positions. Llama 4 and DeepSeek-V2
rotate with complex numbers, which ONNX has few ops for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.deepseek_v2 import modeling_deepseek_v2
from transformers.models.llama4 import modeling_llama4


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    """Each call computes the frequencies from its greatest position, as they are in a generation from a fresh model."""
    with ExitStack() as stack:
        for source, head_axis in ((modeling_llama4, 2), (modeling_deepseek_v2, 1)):
            stack.enter_context(patch.object(source, "apply_rotary_emb", partial(_rotate_pairs, head_axis=head_axis)))
        for module in model.modules():
            if getattr(module, "rope_type", None) == "dynamic":
                stack.enter_context(patch.object(module, "rope_type", "default"))
                stack.enter_context(module.register_forward_pre_hook(_set_frequencies, with_kwargs=True))
        yield


def _set_frequencies(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    frequencies, _ = ROPE_INIT_FUNCTIONS["dynamic"](module.config, seq_len=positions.max() + 1)
    module.inv_freq.copy_(frequencies)


def _rotate_pairs(query: Any, key: Any, rotations: Any, *, head_axis: int) -> tuple[Any, Any]:
    cos, sin = torch.view_as_real(rotations).unsqueeze(head_axis).unbind(-1)

    def rotate(heads: Any) -> Any:
        even, odd = heads.float()[..., 0::2], heads.float()[..., 1::2]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(3).type_as(heads)

    return rotate(query), rotate(key)
