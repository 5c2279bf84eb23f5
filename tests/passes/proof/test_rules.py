"""The rules against onnxruntime: each real input lies in a case whose element contains the real value."""

import itertools
import math
import os
import random
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest

from passes.proof.cases import Impossible
from passes.proof.premises import Premises
from passes.proof.prover import Prover
from passes.proof.reals import Real
from runtime.graph import expr
from runtime.ops.shape_rules import analyse
from tests.support import Graph, on_onnxruntime

SEEDS = int(os.environ.get("PROOF_SEEDS", "60"))  # more for a run by hand
LOWEST = float(np.finfo(np.float32).min)
FLOATS = [0.0, 1.0, -1.0, 0.5, 3.0, -1e4, LOWEST, -math.inf, math.inf, math.nan]
FUNCTIONS = ["Neg", "Abs", "Relu", "Floor", "Exp", "Log", "Sigmoid", "Tanh"]
FLOAT = ir.DataType.FLOAT
HALF = ir.DataType.FLOAT16
INT8 = ir.DataType.INT8
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64
BOOL = ir.DataType.BOOL


class Drawn:
    """A random graph of `[n, n]` tensors, from the positions, an input `x[n]` and constants."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        g = self.g = Graph()
        self.length = g.Shape(g.input("x", np.int64, ["n"]))
        self.square = g.Concat(self.length, self.length, axis=0)
        self.positions = g.Range(0, g.Squeeze(self.length), 1)
        self.column = g.Unsqueeze(self.positions, [1])

    def pick(self, *makers):
        return self.chance.choice(makers)()

    def spread(self, value):
        return self.g.Expand(value, self.square)

    def moved(self, make, fill):
        g = self.g
        axis = self.chance.randrange(2)
        return self.pick(
            lambda: g.Where(self.truth(1), make(), make()),
            lambda: g.Transpose(make()),
            lambda: g.Trilu(make(), self.chance.randint(-1, 1), upper=axis),
            lambda: g.Pad(make(), [1, -1, -1, 1], fill),
            lambda: g.Slice(make(), [-1], [-(2**62)], [axis], [-1]),
            lambda: g.Gather(make(), g.Sub(self.positions, 1), axis=axis),
            lambda: g.Concat(g.Slice(make(), [1], [2**62], [axis]), g.Slice(make(), [0], [1], [axis]), axis=axis),
            lambda: g.GatherElements(make(), g.Mod(self.integer(0), self.length), axis=axis),
        )

    def integer(self, depth):
        g = self.g
        chance = self.chance
        if depth == 0:
            return self.spread(chance.choice([self.column, self.positions, "x", self.length, chance.randint(-2, 3)]))
        inner = partial(self.integer, depth - 1)

        def count():
            return g.Cast(self.truth(depth), to=INT64)

        direction = {"exclusive": chance.randrange(2), "reverse": chance.randrange(2)}
        return self.pick(
            lambda: getattr(g, chance.choice(["Add", "Sub", "Sub", "Mul", "Max", "Min"]))(inner(), inner()),
            lambda: getattr(g, chance.choice(["Neg", "Abs", "Sign"]))(inner()),
            lambda: g.Div(inner(), chance.choice([2, 3, -2])),
            lambda: g.Mod(inner(), chance.choice([2, 3, -2]), fmod=chance.randrange(2)),
            lambda: g.Clip(inner(), chance.randint(-1, 2), chance.choice([None, 1])),
            lambda: g.Cast(g.Cast(g.Mul(inner(), 100), to=INT8), to=INT64),
            lambda: g.Cast(g.Mul(g.Cast(inner(), to=INT32), np.int32(2**30)), to=INT64),
            lambda: g.Cast(g.Mul(g.Cast(inner(), to=FLOAT), chance.choice([0.5, -3.0])), to=INT64),
            lambda: g.CumSum(count(), chance.randrange(2), **direction),
            lambda: g.Sub(sums := g.CumSum(count(), 0, exclusive=chance.randrange(2)), g.Gather(sums, [0])),
            lambda: self.spread(g.ReduceSum(count(), [1], keepdims=chance.randrange(2))),
            lambda: self.spread(getattr(g, chance.choice(["ReduceMin", "ReduceMax"]))(inner(), [chance.randrange(2)])),
            lambda: self.spread(getattr(g, chance.choice(["ReduceMin", "ReduceMax"]))(count(), [1])),
            lambda: self.moved(inner, 2),
        )

    def real(self, depth):
        g = self.g
        chance = self.chance
        if depth == 0:
            table = np.tril(np.full((6, 6), chance.choice(FLOATS), np.float32))
            return self.pick(
                lambda: self.spread(chance.choice(FLOATS)),
                lambda: g.Cast(self.integer(chance.randrange(2)), to=FLOAT),
                lambda: g.Gather(g.Gather(table, self.positions), self.positions, axis=1),
            )
        inner = partial(self.real, depth - 1)
        return self.pick(
            lambda: getattr(g, chance.choice(["Add", "Sub", "Mul", "Div", "Max", "Min"]))(inner(), inner()),
            lambda: getattr(g, chance.choice(FUNCTIONS))(inner()),
            lambda: g.Clip(inner(), *chance.choice([(None, 0.0), (-1.0, None), (0.0, 1.0)])),
            lambda: g.Cast(self.truth(depth), to=FLOAT),
            lambda: g.CumSum(chance.choice([inner(), g.Cast(self.truth(depth), to=FLOAT)]), 1),
            lambda: self.spread(g.ReduceSum(g.Cast(self.truth(depth), to=FLOAT), [0])),
            lambda: g.EyeLike(inner(), k=chance.randint(-1, 1)),
            lambda: self.spread(getattr(g, chance.choice(["ReduceMin", "ReduceMax"]))(inner(), [1])),
            lambda: self.moved(inner, 2.0),
        )

    def truth(self, depth):
        g = self.g
        compare = getattr(g, self.chance.choice(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]))
        makers = [
            lambda: compare(self.integer(depth - 1), self.integer(depth - 1)),
            lambda: compare(self.real(depth - 1), self.real(depth - 1)),
            lambda: g.Cast(self.pick(lambda: self.integer(depth - 1), lambda: self.real(depth - 1)), to=BOOL),
            lambda: getattr(g, self.chance.choice(["IsInf", "IsNaN"]))(self.real(depth - 1)),
            lambda: self.spread(g.Cast(g.Sub(self.length, 3), to=BOOL)),
        ]
        if depth > 1:
            logic = getattr(g, self.chance.choice(["And", "Or", "Xor"]))
            makers += [lambda: logic(self.truth(depth - 1), g.Not(self.truth(depth - 1)))]
        return self.pick(*makers)


def prover_of(model):
    loaded = ir.from_proto(model)
    analysis = analyse(loaded)
    return Prover(analysis, lambda _: False), loaded.graph, analysis


def contains(case, element, number):
    if isinstance(element, bool):
        return element == number
    if not isinstance(element, Real):
        return case.are_equal(element, int(number))
    if math.isnan(number):
        return element.may_be_nan
    is_whole = element.integer is None or (number.is_integer() and case.are_equal(element.integer, int(number)))
    return element.low <= number <= element.high and is_whole


def leave_wrong_turns(elements, fed, x, sizes):
    """End a case at the first answer that is false of the real input: none of the cases after it holds that input.

    The questions and the facts stay as they are. Each read of `x` at a computed index multiplies the cases.
    """
    ask = elements.case.is_nonnegative

    def is_nonnegative(number):
        answer = ask(number)
        known = {expr.as_atom(variable): size for variable, size in sizes.items()}
        for read in elements.unknowns:
            if read.value is fed and (index := expr.substitute(read.at[0], known)) in range(len(x)):
                known[expr.as_atom(read.element)] = int(x[index])
        real = expr.substitute(number, known)
        if isinstance(real, int) and (real >= 0) != answer:
            raise Impossible
        return answer

    elements.case.is_nonnegative = is_nonnegative


def assert_sound(model, x, positions):
    """The element is read before the inputs are fixed, so the cases are those of a real proof."""
    (wanted,) = on_onnxruntime(model, {"x": x})
    prover, graph, analysis = prover_of(model)
    (fed,) = graph.inputs
    (output,) = graph.outputs
    at = tuple(expr.index(f"at{axis}", extent) for axis, extent in enumerate(analysis.shape(output)))
    for position in positions:

        def is_found(elements, position=position):
            case = elements.case
            sizes = dict(zip((*analysis.shape(fed), *at), (len(x), *position), strict=True))
            leave_wrong_turns(elements, fed, x, sizes)
            for variable, number in sizes.items():
                case.assume_index(variable - number + 1, 3)  # near enough to keep the cases few
            elements.hints = list(at)
            element = elements.read(output, at)
            elements.settle()
            for variable, number in sizes.items():
                case.assume_index(variable - number, 1)
            for read in [each for each in elements.unknowns if each.value is fed]:
                index = next(index for index in range(len(x)) if case.are_equal(read.at[0], index))
                case.assume_index(read.element - int(x[index]), 1)
            return contains(case, element, wanted[position].item())

        assert any(found for _, found in prover.cases(is_found)), (position, wanted[position])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph(seed):
    drawn = Drawn(seed)
    output = [drawn.integer, drawn.real, drawn.truth][seed % 3](2)
    x = np.random.default_rng(seed).integers(-2, 4, 3 + seed % 2)
    assert_sound(drawn.g.model(output), x, drawn.chance.sample(list(itertools.product(range(len(x)), repeat=2)), 3))


CORNERS = {
    "Clip without a lower limit": lambda d: d.g.IsInf(d.g.Clip(d.spread(-math.inf), None, 0.0)),
    "a maximum of infinities": lambda d: d.spread(d.g.ReduceMax(d.spread(math.inf), [1])),
    "a truth of the length": lambda d: d.g.Where(d.g.Cast(d.g.Sub(d.length, 3), to=BOOL), d.spread(1), 2),
    "a sum that overflows": lambda d: d.g.CumSum(d.spread(np.int32(2**30)), 1),
    "a division by minus zero": lambda d: d.g.Div(1.0, d.g.Mul(d.g.Cast(d.g.Add(d.spread("x"), 9), to=FLOAT), -0.0)),
    "a saturated Sigmoid": lambda d: d.g.Greater(d.g.Sigmoid(d.spread(-30.0)), 0.0),
    "positions in float16": lambda d: d.g.Cast(d.g.Add(d.spread(d.positions), 2048), to=HALF),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner(name):
    drawn = Drawn(0)
    assert_sound(drawn.g.model(CORNERS[name](drawn)), np.arange(3), [(0, 1), (2, 2)])


def refute_all_true(drawn, output, **premises):
    prover, graph, analysis = prover_of(drawn.g.model(output))
    (length,) = analysis.shape(graph.inputs[0])
    at = (expr.index("i", length),)
    given = Premises(**{kind: frozenset(graph.inputs) for kind in premises})
    return prover.refute(lambda elements: elements.read(graph.outputs[0], at), given, shown={"i": at[0]})


def test_a_failure_gives_the_input_that_breaks_the_claim():
    drawn = Drawn(0)
    g = drawn.g
    failure = refute_all_true(drawn, g.Not(g.And(g.Equal(drawn.positions, 700), g.Equal("x", 37))))
    assert failure.counterexample == {"i": 700, "x[700]": 37}


def test_a_failure_names_the_node_that_was_not_read():
    drawn = Drawn(0)
    failure = refute_all_true(drawn, drawn.g.Less(drawn.g.BitwiseAnd("x", 1), 2))
    assert failure.unread.producer().op_type == "BitwiseAnd"
    assert not failure.counterexample


def test_a_premise_is_used_only_if_given():
    drawn = Drawn(0)
    is_small = drawn.g.Less("x", 2)
    assert refute_all_true(drawn, is_small, binary=True) is None
    assert refute_all_true(drawn, is_small).counterexample == {"i": 0, "x[0]": 2}
