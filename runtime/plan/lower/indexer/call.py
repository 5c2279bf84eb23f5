"""The operands and sizes of an indexer's scores, as the kernels of every route take them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.ops.indexer import routes
from runtime.ops.indexer.scoring import Scoring, Terms
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, reader
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext

_PIECE = 8  # the 16-bit channels in one load


@dataclass(frozen=True, kw_only=True)
class ScoresOptions(Options):
    """`scores[(b * SEQUENCE + s) * pitch + t]` is written for at least the keys `t` below `needed(b, s)`."""

    heads: int
    head_size: int
    pitch: int


class ScoresCall:
    """`b` numbers the lists of keys, and `s` the queries of one. Rows number the queries of all."""

    def __init__(self, scoring: Scoring, contexts: Mapping[ir.Node, LoweringContext]) -> None:
        """`contexts` has those of the scoring's nodes."""
        self._scoring = scoring
        self._contexts = contexts
        last = contexts[scoring.nodes[0]]
        self.program: Program = last.program
        self.geometry = geometry = scoring.geometry
        self.shape = last.shape
        self.dtype = last.dtype
        self.batch = expr.product(self.shape[: scoring.batch_rank])
        self.sequence = expr.product(self.shape[scoring.batch_rank : -1])
        self.width = self.shape[-1]
        self.max_width = self.program.bound(self.width)
        self.pitch = routes.score_pitch(self.max_width)
        self.needed: Callable[[Dim], Scalar] = lambda _row: scalar.dim(self.width)

        query, key = (last.values.tensor(operand.value) for operand in (scoring.query, scoring.key))
        self.queries = self._operand(
            query,
            (self.batch, self.sequence, geometry.heads, geometry.head_size),
            geometry.query_dtype,
            lambda b, s, h, d: self._terms(b, s=s, head=h, channel=d).query,
        )
        self.keys = self._operand(
            key,
            (self.batch, self.width, geometry.head_size),
            geometry.key_dtype,
            lambda b, t, d: self._terms(b, key=t, channel=d).key,
        )
        self._weights = scoring.path.weight and self.program.inline(last.values.tensor(scoring.path.weight.value))

    @property
    def element_type(self) -> str:
        """Of the operands on tensor cores."""
        return "f16" if self.geometry.key_dtype == ir.DataType.FLOAT16 else "bf16"

    def _terms(self, b: Dim, *, s: Dim = 0, head: Dim = 0, key: Dim = 0, channel: Dim = 0) -> Terms:
        rank = self._scoring.batch_rank
        at = (*expr.unravel(b, self.shape[:rank]), *expr.unravel(s, self.shape[rank:-1]), key)
        contexts = self._contexts
        return self._scoring.terms(lambda node: (contexts[node].op, contexts[node].results[0]), at, head, channel)

    def _operand(self, source: Tensor, shape: Shape, dtype: ir.DataType, index: Callable[..., Index]) -> Tensor:
        def at(position: Index) -> Scalar:
            return scalar.cast(source.at(index(*position)), dtype)

        return self.program.inline(Tensor(shape, dtype, at, (source,), computes=True, label="indexer operand"))

    def result(self, scores: Buffer) -> Tensor:
        """The scale is applied last, so that it keeps equal sums equal."""

        def at(index: Index) -> Scalar:
            total = self.stored(scores, expr.ravel(index[:-1], self.shape[:-1]), index[-1])
            return scalar.cast(total * scalar.constant(self._scoring.path.scale), self.dtype)

        return Tensor(self.shape, self.dtype, at)

    def stored(self, scores: Buffer, row: Dim, key: Dim) -> Scalar:
        return scalar.load(scores, row * self.pitch + key)

    def element_reader(self, operand: Tensor) -> Function:
        return reader(dict(zip(_index_names(operand), operand.shape, strict=True)), lambda *at: operand.at(at))

    def address_reader(self, operand: Tensor) -> Function:
        """Where a head's channels lie, for loads of 16 bytes. If they do not lie so, the operand is stored first."""
        if not self._lies_in_pieces(operand):
            stored, buffer = self.program.result(operand.shape, operand.dtype)
            self.program.copy(operand, buffer)
            operand.read_from(stored)
        extents = dict(zip(_index_names(operand)[:-1], operand.shape, strict=False))
        return reader(extents, lambda *at: scalar.address(operand.at((*at, 0))), wide=True)

    def _lies_in_pieces(self, operand: Tensor) -> bool:
        at = tuple(map(expr.index, _index_names(operand), operand.shape))
        element = operand.at(at)
        if element.op != "load" or element.data[0].dtype != operand.dtype:
            return False
        buffer, offset = element.data
        start = offset - at[-1]
        first = operand.at((*at[:-1], 0))
        stacking = self.program.stacking
        is_aligned = all(step % _PIECE == 0 for step in expr.terms(start).values())
        return first is scalar.load(buffer, start) and is_aligned and (stacking is None or stacking.is_aligned(buffer))

    def _weight(self, b: Dim, s: Dim, head: Dim) -> Scalar:
        return self._weights.at(self._terms(b, s=s, head=head).weight) if self._weights else scalar.constant(1)

    def kernel(self, route: str, launch: ScoresLaunch, scores: Buffer) -> Kernel:
        geometry = self.geometry
        rows = {"b": self.batch, "s": self.sequence}
        functions = {
            "needed": reader(rows, lambda b, s: self.needed(b * self.sequence + s)),
            "weight": reader(rows | {"h": geometry.heads}, self._weight),
        }
        pairs = self.batch * self.sequence * self.width
        operands = sum(each.count * (each.dtype.bitwidth // 8) for each in (self.queries, self.keys))
        return Kernel(
            label=f"Indexer ({route})",
            options=launch.options,
            groups=launch.groups,
            threads=launch.threads,
            functions=functions | dict(launch.functions),
            arrays={"scores": Array(scores, written=True)},
            sizes={"BATCH": self.batch, "SEQUENCE": self.sequence, "WIDTH": self.width},
            shared_bytes=launch.shared_bytes,
            loop_iterations=launch.loop_iterations,
            bytes_moved=operands + 4 * pairs,
            operations=2 * pairs * geometry.heads * geometry.head_size,
        )


@dataclass(frozen=True, kw_only=True)
class ScoresLaunch:
    """What a route decides of its kernel."""

    options: ScoresOptions
    groups: Dim
    threads: int
    functions: Mapping[str, Function] = field(default_factory=dict)
    shared_bytes: int = 0
    loop_iterations: int = 0


def _index_names(operand: Tensor) -> str:
    return "bshd" if len(operand.shape) == 4 else "btd"
