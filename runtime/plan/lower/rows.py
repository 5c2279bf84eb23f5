"""Lowerings of ops that work along rows: reductions, softmax, norms, and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import MICROSOFT, Index
from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS, Reduction
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Function, Store, reader, writer
from runtime.plan.ir.legacy import LegacyKernel
from runtime.plan.ir.options import RmsNorm
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar, kind_of
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext

_SERIAL_WIDTH = 32  # one invocation reduces a row up to this long


@dataclass(frozen=True)
class Rows:
    """A shape seen as a matrix whose columns are `axes`."""

    shape: Shape
    axes: Sequence[int]

    def _extents(self, along: bool) -> list[Dim]:
        return [dim for axis, dim in enumerate(self.shape) if (axis in self.axes) == along]

    @property
    def count(self) -> Dim:
        return expr.product(self._extents(False))

    @property
    def width(self) -> Dim:
        return expr.product(self._extents(True))

    def index(self, row: Dim, column: Dim) -> Index:
        outer, inner = iter(expr.unravel(row, self._extents(False))), iter(expr.unravel(column, self._extents(True)))
        return tuple(next(inner if axis in self.axes else outer) for axis in range(len(self.shape)))

    def reader(self, element: Callable[[Index], Scalar]) -> Function:
        extents = {"row": self.count, "column": self.width}
        return reader(extents, lambda row, column: element(self.index(row, column)), wide=True)

    def writer(self, buffer: Buffer, element: Callable[[Index, Scalar], Scalar], kind: str = "f") -> Function:
        def stores(row: Dim, column: Dim, value: Scalar) -> list[Store]:
            at = self.index(row, column)
            return [Store(buffer, expr.ravel(at, self.shape), element(at, value))]

        return writer({"row": self.count, "column": self.width}, stores, kind)

    def kernel(
        self, program: Program, name: str, label: str, functions: dict[str, Function], **options: object
    ) -> LegacyKernel:
        """Add a kernel with a workgroup for each row or, for a norm or a reduction of many short rows, for several."""
        threads = min(256, max(32, 1 << math.ceil(math.log2(max(program.bound(self.width) // 4, 1)))))
        kernel = LegacyKernel(f"portable/{name}.wgsl", label, self.count, threads, functions, options=options)
        kernel.sizes = {"ROWS": self.count, "WIDTH": self.width}
        kernel.loop_iterations = self.width * 3 // threads + 32
        kernel.options["lanes"] = threads
        if name in ("norm", "reduce") and program.bound(self.count) > 16 * program.target.multiprocessors:
            kernel.threads, kernel.groups = MAP_THREADS, expr.ceil_div(self.count, MAP_THREADS // threads)
        program.steps.append(kernel)
        return kernel

    def reduce(
        self,
        program: Program,
        label: str,
        element: Function,
        out: Buffer,
        after: Callable[[Scalar], Scalar],
        how: Reduction = REDUCTIONS["ReduceSum"],
    ) -> None:
        """Add a kernel that writes `after` of each row's total to `out`."""
        kind = element.scalars()[0].kind
        functions = {
            "element": element,
            "put": writer({"row": self.count}, lambda row, x: [Store(out, row, after(x))], kind),
        }
        serial, start = program.bound(self.width) <= _SERIAL_WIDTH, None if how.combine in ("Min", "Max") else how.start
        options = {"combine": ELEMENTWISE[how.combine].snippet(kind), "start": start, "serial": serial}
        kernel = self.kernel(program, "reduce", label, functions, type="f32" if kind == "f" else "integer", **options)
        kernel.is_sum = (how.combine, kind) == ("Add", "f")
        if serial:
            per_invocation(kernel, self.count)


def per_invocation(kernel: LegacyKernel, count: Dim) -> None:
    """Give each of `count` invocations a whole row to walk."""
    kernel.threads, kernel.groups = MAP_THREADS, expr.ceil_div(count, MAP_THREADS)
    kernel.loop_iterations = kernel.sizes["WIDTH"] + 1


def _reduce(ctx: LoweringContext) -> Tensor:
    program, entry = ctx.program, REDUCTIONS[ctx.node.op_type]
    source = program.inline(ctx.input(0))
    rows, kind = Rows(source.shape, ctx.op.reduced_axes()), "f" if kind_of(source.dtype) == "f" else "i"

    def before(at: Index) -> Scalar:
        value = scalar.convert(source.at(at), kind)
        return (
            value * value if entry.before == "Square" else scalar.apply(entry.before, value) if entry.before else value
        )

    def after(total: Scalar) -> Scalar:
        if entry.after == "Mean":
            return scalar.apply("Div", total, scalar.convert(scalar.dim(rows.width), kind))
        return scalar.convert(scalar.apply(entry.after, total) if entry.after else total, kind_of(ctx.dtype))

    if rows.width == 0:
        return ctx.computed(lambda _: scalar.constant(entry.of_nothing(ctx.dtype.numpy()), kind_of(ctx.dtype)), [])
    element = rows.reader(before)
    if element.result is not None and element.result.op == "constant" and (entry.combine, kind) == ("Add", "i"):
        total = element.result * scalar.dim(rows.width)  # the length of a mask of ones needs no kernel
        return ctx.computed(lambda _: after(total), [])
    result, buffer = program.result(ctx.shape, ctx.dtype)
    rows.reduce(program, ctx.node.op_type, element, buffer, after, entry)
    return result


def _softmax(ctx: LoweringContext) -> Tensor:
    source, old = ctx.program.inline(ctx.input(0)), ctx.op.opset < 13
    axis = ctx.op.axis(ctx.op.attr("axis", 1 if old else -1))
    rows = Rows(ctx.shape, range(axis, len(ctx.shape)) if old else [axis])
    result, buffer = ctx.program.result(ctx.shape, ctx.dtype)
    functions = {"element": rows.reader(source.at), "put": rows.writer(buffer, lambda _, value: value)}
    rows.kernel(ctx.program, "softmax", ctx.node.op_type, functions, log=ctx.node.op_type == "LogSoftmax")
    return result


def _stored_type(ctx: LoweringContext) -> ir.DataType:
    """The type that the result is cast to at once, or else its own."""
    users = ctx.node.outputs[0].consumers()
    if ctx.values.graph.uses[ctx.node.outputs[0]] == 1 and len(users) == 1 and users[0].op_type == "Cast":
        wanted = ir.DataType(users[0].attributes["to"].as_int())
        return (
            wanted
            if wanted in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) and ctx.dtype == ir.DataType.FLOAT
            else ctx.dtype
        )
    return ctx.dtype


def _normalise(
    ctx: LoweringContext, source: Tensor, gain: Tensor, bias: Tensor | None, *, centred: bool, epsilon: float
) -> Tensor:
    program = ctx.program
    program.inline(source, cheap=True)
    rows = Rows(ctx.shape, range(ctx.op.axis(ctx.op.attr("axis", -1)), len(ctx.shape)))
    result, buffer = program.result(ctx.shape, _stored_type(ctx))
    result.dtype = ctx.dtype

    def affine(at: Index, value: Scalar) -> Scalar:
        value = value * program.inline(gain).broadcast(at, ctx.shape)
        return value + program.inline(bias).broadcast(at, ctx.shape) if bias else value

    functions = {"put": rows.writer(buffer, affine), "element": rows.reader(source.at)}
    kernel = rows.kernel(program, "norm", ctx.node.op_type, functions, centred=centred, epsilon=epsilon)
    held = program.held(source)
    if not centred and not bias and held and held.dtype == buffer.dtype and gain.array is not None:
        exact = np.array_equal(gain.array.astype(buffer.dtype.numpy()), gain.array)
        if gain.shape == (rows.width,):
            gains = program.constant_buffer([gain.array], buffer.dtype if exact else ir.DataType.FLOAT)
            kernel.plain_norm = RmsNorm(held, gains, epsilon, len(gain.array))
    return result


def normalised_heads(
    program: Program,
    op_type: str,
    shape: Shape,
    read: Callable[[Index], Scalar],
    gain: Tensor,
    epsilon: float,
    to: Buffer,
) -> Callable[[Index], Scalar]:
    """The RMS norm along the last axis that an attention op applies itself."""
    rows = Rows(shape, [len(shape) - 1])
    functions = {"element": rows.reader(read), "put": rows.writer(to, lambda at, x: x * gain.at(at[-1:]))}
    rows.kernel(program, "norm", f"{op_type} (norm)", functions, centred=False, epsilon=epsilon)
    return lambda at: scalar.load(to, expr.ravel(at, shape))


def _norm(ctx: LoweringContext) -> Tensor:
    ctx.refuse_outputs(1, 2)
    centred, epsilon = ctx.node.op_type == "LayerNormalization", ctx.op.attr("epsilon", 1e-5)
    return _normalise(ctx, ctx.input(0), ctx.input(1), ctx.optional(2), centred=centred, epsilon=epsilon)


def _skip_norm(ctx: LoweringContext) -> list[Tensor | None]:
    ctx.refuse_outputs(1, 2)
    centred = ctx.node.op_type == "SkipLayerNormalization"
    addends = [tensor for tensor in (ctx.input(0), ctx.input(1), ctx.optional(4 if centred else 3)) if tensor]
    total = ctx.computed(lambda at: sum((a.broadcast(at, ctx.shape) for a in addends[1:]), addends[0].at(at)), addends)
    bias, epsilon = ctx.optional(3) if centred else None, ctx.op.attr("epsilon", 1e-12)
    return [_normalise(ctx, total, ctx.input(2), bias, centred=centred, epsilon=epsilon), None, None, total]


def _cumulative_sum(ctx: LoweringContext) -> Tensor:
    source, kind = ctx.program.inline(ctx.input(0)), kind_of(ctx.dtype)
    axis = ctx.op.axis(ctx.op.values(1)[0])
    rows, reverse, exclusive = Rows(ctx.shape, [axis]), ctx.op.attr("reverse", 0), ctx.op.attr("exclusive", 0)
    element = rows.reader(source.at)
    if (fill := element.result) is not None and fill.op == "constant" and kind == "i" and not reverse:
        return ctx.computed(lambda at: fill * scalar.dim(at[axis] + 1 - exclusive), [])
    result, buffer = ctx.program.result(ctx.shape, ctx.dtype)
    functions = {"element": element, "put": rows.writer(buffer, lambda _, value: value, kind)}
    serial = ctx.program.bound(rows.width) <= 2 * _SERIAL_WIDTH
    options = {
        "reverse": reverse,
        "exclusive": exclusive,
        "type": "f32" if kind == "f" else "integer",
        "serial": serial,
    }
    kernel = rows.kernel(ctx.program, "cumulative_sum", "CumSum", functions, **options)
    if serial:
        per_invocation(kernel, rows.count)
    return result


LOWERINGS: dict[str, Lowering] = {
    "CumSum": _cumulative_sum,
    "LogSoftmax": _softmax,
    "Softmax": _softmax,
    f"{MICROSOFT}.SkipLayerNormalization": _skip_norm,
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": _skip_norm,
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _norm),
    **dict.fromkeys(REDUCTIONS, _reduce),
}
