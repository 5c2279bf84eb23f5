"""Mixtures of experts as exporters write them. Each takes the tokens as `[n, WIDTH]`, and gives them back so."""

import numpy as np
import onnx
from onnx import helper

from tests.support import Graph

WIDTH = 16
EXPERTS = 3
PICKS = 2
END = 2**62
FLOAT = onnx.TensorProto.FLOAT
INT32 = onnx.TensorProto.INT32
INT64 = onnx.TensorProto.INT64
MICROSOFT = {"domain": "com.microsoft"}


def same(g, x, *_):
    return x


def route(net, g, x):
    """The weights and the numbers of each token's experts."""
    return g.TopK(g.Softmax(g.MatMul(x, net.normal(WIDTH, EXPERTS)), axis=-1), [PICKS], outputs=2)


def zeros(g, like):
    return g.ConstantOfShape(g.Shape(like))


def expert(net, g, rows):
    return g.Tanh(g.MatMul(rows, net.normal(WIDTH, WIDTH)))


def looped(net, g, x, *, scatter="ScatterND", listed=same, computed=same, target=same):
    """`torch.where` and `index_add_` for each expert. The hooks edit the list, the results, and where those go."""
    weights, picks = route(net, g, x)
    chosen = g.Transpose(g.OneHot(picks, EXPERTS, [0, 1]), perm=[2, 1, 0])
    total = zeros(g, x)
    for number in range(EXPERTS):
        found = listed(g, g.NonZero(g.Gather(chosen, number)))
        pick, token = (g.Gather(found, axis) for axis in range(2))
        rows = computed(g, expert(net, g, g.Gather(x, token)), token)
        where = g.Unsqueeze(target(g, token, pick, x), [1])
        if scatter == "ScatterND":
            weight = g.GatherND(weights, g.Concat(g.Unsqueeze(token, [1]), g.Unsqueeze(pick, [1]), axis=1))
            total = g.ScatterND(total, where, g.Mul(rows, g.Unsqueeze(weight, [1])), reduction="add")
        else:
            rows = g.Mul(rows, g.Gather(g.Reshape(weights, [-1, 1]), g.Add(pick, g.Mul(token, PICKS))))
            total = g.Add(total, g.ScatterElements(zeros(g, x), g.Expand(where, g.Shape(rows)), rows))
    return total


def assigned(net, g, x, *, how):
    """`y[picks == e] = expert(x[picks == e])`, row by row, or element by element as either exporter has it."""
    picks = g.ArgMax(g.MatMul(x, net.normal(WIDTH, EXPERTS)), axis=1, keepdims=0)
    total = zeros(g, x)
    for number in range(EXPERTS):
        mask = g.Equal(picks, number)
        rows = expert(net, g, g.GatherND(x, g.Transpose(g.NonZero(mask))))
        places = g.Transpose(g.NonZero(g.Expand(g.Unsqueeze(mask, [1]), g.Shape(x))))
        if how == "TorchScript":
            total = g.ScatterND(total, places, g.Slice(g.Reshape(rows, [-1]), [0], g.Shape(places, end=1), [0]))
        elif how == "dynamo":
            shape = g.Concat(g.ReduceSum(g.Cast(mask, to=INT64)), [WIDTH], axis=0)
            total = g.ScatterND(total, places, g.Reshape(g.Expand(rows, shape), [-1]))
        else:
            total = g.ScatterND(total, g.Transpose(g.NonZero(mask)), rows)
    return total


def sort(g, keys):
    return g.TopK(keys, g.Shape(keys), largest=0, outputs=2)


def gathered(net, g, rows, numbers):
    """Each row meets a copy of its expert's weights."""
    return g.Squeeze(g.MatMul(g.Unsqueeze(rows, [1]), g.Gather(net.normal(EXPERTS, WIDTH, WIDTH), numbers)), [1])


def grouped(net, g, rows, numbers, *, cut="Range", order=range(EXPERTS), bins=same):
    """One matmul for each run of the sorted rows, as transformers translates `grouped_mm`."""
    scaled = g.Cast(g.Div(g.Cast(numbers, to=FLOAT), (EXPERTS - 1) / EXPERTS), to=INT64)
    ones = g.Expand(1.0, g.Shape(numbers))
    counts = g.ScatterElements(
        np.zeros(EXPERTS, np.float32), bins(g, g.Clip(scaled, 0, EXPERTS - 1)), ones, reduction="add"
    )
    ends = g.Split(g.CumSum(g.Cast(counts, to=INT64), 0), num_outputs=EXPERTS, outputs=EXPERTS)
    parts = []
    for start, end in zip([[0], *ends], ends, strict=False):
        if cut == "Range":
            run = g.Gather(rows, g.Range(g.Squeeze(start, [0]), g.Squeeze(end, [0]), 1))
        else:
            run = g.Slice(rows, start, end, [0])
        parts.append(expert(net, g, run))
    return g.Concat(*(parts[number] for number in order), axis=0)


def by_scatter(g, rows, order):
    return g.ScatterND(g.CastLike(zeros(g, rows), rows), g.Unsqueeze(order, [1]), rows)


def by_argsort(g, rows, order):
    return g.Gather(rows, sort(g, order)[1])


def positions(g, like):
    return g.Range(0, g.Squeeze(g.Shape(like, end=1), [0]), 1)


def by_inverse(g, rows, order):
    return g.Gather(rows, g.ScatterElements(g.Expand(0, g.Shape(order)), order, positions(g, order)))


def by_sorting(net, g, x, *, experts=gathered, unsort=by_scatter, computed=same, **how):
    weights, picks = route(net, g, x)
    numbers, order = sort(g, g.Reshape(picks, [-1]))
    rows = computed(g, experts(net, g, g.Gather(x, g.Div(order, PICKS)), numbers, **how))
    if unsort is None:
        rows = g.Mul(rows, g.Gather(g.Reshape(weights, [-1, 1]), order))
        return g.ScatterND(zeros(g, x), g.Unsqueeze(g.Div(order, PICKS), [1]), rows, reduction="add")
    rows = g.Reshape(unsort(g, rows, order), [-1, PICKS, WIDTH])
    return g.ReduceSum(g.Mul(rows, g.Unsqueeze(weights, [2])), [1], keepdims=0)


def by_gathering(net, g, x):
    weights, picks = route(net, g, x)
    return g.Einsum(x, g.Gather(net.normal(EXPERTS, WIDTH, WIDTH), picks), weights, equation="nh,nkhi,nk->ni")


def all_then_masked(net, g, x):
    weights, picks = route(net, g, x)
    gates = g.ScatterElements(zeros(g, g.Slice(x, [0], [EXPERTS], [1])), picks, weights, axis=1)
    rows = g.Einsum(x, net.normal(EXPERTS, WIDTH, WIDTH), equation="...h,ehi->...ei")
    return g.Einsum(rows, gates, equation="...ei,...e")


class Body(Graph):
    """Its names differ from those of the graph around it."""

    def __init__(self, outer):
        super().__init__()
        self.prefix = f"body{len(outer.nodes)}."

    def graph(self, inputs, outputs):
        own = {each.name for each in self.weights} | {name for node in self.nodes for name in node.output}

        def renamed(name):
            return self.prefix + name if name in own else name.removeprefix("outer.")

        for node in self.nodes:
            node.name = self.prefix + node.name
            node.input[:] = map(renamed, node.input)
            node.output[:] = map(renamed, node.output)
        for weight in self.weights:
            weight.name = renamed(weight.name)
        typed = [helper.make_tensor_value_info(*each) for each in inputs]
        results = [helper.make_tensor_value_info(renamed(name), dtype, None) for name, dtype in outputs]
        return helper.make_graph(self.nodes, self.prefix, typed, results, self.weights)


def in_a_loop(net, g, x, *, computed=same):
    """An ONNX Loop over the experts."""
    weights, picks = route(net, g, x)
    body = Body(g)
    found = body.NonZero(body.Equal(f"outer.{picks}", "number"))
    token = body.Gather(found, 0)
    rows = body.MatMul(body.Gather(f"outer.{x}", token), body.Gather(net.normal(EXPERTS, WIDTH, WIDTH), "number"))
    rows = body.Mul(computed(body, rows), body.Unsqueeze(body.GatherND(f"outer.{weights}", body.Transpose(found)), [1]))
    total = body.ScatterND("total", body.Unsqueeze(token, [1]), rows, reduction="add")
    inputs = [("number", INT64, []), ("go", onnx.TensorProto.BOOL, []), ("total", FLOAT, None)]
    outputs = [(body.Identity("go"), onnx.TensorProto.BOOL), (total, FLOAT)]
    return g.Loop(EXPERTS, True, zeros(g, x), body=body.graph(inputs, outputs))


def in_a_scan(net, g, x):
    """A Scan over the experts' weights, each of which meets all tokens."""
    body = Body(g)
    rows = body.MatMul(f"outer.{x}", "matrix")
    graph = body.graph(
        [("total", FLOAT, None), ("matrix", FLOAT, None)], [(body.Add("total", rows), FLOAT), (body.Tanh(rows), FLOAT)]
    )
    total, each = g.Scan(zeros(g, x), net.normal(EXPERTS, WIDTH, WIDTH), body=graph, num_scan_inputs=1, outputs=2)
    return g.Add(total, g.ReduceMax(each, [0], keepdims=0))


def recurrence(g, x):
    """A Scan over the tokens of `[batch, sequence, WIDTH]`."""
    body = Body(g)
    state = body.Add(body.Mul("state", 0.5), "row")
    graph = body.graph([("state", FLOAT, None), ("row", FLOAT, None)], [(state, FLOAT), (body.Tanh(state), FLOAT)])
    axes = {"scan_input_axes": [1], "scan_output_axes": [1]}
    return g.Scan(zeros(g, g.Gather(x, 0, axis=1)), x, body=graph, num_scan_inputs=1, outputs=2, **axes)[1]


def microsoft_moe(net, g, x):
    scores = g.MatMul(x, net.normal(WIDTH, EXPERTS))
    up, down = (net.normal(EXPERTS, WIDTH, WIDTH) for _ in range(2))
    return g.MoE(x, scores, up, None, down, k=PICKS, activation_type="relu", **MICROSOFT)


def microsoft_qmoe(net, g, x):
    """With the router's weights as an input of their own."""
    scores = g.MatMul(x, net.normal(WIDTH, EXPERTS))
    layers = []
    for rows in (2 * WIDTH, WIDTH):
        codes = net.random.integers(0, 256, (EXPERTS, rows, WIDTH), np.uint8)
        layers += [codes, np.full((EXPERTS, rows), 0.004, np.float32), None]
    attributes = {"activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": 8, "weights_prepacked": 0}
    return g.QMoE(x, scores, *layers, *[None] * 6, g.Sigmoid(scores), k=PICKS, **attributes, **MICROSOFT)
