"""Make dynamic NTK scaling exportable: transformers chooses its frequencies with an `if` on the positions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    """Each call computes the frequencies from its greatest position, as they are in a generation from a fresh model."""
    with ExitStack() as stack:
        for module in model.modules():
            if getattr(module, "rope_type", None) == "dynamic":
                stack.enter_context(patch.object(module, "rope_type", "default"))
                stack.enter_context(module.register_forward_pre_hook(_set_frequencies, with_kwargs=True))
        yield


def _set_frequencies(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    frequencies, _ = ROPE_INIT_FUNCTIONS["dynamic"](module.config, seq_len=positions.max() + 1)
    module.inv_freq.copy_(frequencies)
