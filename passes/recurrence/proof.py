"""Prove that a region computes the rule that probes have named, for all inputs and sizes.

`algebra.py` admits only ops that make the region a polynomial, or a quotient of two. `uniformity.py` reduces all sizes
to a few. At each of those the region is compared with the rule at a random point of a prime field, without rounding.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product

import numpy as np
import onnx_ir as ir

from passes.axes import extent
from passes.log import Miss
from passes.recurrence import residues
from passes.recurrence.algebra import POLYNOMIAL_OPS, Kind, Tensor, holds, residues_of
from passes.recurrence.core import STAYS, Recurrence, read_array
from passes.recurrence.evaluation import Evaluation, Invalid
from passes.recurrence.excerpt import Branches, Excerpt, named, unproved
from passes.recurrence.regions import Region
from passes.recurrence.residues import PRIME
from passes.recurrence.uniformity import Uniformity
from runtime.graph import expr
from runtime.graph.bodies import BODY_RULES, length_test
from runtime.graph.expr import Dim
from runtime.graph.facts import op_name
from runtime.graph.inference import Analysis
from runtime.graph.sequences import SEQUENCE_RULES

_BATCH = 2
_DECAYS = 1 << 12  # they are drawn from the integers up to this size
_MAX_IFS = 4


class RuleProver:
    """Proves each distinct structure once."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._proved: dict[Hashable, list[str]] = {}

    def prove(self, recurrence: Recurrence) -> list[str]:
        """What was proved, in sentences. Raises `Miss` with a counterexample or the node that is in the way."""
        results = [place for place in (recurrence.output, recurrence.present) if place is not None]
        excerpt = Excerpt(self._analysis, recurrence.sources, [place.value for place in results])
        layout = tuple((role, place.at) for role, place in recurrence.operands.items())
        key = (excerpt.structure(), layout, tuple(recurrence.sources.values()), tuple(place.at for place in results))
        if key not in self._proved:
            self._proved[key] = _Proof(excerpt, recurrence).run()
        return self._proved[key]

    def foreign_node(self, region: Region) -> ir.Node | None:
        """The first op that no delta rule needs, in a region that probes found to be none."""
        if not region.inputs:
            return None
        results = [value for value in (region.output, region.present) if value is not None]
        excerpt = Excerpt(self._analysis, [region.past, *region.inputs], results)
        return next((node for node in excerpt.nodes if _is_foreign(excerpt, node)), None)


def _is_foreign(excerpt: Excerpt, node: ir.Node) -> bool:
    fact = excerpt.facts[node.outputs[0]]
    if op_name(node) in (*BODY_RULES, *SEQUENCE_RULES, "ConstantOfShape", *POLYNOMIAL_OPS):
        return False
    return fact.dtype is not None and (fact.dtype.is_floating_point() or fact.dtype == ir.DataType.BOOL)


class _Proof:
    def __init__(self, excerpt: Excerpt, recurrence: Recurrence) -> None:
        self._excerpt = excerpt
        self._recurrence = recurrence
        self._axes = recurrence.axes
        self._sequence = extent(recurrence.axes.s)
        self._scale: int | None = None  # its residue, once a comparison has shown it
        self._ifs = [node for node in excerpt.nodes if op_name(node) == "If"]
        self._open_ifs = [node for node in self._ifs if excerpt.known_condition(node) is None]

    def run(self) -> list[str]:
        limits = [limit for branches in self._all_branches() if (limit := self._prove_branches(branches))]
        if limits:
            reach = f"up to {min(limits)} tokens, which is all that the original unrolls"
        elif isinstance(self._sequence, int):
            reach = f"its fixed length of {self._sequence}"
        else:
            reach = "every length"
        proved = [
            "the region has only sums, products, exponentials of the decay, and moves that no data steers",
            "it equals the rule in exact arithmetic, at a random point of a prime field",
            f"it treats all requests and steps alike, so that holds for every batch size and {reach}",
        ]
        if self._open_ifs:
            proved.append("that holds on both branches of its If")
        return proved

    def _all_branches(self) -> Iterator[Branches]:
        if len(self._open_ifs) > _MAX_IFS:
            raise unproved(self._open_ifs[-1], "is one choice too many")
        known = {node: bool(self._excerpt.known_condition(node)) for node in self._ifs}
        for conditions in product((True, False), repeat=len(self._open_ifs)):
            yield known | dict(zip(self._open_ifs, conditions, strict=True))

    def _prove_branches(self, branches: Branches) -> int | None:
        """Gives the longest length that the proof covers, if there is one."""
        at_one = set()  # for each test of the length, whether its branch is the one for a single token
        for node in self._open_ifs:
            test = length_test(node, self._excerpt.analysis_of(node).facts)
            if test is not None and test.length == self._sequence:
                at_one.add(test.true_at_one == branches[node])
        if len(at_one) > 1:  # no length goes this way
            return None
        state = tuple(map(extent, self._axes.state))
        coverage = Uniformity(self._excerpt, branches, state, self._sequence, single_token=True in at_one).coverage()
        for length in coverage.lengths:
            if length == 1 and False in at_one:
                continue
            try:
                self._compare(branches, length)
            except Invalid as error:
                raise self._miss(branches, f"for {length} tokens {error}") from None
        if coverage.limit is not None:
            try:
                self._compare(branches, coverage.limit + 1)
            except Invalid:
                return coverage.limit
            raise self._miss(branches, f"it unrolls {coverage.limit} tokens, and takes more")
        return None

    def _miss(self, branches: Branches, why: str) -> Miss:
        taken = [f"the {'then' if branches[node] else 'else'} branch of {named(node)}" for node in self._open_ifs]
        where = f"on {' and '.join(taken)}, " if taken else ""
        return Miss(f"it is not a delta rule: {where}{why}", STAYS)

    def _compare(self, branches: Branches, length: int) -> None:
        """Raises `Invalid` if the region gives no results of the right shapes."""
        recurrence = self._recurrence
        axes = self._axes
        sizes = self._sizes(length)
        operands = self._draw(sizes)
        results = Evaluation(self._excerpt, branches, sizes).run(operands)
        for value, tensor in zip(self._excerpt.results, results, strict=True):
            self._check_result(value, tensor, sizes)
        arrays = {value: tensor.array for value, tensor in operands.items()}
        arrays.update(zip(self._excerpt.results, map(residues_of, results), strict=True))
        given = {
            role: read_array(arrays[place.value], place, axes.of_role(role), sizes)
            for role, place in recurrence.operands.items()
            if place.value in operands
        }
        outputs, state = _rule(given)
        actual = read_array(arrays[recurrence.output.value], recurrence.output, axes.of_role("value"), sizes)
        if self._scale is None:
            self._scale = int(actual.flat[0] * residues.inverse(outputs.flat[0]) % PRIME)
        pairs = {"output at [request, token, head, channel]": (actual, outputs * self._scale % PRIME)}
        if recurrence.present is not None:
            present = read_array(arrays[recurrence.present.value], recurrence.present, axes.state, sizes)
            pairs["state at [request, head, value, key]"] = (present, state)
        for what, (found, wanted) in pairs.items():
            if not np.array_equal(found, wanted):
                at = np.argwhere(found != wanted)[0].tolist()
                raise self._miss(branches, f"for {length} tokens its exact {what} = {at} is not the rule's")

    def _sizes(self, length: int) -> dict[str, int]:
        sizes = {symbol.name: _BATCH for symbol in expr.symbols(extent(self._axes.b))}
        return sizes | {symbol.name: length for symbol in expr.symbols(self._sequence)}

    def _shape(self, value: ir.Value, sizes: Mapping[str, int]) -> list[int]:
        shape: Sequence[Dim] = self._excerpt.facts[value].shape or ()
        return [int(expr.evaluate(dim, sizes)) for dim in shape]

    def _draw(self, sizes: Mapping[str, int]) -> dict[ir.Value, Tensor]:
        random = np.random.default_rng(list(sizes.values()))
        operands = {}
        for value, role in self._recurrence.sources.items():
            shape = self._shape(value, sizes)
            if role == "decay":
                operands[value] = Tensor(random.integers(-_DECAYS, _DECAYS, shape).astype(np.float64), Kind.DECAY)
            else:
                operands[value] = Tensor(random.integers(1, PRIME, shape), Kind.RESIDUE)
        return operands

    def _check_result(self, value: ir.Value, tensor: Tensor, sizes: Mapping[str, int]) -> None:
        """Rounding on the way is no change only if the result itself is rounded as much."""
        if list(tensor.array.shape) != self._shape(value, sizes):
            raise Invalid(f"{value.name!r} has shape {list(tensor.array.shape)}")
        dtype = self._excerpt.facts[value].dtype
        for rounded, node in tensor.roundings.items():
            if dtype is None or not holds(rounded, dtype):
                raise unproved(node, f"rounds to {rounded.name.lower()}")


def _rule(given: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The outputs, unscaled, and the last state of `runtime.ops.gdn.reference.recur`, in residues."""
    query = given["query"]
    key = given["key"]
    value = given["value"]
    batch, tokens, heads, key_size = key.shape
    state = given.get("state", np.zeros((batch, heads, value.shape[-1], key_size), np.int64))
    decay = residues.exp(given.get("decay", np.zeros(key.shape)))
    read = partial(residues.contract, partial(np.einsum, "bhvk,bhk->bhv"))
    outputs = []
    for token in range(tokens):
        state = state * decay[:, token, :, None, :] % PRIME
        delta = value[:, token]
        if "beta" in given:
            delta = (delta - read(state, key[:, token])) * given["beta"][:, token, :, None] % PRIME
        state = (state + delta[..., None] * key[:, token, :, None, :]) % PRIME
        outputs.append(read(state, query[:, token]))
    return np.stack(outputs, 1), state
