"""Small graphs for the generated kernels. Each takes a graph with inputs x[5, 7, 33], y[7, 1] and i[5, 7]."""

import numpy as np

from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS
from tests.support import Graph

MS = {"domain": "com.microsoft"}
_random = np.random.default_rng(0)
FEEDS = {
    "x": 3 * _random.standard_normal((5, 7, 33), np.float32),
    "y": _random.standard_normal((7, 1), np.float32),
    "i": _random.integers(-6, 7, (5, 7)),
}
GAIN = _random.standard_normal(33, np.float32)
TABLE = _random.standard_normal((40, 8), np.float32)


def _row(name):
    entry = ELEMENTWISE[name]
    op_type, attributes = {"Fmod": ("Mod", {"fmod": 1}), "GeluTanh": ("Gelu", {"approximate": "tanh"})}.get(
        name, (name, {})
    )
    operands = len({slot for text in entry.source.values() for slot in "012" if f"{{{slot}}}" in text}) - len(
        entry.attributes
    )

    def build(g):
        positive = g.Add(g.Abs("x"), 0.1)
        kinds = {
            "f": (positive if name in ("Log", "Sqrt", "Pow") else "x", "y"),
            "i": ("i", np.array([3, -2, 5, 1, -4, 2, 6])),
            "b": (g.Less("x", 0.0), g.Less("y", 0.0)),
        }
        if name == "Where":
            return [g.Where(g.Less("x", 0.0), "x", "y"), g.Where(g.Less("i", 0), "i", 9)]
        served = [kind for kind in "fib" if entry.snippet(kind) and (name, kind) != ("Relu", "i")]
        return [getattr(g, op_type)(*kinds[kind][:operands], **attributes) for kind in served]

    return build


def _reduction(name):
    def build(g):
        wide = g.Reshape(g.Tanh("x") if name != "ReduceProd" else g.Add(g.Mul("x", 0.01), 1.0), [-1, 231])
        return [getattr(g, name)(wide, [1]), getattr(g, name)("x", [0, 1], keepdims=0)]

    return build


def _special(g):
    x = g.Gather(np.array([np.nan, np.inf, -np.inf, 1, 0, -3e38, 3e38], np.float32), "i")
    return [g.IsNaN(x), g.IsInf(x, detect_negative=0), g.Pow(g.Round("x"), g.Abs(g.Round("y")))]


def _rotary(g):
    x, positions = g.Slice("x", [0], [32], [2]), g.Abs("i")
    return [
        g.RotaryEmbedding(x, TABLE, TABLE[::-1], positions, num_heads=2),
        g.RotaryEmbedding(x, TABLE, TABLE[::-1], positions, num_heads=1, interleaved=1, rotary_embedding_dim=16),
        g.RotaryEmbedding(x, positions, TABLE, TABLE[::-1], num_heads=2, **MS),
    ]


def _long_rows(g):
    wide = g.Reshape(g.Tile("x", [1, 1, 4]), [1, -1])
    tied = g.Reshape(g.Round("x"), [5, -1])
    return [
        *g.TopK(wide, [77], outputs=2),
        *g.TopK(wide, [4000], outputs=2, largest=0),
        *g.TopK(tied, [231], outputs=2),
        *g.TopK(g.Transpose(g.Cast(tied, to=7)), [100], outputs=2, axis=0, largest=0),
        g.ArgMax(tied, axis=1, select_last_index=1),
    ]


def _floor_division(g):
    """As PyTorch exports it."""
    length = g.Neg(g.Gather(g.Shape("x"), 1))
    inexact = g.And(g.Not(g.Equal(g.Sign(length), 1)), g.Cast(g.Mod(length, 4), to=9))
    blocks = g.Neg(g.Sub(g.Div(length, 4), g.Cast(inexact, to=7)))
    return [g.Mul(g.Range(0, blocks, 1), g.Gather(g.Gather("i", 0), 0)), inexact]


def _searches(g):
    """Counts in tables that are sorted, with equal entries, and in some that are not."""
    steps = g.Reshape(g.Cast("x", to=7), [-1, 231, 1])
    numbers = g.Mul(g.Reshape(steps, [-1, 1, 231]), 31)
    ascending = g.CumSum(g.Abs(steps), 1)
    below = (g.LessOrEqual(ascending, numbers), g.Greater(numbers, ascending), g.Less(steps, g.Div(numbers, 40)))
    return [g.ReduceSum(g.Cast(each, to=7), [1]) for each in below]


CASES = {
    "searches": _searches,
    **{name: _row(name) for name in ELEMENTWISE if name != "Saturate"},  # only quantizing ops use that row
    **{name: _reduction(name) for name in REDUCTIONS},
    "special values": _special,
    "large angles": lambda g: [g.Sin(g.Mul("x", 5000.0)), g.Cos(g.Mul("x", 5000.0))],
    "casts": lambda g: [
        g.Cast("x", to=7),
        g.Cast("i", to=9),
        g.Cast("x", to=10),
        g.Cast("i", to=6),
        g.CastLike("i", "x"),
    ],
    "views": lambda g: [
        g.Reshape(g.Transpose("x", perm=[2, 0, 1]), [3, -1, 7]),
        g.Slice("x", [-1, 2], [-9, 100], [1, 2], [-2, 3]),
        g.Tile(g.Expand("y", [2, 7, 3]), [1, 2, 2]),
        *g.Split(g.Flatten("x", axis=2), outputs=4, num_outputs=4, axis=0),
    ],
    "concat": lambda g: [
        g.Concat("x", g.Neg("x"), axis=1),
        g.Concat(*[g.Mul("y", float(n)) for n in range(9)], axis=1),
    ],
    "gathers": lambda g: [
        g.Gather("x", "i", axis=2),
        g.GatherElements("x", g.Unsqueeze("i", [2]), axis=2),
        g.GatherND("x", g.Unsqueeze("i", [2]), batch_dims=1),
    ],
    "scatters": lambda g: [
        g.ScatterElements("x", g.Unsqueeze("i", [2]), g.Expand("y", [5, 7, 1]), axis=2),
        g.ScatterND("x", np.array([[4, 1], [0, -1]]), g.Neg(g.Slice(g.Gather("x", 0), [0], [2]))),
    ],
    "many short rows": lambda g: [
        result
        for rows in [g.Tile(g.Mul(g.Reshape("x", [35, 1, 33]), np.tile(GAIN, 2)[:63, None]), [1, 1, 5])]
        for result in (g.ReduceSum(rows, [2]), g.ReduceMax(rows, [2]), g.LayerNormalization(rows, np.tile(GAIN, 5)))
    ],
    "scatters to slices": lambda g: [
        *(
            g.ScatterND("x", np.array(rows)[:, None], g.Neg(g.Slice("x", [0], [len(rows)])))
            for rows in ([1, 3], [4], [0, 1, 2], [0, 1, 3], [3, 1], [-2, -1])
        ),
        *(
            g.ScatterElements("x", g.Expand(place, shape), g.Expand(g.Gather("y", 2), shape), axis=1)
            for place, shape in ((3, [5, 1, 33]), (-1, [5, 1, 33]), (3, [4, 1, 33]))
        ),
    ],
    "pad and trilu": lambda g: [
        g.Pad("x", [0, 2, -3, 1, 0, 4], 1.5),
        g.Pad("x", [1, 2], None, [1], mode="edge"),
        g.Trilu("x", 2),
        g.Trilu("x", upper=0),
    ],
    "shapes": lambda g: [
        g.Range(1, g.Size("i"), 3),
        g.ConstantOfShape(g.Shape("i")),
        g.Mul("x", g.Sqrt(g.Cast(g.Gather(g.Shape("x"), 1), to=1))),
        g.Shape("x"),
    ],
    "empty": lambda g: [g.Relu(g.Slice("x", [0], [0], [1])), g.ReduceSum(g.Slice("x", [0], [0], [1]), [1])],
    "softmax": lambda g: [g.Softmax("x"), g.LogSoftmax("x", axis=1), g.Softmax(g.Reshape("x", [1, -1]))],
    "norms": lambda g: [
        g.LayerNormalization("x", GAIN, GAIN[::-1]),
        g.RMSNormalization("x", GAIN),
        *g.SkipSimplifiedLayerNormalization("x", g.Tanh("x"), GAIN, outputs=4, **MS)[::3],
        g.SkipLayerNormalization("x", g.Tanh("x"), GAIN, GAIN[::-1], GAIN, **MS),
    ],
    "running sums": lambda g: [g.CumSum("x", 1), g.CumSum("i", -1, exclusive=1, reverse=1)],
    "top k": lambda g: [
        *g.TopK(g.Round("x"), [5], outputs=2),
        *g.TopK("i", [3], outputs=2, axis=0, largest=0),
        g.ArgMax(g.Round("x"), axis=2, keepdims=0),
        g.ArgMin("i", axis=1, select_last_index=1),
    ],
    "top k of long rows": _long_rows,
    "long running sums": lambda g: [
        g.CumSum(g.Reshape("x", [1, -1]), 1),
        g.CumSum(g.Reshape(g.Cast("x", to=7), [5, -1]), 1, exclusive=1, reverse=1),
    ],
    "scatters that reduce": lambda g: [
        g.ScatterElements("x", g.Expand(g.Unsqueeze("i", [2]), [5, 7, 33]), g.Tanh("x"), axis=1, reduction="add"),
        g.ScatterND(g.Gather("x", 0), g.Unsqueeze("i", [2]), "x", reduction="max"),
    ],
    "one hot": lambda g: [g.OneHot("i", 5, np.float32([-1, 2]), axis=1)],
    "floor division of a length": _floor_division,
    "products of activations": lambda g: [
        g.MatMul("x", g.Transpose("x", perm=[0, 2, 1])),
        g.MatMul(g.Squeeze("y", [1]), "x"),
        g.Gemm(g.Gather("x", 0), g.Gather("x", 1), GAIN, transA=1, alpha=0.5, beta=2.0),
    ],
    "activations": lambda g: [
        g.Clip("x", -1.0, 2.0),
        g.BiasGelu("x", GAIN, **MS),
        g.FastGelu("x", **MS),
        g.QuickGelu("x", **MS),
    ],
    "rotary": _rotary,
    "rotary in three streams": lambda g: [
        g.MRotaryEmbedding(
            g.Slice("x", [0], [32], [2]),
            g.Add(g.Abs("i"), [[[0]], [[9]], [[20]]]),
            TABLE,
            TABLE[::-1],
            num_heads=2,
            mrope_section=[4, 2, 2],
            mrope_layout=layout,
            **MS,
        )
        for layout in (0, 1)
    ],
    "convolutions": lambda g: [
        g.Conv("x", TABLE[:7, None, :4], GAIN[:7], group=7, pads=[3, 1], strides=[2], dilations=[2]),
        g.Conv("x", TABLE[:14, :3].reshape(2, 7, 3)),
        *g.CausalConvWithState(
            "x", TABLE[:7, None, :4], GAIN[:7], g.Slice("x", [5], [8], [2]), outputs=2, activation="silu", **MS
        ),
        *g.CausalConvWithState(g.Slice("x", [0], [2], [2]), TABLE[:7, None, :3], outputs=2, dilation=2, **MS),
    ],
    "gates": lambda g: [
        *g.LinearAttentionGate("x", GAIN, GAIN[::-1], g.Neg("x"), outputs=2, **MS),
        *(g.GatedRMSNorm("x", GAIN[:11], g.Tanh("x"), activation=name, **MS) for name in ("silu", "sigmoid")),
        *(g.LpNormalization(g.Mul("x", g.Relu("y")), p=p) for p in (1, 2)),
    ],
}


def build(name):
    g = Graph(opset=24)
    for key, array in FEEDS.items():
        g.like(key, array, dynamic=2 if key != "y" else 1)
    return g.model(*CASES[name](g))
