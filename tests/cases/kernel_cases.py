"""Seeded cases for the kernels. Each gives a model, its feeds and the float64 results; every backend runs them all."""

import json
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime.ops.gqa import Geometry
from runtime.ops.gqa.reference import attend
from runtime.ops.routing import ROUTE_KEY
from tests.support import BFLOAT16, Graph

F32, F16 = np.float32, np.float16


@dataclass(frozen=True)
class AttentionCase:
    dtype: type
    heads: int
    kv_heads: int
    size: int
    tokens: int
    pasts: tuple  # for each request
    rotary: int = 0
    interleaved: bool = False
    window: int | None = None
    softcap: float = 0.0
    sink: bool = False
    bias: str | None = None  # "padding" or "general"
    causal: bool = True
    packed: bool = False
    route: str | None = None

    def __str__(self):
        flags = [
            name for name in ("rotary", "window", "softcap", "sink", "bias", "packed", "route") if getattr(self, name)
        ]
        sizes = f"{self.heads}x{self.kv_heads}x{self.size}-{self.tokens}-after-{max(self.pasts)}"
        return "-".join([np.dtype(self.dtype).name, sizes, *flags])

    def build(self):
        random, batch, past = np.random.default_rng(self.size + self.tokens), len(self.pasts), max(self.pasts)
        total = past + self.tokens

        def normal(*shape):
            return random.standard_normal(shape).astype(self.dtype)

        new = [normal(batch, self.tokens, heads * self.size) for heads in (self.heads, self.kv_heads, self.kv_heads)]
        cache = [normal(batch, self.kv_heads, past, self.size) for _ in range(2)]
        for row, length in enumerate(self.pasts):  # rows past a request's end hold garbage
            cache[0][row, :, length:] = cache[1][row, :, length:] = np.nan
        angles = random.uniform(0, 7, (total, self.rotary // 2))
        cos, sin = np.cos(angles).astype(self.dtype), np.sin(angles).astype(self.dtype)
        bias = (
            normal(batch, self.heads, self.tokens, total)
            if self.bias == "general"
            else np.zeros((batch, 1, self.tokens, total), self.dtype)
        )
        if self.bias == "padding":
            bias[-1, ..., : min(self.pasts[-1], 70)] = -6e4
        sink = normal(self.heads) if self.sink else None
        feeds = {"q": np.concatenate(new, -1)} if self.packed else dict(zip("qkv", new, strict=True))
        feeds |= {"past_k": cache[0], "past_v": cache[1]} if self.causal else {}
        feeds |= {"lengths": np.array(self.pasts, np.int32) + self.tokens - 1} | ({"bias": bias} if self.bias else {})

        g = Graph()
        for name, array in feeds.items():
            g.like(name, array, dynamic={"bias": 4, "lengths": 1}.get(name))
        bound = g.Add(g.Shape("q", start=1, end=2), g.Shape("past_k", start=2, end=3) if self.causal else [0])
        inputs = [name if name in feeds else None for name in ("q", "k", "v", "past_k", "past_v", "lengths")]
        inputs += [
            g.Cast(bound, to=6),
            *((cos, sin) if self.rotary else (None, None)),
            None,
            self.bias and "bias",
            sink,
        ]
        attributes = {
            "local_window_size": self.window or -1,
            "softcap": self.softcap,
            "causal": int(self.causal),
            "scale": 0.2,
        }
        attributes |= {"do_rotary": int(self.rotary > 0), "rotary_interleaved": int(self.interleaved)}
        outputs = g.GroupQueryAttention(
            *inputs, outputs=3, domain="com.microsoft", num_heads=self.heads, kv_num_heads=self.kv_heads, **attributes
        )
        if self.route:
            g.nodes[-1].metadata_props.add(key=ROUTE_KEY, value=f'{{"version": 1, "pinned": "{self.route}"}}')

        geometry = Geometry(
            ir.DataType.FLOAT,
            self.heads,
            self.kv_heads,
            self.size,
            0.2,
            self.causal,
            self.window,
            self.softcap,
            self.rotary,
            self.interleaved,
        )
        wanted = [np.zeros(new[0].shape), *np.zeros((2, batch, self.kv_heads, total, self.size))]
        for row, length in enumerate(self.pasts):
            end = length + self.tokens
            tables = {"cos": cos[length:end], "sin": sin[length:end]} if self.rotary else {}
            wanted[0][row], wanted[1][row, :, :end], wanted[2][row, :, :end] = attend(
                geometry, query=new[0][row], key=new[1][row], value=new[2][row], past_key=cache[0][row, :, :length],
                past_value=cache[1][row, :, :length], bias=bias[row, ..., :end], sink=sink, **tables,
            )  # fmt: skip
        return g.model(*outputs), feeds, wanted


ATTENTION = [
    AttentionCase(F16, 9, 3, 64, 1, (1030,), rotary=64),
    AttentionCase(F16, 8, 2, 128, 1, (0, 63, 4500), rotary=64, bias="padding", packed=True),
    AttentionCase(F32, 7, 1, 80, 1, (257, 300), rotary=32, interleaved=True, window=130, sink=True),
    AttentionCase(BFLOAT16, 2, 2, 256, 1, (129,), softcap=3.0, bias="general"),
    AttentionCase(F32, 4, 2, 8, 1, (0,)),
    AttentionCase(F16, 4, 2, 32, 1, (70,), rotary=32, route="generic"),
    AttentionCase(F16, 9, 3, 64, 131, (0,), rotary=64),
    AttentionCase(F16, 4, 1, 128, 65, (0, 77, 190), rotary=64, interleaved=True, bias="padding", packed=True),
    AttentionCase(BFLOAT16, 4, 2, 40, 200, (3, 100), window=70, softcap=3.0, sink=True),
    AttentionCase(F16, 2, 1, 256, 63, (66,), bias="general"),
    AttentionCase(F16, 3, 3, 32, 77, (0, 0), causal=False, bias="general"),
    AttentionCase(F32, 4, 2, 72, 33, (5, 40), rotary=48, window=20, softcap=5.0, sink=True, bias="general"),
    AttentionCase(F32, 2, 1, 20, 5, (31,)),
    AttentionCase(F32, 2, 1, 320, 1, (31,)),
    AttentionCase(F16, 9, 1, 128, 1, (127, 128, 700), window=300, sink=True),
    AttentionCase(F16, 4, 2, 64, 37, (0, 2100), rotary=64, sink=True),
    AttentionCase(BFLOAT16, 3, 1, 128, 128, (1000, 90), window=700, bias="padding"),
    AttentionCase(F16, 2, 1, 256, 70, (600,), softcap=3.0),
    AttentionCase(BFLOAT16, 6, 2, 128, 300, (0, 333), window=200, softcap=3.0, sink=True),
    AttentionCase(F16, 48, 8, 64, 385, (0,), causal=False),
    AttentionCase(F16, 2, 1, 192, 130, (200,)),
    AttentionCase(F16, 4, 1, 128, 65, (0, 190), bias="padding", route="flash_prefill"),
    AttentionCase(F16, 8, 2, 256, 1, (2500,), rotary=64),
    AttentionCase(F32, 3, 1, 200, 1, (5, 400), sink=True),
    AttentionCase(F16, 9, 3, 64, 8, (0, 124, 1021), rotary=64, sink=True),
    AttentionCase(BFLOAT16, 8, 1, 128, 7, (250, 3000), rotary=64, window=130, bias="padding", packed=True),
    AttentionCase(F16, 3, 3, 256, 3, (127, 600), softcap=3.0, bias="general"),
    AttentionCase(F32, 5, 1, 72, 8, (29, 300), rotary=48, interleaved=True, window=3),
    AttentionCase(F16, 4, 2, 8, 2, (0, 1023)),
]


@dataclass(frozen=True)
class MatmulCase:
    """`layer` is a whole MLP, so that the norm, the gate, the bias and the residual get fused."""

    dtype: type
    m: int
    k: int
    n: int
    layer: bool = False
    route: str | None = None

    def __str__(self):
        return f"{np.dtype(self.dtype).name}-{self.m}x{self.k}x{self.n}{'-layer' * self.layer}-{self.route}"

    def build(self):
        random, g = np.random.default_rng(self.k), Graph()

        def normal(*shape, scale=1.0):
            array = (scale * random.standard_normal(shape)).astype(self.dtype)
            return array, array.astype(np.float64)

        x, exact = normal(1, self.m, self.k)
        g.like("x", x)
        (up, u), (gate, w) = (normal(self.k, self.n, scale=self.k**-0.5) for _ in range(2))
        if not self.layer:
            result = g.MatMul("x", up)
            g.nodes[-1].metadata_props.add(key=ROUTE_KEY, value=json.dumps({"version": 1, "pinned": self.route}))
            return g.model(result), {"x": x}, [exact @ u]
        (down, d), (gain, c), (bias, b) = normal(self.n, self.k, scale=self.n**-0.5), normal(self.k), normal(self.k)
        normed = g.SimplifiedLayerNormalization("x", gain, epsilon=1e-5)
        gated = g.MatMul(normed, gate)
        result = g.Add("x", g.Add(g.MatMul(g.Mul(g.Mul(gated, g.Sigmoid(gated)), g.MatMul(normed, up)), down), bias))
        y = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-5) * c
        return g.model(result), {"x": x}, [exact + (y @ w / (1 + np.exp(-y @ w)) * (y @ u)) @ d + b]


@dataclass(frozen=True)
class QuantizedCase:
    """One MatMulNBits, or with `layer` a norm, a gated MLP of three of them, and a residual sum."""

    dtype: type
    m: int
    k: int
    n: int
    bits: int
    block: int
    zero_points: bool
    layer: bool = False
    route: str | None = None

    def __str__(self):
        form = f"int{self.bits}-{self.block}{'z' * self.zero_points}"
        return f"{np.dtype(self.dtype).name}-{form}-{self.m}x{self.k}x{self.n}{'-layer' * self.layer}-{self.route}"

    def weight(self, random, k, n):
        """The inputs of the node, and the weight that they stand for, as `[k, n]` in float64."""
        blocks, middle = -(-k // self.block), 1 << self.bits - 1

        def pack(levels):
            fields = 8 // self.bits
            padded = np.pad(levels, ((0, 0), (0, -levels.shape[1] % fields))).reshape(n, -1, fields)
            return (padded << self.bits * np.arange(fields)).sum(-1).astype(np.uint8)

        levels = random.integers(0, 2 * middle, (n, blocks * self.block))
        zeros = random.integers(0, 2 * middle, (n, blocks)) if self.zero_points else np.full((n, blocks), middle)
        scales = (random.standard_normal((n, blocks)) * k**-0.5 / middle).astype(self.dtype)
        exact = (levels - zeros.repeat(self.block, 1)) * scales.astype(np.float64).repeat(self.block, 1)
        inputs = (pack(levels).reshape(n, blocks, -1), scales, pack(zeros) if self.zero_points else None)
        return inputs, exact[:, :k].T

    def build(self):
        random, g = np.random.default_rng(self.k), Graph()

        def product(source, k, n):
            inputs, exact = self.weight(random, k, n)
            sizes = {"K": k, "N": n, "bits": self.bits, "block_size": self.block}
            result = g.MatMulNBits(source, *inputs, domain="com.microsoft", **sizes)
            g.nodes[-1].metadata_props.add(key=ROUTE_KEY, value=json.dumps({"version": 1, "pinned": self.route}))
            return result, exact

        x = random.standard_normal((self.m, self.k)).astype(self.dtype)
        exact = x.astype(np.float64)
        g.like("x", x)
        if not self.layer:
            result, weight = product("x", self.k, self.n)
            return g.model(result), {"x": x}, [exact @ weight]
        gain = random.standard_normal(self.k).astype(self.dtype)
        normed = g.SimplifiedLayerNormalization("x", gain, epsilon=1e-5)
        (gate, w), (up, u) = (product(normed, self.k, self.n) for _ in range(2))
        down, d = product(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), self.n, self.k)
        y = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-5) * gain.astype(np.float64)
        return g.model(g.Add("x", down)), {"x": x}, [exact + (y @ w / (1 + np.exp(-y @ w)) * (y @ u)) @ d]


@dataclass(frozen=True)
class NormCase:
    """The norm of a sum, which is also an output. With `before="reversed"` the norm reads its rows backwards."""

    dtype: type
    rows: int
    width: int
    centred: bool = False
    before: str = "sum"

    def __str__(self):
        return f"{np.dtype(self.dtype).name}-norm-{self.rows}x{self.width}{'-centred' * self.centred}-{self.before}"

    def build(self):
        random, g = np.random.default_rng(self.width), Graph()
        x, y = (3 + random.standard_normal((2, self.rows, self.width))).astype(self.dtype)
        gain, bias = random.standard_normal((2, self.width)).astype(self.dtype)
        total, exact = g.Add(g.like("x", x), g.like("y", y)), (x + y).astype(np.float64)
        source, rows = total, exact
        if self.before == "reversed":
            source, rows = g.Slice(total, [-1], [-(2**31)], [0], [-1]), exact[::-1]
        rows = rows - rows.mean(-1, keepdims=True) * self.centred
        wanted = rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 0.1) * gain + bias * self.centred
        norm = g.LayerNormalization if self.centred else g.SimplifiedLayerNormalization
        return (
            g.model(norm(source, gain, *[bias] * self.centred, epsilon=0.1), total),
            {"x": x, "y": y},
            [wanted, exact],
        )


NORMS = [
    NormCase(F16, 37, 256),
    NormCase(F32, 5, 264, centred=True),
    NormCase(BFLOAT16, 131, 1000, before="reversed"),
    NormCase(F16, 3, 8192, centred=True),
    NormCase(F32, 2, 8200),
    NormCase(F16, 35, 768, centred=True),
]
MATMULS = [
    MatmulCase(F16, 1, 576, 961),
    MatmulCase(F16, 3, 2048, 4099),
    MatmulCase(BFLOAT16, 8, 8200, 67),
    MatmulCase(F32, 1, 4104, 33),
    MatmulCase(F32, 2, 37, 5),
    MatmulCase(F16, 65, 72, 130),
    MatmulCase(F32, 129, 37, 63),
    MatmulCase(F16, 1, 576, 1536, layer=True),
    MatmulCase(BFLOAT16, 5, 1544, 264, layer=True),
    MatmulCase(F32, 1, 264, 72, layer=True),
    MatmulCase(BFLOAT16, 70, 72, 100, layer=True),
    MatmulCase(F16, 16, 520, 1030, layer=True),
    MatmulCase(F32, 17, 1100, 70, layer=True),
    MatmulCase(F16, 300, 36, 16_500, route="tiled"),
    MatmulCase(F16, 33, 1001, 70, route="split_k"),
    MatmulCase(F16, 1, 1032, 2101, layer=True),
    MatmulCase(BFLOAT16, 1, 17_000, 259),
    MatmulCase(F16, 300, 584, 2104, layer=True),
    MatmulCase(BFLOAT16, 2350, 72, 4104),
    MatmulCase(F16, 40, 8, 4096, route="hopper_tiled"),
    MatmulCase(F16, 40, 8, 4096),
    MatmulCase(F16, 17, 2056, 136),
    MatmulCase(BFLOAT16, 100, 1096, 3000),
    MatmulCase(F16, 255, 4104, 264),
    MatmulCase(F16, 31, 584, 2104, layer=True),
    MatmulCase(BFLOAT16, 130, 1544, 9000, layer=True),
    MatmulCase(F16, 17, 1096, 8, route="hopper_tiled"),
    MatmulCase(BFLOAT16, 129, 64, 2052, layer=True),
    MatmulCase(F16, 90, 520, 264, layer=True),
    QuantizedCase(F16, 9, 4160, 131, 4, 64, True),
    QuantizedCase(BFLOAT16, 2, 256, 40, 4, 128, False),
    QuantizedCase(F16, 3, 272, 35, 8, 16, True),
    QuantizedCase(F32, 1, 1056, 67, 4, 32, True),
    QuantizedCase(F16, 33, 96, 48, 4, 32, False),
    QuantizedCase(F16, 1, 96, 33, 4, 32, False),
    QuantizedCase(F32, 3, 100, 7, 4, 16, True),
    QuantizedCase(F32, 70, 160, 65, 8, 32, True),
    QuantizedCase(F32, 150, 800, 133, 4, 32, True),
    MatmulCase(F32, 13, 776, 67),
    MatmulCase(F16, 1, 4104, 1027),
]
