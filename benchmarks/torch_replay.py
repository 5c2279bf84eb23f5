"""A PyTorch decode step under torch.compile and a CUDA graph, with sampling on the device.

Like `Generator`, it queues the next step before it reads a token.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch


def captured(step: Callable[[], None]) -> Any:
    """A CUDA graph of `step`, compiled whole with coordinate descent tuning."""
    compiled = torch.compile(step, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            compiled()
        with torch.cuda.graph(graph):
            compiled()
    return graph


def attend_to_cache(query: Any, keys: Any, values: Any, hidden: Any) -> Any:
    """One token's `[heads, size]` over `[kv heads, context, size]`, as reductions that the compiler can tune."""
    size = query.shape[-1]
    scores = (query.reshape(len(keys), -1, 1, size).float() * keys[:, None]).sum(-1) * size**-0.5
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return (weights[..., None] * values[:, None]).sum(-2).half()


class ReplayedDecoder:
    """A subclass gives `_step`, which reads and advances `_token` and `_position`."""

    def __init__(self, context: int) -> None:
        torch.manual_seed(0)
        self._slots = torch.arange(context, device="cuda")
        self._token, self._position = (torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(2))
        self._mailbox = torch.zeros(2, 1, dtype=torch.long).pin_memory()
        self._graph: Any = None

    def _step(self) -> None:
        raise NotImplementedError

    def _rewind(self, position: int) -> None:
        self._position.fill_(position)

    def _queue(self, step: int) -> Any:
        self._graph.replay()
        self._mailbox[step % 2].copy_(self._token, non_blocking=True)
        done = torch.cuda.Event()
        done.record()
        return done

    def generate(self, past: int, count: int) -> Iterator[int]:
        """Decode after `past` tokens, whose keys and values are random."""
        self._graph = self._graph or captured(self._step)
        self._rewind(past - 1)
        pending = self._queue(0)
        for step in range(count):
            queued = self._queue(step + 1) if step + 1 < count else None
            pending.synchronize()
            yield int(self._mailbox[step % 2])
            pending = queued
