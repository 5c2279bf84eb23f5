"""Running a model on one sequence of tokens."""

from __future__ import annotations

import gc
import sys
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from compiler.quantization.samples import cut_to_fit
from runtime.errors import FeedError
from runtime.graph.interface import Interface, step_feeds
from runtime.session.inference_session import InferenceSession

_SHORT_CALL = 64  # tokens: one chunk of a delta rule that was unrolled once


class Runner:
    def __init__(self, model: ir.Model, interface: Interface, backend: str) -> None:
        self._model = model
        self._interface = interface
        batch, length = (1, *interface.inputs[interface.named("tokens")[0]].shape)[-2:]
        self._batch = batch if isinstance(batch, int) else 1
        self._longest_call = length if isinstance(length, int) else sys.maxsize
        gc.collect()  # so that the model that ran before gives back its device memory
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the route and recipe metadata")  # which only `optimize` writes
            self._session = InferenceSession(model, backend)

    def calls(self, sequence: list[int], outputs: Sequence[str]) -> Iterator[list[np.ndarray]]:
        """The outputs of each call. A model that refuses so many tokens at once gets fewer."""
        interface = self._interface
        tokens = cut_to_fit(sequence, interface)
        state: dict[str, np.ndarray] = {}
        past = 0
        while past < len(tokens):
            new = tokens[past : past + self._longest_call]
            end = past + len(new)
            carried = interface.state if end < len(tokens) else {}
            mask = np.ones((self._batch, end), bool)
            feeds = step_feeds(self._model, interface, np.tile(new, (self._batch, 1)), mask, state)
            try:
                results = self._session.run([*outputs, *carried.values()], feeds)
            except FeedError:
                if len(new) <= _SHORT_CALL:
                    raise
                self._longest_call = _SHORT_CALL
                continue
            yield results[: len(outputs)]
            state = dict(zip(carried, results[len(outputs) :], strict=True))
            past = end if state else len(tokens)

    def results(self, sequence: list[int]) -> np.ndarray:
        """The logits, or an encoder's main output, as rows."""
        arrays = [array for (array,) in self.calls(sequence, [self._interface.logits or ""])]
        return np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])
