"""A sum that counts the entries of a table below each of many numbers, which is how `searchsorted` is exported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Kernel, Store, reader, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.lower.rows import Rows

_TABLE_SIDE = {"Less": 0, "LessOrEqual": 0, "Greater": 1, "GreaterOrEqual": 1}  # of a comparison
_MIN_SIZE = 64  # of a table, and of the numbers that are looked up in it


@dataclass(frozen=True, kw_only=True)
class SortedSearchOptions(Options):
    template = "portable/sorted_search.wgsl"

    numbers_per_thread: int = 4


def _entry(term: Scalar) -> tuple[Scalar, Scalar] | None:
    """The table's entry and the number, if a term is 1 where the first is below the second, and otherwise 0."""
    if term.op != "convert" or term.kind != "i":
        return None
    comparison = term.args[0]
    if comparison.op not in _TABLE_SIDE or comparison.args[0].kind != "i":
        return None
    side = _TABLE_SIDE[comparison.op]
    return comparison.args[side], comparison.args[1 - side]


def search_kernel(program: Program, rows: Rows, term: Callable[[Index], Scalar], out: Buffer) -> Kernel | None:
    """One that stores each row's sum of `term`, if that is such a count."""
    at = tuple(expr.index(f"i{axis}", extent) for axis, extent in enumerate(rows.shape))
    compared = _entry(term(at))
    if compared is None or len(rows.axes) != 1 or scalar.mentions(compared[1], at[rows.axes[0]]):
        return None
    row_axes = [axis for axis in range(len(at)) if axis not in rows.axes]
    any_entry = compared[0]
    ranks = [rank for rank, axis in enumerate(row_axes, 1) if scalar.mentions(any_entry, at[axis])]
    table_rank = max(ranks, default=0)
    tables = expr.product(rows.shape[axis] for axis in row_axes[:table_rank])
    numbers = expr.product(rows.shape[axis] for axis in row_axes[table_rank:])
    options = SortedSearchOptions()
    iterations = (options.numbers_per_thread + 1) * (program.bound(rows.width) + 1)
    if min(map(program.bound, (numbers, rows.width))) < _MIN_SIZE or iterations > program.target.loop_iterations:
        return None

    def entry(table: Dim, column: Dim) -> Scalar:
        indices = dict(zip(map(expr.as_atom, at), rows.index(table * numbers, column), strict=True))
        return scalar.Substitution(indices, lambda *_: None).scalar(any_entry)

    def descends(table: Dim, column: Dim) -> Scalar:
        return scalar.apply("Less", entry(table, expr.clamp(column + 1, rows.width)), entry(table, column))

    return Kernel(
        label="ReduceSum (search)",
        options=options,
        groups=tables * expr.ceil_div(numbers, MAP_THREADS * options.numbers_per_thread),
        threads=MAP_THREADS,
        functions={
            "descends": reader({"table": tables, "column": rows.width}, descends),
            "is_below": rows.reader(term),
            "put": writer({"row": rows.count}, lambda row, count: [Store(out, row, count)], "i"),
        },
        sizes={"NUMBERS": numbers, "WIDTH": rows.width},
        loop_iterations=iterations,
        bytes_moved=out.size,
    )
