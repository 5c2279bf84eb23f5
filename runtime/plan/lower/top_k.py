"""Lowerings of top-k, and of the ops that take the first of it."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Array, Store, writer
from runtime.plan.ir.legacy import LegacyKernel
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import kind_of
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.rows import Rows

_RANKED_WIDTH = 128  # in a row up to this long, top-k compares every pair


def _ranked(ctx: LoweringContext, axis: int, count: Dim, *, largest: bool, last: bool = False) -> list[Tensor | None]:
    program = ctx.program
    source = program.inline(ctx.input(0), cheap=True)
    rows, kept = Rows(source.shape, [axis]), Rows(with_axis(source.shape, axis, count), [axis])
    (values, value_buffer), (indices, index_buffer) = (
        program.result(ctx.shape, t) for t in (source.dtype, ir.DataType.INT64)
    )

    def stores(row: Dim, rank: Dim, column: Dim) -> list[Store]:
        offset = expr.ravel(kept.index(row, rank), kept.shape)
        return [
            Store(value_buffer, offset, source.at(rows.index(row, column))),
            Store(index_buffer, offset, scalar.dim(column)),
        ]

    functions = {
        "element": rows.reader(source.at),
        "put": writer({"row": rows.count, "rank": count, "column": rows.width}, stores, ""),
    }
    short = program.bound(rows.width) <= _RANKED_WIDTH
    template = "portable/top_k.wgsl" if short else "portable/top_k_select.wgsl"
    kernel = LegacyKernel(template, ctx.node.op_type, rows.count, MAP_THREADS, functions, options={"last": last})
    kernel.sizes = {"ROWS": rows.count, "WIDTH": rows.width, "KEPT": count}
    program.steps.append(kernel)
    if short:
        kernel.options["largest"] = largest
        kernel.groups = expr.ceil_div(source.count, MAP_THREADS)
        kernel.loop_iterations = rows.width + 1
    else:
        _select(program, kernel, source.dtype, largest)
    return [values, indices]


def _select(program: Program, kernel: LegacyKernel, dtype: ir.DataType, largest: bool) -> None:
    """Size the kernel for long rows. It sorts in workgroup memory where the keys fit there."""
    cuda, room, width = program.target.backend == "cuda", *(program.bound(kernel.sizes[n]) for n in ("KEPT", "WIDTH"))
    words = 3 if program.target.storage(dtype) == ir.DataType.INT64 else 2
    on_chip = 4 * room * words <= (44 if cuda else 14) << 10
    kernel.threads = 1024 if cuda and width > 1024 else 256
    kernel.options |= {"floats": kind_of(dtype) == "f", "flip": "" if largest else "~"}
    kernel.options |= {"words": words, "room": room, "on_chip": on_chip}
    if not on_chip:
        kernel.arrays["kept"] = Array(program.scratch(ir.DataType.INT32, kernel.sizes["ROWS"] * room * words), True)
    kernel.loop_iterations = (4 * words + 1) * (width // 256 + 40) + (room.bit_length() + 1) ** 2 * (room // 256 + 2)


def _top_k(ctx: LoweringContext) -> list[Tensor | None]:
    axis = ctx.op.axis(ctx.op.attr("axis", -1))
    return _ranked(ctx, axis, ctx.shape[axis], largest=bool(ctx.op.attr("largest", 1)))


def _arg_extreme(ctx: LoweringContext) -> list[Tensor | None]:
    axis, last = ctx.op.axis(ctx.op.attr("axis", 0)), bool(ctx.op.attr("select_last_index", 0))
    return _ranked(ctx, axis, 1, largest=ctx.node.op_type == "ArgMax", last=last)[1:]


LOWERINGS: dict[str, Lowering] = {"ArgMax": _arg_extreme, "ArgMin": _arg_extreme, "TopK": _top_k}
