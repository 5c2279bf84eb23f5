"""Generation through an executor, with the state passing through the host. It serves `cpu`, and any model at all."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.generation.request import Request
from runtime.generation.sampling import choose
from runtime.graph.interface import Interface, step_feeds
from runtime.session.executor import Executor


class SteppingEngine:
    def __init__(self, model: ir.Model, interface: Interface, executor: Executor, chunk: int) -> None:
        self._model = model
        self._interface = interface
        self._executor = executor
        self._chunk = chunk
        self._logits = np.zeros(0)

    def run(self, request: Request) -> Iterator[list[int]]:
        tokens = request.tokens
        done = 0
        state: dict[str, np.ndarray] = {}
        names = [self._interface.logits or "", *self._interface.state.values()]
        for _ in range(request.steps):
            # A model without state sees the whole sequence at every step.
            chunk = max(self._chunk, request.min_chunk) if self._interface.state else tokens.shape[1]
            for start in range(done, tokens.shape[1], chunk):
                end = min(start + chunk, tokens.shape[1])
                mask = np.arange(end) >= request.pads[:, None]
                logits, *presents = self._executor.run(
                    names, step_feeds(self._model, self._interface, tokens[:, start:end], mask, state)
                )
                state = dict(zip(self._interface.state, presents, strict=True))
            done = tokens.shape[1] if state else 0
            last = logits[:, -1] if logits.ndim == 3 else logits
            self._logits = last[-len(tokens) :]  # a model whose batch is fixed has the one request in each row
            rows = zip(self._logits, request.seeds, tokens.shape[1] - request.pads, strict=True)
            chosen = [choose(row, request.sampling, int(seed), int(length)) for row, seed, length in rows]
            yield chosen
            tokens = np.column_stack([tokens, chosen])

    def logits(self) -> np.ndarray:
        return self._logits

    def report(self) -> dict[str, Any]:
        return self._executor.report() | {"replay": False}
