"""DynamicSparseAttention in NumPy, with float64 sums. It is the kernels' reference, and what the `cpu` backend runs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from runtime.ops.dsa.geometry import KEYS, NORM_GAINS, VALUES, Geometry, KvSlots, Slot, Status
from runtime.ops.gqa.reference import rotate

Inputs = Mapping[int, np.ndarray]


def attend(query: np.ndarray, *, key: np.ndarray, value: np.ndarray, sink: np.ndarray, scale: float) -> np.ndarray:
    """One token: queries `[kv_heads, group, size]` over its candidates `[kv_heads, count, size]`."""
    scores = scale * query.astype(np.float64) @ key.astype(np.float64).swapaxes(1, 2)
    max_score = np.maximum(scores.max(-1, keepdims=True), sink)
    weights = np.exp(scores - max_score)
    return weights @ value.astype(np.float64) / (weights.sum(-1, keepdims=True) + np.exp(sink - max_score))


class Call:
    """One call of the op, with its inputs by slot. `b` numbers a request, and `s` one of its new tokens."""

    def __init__(self, geometry: Geometry, inputs: Inputs) -> None:
        self.geometry = geometry
        self.inputs = inputs
        self.batch, self.sequence, _ = inputs[Slot.QUERY].shape
        self.total_lengths = inputs[Slot.SEQLENS_K].reshape(-1).astype(np.int64) + 1
        self.cache_positions = self.total_lengths[:, None] - self.sequence + np.arange(self.sequence)
        self.rotary_positions = inputs.get(Slot.POSITIONS, self.cache_positions)
        self.capacity = inputs[Slot.PAST_KEY].shape[2] if Slot.PAST_KEY in inputs else self.sequence

    def run(self) -> list[np.ndarray]:
        """The op's four outputs, the first in float64. An invalid call gives zeros, and its cache as it was."""
        status = self.status()
        keys = self._copy_of_past(KEYS)
        values = self._copy_of_past(VALUES)
        output = np.zeros((self.batch, self.sequence, self.geometry.heads * self.geometry.head_size))
        if status == Status.VALID and output.size:
            self._append(KEYS, keys)
            self._append(VALUES, values)
            self._attend(output, keys=keys, values=values)
        return [output, keys, values, np.array([status], np.int32)]

    def status(self) -> Status:
        """The first faulty token's code, and among its indices the first faulty one's."""
        for scale in (self._cache_scale(KEYS), self._cache_scale(VALUES)):
            if scale is not None and not (np.isfinite(scale) & (scale > 0)).all():
                return Status.SCALE
        for b, s in np.ndindex(self.batch, self.sequence):
            status = self._token_status(b, s)
            if status != Status.VALID:
                return status
        past_lengths = self.total_lengths - self.sequence
        committed = self.inputs.get(Slot.COMMITTED, past_lengths).reshape(-1)
        return Status.CURSOR if (committed != past_lengths).any() else Status.VALID

    def _selection(self, b: int, s: int) -> tuple[np.ndarray, int]:
        """A token's indices, and how many of them are in use."""
        token = b * self.sequence + s
        return self.inputs[Slot.INDICES][token], self.inputs[Slot.COUNTS][token]

    def _token_status(self, b: int, s: int) -> Status:
        total_length = self.total_lengths[b]
        indices, count = self._selection(b, s)
        if not self.sequence <= total_length <= min(self.inputs[Slot.TOTAL].item(), self.capacity):
            return Status.LENGTH
        if self.geometry.rotary and not 0 <= self.rotary_positions[b, s] < len(self.inputs[Slot.COS]):
            return Status.POSITION
        if not 0 <= count <= len(indices):
            return Status.COUNT
        selects_auxiliary = self.geometry.window > 0
        rows = self.inputs[Slot.AUXILIARY_KEY].shape[2] if selects_auxiliary else total_length
        _, first_occurrences = np.unique(indices, return_index=True)
        repeated = np.ones(len(indices), bool)
        repeated[first_occurrences] = False
        faults = {
            Status.NEGATIVE: indices < 0,
            Status.OUTSIDE: indices >= rows,
            Status.FUTURE: (indices > self.cache_positions[b, s]) & (not selects_auxiliary),
            Status.REPEATED: repeated,
        }
        codes = np.select(list(faults.values()), list(faults))
        codes[count:] = np.where(indices[count:] == -1, Status.VALID, Status.PADDING)
        faulty = codes[codes > 0]
        return Status(faulty[0]) if faulty.size else Status.VALID

    def _cache_scale(self, kv: KvSlots) -> np.ndarray | None:
        if kv.scale not in self.inputs:
            return None
        return self.inputs[kv.scale].reshape(self.geometry.kv_heads, 1, self.geometry.head_size)

    def _copy_of_past(self, kv: KvSlots) -> np.ndarray:
        if kv.past in self.inputs:
            return self.inputs[kv.past].copy()
        shape = (self.batch, self.geometry.kv_heads, self.capacity, self.geometry.head_size)
        return np.zeros(shape, self.geometry.cache_dtype.numpy())

    def _new_tokens(self, slot: Slot) -> np.ndarray:
        """New queries, keys or values as `[batch, heads, sequence, size]`, normalized and rotated."""
        geometry = self.geometry
        x = self.inputs.get(slot, self.inputs[Slot.QUERY]).astype(np.float64)
        x = x.reshape(self.batch * self.sequence, -1, geometry.head_size)
        if Slot.KEY not in self.inputs:
            first = geometry.first_packed_head(slot)
            x = x[:, first : first + geometry.heads_of(slot)]
        if slot in NORM_GAINS and NORM_GAINS[slot] in self.inputs:
            gain = self.inputs[NORM_GAINS[slot]].astype(np.float64)
            x = x * gain / np.sqrt((x * x).mean(-1, keepdims=True) + geometry.epsilon)
        if slot != Slot.VALUE and geometry.rotary:
            positions = self.rotary_positions.reshape(-1)
            cos = self.inputs[Slot.COS][positions].astype(np.float64)
            sin = self.inputs[Slot.SIN][positions].astype(np.float64)
            offset = geometry.rotary_offset
            x[..., offset:] = rotate(x[..., offset:], cos=cos, sin=sin, interleaved=geometry.interleaved)
        return x.reshape(self.batch, self.sequence, -1, geometry.head_size).swapaxes(1, 2)

    def _append(self, kv: KvSlots, cache: np.ndarray) -> None:
        new = self._new_tokens(kv.new)
        scale = self._cache_scale(kv)
        if scale is not None:
            new = np.clip(np.rint(new.astype(np.float32) / scale), -128, 127)
        np.put_along_axis(cache, self.cache_positions[:, None, :, None], new.astype(cache.dtype), axis=2)

    def _candidates(self, kv: KvSlots, cache: np.ndarray, b: int, s: int) -> np.ndarray:
        """The keys or values that a token attends to, as `[kv_heads, count, size]`."""
        window = self.geometry.window
        indices, count = self._selection(b, s)
        selected = indices[:count]
        end = self.cache_positions[b, s] + 1
        cache_rows = np.arange(max(end - window, 0), end) if window else selected
        cached = cache[b][:, cache_rows].astype(np.float64)
        scale = self._cache_scale(kv)
        if scale is not None:
            cached = cached * scale
        if not window:
            return cached
        auxiliary = self.inputs.get(kv.auxiliary, self.inputs[Slot.AUXILIARY_KEY])
        return np.concatenate([cached, auxiliary[b][:, selected].astype(np.float64)], axis=1)

    def _attend(self, output: np.ndarray, *, keys: np.ndarray, values: np.ndarray) -> None:
        geometry = self.geometry
        grouped = (geometry.kv_heads, geometry.group, -1)
        queries = self._new_tokens(Slot.QUERY).astype(geometry.dtype.numpy())
        default_sink = np.full(geometry.heads, 0 if geometry.smooth else -np.inf)
        sink = self.inputs.get(Slot.SINK, default_sink).astype(np.float64).reshape(grouped)
        for b, s in np.ndindex(self.batch, self.sequence):
            key = self._candidates(KEYS, keys, b, s)
            value = self._candidates(VALUES, values, b, s)
            if key.size:
                query = queries[b, :, s].reshape(grouped)
                output[b, s] = attend(query, key=key, value=value, sink=sink, scale=geometry.scale).ravel()
