"""Lowerings of reductions and cumulative sums."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph.facts import Index
from runtime.graph.op_table import REDUCTIONS
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function
from runtime.plan.ir.options import Options
from runtime.plan.ir.scalar import Scalar, kind_of
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.rows import Rows, accumulator_type, add_reduce, invocation_per_row, workgroup_per_row
from runtime.plan.lower.sorted_search import search_kernel

_MAX_SERIAL_SCAN = 64  # one invocation takes the cumulative sum of a row up to this long


def _integer_fill(element: Function) -> Scalar | None:
    """The integer that `element` returns everywhere, if there is one. Sums over a mask of ones need no kernel."""
    value = element.result
    if value is not None and value.op == "constant" and value.kind == "i":
        return value
    return None


def _reduce(ctx: LoweringContext) -> Tensor:
    program = ctx.program
    reduction = REDUCTIONS[ctx.node.op_type]
    source = program.inline(ctx.input(0))
    rows = Rows(source.shape, ctx.op.reduced_axes())
    total_kind = "f" if kind_of(source.dtype) == "f" else "i"
    result_kind = kind_of(ctx.dtype)

    def term(index: Index) -> Scalar:
        value = scalar.convert(source.at(index), total_kind)
        if reduction.before == "Square":
            return value * value
        return scalar.apply(reduction.before, value) if reduction.before else value

    def epilogue(total: Scalar) -> Scalar:
        if reduction.after == "Mean":
            return scalar.apply("Div", total, scalar.convert(scalar.dim(rows.width), total_kind))
        if reduction.after:
            total = scalar.apply(reduction.after, total)
        return scalar.convert(total, result_kind)

    if rows.width == 0:
        return ctx.computed(lambda _: scalar.constant(reduction.of_nothing(ctx.dtype.numpy()), result_kind), [])
    element = rows.reader(term)
    fill = _integer_fill(element)
    if fill is not None and reduction.combine == "Add":
        total = fill * scalar.dim(rows.width)
        return ctx.computed(lambda _: epilogue(total), [])
    result, out = program.result(ctx.shape, ctx.dtype)
    if ctx.node.op_type == "ReduceSum" and (search := search_kernel(program, rows, term, out)):
        program.steps.append(search)
        return result
    add_reduce(program, rows, label=ctx.node.op_type, element=element, out=out, epilogue=epilogue, reduction=reduction)
    return result


@dataclass(frozen=True, kw_only=True)
class CumulativeSumOptions(Options):
    """`put(row, column, total)` is given the sum of `element(row, ...)` up to that column."""

    template = "portable/cumulative_sum.wgsl"

    lanes: int  # the invocations that share a row
    type: str  # of the total, in the kernel's language
    reverse: bool  # sums from the last column down
    exclusive: bool  # leaves out the column's own element

    @property
    def serial(self) -> bool:
        return self.lanes == 1

    @property
    def chunk_size(self) -> str:
        """Source text for the number of columns that each lane takes."""
        return f"(WIDTH + {self.lanes - 1}) / {self.lanes}"

    @property
    def column(self) -> str:
        """Source text for the column that comes after `done` others."""
        return "WIDTH - 1 - done" if self.reverse else "done"


def _cumulative_sum(ctx: LoweringContext) -> Tensor:
    program = ctx.program
    source = program.inline(ctx.input(0))
    kind = kind_of(ctx.dtype)
    axis = ctx.op.axis(ctx.op.values(1)[0])
    reverse = ctx.op.attr("reverse", 0)
    exclusive = ctx.op.attr("exclusive", 0)
    rows = Rows(ctx.shape, [axis])
    element = rows.reader(source.at)
    fill = _integer_fill(element)
    if fill is not None and not reverse:
        return ctx.computed(lambda index: fill * scalar.dim(index[axis] + 1 - exclusive), [])
    result, buffer = program.result(ctx.shape, ctx.dtype)
    functions = {"element": element, "put": rows.writer(buffer, kind=kind)}
    serial = program.bound(rows.width) <= _MAX_SERIAL_SCAN
    launch = invocation_per_row(rows) if serial else workgroup_per_row(program, rows)
    options = CumulativeSumOptions(
        lanes=launch.lanes, type=accumulator_type(kind), reverse=bool(reverse), exclusive=bool(exclusive)
    )
    program.steps.append(launch.kernel("CumSum", options, functions))
    return result


LOWERINGS: dict[str, Lowering] = {"CumSum": _cumulative_sum, **dict.fromkeys(REDUCTIONS, _reduce)}
