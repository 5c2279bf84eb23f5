"""Experts in a form that exports: each token gathers the weights of the experts that it chose.

transformers' default groups tokens by expert, in sizes that depend on the data.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from models.patching import replaced

_ROUTER_EPSILON = 1e-20


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if any(hasattr(module, "has_gate") for module in model.modules()):  # which transformers sets on its experts
            stack.callback(model.set_experts_implementation, model.config._experts_implementation)
            model.set_experts_implementation("batched_mm")
        routers = {type(module) for module in model.modules() if hasattr(module, "tid2eid")}
        stack.enter_context(replaced(routers, {"forward": _route_by_table}))
        yield


def _route_by_table(router: Any, hidden_states: Any, input_ids: Any) -> tuple[Any, Any, Any]:
    """DeepSeek-V4's first layers list each token's experts. Here a TopK picks them, by how often they are listed."""
    logits = torch.nn.functional.linear(hidden_states.flatten(0, 1), router.weight)
    listed = router.tid2eid[input_ids.flatten()]
    times = (listed.unsqueeze(2) == torch.arange(router.num_experts)).float().sum(1)
    picks = times.topk(router.top_k).indices
    weights = (router.score_fn(logits) * times.to(logits.dtype)).gather(1, picks)
    return logits, weights / (weights.sum(1, keepdim=True) + _ROUTER_EPSILON) * router.routed_scaling_factor, picks
