"""Mixtures of experts that the op can compute: routers, experts and the ways to combine them, in any mix."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import helper

from tests.passes import routing_spellings as routing
from tests.passes.routing_spellings import END, FLOAT, INT64, Body, same, sort
from tests.support import Graph

BOOL = onnx.TensorProto.BOOL


@dataclass
class Block:
    """One layer over `x[batch, sequence, hidden]`. Its first three fields are functions of this module."""

    form: object
    router: object
    activation: object
    experts: int = 6
    picks: int = 2
    hidden: int = 16
    width: int = 12
    dtype: type = np.float32
    biases: bool = False
    gated: bool = True
    tied: bool = False  # the router gives pairs of experts the same score
    opset: int = 18
    tokens: tuple = ("batch", "sequence")

    def __post_init__(self):
        self.g = Graph(self.opset)
        self.random = np.random.default_rng(0)
        self.type = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        self.outputs = []

    def normal(self, *shape):
        return (self.random.standard_normal(shape, np.float32) * shape[-1] ** -0.5).astype(self.dtype)

    def number(self, value):
        return np.array(value, self.dtype)

    def logits(self, x):
        weight = 2 * self.normal(self.experts, self.hidden)
        if self.tied:
            weight = np.sign(weight[np.arange(self.experts) % 2]) / 4
        return self.g.Gemm(x, weight.astype(self.dtype), transB=1)

    def zeros(self, x, columns, fill=0):
        g = self.g
        return g.Expand(self.number(fill), g.Concat(g.Shape(x, end=1), [columns], axis=0))

    def stacks(self):
        """Each layer's `[experts, inputs, outputs]` with its bias."""
        sizes = [(self.hidden, (1 + self.gated) * self.width), (self.width, self.hidden)]
        return [(self.normal(self.experts, *size), self.normal(self.experts, size[1])) for size in sizes]

    def expert(self, g, rows, layers, take):
        """`take` selects from a stack."""
        for number, (weight, bias) in enumerate(layers):
            rows = g.MatMul(rows, take(weight))
            rows = g.Add(rows, take(bias[:, None])) if self.biases else rows
            rows = rows if number else self.activation(self, g, rows)
        return rows

    def layer(self, hidden):
        g = self.g
        x = g.Reshape(hidden, [-1, self.hidden])
        weights, picks = self.router(self, g, x)
        return g.Reshape(self.form(self, g, x, weights, picks), g.Shape(hidden))

    def model(self, layers=1):
        hidden = self.g.input("x", self.dtype, [*self.tokens, self.hidden])
        for _ in range(layers):
            hidden = self.layer(hidden)
        return self.g.model(hidden, *self.outputs)

    def feeds(self, batch=3, sequence=11):
        """Multiples of 1/2, so that a tied router's sums are exact."""
        x = np.random.default_rng(sequence).standard_normal((batch, sequence, self.hidden)) * 2
        return {"x": (np.round(x * 2) / 2 if self.tied else x).astype(self.dtype)}


def top(b, g, scores, **attributes):
    return g.TopK(scores, [b.picks], outputs=2, **attributes)


def shares(g, weights):
    return g.Div(weights, g.ReduceSum(weights, [1]))


def softmax(b, g, x):
    return top(b, g, g.Softmax(b.logits(x)))


def normalised(b, g, x):
    weights, picks = top(b, g, g.Softmax(g.Cast(b.logits(x), to=FLOAT)))
    return g.Cast(shares(g, weights), to=b.type), picks


def softmax_of_top(b, g, x):
    bias = 0 * b.normal(b.experts) if b.tied else b.normal(b.experts)
    logits, picks = top(b, g, g.Add(b.logits(x), bias))
    return g.Softmax(logits), picks


def wide_logits(b, g, x):
    """Computed in float32 whatever the model's type, as DeepSeek does."""
    logits = g.MatMul(g.Cast(x, to=FLOAT), b.normal(b.hidden, b.experts).astype(np.float32))
    weights, picks = top(b, g, g.Softmax(logits))
    return g.Cast(weights, to=b.type), picks


def by_groups(b, g, x):
    """DeepSeek-V3's, with groups of two."""
    scores = g.Sigmoid(b.logits(x))
    biased = g.Reshape(g.Add(scores, b.normal(b.experts) * b.number(not b.tied)), [0, -1, 2])
    groups = g.TopK(g.ReduceSum(biased, [2], keepdims=0), [2], outputs=2)[1]
    kept = g.ScatterElements(b.zeros(x, b.experts // 2), groups, b.zeros(x, 2, 1), axis=1)
    biased = g.Where(g.Unsqueeze(g.Cast(kept, to=BOOL), [2]), biased, b.number(-np.inf))
    picks = top(b, g, g.Reshape(biased, [0, -1]))[1]
    return g.Mul(shares(g, g.GatherElements(scores, picks, axis=1)), b.number(2.5)), picks


def sigmoid(b, g, x, shift=0):
    logits, picks = top(b, g, b.logits(x))
    return g.Sigmoid(g.Add(logits, b.number(shift))), picks


def signed(b, g, x):
    """The logits themselves are the weights."""
    return top(b, g, g.Sub(b.logits(x), b.number(2)))


def smallest(b, g, x):
    return top(b, g, g.Softmax(b.logits(x)), largest=0)


def halves(g, rows):
    return g.Split(rows, axis=-1, num_outputs=2, outputs=2)


def silu(b, g, rows):
    return g.Mul(rows, g.Sigmoid(rows))


def swiglu(b, g, rows):
    gate, up = halves(g, rows)
    return g.Mul(silu(b, g, gate), up)


def clamped(b, g, rows, low=-1.5):
    """gpt-oss's, with a limit that the tests reach."""
    gate, up = (g.Slice(rows, [start], [END], [-1], [2]) for start in (0, 1))
    gate = g.Min(gate, b.number(1.5))
    up = g.Add(g.Clip(up, b.number(low), b.number(1.5)), b.number(1))
    return g.Mul(up, g.Mul(gate, g.Sigmoid(g.Mul(gate, b.number(1.702)))))


def reglu(b, g, rows):
    up, gate = halves(g, rows)
    return g.Mul(up, g.Relu(gate))


def relu(b, g, rows):
    return g.Relu(rows)


def squared_relu(b, g, rows):
    return g.Pow(g.Relu(rows), b.number(2))


def weighted_sum(b, g, rows, weights):
    rows = g.Reshape(rows, [-1, b.picks, b.hidden])
    return g.ReduceSum(g.Mul(rows, g.Unsqueeze(weights, [2])), [1], keepdims=0)


def gathered(b, g, x, weights, picks):
    rows = b.expert(g, g.Unsqueeze(x, [1, 2]), b.stacks(), lambda stack: g.Gather(stack, picks))
    return weighted_sum(b, g, rows, weights)


def by_einsum(b, g, x, weights, picks):
    (first, _), (second, _) = b.stacks()
    hidden = b.activation(b, g, g.Einsum(x, g.Gather(first, picks), equation="nh,nkhi->nki"))
    return g.Einsum(hidden, g.Gather(second, picks), weights, equation="nki,nkih,nk->nh")


def slot_by_slot(b, g, x, weights, picks):
    layers = b.stacks()
    parts = []
    for slot in range(b.picks):
        pick = g.Gather(picks, slot, axis=1)
        rows = b.expert(g, g.Unsqueeze(x, [1]), layers, lambda stack, pick=pick: g.Gather(stack, pick))
        parts.append(g.Mul(g.Squeeze(rows, [1]), g.Slice(weights, [slot], [slot + 1], [1])))
    return g.Sum(*parts)


def runs(b, g, rows, numbers, cut="Range", counted="histogram"):
    if counted == "histogram":
        ones = g.Expand(1, g.Shape(numbers))
        counts = g.ScatterElements(np.zeros(b.experts, np.int64), numbers, ones, reduction="add")
    elif counted == "comparison":
        marks = g.Equal(g.Unsqueeze(numbers, [1]), np.arange(b.experts))
        counts = g.ReduceSum(g.Cast(marks, to=INT64), [0], keepdims=0)
    else:
        counts = g.ReduceSum(g.OneHot(numbers, b.experts, [0, 1]), [0], keepdims=0)
    ends = g.Split(g.CumSum(counts, 0), num_outputs=b.experts, outputs=b.experts)
    layers = b.stacks()
    parts = []
    for number, (start, end) in enumerate(zip([[0], *ends], ends, strict=False)):
        if cut == "Range":
            run = g.Gather(rows, g.Range(g.Squeeze(start, [0]), g.Squeeze(end, [0]), 1))
        else:
            run = g.Slice(rows, start, end, [0])
        parts.append(b.expert(g, run, layers, lambda stack, number=number: stack[number]))
    return g.Concat(*parts, axis=0)


def grouped(b, g, x, weights, picks, unsort=routing.by_scatter, **how):
    numbers, order = sort(g, g.Reshape(picks, [-1]))
    tokens = g.Div(order, b.picks)
    rows = runs(b, g, g.Gather(x, tokens), numbers, **how)
    if unsort is not None:
        return weighted_sum(b, g, unsort(g, rows, order), weights)
    rows = g.Mul(rows, g.Gather(g.Reshape(weights, [-1, 1]), order))
    return g.ScatterND(b.zeros(x, b.hidden), g.Unsqueeze(tokens, [1]), rows, reduction="add")


def scattered(b, g, x, weights, picks):
    return g.ScatterElements(b.zeros(x, b.experts), picks, weights, axis=1)


def one_hot(b, g, x, weights, picks):
    marks = g.Cast(g.OneHot(picks, b.experts, [0, 1]), to=b.type)
    return g.ReduceSum(g.Mul(marks, g.Unsqueeze(weights, [2])), [1], keepdims=0)


def masked(b, g, x, weights, picks, gates=scattered):
    rows = b.expert(g, x, b.stacks(), lambda stack: stack)
    return g.ReduceSum(g.Mul(rows, g.Unsqueeze(g.Transpose(gates(b, g, x, weights, picks)), [2])), [0], keepdims=0)


def masked_one_by_one(b, g, x, weights, picks):
    """It starts from the token itself, as it might from a shared expert."""
    gates = scattered(b, g, x, weights, picks)
    layers = b.stacks()
    total = x
    for number in range(b.experts):
        rows = b.expert(g, x, layers, lambda stack, number=number: stack[number])
        total = g.Add(total, g.Mul(rows, g.Slice(gates, [number], [number + 1], [1])))
    return total


def scaled_inputs(b, g, x, weights, picks):
    """Llama 4's: all experts run, on the token times its gate."""
    gates = g.Unsqueeze(g.Transpose(scattered(b, g, x, weights, picks)), [2])
    return g.ReduceSum(b.expert(g, g.Mul(x, gates), b.stacks(), lambda stack: stack), [0], keepdims=0)


def _step(b, g, total, x, weights, picks, number, layers, take, listed=same, assigned=False):
    found = listed(g, g.NonZero(g.Equal(picks, number)))
    token = g.Gather(found, 0)
    rows = b.expert(g, g.Gather(x, token), layers, take)
    rows = g.Mul(rows, g.Unsqueeze(g.GatherND(weights, g.Transpose(found)), [1]))
    if assigned:
        return g.ScatterND(total, g.Unsqueeze(token, [1]), g.Add(g.Gather(total, token), rows))
    return g.ScatterND(total, g.Unsqueeze(token, [1]), rows, reduction="add")


def looped(b, g, x, weights, picks, numbers=None, layers_of=None, **how):
    total = b.zeros(x, b.hidden)
    layers = b.stacks()
    for number in numbers or range(b.experts):
        own = layers_of(b, number) if layers_of else layers
        total = _step(b, g, total, x, weights, picks, number, own, lambda stack, number=number: stack[number], **how)
    return total


def over_hits(b, g, x, weights, picks):
    """transformers' eager loop, traced on tokens that reached every expert."""
    counts = g.ReduceSum(g.OneHot(picks, b.experts + 1, [0, 1]), [0, 1], keepdims=0)
    hits = g.Split(g.Transpose(g.NonZero(g.Greater(counts, 0))), [1] * b.experts, outputs=b.experts)
    total = b.zeros(x, b.hidden)
    layers = b.stacks()
    for hit in hits:
        number = g.Squeeze(hit, [0, 1])
        total = _step(b, g, total, x, weights, picks, number, layers, lambda stack, n=number: g.Gather(stack, n))
    return total


def in_a_loop(b, g, x, weights, picks, steps=None):
    body = Body(g)
    outer = (f"outer.{name}" for name in (x, weights, picks))
    total = _step(b, body, "total", *outer, "number", b.stacks(), lambda stack: body.Gather(stack, "number"))
    inputs = [("number", INT64, []), ("go", BOOL, []), ("total", b.type, None)]
    graph = body.graph(inputs, [(body.Identity("go"), BOOL), (total, b.type)])
    return g.Loop(steps or b.experts, True, b.zeros(x, b.hidden), body=graph)


FORMS = {
    "gathered": gathered,
    "slot by slot": slot_by_slot,
    "ranges": grouped,
    "slices, sorted back": partial(grouped, cut="Slice", unsort=routing.by_argsort),
    "gathered by the inverse": partial(grouped, unsort=routing.by_inverse, counted="one-hot"),
    "added back": partial(grouped, unsort=None, counted="comparison"),
    "masked": masked,
    "masked by one-hot": partial(masked, gates=one_hot),
    "masked one by one": masked_one_by_one,
    "looped": looped,
    "assigned": partial(looped, assigned=True),
    "over the hits": over_hits,
    "a Loop": in_a_loop,
}
# With the form that each takes in front of the node.
ROUTERS = {
    softmax: "softmax",
    normalised: "softmax",
    softmax_of_top: "softmax",
    by_groups: "log-weights",
    sigmoid: "log-weights",
    smallest: "log-weights",
    signed: "a row for each pick",
}
