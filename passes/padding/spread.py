"""Follow the changed rows of padding tokens through a graph, for all sizes.

Each value gets a few `Tokens`, written in its own index: an element can differ from the original's only if one of them
is padding. A node leaks if its element reads a token that its index does not name, or if no rule can read it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from passes.attention.mask_claims import Padding
from passes.axes import Place, extent
from passes.builder import Builder
from passes.padding.bodies import BODY_OPS, Bodies
from passes.padding.erasure import ERASING_OPS, Eraser
from passes.padding.marks import Marks, Mixes, are_named_by, slot_of
from passes.padding.routing.router import Router
from passes.padding.rows import FusedRows, Leak
from passes.padding.rules import reads_of
from passes.padding.shapes import Shapes
from passes.padding.unfused import Hiding, UnfusedAttentions
from passes.probing import Prober
from passes.proof.premises import Premises
from runtime.graph import expr
from runtime.graph.dims import Dims, Mismatch, is_resolved
from runtime.graph.expr import Atom, Dim
from runtime.graph.facts import MICROSOFT, Index, Unknown, op_name
from runtime.graph.walk import ancestors, cone, operands
from runtime.ops import dsa, gqa, mha
from runtime.ops.independence.dependence import Dependences, Tokens, describe, moved, own_index
from runtime.ops.independence.flow import Flow, Reader
from runtime.ops.independence.formulas import formula_of
from runtime.ops.independence.step import Step

# They read other tokens by definition, and hide no padding.
MIXING_OPS = (
    "CausalConvWithState",
    "DynamicQuantizeLinear",
    "DynamicQuantizeMatMul",
    "GatedDeltaNet",
    "LinearAttention",
)
_UNREADABLE = (Unknown, Mismatch, IndexError, ValueError)
_KEY_AXIS = 2  # of a KV cache


class Spread:
    """For the rows that one `padding` marks. At least one of the `fused` nodes changes them.

    `equal_pasts` is a further premise: these lengths are all the same.
    """

    def __init__(
        self,
        build: Builder,
        prober: Prober,
        fused: Sequence[FusedRows],
        padding: Padding,
        premises: Premises,
        equal_pasts: tuple[Dim, ...],
    ) -> None:
        self._shapes = Shapes(build.analysis)
        self._analysis = self._shapes.analysis
        self._dims = build.analysis.dims
        self._padding = padding
        self._fused = {rows.node: rows for rows in fused}
        self._same = _representatives([*(rows.equal_pasts for rows in fused), equal_pasts], build.analysis.dims)
        self._canonical: dict[Dim, Dim] = {}
        self.sources = [rows for rows in fused if padding in rows.changes]
        lengths = self.sources[0].lengths
        self.step = Step(
            analysis=self._analysis,
            nodes=cone(build.graph.outputs).nodes,
            aliases={},
            ports={},
            successors={},
            logits=build.graph.outputs[0],
            batch=lengths.batch,
            sequence=lengths.sequence,
            past=self._first_column(self.sources[0]),
        )
        self.eraser = Eraser(prober, padding, premises, self.step.total, self._same)
        self._unfused = UnfusedAttentions(build, prober, padding, premises)
        self._flow = Flow(self.step, ragged=True)
        self._router = Router(self._flow, self._shapes)
        self._bodies = Bodies(self._flow, self._shapes, self._through_inner)
        self._unread: set[ir.Value] = set()  # without marks only because a node could not be read
        self._seen: set[ir.Value] = set()
        self._leaks: dict[ir.Node, Leak] = {}
        self._pending: dict[ir.Value, Hiding] = {}  # the results of unfused attentions
        self._shortcuts: dict[ir.Value, list[ir.Value]] = {}  # from those that are proved, to what they read

    def marks(self, value: ir.Value) -> Marks:
        return self._tidy(self._flow.dependences.get(value, ()))

    def canonical(self, dim: Dim) -> Dim:
        """With one symbol for the lengths that a premise or a fused node makes the same."""
        if dim not in self._canonical:
            self._canonical[dim] = expr.substitute(self._dims.resolve(dim), self._same)
        return self._canonical[dim]

    def run(self, state: Mapping[ir.Value, Tokens]) -> list[Leak]:
        """`state` gives the inputs that hold changed rows of earlier calls. The leaks are in the graph's order."""
        self._flow.dependences.update({value: (token,) for value, token in state.items()})
        for node in self.step.nodes:
            self._advance(node)
        if not self._shortcuts:
            return list(self._leaks.values())
        live = self._live_nodes()
        return [leak for node, leak in self._leaks.items() if node in live]

    def _live_nodes(self) -> set[ir.Node | None]:
        """Without those inside an unfused attention, which is judged as a whole."""
        seen: set[ir.Value] = set()

        def earlier(value: ir.Value) -> list[ir.Value]:
            node = value.producer()
            found = self._shortcuts.get(value, operands(node) if node else [])
            return [each for each in found if each not in seen]

        for output in self._analysis.model.graph.outputs:
            seen.update(list(ancestors(output, earlier)))
        return {value.producer() for value in seen if value not in self._shortcuts}

    def _first_column(self, rows: FusedRows) -> Dim:
        """The column of the mask that describes the first new token. Some masks cover no past."""
        columns = self._analysis.shape(self._padding.mask)[1]
        is_of_new_tokens = self._padding.beyond is None and columns == rows.lengths.sequence
        return 0 if is_of_new_tokens else self.canonical(rows.past)

    def _tidy(self, dependences: Dependences) -> Marks:
        tokens = (each for each in dependences if isinstance(each, Tokens))
        return tuple(dict.fromkeys(Tokens(each.row, self.canonical(slot_of(each))) for each in tokens))

    def _enter(self, value: ir.Value, dependences: Dependences) -> None:
        if marks := self._tidy(dependences):
            self._flow.dependences[value] = marks

    def _advance(self, node: ir.Node) -> None:
        self._seen.update(node.outputs)
        try:
            if read := self._reader(node):
                if node not in self._fused and (hiding := self._unfused.hiding(read)):
                    self._pending[hiding.output] = hiding
                self._through(read)
        except Mixes:
            self._leaks[node] = Leak(node, f"{self._name(node)} may pass the rows of padding tokens to real tokens")
        except _UNREADABLE:
            reason = f"the proof cannot follow the rows of padding tokens into {self._name(node)}"
            self._leaks[node] = Leak(node, reason, is_unread=True)
            self._unread.update(node.outputs)
        self._finish_unfused(node)

    def _through_inner(self, node: ir.Node) -> None:
        """A leak in a body counts as one of the node that has the body."""
        if read := self._reader(node):
            self._through(read)

    def _name(self, node: ir.Node) -> str:
        return f"the attention at {self._fused[node].anchor!r}" if node in self._fused else describe(node)

    def _reader(self, node: ir.Node) -> Reader | None:
        """None for a node that neither reads nor makes changed rows."""
        facts = self._analysis.facts
        self._shapes.update(node)
        if all(value not in facts or facts[value].contents is not None for value in node.outputs):
            self._router.note_sizes(node)
            return None
        read = Reader(self._flow, self._analysis.op(node))
        if node in self._fused or not self._flow.dependences.keys().isdisjoint(operands(node)):
            return read
        self._note_unchanged(read)
        return None

    def _note_unchanged(self, read: Reader) -> None:
        """Known integers tell which row a gather or a scatter moves."""
        node = read.op.node
        self.eraser.note(node)
        if not self._unread.isdisjoint(operands(node)):
            self._unread.update(node.outputs)
        with suppress(*_UNREADABLE):
            if node.outputs[0] in self._analysis.facts and (formula := formula_of(read, 0)) is not None:
                self._flow.formulas[node.outputs[0]] = formula

    def _through(self, read: Reader) -> None:
        node = read.op.node
        if node in self._fused:
            self._through_fused(read, self._fused[node])
        elif self._has_only_changed_queries(read):
            row, token, _ = read.output_index()
            self._enter_outputs(read, {0: read.across(mha.Slot.QUERY, (row, token, 0), [2])})
        elif node.op_type in MIXING_OPS or self._unfused.is_known_operator(read):
            raise Mixes
        elif self._router.takes(read):
            self._through_routing(read)
        elif op_name(node) in BODY_OPS:
            self._enter_outputs(read, dict(enumerate(self._bodies.marks(read))))
        else:
            slots = [slot for slot, value in enumerate(node.outputs) if value in self._analysis.facts and value.name]
            self._enter_outputs(read, {slot: self._read_by(read, slot) for slot in slots})

    def _has_only_changed_queries(self, read: Reader) -> bool:
        """Of a MultiHeadAttention, as in cross-attention. Each of its results then reads just its own query."""
        if op_name(read.op.node) != f"{MICROSOFT}.{mha.OP_TYPE}" or len(read.op.shape()) != 3:
            return False
        changed = [slot for slot in read.slots() if read.value(slot) in self._flow.dependences]
        return changed == [mha.Slot.QUERY] and not any(value.uses() for value in read.op.node.outputs[3:])

    def _through_routing(self, read: Reader) -> None:
        """An operand that could not be read may well have been one of the list."""
        try:
            marks = self._router.follow(read)
        except Mixes:
            if self._unread.isdisjoint(operands(read.op.node)):
                raise
            raise Unknown from None
        if marks is not None:
            if not is_resolved(read.output_shape()):
                raise Unknown
            self._enter_outputs(read, {0: marks})

    def _enter_outputs(self, read: Reader, by_slot: Mapping[int, Dependences]) -> None:
        found = {slot: self._tidy(dependences) for slot, dependences in by_slot.items()}
        if not all(are_named_by(read.output_index(slot), marks) for slot, marks in found.items()):
            raise Mixes
        for slot, marks in found.items():
            self._enter(read.op.node.outputs[slot], marks)

    def _read_by(self, read: Reader, slot: int) -> Dependences:
        """What an element of the output in `slot` reads, and the op does not erase."""
        is_view = self._analysis.facts[read.op.node.outputs[slot]].view is not None
        if not is_view and not is_resolved(read.output_shape(slot)):
            raise Unknown
        if op_name(read.op.node) in ERASING_OPS:
            return tuple(token for operand in read.slots() for token in self._not_erased(read, operand))
        return reads_of(read, slot)

    def _not_erased(self, read: Reader, slot: int) -> Marks:
        if read.value(slot) not in self._flow.dependences:
            return ()
        at = read.broadcast(slot, read.output_index(), read.output_shape())
        return self.eraser.remaining(read, slot, self._tidy(read.element(slot, at)))

    def _through_fused(self, read: Reader, rows: FusedRows) -> None:
        """Even if the node leaks, the rows that it changes itself go on."""
        node = rows.node
        row, token, _ = read.output_index()
        own = Tokens(row // rows.groups, self._first_column(rows) + token)
        changed = [slot for slot in read.slots() if read.value(slot) in self._flow.dependences]
        if changed or self._padding in rows.changes:
            self._enter(node.outputs[0], (own,))
        of_query, of_new, of_past = _slots_of(node)
        for slot in changed:
            at = own_index(read.op.shape(slot))
            if slot in of_past:
                wanted = Tokens(at[0] // rows.groups, at[_KEY_AXIS])
            elif slot in (*of_query, *of_new):
                wanted = own
                at = _at_token(read, slot, row, token)
            else:
                raise Mixes
            if self._tidy(read.element(slot, at)) != (wanted,):
                raise Mixes
        if any(slot not in of_query for slot in changed):
            if not rows.hides(self._padding) or own.slot != self.canonical(rows.past) + token:
                raise Mixes
            for present in node.outputs[1:]:
                at = own_index(self._analysis.shape(present))
                self._enter(present, (Tokens(at[0] // rows.groups, at[_KEY_AXIS]),))

    def _finish_unfused(self, node: ir.Node) -> None:
        """An attention that hides padding gives each query a result that only the query's own token can change."""
        for hiding in [self._pending.pop(value) for value in node.outputs if value in self._pending]:
            reads = [place.value for place, _ in hiding.inputs]
            for missing in cone([*reads, *hiding.others], self._seen).nodes:
                self._advance(missing)
            is_own = all(self._marks_at(place) <= {*self._tidy((token,))} for place, token in hiding.inputs)
            if is_own and not any(map(self.marks, hiding.others)):
                for value, token in hiding.results.items():
                    self._enter(value, (token,))
                    self._shortcuts[value] = [*reads, *hiding.others]

    def _marks_at(self, place: Place) -> set[Tokens]:
        shape = self._analysis.shape(place.value)
        return set(self._tidy(tuple(moved(each, shape, place.at) for each in self.marks(place.value))))


def _representatives(groups: Iterable[tuple[Dim, ...]], dims: Dims) -> dict[Atom, Dim]:
    """For each length of a past that a premise ties to others, one of them."""
    same: dict[Atom, Dim] = {}
    for group in groups:
        pasts = [expr.substitute(dims.resolve(past), same) for past in group]
        for past in pasts:
            atom = expr.as_atom(past)
            if atom is not None and past != pasts[-1]:
                same = {length: expr.substitute(other, {atom: pasts[-1]}) for length, other in same.items()}
                same[atom] = pasts[-1]
    return same


def _slots_of(node: ir.Node) -> tuple[tuple[int, ...], ...]:
    """The inputs of a fused attention that belong to a query, to a new key, and to the cache."""
    if node.op_type == gqa.OP_TYPE:
        return (gqa.Slot.QUERY,), (gqa.Slot.KEY, gqa.Slot.VALUE), (gqa.Slot.PAST_KEY, gqa.Slot.PAST_VALUE)
    of_query = (dsa.Slot.QUERY, dsa.Slot.INDICES, dsa.Slot.COUNTS)
    return of_query, (dsa.Slot.KEY, dsa.Slot.VALUE), (dsa.Slot.PAST_KEY, dsa.Slot.PAST_VALUE)


def _at_token(read: Reader, slot: int, row: Dim, token: Dim) -> Index:
    """An index into the part of an input that belongs to one token. Lists of keys have one axis for all tokens."""
    at = own_index(read.op.shape(slot))
    if len(at) == 3:
        return row, token, at[2]
    return row * read.output_shape()[1] + token, *(expr.index("pick", extent(each)) for each in at[1:])
