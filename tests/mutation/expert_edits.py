"""Random edits of small mixtures of experts. `python -m tests.mutation.expert_edits COUNT [FIRST]` judges that many.

The numeric check is turned off, so that the proof alone must tell a mutant from a mixture that the op computes.
"""

import random
import sys
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

import passes
from passes.check import Verdict
from passes.experts.check import ExpertChecker
from runtime.ops.accuracy import relative_error
from tests.mutation.judge import REJECTIONS
from tests.passes import expert_spellings as s
from tests.support import on_onnxruntime

_ALIKE = (
    ("Add", "Sub", "Mul", "Div", "Min", "Max"),
    ("Sigmoid", "Relu", "Exp", "Softmax", "Tanh", "Neg"),
    ("Equal", "Less", "GreaterOrEqual", "Greater"),
    ("ReduceSum", "ReduceMax", "ReduceMean"),
    ("Gather", "GatherElements"),
)
_ATTRIBUTES = {
    "TopK": [("largest", 0), ("largest", 1), ("axis", 0)],
    "CumSum": [("exclusive", 1), ("reverse", 1)],
    "Softmax": [("axis", 0)],
    "Gemm": [("alpha", 2.0), ("transB", 0)],
    "ScatterND": [("reduction", each) for each in ("none", "add", "max")],
    "ScatterElements": [("axis", 0), *(("reduction", each) for each in ("none", "add", "mul"))],
    "Transpose": [("perm", [0, 1])],
    **{name: [("axis", 0), ("axis", 1)] for name in ("Gather", "GatherElements", "OneHot", "Split", "Concat")},
}
_SIZES = ((1, 1), (1, 2), (1, 4), (2, 2), (3, 7), (2, 70))


def _block(draw):
    """Sizes are often equal, so that an edit which confuses two axes still runs."""
    activation, gated = draw.choice([(s.swiglu, True), (s.clamped, True), (s.reglu, True), (s.squared_relu, False)])
    form = draw.choice([*s.FORMS.values(), s.by_einsum, s.scaled_inputs])
    sizes = {"picks": draw.choice([1, 2, 2, 4]), "hidden": draw.choice([4, 4, 8]), "width": draw.choice([2, 4])}
    router = draw.choice(list(s.ROUTERS))
    return s.Block(form, router, activation, 4, biases=draw.random() < 0.5, gated=gated, **sizes)


def _change_constant(draw, graph, node):
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensor = tensors[draw.choice([name for name in node.input if name in tensors])]
    array = numpy_helper.to_array(tensor).copy()
    array.flat[draw.randrange(array.size)] += draw.choice([-2, -1, 1, 1, 2])
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _change_op(draw, graph, node):
    node.op_type = draw.choice([other for group in _ALIKE if node.op_type in group for other in group])


def _change_attribute(draw, graph, node):
    name, value = draw.choice(_ATTRIBUTES.get(node.op_type, []))
    kept = [each for each in node.attribute if each.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def _exchange_operands(draw, graph, node):
    slot = draw.randrange(len(node.input))
    node.input[slot - 1], node.input[slot] = node.input[slot], node.input[slot - 1]


def _rewire(draw, graph, node):
    """Read the result of another node of the same op, or what that node reads."""
    slot = draw.randrange(len(node.input))
    earlier = list(graph.node)[: list(graph.node).index(node)]
    maker = draw.choice([each for each in earlier if node.input[slot] in each.output])
    alike = [name for each in earlier if each.op_type == maker.op_type for name in each.output]
    node.input[slot] = draw.choice([*alike, *maker.input])


def _insert(draw, graph, node):
    """Put an op between a node and one of its inputs."""
    slot = draw.randrange(len(node.input))
    g = s.Body(s.Graph())
    g.prefix = f"edit{len(graph.node)}."
    x = f"outer.{node.input[slot]}"
    axis = draw.choice([0, 1, -1])
    number = g.CastLike(draw.choice([1, 2, -1, 3]), x)
    edits = [
        lambda: g.Gather(x, g.Range(g.Sub(g.Gather(g.Shape(x), axis), 1), -1, -1), axis=axis),
        lambda: g.Concat(g.Slice(x, [1], [s.END], [axis]), g.Slice(x, [0], [1], [axis]), axis=axis),
        lambda: g.Expand(g.Slice(x, [0], [1], [axis]), g.Shape(x)),
        lambda: g.Reshape(g.Transpose(x), g.Shape(x)),
        lambda: g.CastLike(g.Cast(x, to=draw.choice([onnx.TensorProto.FLOAT16, s.BOOL, s.INT64])), x),
        lambda: g.Min(x, g.CastLike(draw.choice([2, 30]), x)),
        partial(g.Slice, x, [0], [30], [axis]),
        partial(g.CumSum, x, axis),
        partial(g.Transpose, x),
        partial(g.Add, x, x),
        partial(g.Mul, x, x),
        *(partial(getattr(g, name), x, number) for name in ("Add", "Mul", "Div", "Max")),
    ]
    added = g.graph([], [(draw.choice(edits)(), 0)])
    node.input[slot] = added.output[0].name
    nodes = list(graph.node)
    place = nodes.index(node)
    graph.initializer.extend(added.initializer)
    del graph.node[:]
    graph.node.extend([*nodes[:place], *added.node, *nodes[place:]])


_EDITS = (_change_constant, _change_op, _change_attribute, _exchange_operands, _rewire, _insert, _insert)


def _results(model, block):
    """For each size that the model accepts and answers with finite numbers."""
    found = {}
    for size in _SIZES:
        try:
            (result,) = on_onnxruntime(model, block.feeds(*size))
        except REJECTIONS:
            continue
        if np.isfinite(result).all():
            found[size] = result
    return found


def mutant(seed):
    """A block, its edited model, and that model's results, which differ from the unedited one's."""
    draw = random.Random(seed)
    block = _block(draw)
    original = block.model()
    unedited = _results(original, block)
    while True:
        model = onnx.ModelProto.FromString(original.SerializeToString())
        graph = draw.choice([model.graph, *(each.g for n in model.graph.node for each in n.attribute if each.g.node)])
        op_type = draw.choice(sorted({node.op_type for node in graph.node}))
        try:
            draw.choice(_EDITS)(draw, graph, draw.choice([node for node in graph.node if node.op_type == op_type]))
        except IndexError:  # the node has nothing for this edit
            continue
        results = _results(model, block)
        if any(not np.array_equal(result, unedited.get(size)) for size, result in results.items()):
            return block, model, results


def judge(seed):
    """`fused`, `missed`, `ignored`, `refused` or `wrong`."""
    block, model, wanted = mutant(seed)
    fusion = passes.FuseExperts()
    try:
        with mock.patch.object(ExpertChecker, "compare", return_value=Verdict()):
            result = fusion(ir.from_proto(model))
    except ValueError:
        return "refused"
    if not result.modified:
        return "missed" if any(entry["pass"] == "experts" for entry in fusion.log) else "ignored"
    actual = _results(ir.to_proto(result.model), block)
    agrees = all(size in actual and relative_error(actual[size], each) < 1e-4 for size, each in wanted.items())
    return "fused" if agrees else "wrong"


if __name__ == "__main__":
    count, first, *_ = *map(int, sys.argv[1:]), 0
    verdicts = {seed: judge(seed) for seed in range(first, first + count)}
    wrong = [seed for seed, verdict in verdicts.items() if verdict == "wrong"]
    print(dict(Counter(verdicts.values())), "wrong:", wrong)
    sys.exit(bool(wrong))
