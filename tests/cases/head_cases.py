"""Decode steps with norms and gates around a head, some of which its kernel can take over."""

import numpy as np

from tests.support import Graph

MS, BATCH, HEADS, SIZE, PAST = {"domain": "com.microsoft"}, 2, 6, 48, 70


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def attention(twist):
    """Rotary attention with a norm before it and a gate after it."""
    g, feeds = Graph(), {"q": normal(0, BATCH, 1, HEADS * SIZE), "gate": normal(1, BATCH, 1, HEADS * SIZE)}
    feeds |= {name: normal(seed, BATCH, 1, 2 * SIZE) for seed, name in enumerate("kv", 2)}
    feeds |= {name: normal(seed, BATCH, 2, PAST, SIZE) for seed, name in enumerate(("keys", "values"), 4)}
    for name, array in feeds.items():
        g.like(name, array, 0)

    def normed(name):
        width = {"over two heads": 2 * SIZE, "over half a head": SIZE // 2}.get(twist, SIZE)
        rows, norm = g.Reshape(name, [BATCH, -1, width]), "LayerNormalization"
        norm = getattr(g, norm if twist == "centred" else f"Simplified{norm}")
        rows = g.Transpose(g.Reshape(name, [BATCH, width, -1]), perm=[0, 2, 1]) if twist == "strided" else rows
        rows = norm(rows, 1 + normal(9, width), epsilon=0.1)
        return g.Reshape(g.Transpose(rows, perm=[0, 2, 1]) if twist == "strided" else rows, [BATCH, 1, -1])

    query, tables = normed("q"), [function(normal(7, PAST + 1, 16)) for function in (np.cos, np.sin)]
    lengths = np.int32([PAST] * BATCH), np.int32(PAST + 1)
    options = {"num_heads": HEADS, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    mixed, keys, _ = g.GroupQueryAttention(
        query, normed("k"), "v", "keys", "values", *lengths, *tables, **options, **MS
    )
    mixed = g.Gather(mixed, [1, 0]) if twist == "gate of other rows" else mixed
    return g.model(g.Mul(mixed, g.Sigmoid("gate")), keys, *[query] * (twist == "also an output")), feeds


def recurrence(twist):
    g, feeds = Graph(), {name: normal(seed, BATCH, 1, HEADS, SIZE) for seed, name in enumerate("qkv")}
    feeds |= {"decay": -np.abs(normal(4, BATCH, 1, HEADS)), "state": normal(5, BATCH, HEADS, SIZE, SIZE)}
    for name, array in feeds.items():
        g.like(name, array, 0)

    def unit(name):
        x = g.Tanh(name)
        if twist == "LpNormalization":
            return g.LpNormalization(x)
        reduce = g.ReduceMax if twist == "greatest" else g.ReduceSum
        size = g.Sqrt(g.Add(reduce(g.Mul(x, x), [2 if twist == "over heads" else 3]), 0.1))
        return g.Div(x, g.Gather(size, [1, 0]) if twist == "of other requests" else size)

    inputs = unit("q"), unit("k"), "v", None, "decay", g.Sigmoid("decay"), "state"
    mixed, state = g.GatedDeltaNet(*inputs, outputs=2, **MS)
    if twist.startswith("then"):
        width = {"then over two heads": 2 * SIZE, "then over half a head": SIZE // 2}.get(twist, SIZE)
        rows = g.Transpose(g.Reshape(mixed, [BATCH, SIZE, -1]), perm=[0, 2, 1]) if twist == "then strided" else mixed
        norm = g.LayerNormalization if twist == "then centred" else g.SimplifiedLayerNormalization
        normed = norm(g.Reshape(rows, [BATCH, -1, width]), 1 + normal(9, width), epsilon=0.1)
        mixed = g.Mul(g.Reshape(normed, [BATCH, 1, HEADS, SIZE]), g.Sigmoid("v"))
    return g.model(mixed, state), feeds


TAKEN = [(attention, ""), (recurrence, ""), (recurrence, "LpNormalization"), (recurrence, "then a norm")]
LEFT = [
    *((attention, twist) for twist in ("over two heads", "over half a head", "centred", "strided")),
    *((attention, twist) for twist in ("also an output", "gate of other rows")),
    *((recurrence, twist) for twist in ("greatest", "over heads", "of other requests")),
    *((recurrence, f"then {twist}") for twist in ("over two heads", "over half a head", "centred", "strided")),
]
TWISTS = [*TAKEN, *LEFT]
