"""Calls of DynamicSparseAttention."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime.ops.dsa import Geometry, Slot
from runtime.ops.dsa.reference import Call
from tests.support import BFLOAT16, Graph

F32, F16 = np.float32, np.float16
LOCAL = {"attention_mode": "local_plus_selected", "selected_kv_source": "auxiliary"}


def sparse_model(arrays, **attributes):
    """One node whose inputs, given by slot, are all fed. Slots that hold the same array share an input."""
    g, names, feeds = Graph(), {}, {}
    for slot, array in arrays.items():
        if id(array) not in names:
            names[id(array)] = g.like(slot.name, array, dynamic=0 if slot >= Slot.Q_NORM else None)
            feeds[slot.name] = array
    inputs = [names[id(arrays[slot])] if slot in arrays else None for slot in Slot]
    return g.model(*g.DynamicSparseAttention(*inputs, outputs=4, domain="com.microsoft", **attributes)), feeds


@dataclass(frozen=True)
class SparseCase:
    dtype: type
    heads: tuple  # query heads, key heads and their size
    tokens: int
    pasts: tuple  # of each request; empty for one request without a cache
    selected: int
    window: int = 0
    features: str = ""

    def __str__(self):
        sizes = "x".join(map(str, self.heads))
        lengths = f"{self.tokens}+{self.pasts} {self.selected}+{self.window}"
        return f"{np.dtype(self.dtype).name} {sizes} {lengths} {self.features}"

    def _selection(self, random, auxiliary):
        rows = [auxiliary if self.window else past + s + 1 for past in self.pasts or (0,) for s in range(self.tokens)]
        indices = np.full((len(rows), self.selected), -1, np.int32)
        for row, candidates in enumerate(rows):
            count = min(candidates, (self.selected, self.selected * 2 // 3, 0, 1)[row % 4])
            indices[row, :count] = random.permutation(candidates)[:count]
        return {Slot.INDICES: indices, Slot.COUNTS: (indices >= 0).sum(1, dtype=np.int32)}

    def arrays(self):
        random, has, (heads, kv_heads, size) = np.random.default_rng(0), self.features.split(), self.heads
        batch, totals = len(self.pasts) or 1, np.int32(self.pasts or (0,)) + self.tokens
        capacity, auxiliary = totals.max() + 3, 2 * self.selected + 5

        def normal(*shape):
            return random.standard_normal(shape, F32).astype(self.dtype)

        arrays = {
            Slot(n): normal(batch, self.tokens, count * size) for n, count in enumerate((heads, kv_heads, kv_heads))
        }
        arrays |= {Slot.SEQLENS_K: totals - 1, Slot.TOTAL: np.array(totals.max()), **self._selection(random, auxiliary)}
        if "packed" in has:
            arrays[Slot.QUERY] = np.concatenate([arrays.pop(Slot(n)) for n in range(3)], axis=2)
        for slot, scale in ((Slot.PAST_KEY, Slot.K_SCALE), (Slot.PAST_VALUE, Slot.V_SCALE)) if self.pasts else ():
            arrays[slot] = normal(batch, kv_heads, capacity, size).astype(F16 if "f16-cache" in has else self.dtype)
            if "int8" in has:
                arrays[slot] = random.integers(-128, 128, arrays[slot].shape, np.int8)
                arrays[scale] = (2.0 ** random.integers(-7, -4, kv_heads * size)).astype(F32)
        for slot in (Slot.AUXILIARY_KEY, Slot.AUXILIARY_VALUE)[: 2 - ("same" in has)] if self.window else ():
            arrays[slot] = normal(batch, kv_heads, auxiliary, size)
        if "same" in has:
            arrays |= {Slot.VALUE: arrays[Slot.KEY], Slot.PAST_VALUE: arrays[Slot.PAST_KEY]}
        if "rotary" in has:
            angles = random.uniform(0, 6, (capacity, 3))
            arrays |= {Slot.COS: np.cos(angles).astype(self.dtype), Slot.SIN: np.sin(angles).astype(self.dtype)}
        if "positions" in has:
            arrays[Slot.POSITIONS] = random.integers(0, capacity, (batch, self.tokens))
        if "norm" in has:
            arrays |= {Slot.Q_NORM: normal(size), Slot.K_NORM: normal(size)}
        if "sink" in has:
            arrays[Slot.SINK] = normal(heads)
        return arrays | ({Slot.COMMITTED: totals - self.tokens} if "committed" in has else {})

    def build(self):
        arrays, has, (heads, kv_heads, size) = self.arrays(), self.features.split(), self.heads
        attributes = {"num_heads": heads, "kv_num_heads": kv_heads, "smooth_softmax": int("smooth" in has)}
        attributes |= {"do_rotary": int("rotary" in has), "rotary_interleaved": int("interleaved" in has)}
        attributes |= {"rotary_offset": 8 * ("offset" in has), "output_bf16": int("bf16-output" in has)}
        if self.window:
            attributes |= LOCAL | {"local_window_size": self.window, "auxiliary_kv_shared": int("same" in has)}
        types = (self.dtype, arrays.get(Slot.PAST_KEY, arrays[Slot.QUERY]).dtype, self.output_dtype)
        geometry = Geometry(
            *(ir.DataType.from_numpy(np.dtype(each)) for each in types),
            *self.heads,
            size**-0.5,
            self.window,
            rotary=6 * ("rotary" in has),
            rotary_offset=attributes["rotary_offset"],
            interleaved="interleaved" in has,
            smooth="smooth" in has,
        )
        return *sparse_model(arrays, **attributes), Call(geometry, arrays).run()

    @property
    def output_dtype(self):
        return BFLOAT16 if "bf16-output" in self.features else self.dtype


EVERYTHING = SparseCase(F32, (4, 2, 24), 3, (9, 70), 7, 5, "int8 rotary offset positions norm sink committed")
SELECTIONS = [
    SparseCase(F16, (8, 2, 128), 1, (700,), 333),
    SparseCase(F16, (8, 1, 64), 1, (5000,), 2500, 70, "packed norm rotary sink committed"),
    SparseCase(BFLOAT16, (6, 2, 256), 1, (190, 7), 191, 0, "same smooth"),
    SparseCase(F16, (2, 2, 72), 1, (), 130),
    SparseCase(F16, (20, 2, 64), 1, (), 130, 0, "packed"),
    SparseCase(BFLOAT16, (6, 1, 256), 1, (190,), 260, 0, "norm rotary smooth"),
    SparseCase(F16, (6, 2, 72), 1, (0, 90, 41), 50, 17, "sink committed"),
    SparseCase(BFLOAT16, (12, 1, 256), 1, (200, 150), 130, 0, "packed norm rotary smooth"),
    SparseCase(F16, (40, 1, 576), 1, (150,), 140, 0, "same"),
    SparseCase(F16, (4, 2, 40), 13, (200, 3), 193, 0, "rotary offset interleaved sink"),
    SparseCase(BFLOAT16, (70, 1, 32), 5, (140,), 131, 66, "same sink"),
    SparseCase(F16, (2, 2, 8), 9, (), 5),
    SparseCase(F16, (2, 1, 16), 2, (4,), 0, 3),
    SparseCase(F16, (4, 1, 33), 1, (300,), 200, 0, "int8"),
    SparseCase(F16, (4, 2, 16), 2, (20,), 9, 0, "bf16-output"),
    SparseCase(F32, (34, 2, 7), 67, (1, 5), 65, 0, "f16-cache smooth"),
    SparseCase(F16, (8, 2, 128), 8, (900,), 700, 0, "rotary sink committed"),
    SparseCase(F32, (1, 1, 4), 1, (300_000,), 1500),
    EVERYTHING,
]
