"""Show that an excerpt treats all requests and all steps alike, so that a few sizes stand for every size.

A length or a step's number may give a tensor its shape, count a loop's steps, and pick the current step's slice. Any
other use makes a value irregular, and so does a move along an axis whose length varies. No result may be irregular.

- The batch axis is only mapped over.
- A loop carries one state, and each step is the same function of that state and of its own slices.
- Tokens may be padded to whole chunks once. Zeros are idle tokens, so a full chunk stands for a partial one.
- Outside a loop, each sum over the tokens relates one more token to the others, and makes the tested length longer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from passes.axes import Place, extent, follow, input_of, variables
from passes.log import Miss
from passes.normalise import slot_beside_neutral
from passes.proof.cases import TooManyCases
from passes.proof.prover import Prover
from passes.recurrence.algebra import einsum_labels
from passes.recurrence.excerpt import Branches, Excerpt, branch_of, unproved
from passes.recurrence.moves import MOVES
from runtime.graph import expr
from runtime.graph.bodies import loop_iterations
from runtime.graph.expr import Call, Dim, Shape, Symbol
from runtime.graph.facts import Op, Unknown, op_name
from runtime.graph.rules import pad_amounts
from runtime.graph.views import RESHAPES

_COUNTS = "makes the result depend on a length or on the step's number"
_SHAPE_SLOTS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}
_SEQUENCE_OPS = ("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SplitToSequence")
_WRITERS = ("Concat", "Identity", "ScatterElements", "ScatterND", "SequenceInsert", "Transpose")
_SHORTEST = 3  # steps: a first, a last, and one that is neither


@dataclass(frozen=True)
class Coverage:
    """Agreement at `lengths` is agreement at all lengths, or at those up to `limit` if only one chunk is unrolled."""

    lengths: tuple[int, ...]
    limit: int | None = None


class _Irregular(Exception):
    """Its argument says what the node does."""


class Uniformity:
    """With `single_token`, only a length of 1 is in question."""

    def __init__(
        self, excerpt: Excerpt, branches: Branches, state: Shape, sequence: Dim, *, single_token: bool
    ) -> None:
        self._excerpt = excerpt
        self._facts = excerpt.facts
        self._branches = branches
        self._batch = state[0]
        self._state_size = expr.product(state)
        self._sequence = sequence
        self._assumed: dict[object, Dim] = {expr.as_atom(sequence): 1} if single_token else {}
        self._irregular: dict[ir.Value, Miss] = {}
        self._padded: set[ir.Value] = set()
        self._chunk: int | None = None
        self._is_one_chunk = False
        self._steps: Dim | None = None  # of the loop that is being read, if their number varies
        self._counter: Dim | None = None
        self._token_sums = 0

    def coverage(self) -> Coverage:
        """Raises `Miss` unless the results are regular."""
        self._find_chunks()
        self._visit_graph(self._excerpt.graph)
        for value in self._excerpt.results:
            if value in self._irregular:
                raise self._irregular[value]
        sequence = self._simple(self._sequence)
        steps = _SHORTEST + self._token_sums
        if isinstance(sequence, int):
            return Coverage((sequence,))
        if self._chunk is None:
            return Coverage((1, 2, steps))
        if self._is_one_chunk:
            return Coverage((min(_SHORTEST, self._chunk), self._chunk), self._chunk)
        return Coverage((self._chunk, self._chunk * (steps - 1) + 1))

    def _find_chunks(self) -> None:
        """Look for a length that is rounded up to whole chunks, and for a loop over those."""
        nodes = self._running(self._excerpt.graph)
        shapes = (self._facts[node.outputs[0]].shape or () for node in nodes)
        atoms = (atom for shape in shapes for dim in shape for atom in expr.atoms(self._simple(dim)))
        for atom in atoms:
            size = atom.args[1] if isinstance(atom, Call) else None
            if isinstance(size, int) and size > 1 and expr.of_atom(atom) == expr.ceil_div(self._sequence, size):
                self._chunk = size
                loops = [node for node in nodes if op_name(node) in ("Loop", "Scan")]
                self._is_one_chunk = all(self._is_fixed(self._step_count(node) or 0) for node in loops)
                if self._is_one_chunk:
                    self._assumed[atom] = 1
                return

    def _running(self, graph: ir.Graph) -> list[ir.Node]:
        """The nodes of a graph and of the branches that it takes."""
        nodes = []
        for node in self._excerpt.nodes_of(graph):
            nodes.append(node)
            if op_name(node) == "If":
                nodes += self._running(branch_of(node, self._branches[node]))
        return nodes

    def _simple(self, dim: Dim) -> Dim:
        return expr.substitute(dim, self._assumed)

    def _is_fixed(self, *dims: Dim) -> bool:
        """Whether one evaluation sees all that these can be. An index into a fixed range is such a number."""
        symbols = expr.symbols(*map(self._simple, dims))
        return all(symbol.end is not None and self._is_fixed(symbol.end) for symbol in symbols)

    def _token_extents(self) -> list[Dim]:
        """The tokens, and then the chunks and the padded tokens."""
        if self._chunk is None:
            return [self._sequence]
        chunks = self._simple(expr.ceil_div(self._sequence, self._chunk))
        return [self._sequence, chunks, chunks * self._chunk]

    def _varies(self, value: ir.Value) -> bool:
        """Whether a value holds a length or a step's number."""
        contents = self._facts[value].contents
        return contents is not None and contents.dtype == object and not self._is_fixed(*contents.flat)

    def _visit_graph(self, graph: ir.Graph) -> None:
        for node in self._excerpt.nodes_of(graph):
            if any(value in self._padded for value in node.inputs):
                self._padded.update(node.outputs)
            try:
                self._visit(node)
            except _Irregular as error:
                self._irregular.update(dict.fromkeys(node.outputs, unproved(node, str(error))))
            except Unknown:
                self._irregular.update(dict.fromkeys(node.outputs, unproved(node, "has shapes that are not known")))
            except Miss as miss:
                self._irregular.update(dict.fromkeys(node.outputs, miss))

    def _require_regular(self, value: ir.Value | None) -> None:
        if value is None or not value.name:
            return
        if value in self._irregular:
            raise self._irregular[value]
        if self._varies(value):
            raise _Irregular(_COUNTS)
        is_fed = value.is_graph_input() and value.graph is self._excerpt.graph
        if is_fed and value not in self._excerpt.operands and self._facts[value].contents is None:
            raise _Irregular(f"reads the input {value.name!r}, which has no part in the rule")

    def _visit(self, node: ir.Node) -> None:
        name = op_name(node)
        op = self._excerpt.op(node)
        if name == "If":
            branch = branch_of(node, self._branches[node])
            self._visit_graph(branch)
            self._pass_on(branch.outputs, node.outputs)
            return
        if name in ("Loop", "Scan"):
            self._visit_loop(op)
            return
        parameters = self._check_axes(op)
        for slot, value in enumerate(node.inputs):
            if slot not in parameters:
                self._require_regular(value)
        is_sequence = name in _SEQUENCE_OPS or (name == "Identity" and op.fact(0).shape is None)
        if not is_sequence:
            for value in node.outputs:
                self._check_shape(self._facts[value].shape)

    def _pass_on(self, sources: Sequence[ir.Value], targets: Sequence[ir.Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source in self._irregular:
                self._irregular[target] = self._irregular[source]
            else:
                self._require_regular(source)
            if source in self._padded:
                self._padded.add(target)

    def _check_shape(self, shape: Shape | None) -> None:
        """Each axis is a product of fixed numbers, the batch size, and the tokens or the chunks."""
        if shape is None:
            raise Unknown
        factors = [expr.as_atom(dim) for dim in (self._batch, *self._token_extents())]
        for dim in map(self._simple, shape):
            if self._is_fixed(dim) or self._is_filler(dim):
                continue
            monomials = list(expr.terms(dim))
            if len(monomials) > 1 or any(atom not in factors for atom in monomials[0]):
                raise _Irregular(f"gives an axis of length {dim}")

    def _is_filler(self, dim: Dim) -> bool:
        return dim == self._token_extents()[-1] - self._sequence

    def _check_axes(self, op: Op) -> Sequence[int]:
        """Check the axes along which a node works. Gives the slots of the parameters that this has accounted for."""
        name = op_name(op.node)
        for slot in MOVES[name].moved_slots(op) if name in MOVES else ():  # so that the first cause is named
            self._require_regular(op.node.inputs[slot])
        if name in _SHAPE_SLOTS:
            return [_SHAPE_SLOTS[name]] if op.fact(_SHAPE_SLOTS[name]).contents is not None else []
        if name in RESHAPES or name == "Transpose":
            return []
        if self._facts[op.node.outputs[0]].view is not None:
            self._check_view(op)
            return range(1, len(op.inputs))
        if name in ("Gather", "GatherElements", "ScatterElements", "ScatterND"):
            return self._check_indices(op)
        if name in ("Pad", "Concat"):
            return self._check_padding(op)
        if name in ("SequenceAt", "SequenceInsert"):
            return self._check_position_in_sequence(op)
        if name in ("Slice", "Split", "Tile"):
            self._require_regular_inputs(op)
            raise Unknown
        self._check_sums(op)
        return []

    def _require_regular_inputs(self, op: Op) -> None:
        for value in op.node.inputs:
            self._require_regular(value)

    def _check_view(self, op: Op) -> None:
        for value in op.node.outputs:
            fact = self._facts[value]
            if fact.view is None or fact.shape is None:
                raise Unknown
            if 0 in fact.shape:
                continue
            for position, length in zip(fact.view(variables(fact.shape)), op.shape(), strict=True):
                self._check_position(position, length)

    def _check_position(self, position: Dim, length: Dim) -> None:
        """`position` is where a node reads or writes along an axis."""
        length = self._simple(length)
        if self._is_fixed(position, length):
            return
        atom = expr.as_atom(position)
        if isinstance(atom, Symbol) and atom.end is not None and position != self._counter:
            covered = self._simple(extent(position))
            if covered == length or (covered == self._sequence and length == self._token_extents()[-1]):
                return
        if self._steps is not None and self._counter is not None:
            per_step, rest = expr.divide(length, self._steps)
            if rest == 0 and self._is_fixed(per_step, position - self._counter * per_step):
                return
        if self._steps is None and length in self._token_extents()[:2] and position in (0, length - 1):
            self._token_sums += 1
            return
        raise _Irregular("treats some tokens or requests unlike the others")

    def _check_indices(self, op: Op) -> Sequence[int]:
        indices = input_of(op.node, 1)
        if op.node.op_type == "ScatterND":
            lengths = op.shape()[: expr.fixed(op.shape(1)[-1:])[0]]
        else:
            lengths = (op.shape()[op.axis(op.attr("axis", 0))],)
        if self._is_fixed(*lengths):
            return []
        at = variables(op.shape(1))
        for component, length in enumerate(lengths):
            index = (*at[:-1], component) if op.node.op_type == "ScatterND" else at
            if not self._is_fixed(length) or not self._is_fixed_element(op.node, Place(indices, index)):
                self._check_position(self._element(op.node, indices, index), length)
        return [1]

    def _is_fixed_element(self, node: ir.Node, place: Place) -> bool:
        """Whether an index is the same for all requests and tokens, as one that is only repeated along them is."""
        for source in follow(self._excerpt.analysis_of(node), place):
            if source.value not in self._irregular and not self._varies(source.value) and self._is_fixed(*source.at):
                return True
        return False

    def _element(self, node: ir.Node, value: ir.Value, at: tuple[Dim, ...]) -> Dim:
        """An element of an integer tensor, if one formula gives it at all sizes."""
        prover = Prover(self._excerpt.analysis_of(node), lambda _value: False)
        inputs = node.graph.inputs if node.graph is not None and self._counter is not None else []
        overrides = {counter: lambda *_: self._counter for counter in inputs[:1]}
        try:
            formulas = {found for _, found in prover.cases(lambda each: each.read(value, at), overrides=overrides)}
        except TooManyCases:
            raise _Irregular(_COUNTS) from None
        if len(formulas) != 1 or not expr.symbols(*formulas) <= expr.symbols(*at, self._counter or 0):
            raise _Irregular("treats some tokens or requests unlike the others")
        return formulas.pop()

    def _check_padding(self, op: Op) -> Sequence[int]:
        """Along a fixed axis anything goes. The tokens may be filled up to whole chunks, at their end."""
        joins: list[Shape]  # the lengths of the pieces, for each axis that grows
        if op.node.op_type == "Pad":
            pairs = zip(op.shape(), pad_amounts(op), strict=True)
            joins = [(before, length, after) for length, (before, after) in pairs if (before, after) != (0, 0)]
        else:
            axis = op.axis(op.required("axis"))
            joins = [(0, *(op.shape(slot)[axis] for slot in range(len(op.inputs))))]
        for parts in joins:
            if self._is_fixed(*parts):
                continue
            is_filling = (
                len(parts) == 3 and parts[:2] == (0, self._sequence) and self._is_filler(self._simple(parts[2]))
            )
            if not is_filling or op.node.inputs[0] in self._padded:
                raise _Irregular("lengthens an axis whose length varies")
            self._padded.update(op.node.outputs)
        return [1] if op.node.op_type == "Pad" else []

    def _check_position_in_sequence(self, op: Op) -> Sequence[int]:
        slot = 1 if op.node.op_type == "SequenceAt" else 2
        if not op.has(slot) or self._is_fixed(self._sequence):
            return []
        if self._counter is None or op.values(slot) != [self._counter]:
            raise _Irregular("treats some tokens unlike the others")
        return [slot]

    def _check_sums(self, op: Op) -> None:
        lengths = [length for length in _summed_lengths(op) if not self._is_fixed(length)]
        if not lengths:
            return
        self._require_regular_inputs(op)
        is_band = op.node.op_type == "Trilu" and op.has(1) and op.values(1)[0] not in (-1, 0, 1)
        if is_band or self._steps is not None or any(self._simple(n) not in self._token_extents() for n in lengths):
            raise _Irregular("works along an axis whose length varies")
        self._token_sums += 1

    def _step_count(self, node: ir.Node) -> Dim | None:
        op = self._excerpt.op(node)
        if node.op_type == "Loop":
            return loop_iterations(op, self._facts)
        first = len(op.inputs) - op.required("num_scan_inputs")
        return op.shape(first)[op.attr("scan_input_axes", [0])[0]]

    def _visit_loop(self, op: Op) -> None:
        node = op.node
        body = op.attr("body")
        skipped = 2 if node.op_type == "Loop" else 0  # the trip count and the condition
        steps = self._step_count(node)
        if steps is None:
            raise _Irregular("may stop early, or runs an unknown number of times")
        self._pass_on([input_of(node, slot) for slot in range(skipped, len(node.inputs))], body.inputs[skipped:])
        results = body.outputs[skipped // 2 :]
        if self._is_fixed(steps):
            self._visit_graph(body)
        elif self._steps is not None or steps not in self._token_extents():
            raise _Irregular(f"runs {steps} times, and not once for each token or chunk")
        else:
            carried = body.inputs[skipped : len(body.inputs) - op.attr("num_scan_inputs", 0)]
            self._mark_other_states(node, carried, results)
            self._steps = steps
            self._counter = self._facts[body.inputs[0]].contents.item() if skipped else None  # type: ignore[union-attr]
            try:
                self._visit_graph(body)
            finally:
                self._steps = None
                self._counter = None
        counters = {slot for slot, value in enumerate(body.inputs[skipped:]) if self._facts[value].contents is not None}
        for slot, (result, output) in enumerate(zip(results, node.outputs, strict=True)):
            if slot in counters:
                self._irregular[output] = unproved(node, _COUNTS)
            else:
                self._require_regular(result)  # even if it is not used, the next step may read it
                self._pass_on([result], [output])

    def _mark_other_states(self, node: ir.Node, carried: Sequence[ir.Value], results: Sequence[ir.Value]) -> None:
        """Besides the state, a loop may carry only its counters, and what collects its steps' results."""
        has_state = False
        for value, result in zip(carried, results, strict=False):
            fact = self._facts[value]
            if fact.contents is not None or self._is_collector(value, result):
                continue
            if not has_state and fact.shape is not None and expr.product(fact.shape) == self._state_size:
                has_state = True
            else:
                self._irregular[value] = unproved(node, f"carries {value.name!r} from step to step, besides the state")

    def _is_collector(self, carried: ir.Value, result: ir.Value) -> bool:
        """Whether a step only hands a value on, or writes into it and never reads it."""
        writers = []
        while result is not carried:
            node = result.producer()
            if node is None:
                return False
            slot = 0 if op_name(node) in _WRITERS else slot_beside_neutral(self._excerpt.op(node))
            if slot is None:
                return False
            writers.append(node)
            result = input_of(node, slot)
        if all(node.op_type == "Identity" for node in writers):
            return True
        versions = [carried, *(node.outputs[0] for node in writers)]
        reads = sum(user in self._excerpt.nodes for value in versions for user, _ in value.uses())
        return reads == len(writers)


def _summed_lengths(op: Op) -> Sequence[Dim]:
    """Those of the axes along which an op combines or compares positions."""
    name = op_name(op.node)
    if name == "MatMul":
        return op.shape()[-1:]
    if name == "Trilu":
        return op.shape()[-2:]
    if name == "CumSum":
        return [op.shape()[op.axis(op.values(1)[0])]]
    if name == "ReduceSum":
        return [op.shape()[axis] for axis in op.reduced_axes()]
    if name == "Einsum":
        inputs, output = einsum_labels(op)
        axes = (pair for slot, labels in enumerate(inputs) for pair in zip(labels, op.shape(slot), strict=True))
        return [length for label, length in axes if label not in output]
    return []
