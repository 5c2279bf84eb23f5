"""Experts in a form that exports: each token gathers the weights of the experts that it chose.

transformers' default groups tokens by expert, in sizes that depend on the data.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if any(hasattr(module, "has_gate") for module in model.modules()):  # which transformers sets on its experts
            stack.callback(model.set_experts_implementation, model.config._experts_implementation)
            model.set_experts_implementation("batched_mm")
        yield
