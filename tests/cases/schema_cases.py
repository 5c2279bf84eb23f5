"""Calls of GroupQueryAttention with the features that exports do not have, but builders' models do."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from runtime.ops.gqa import Slot
from tests.support import Graph

FLOAT8 = ml_dtypes.float8_e4m3fn
HEADS, KV_HEADS, SIZE = 4, 2, 32
CACHES = {"int8": (np.int8, 8), "int4": (np.uint8, 4), "float8": (FLOAT8, 8)}


@dataclass(frozen=True)
class SchemaCase:
    """`totals` counts each request's tokens after the call, and `fresh` those that are new, where not all rows are."""

    tokens: int
    totals: tuple
    capacity: int
    features: str = ""
    fresh: tuple | None = None
    attributes: dict = field(default_factory=dict)
    dtype: type = np.float32

    def __str__(self):
        about = [self.features, *self.attributes, "ragged" * bool(self.fresh), np.dtype(self.dtype).name]
        return f"{self.tokens} of {self.totals} {' '.join(filter(None, about))}"

    @property
    def cache(self):
        return next((name for name in CACHES if name in self.features), None)

    def feeds(self):
        random, batch, longest = np.random.default_rng(self.capacity), len(self.totals), max(self.totals)

        def normal(*shape):
            return random.standard_normal(shape).astype(self.dtype)

        new = 0 if "borrowed" in self.features else self.tokens
        given = {"QUERY": normal(batch, self.tokens, HEADS * SIZE)}
        given |= {name: normal(batch, new, KV_HEADS * SIZE) for name in ("KEY", "VALUE")}
        for name, scale in (("PAST_KEY", "K_SCALE"), ("PAST_VALUE", "V_SCALE")):
            given[name] = normal(batch, KV_HEADS, self.capacity, SIZE)
            if self.cache:
                dtype, bits = CACHES[self.cache]
                given[name] = (
                    (given[name][..., : SIZE * bits // 8] * 40).astype(dtype if dtype is FLOAT8 else int).astype(dtype)
                )
                shape = (1, KV_HEADS, 1, SIZE) if "channel" in self.features else (1,)
                given[scale] = random.uniform(1, 2, shape).astype(np.float32) * (0.25 if bits == 4 else 0.01)
        given["SEQLENS_K"] = np.int32(self.totals) - 1
        given["TOTAL"] = np.int32([max(longest, self.tokens)])
        if "rotary" in self.features:
            angles = random.uniform(0, 7, (longest + self.capacity, 8))
            given |= {"COS": np.cos(angles).astype(self.dtype), "SIN": np.sin(angles).astype(self.dtype)}
        if "bias" in self.features:
            given["BIAS"] = normal(batch, HEADS, self.tokens, given["TOTAL"].item())
        if "sink" in self.features:
            given["SINK"] = normal(HEADS)
        if "norm" in self.features:
            given |= {"Q_NORM": normal(SIZE), "K_NORM": normal(SIZE)}
        return given | ({"QUERY_SEQLENS": np.int32(self.fresh)} if self.fresh else {})

    def build(self):
        g, feeds, attributes = Graph(opset=21), self.feeds(), dict(self.attributes)
        for name, array in feeds.items():
            g.like(name, array, dynamic=0 if name in ("COS", "SIN", "K_SCALE", "V_SCALE") else None)
        if self.cache:
            kind = "PER_CHANNEL" if "channel" in self.features else "PER_TENSOR"
            attributes |= {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": CACHES[self.cache][1]}
        outputs = g.GroupQueryAttention(
            *(slot.name if slot.name in feeds else None for slot in Slot), outputs=3 + ("qk_output" in attributes),
            domain="com.microsoft", num_heads=HEADS, kv_num_heads=KV_HEADS, do_rotary=int("COS" in feeds), **attributes,
        )  # fmt: skip
        return g.model(*outputs), feeds, None

    def specified(self, results):
        """The parts of a call's results that the schema defines, for each request."""
        for b, total in enumerate(self.totals):
            fresh, rows = self.fresh[b] if self.fresh else min(self.tokens, total), total
            if self.attributes.get("sliding_window_cache") and total > self.capacity:
                step = self.capacity - self.attributes["local_window_size"] + 1
                rows = total - step * -(-(total - self.capacity) // step)
            yield from (results[0][b, :fresh], results[1][b, :, :rows], results[2][b, :, :rows])
            yield from (scores[b, :, :fresh, :total] for scores in results[3:])


def evicting(window):
    return {"sliding_window_cache": 1, "local_window_size": window}


# onnxruntime's CPU kernel has these.
WITH_ONNXRUNTIME = [
    SchemaCase(70, (70, 33, 1), 80, "rotary"),
    SchemaCase(9, (9, 75, 20, 4), 90, "rotary bias", fresh=(9, 3, 0, 4)),
    SchemaCase(1, (5, 70), 80, "rotary", fresh=(0, 1)),
    SchemaCase(5, (30,), 40, attributes={"smooth_softmax": 1}),
    SchemaCase(1, (30, 7), 40, attributes={"smooth_softmax": 1}),
    SchemaCase(1, (3, 8, 9, 131), 8, "rotary bias", attributes=evicting(8)),
    SchemaCase(1, (11, 12, 16, 17), 11, "sink", attributes=evicting(7)),
    SchemaCase(40, (77,), 11, "rotary bias", attributes=evicting(7)),
    SchemaCase(70, (70, 100, 9), 33, "rotary", fresh=(70, 5, 0), attributes=evicting(20), dtype=np.float16),
    SchemaCase(1, (90, 3), 33, "rotary", attributes=evicting(33), dtype=np.float16),
    SchemaCase(35, (35, 35), 40, "int8 rotary"),
    SchemaCase(1, (131, 7), 140, "int8 channel sink"),
    SchemaCase(7, (50,), 64, "int4 channel rotary"),
    SchemaCase(1, (70, 1), 70, "int4"),
    SchemaCase(3, (29,), 9, "int4", attributes=evicting(6)),
    SchemaCase(5, (37,), 40, "bias", attributes={"qk_output": 1, "softcap": 2.0, "local_window_size": 9}),
    SchemaCase(1, (70, 9), 70, "sink rotary", attributes={"qk_output": 2}),
    SchemaCase(6, (6, 6), 8, attributes={"qk_output": 2}, dtype=np.float16),
    SchemaCase(3, (40,), 40, "borrowed rotary"),
    SchemaCase(1, (40, 40), 40, "borrowed"),
]
WITH_REFERENCE = [
    SchemaCase(33, (40, 70), 70, "norm rotary", attributes={"qk_norm_epsilon": 0.5}),
    SchemaCase(
        1, (40, 7), 70, "norm rotary", attributes={"q_norm_epsilon": 0.5, "k_norm_epsilon": 0.5}, dtype=np.float16
    ),
    SchemaCase(33, (40,), 70, "float8 rotary"),
    SchemaCase(1, (70, 2), 70, "float8 channel", dtype=np.float16),
]
