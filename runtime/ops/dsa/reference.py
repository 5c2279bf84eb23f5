"""DynamicSparseAttention in NumPy, with float64 sums. It is the kernels' reference, and what the `cpu` backend runs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from runtime.ops.dsa.geometry import Geometry, Slot, Status
from runtime.ops.gqa.reference import rotate

Inputs = Mapping[int, np.ndarray]


def attend(query: np.ndarray, *, key: np.ndarray, value: np.ndarray, sink: np.ndarray, scale: float) -> np.ndarray:
    """One token: queries `[kv_heads, group, size]` over its candidates `[kv_heads, count, size]`."""
    scores = scale * query.astype(np.float64) @ key.astype(np.float64).swapaxes(1, 2)
    peak = np.maximum(scores.max(-1, keepdims=True), sink)
    weights = np.exp(scores - peak)
    return weights @ value.astype(np.float64) / (weights.sum(-1, keepdims=True) + np.exp(sink - peak))


class Call:
    """The inputs of one call, by slot."""

    def __init__(self, geometry: Geometry, inputs: Inputs) -> None:
        self.g, self.inputs = geometry, inputs
        self.batch, self.sequence, _ = inputs[Slot.QUERY].shape
        empty = np.zeros(
            (self.batch, geometry.kv_heads, self.sequence, geometry.head_size), geometry.cache_dtype.numpy()
        )
        self.pasts = [inputs.get(slot, empty) for slot in (Slot.PAST_KEY, Slot.PAST_VALUE)]
        self.totals = inputs[Slot.SEQLENS_K].reshape(-1).astype(np.int64) + 1
        self.places = self.totals[:, None] - self.sequence + np.arange(self.sequence)
        self.positions = inputs.get(Slot.POSITIONS, self.places)
        shape = (geometry.kv_heads, 1, geometry.head_size)
        self.scales = [inputs[slot].reshape(shape) if slot in inputs else None for slot in (Slot.K_SCALE, Slot.V_SCALE)]

    def _row_status(self, b: int, s: int) -> Status:
        inputs, total = self.inputs, self.totals[b]
        indices, count = (inputs[slot][b * self.sequence + s] for slot in (Slot.INDICES, Slot.COUNTS))
        if not self.sequence <= total <= min(inputs[Slot.TOTAL].item(), self.pasts[0].shape[2]):
            return Status.LENGTH
        if self.g.rotary and not 0 <= self.positions[b, s] < len(inputs[Slot.COS]):
            return Status.POSITION
        if not 0 <= count <= len(indices):
            return Status.COUNT
        repeated = np.ones(len(indices), bool)
        repeated[np.unique(indices, return_index=True)[1]] = False
        faults = {
            Status.NEGATIVE: indices < 0,
            Status.OUTSIDE: indices >= (inputs[Slot.AUXILIARY_KEY].shape[2] if self.g.window else total),
            Status.FUTURE: (indices > self.places[b, s]) & (not self.g.window),
            Status.REPEATED: repeated,
        }
        codes = np.select(list(faults.values()), list(faults))
        codes[count:] = Status.PADDING * (indices[count:] != -1)
        return Status(next(iter(codes[codes > 0]), 0))

    def status(self) -> Status:
        """The first faulty row's code, and in that row the lowest faulty slot's."""
        if any(scale is not None and not (np.isfinite(scale) & (scale > 0)).all() for scale in self.scales):
            return Status.SCALE
        for b, s in np.ndindex(self.batch, self.sequence):
            if code := self._row_status(b, s):
                return code
        cached = self.totals - self.sequence
        return Status.CURSOR if (self.inputs.get(Slot.COMMITTED, cached).reshape(-1) != cached).any() else Status.VALID

    def _new(self, slot: Slot) -> np.ndarray:
        """New queries, keys or values as `[batch, heads, sequence, size]`, normalised and rotated."""
        g, inputs = self.g, self.inputs
        x = inputs.get(slot, inputs[Slot.QUERY]).astype(np.float64).reshape(self.batch * self.sequence, -1, g.head_size)
        if Slot.KEY not in inputs:
            x = np.split(x, [g.heads, g.heads + g.kv_heads], axis=1)[slot]
        if slot != Slot.VALUE and (gain := inputs.get(Slot.Q_NORM + slot)) is not None:
            x = x * gain.astype(np.float64) / np.sqrt((x * x).mean(-1, keepdims=True) + g.epsilon)
        if slot != Slot.VALUE and g.rotary:
            cos, sin = (inputs[table][self.positions.reshape(-1)].astype(np.float64) for table in (Slot.COS, Slot.SIN))
            x[..., g.rotary_offset :] = rotate(x[..., g.rotary_offset :], cos=cos, sin=sin, interleaved=g.interleaved)
        return x.reshape(self.batch, self.sequence, -1, g.head_size).swapaxes(1, 2)

    def _candidates(self, which: int, cache: np.ndarray, b: int, s: int) -> np.ndarray:
        row, end, scale = b * self.sequence + s, self.places[b, s] + 1, self.scales[which]
        selected = self.inputs[Slot.INDICES][row, : self.inputs[Slot.COUNTS][row]]
        cached = cache[b][:, np.arange(max(end - self.g.window, 0), end) if self.g.window else selected]
        cached = cached.astype(np.float64) * (1 if scale is None else scale)
        if not self.g.window:
            return cached
        auxiliary = self.inputs.get(Slot.AUXILIARY_KEY + which, self.inputs[Slot.AUXILIARY_KEY])
        return np.concatenate([cached, auxiliary[b][:, selected].astype(np.float64)], axis=1)

    def run(self) -> list[np.ndarray]:
        """The op's four outputs, the first in float64. An invalid call gives zeros, and its cache as it was."""
        g, status, presents = self.g, self.status(), [past.copy() for past in self.pasts]
        output = np.zeros((self.batch, self.sequence, g.heads * g.head_size))
        if not status and output.size:
            for present, slot, scale in zip(presents, (Slot.KEY, Slot.VALUE), self.scales, strict=True):
                new = self._new(slot)
                new = new if scale is None else np.clip(np.rint(new.astype(np.float32) / scale), -128, 127)
                np.put_along_axis(present, self.places[:, None, :, None], new.astype(present.dtype), axis=2)
            grouped = (g.kv_heads, g.group, -1)
            queries = self._new(Slot.QUERY).astype(g.dtype.numpy())
            sink = self.inputs.get(Slot.SINK, np.full(g.heads, 0 if g.smooth else -np.inf)).astype(np.float64)
            for b, s in np.ndindex(self.batch, self.sequence):
                key, value = (self._candidates(which, present, b, s) for which, present in enumerate(presents))
                if key.size:
                    query = queries[b, :, s].reshape(grouped)
                    output[b, s] = attend(
                        query, key=key, value=value, sink=sink.reshape(grouped), scale=g.scale
                    ).ravel()
        return [output, *presents, np.array([status], np.int32)]
