"""Lowerings of matrix products. Products of one input with several weights become one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index, op_name
from runtime.graph.rules import swapped
from runtime.ops import matmul as contract
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Store, writer
from runtime.plan.ir.scalar import Buffer, Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.matmul.kernels import MatmulStep
from runtime.plan.lower.matmul.quantized import QuantizedWeight, constants_of, quantized
from runtime.plan.lower.routing import choose_route, region_buffers
from runtime.plan.lower.tiled_matmul import tiled_matmul


def _weight_of(ctx: LoweringContext, node: ir.Node) -> np.ndarray | None:
    """A product's weight as `[n, k]`, if it is a constant matrix."""
    array = ctx.values.graph.array(node.inputs[1]) if op_name(node) in ("MatMul", "Gemm") else None
    if array is None or array.ndim != 2 or array.size == 0 or node.attributes.get_int("transA"):
        return None
    return array if node.attributes.get_int("transB", 0) else array.T


def _project(
    ctx: LoweringContext, weights: Sequence[tuple[Buffer | QuantizedWeight, int]], k: int
) -> Callable[[Index, int], Scalar]:
    """Multiply the first input by weights laid end to end. The result reads an index, shifted by a column."""
    program, source, (sample, _) = ctx.program, ctx.input(0), weights[0]
    x, rows, total = program.dense(source), source.shape[:-1], sum(n for _, n in weights)
    m, first = expr.product(rows), 0
    packing = (sample.bits, sample.words is not None) if isinstance(sample, QuantizedWeight) else (0, k % 8 == 0)
    geometry = contract.Geometry(source.dtype, max(program.bound(m), 1), total, k, *packing)
    route, out = choose_route(ctx, contract.ROUTES, geometry, m), program.scratch(source.dtype, m * total)
    splits = max(contract.split_count(geometry, program.target), 2) if route.name == "split_k" else 1
    regions = region_buffers(ctx, contract.recipe(route, geometry, rows=m, splits=splits))
    for weight, n in weights:
        if isinstance(weight, QuantizedWeight) and (unpacked := regions.get("unpacked")):
            program.copy(Tensor((n, k), source.dtype, weight.at, label="unpack"), unpacked)
            weight = unpacked
        step = MatmulStep(
            ctx.node.op_type, route.name, x, weight, out, m, n, k, first, total, regions.get("partials"), splits
        )
        program.steps.append(step)
        first += n
    return lambda at, shift: scalar.load(out, expr.ravel(at[:-1], rows) * total + shift + at[-1])


def _siblings(ctx: LoweringContext, size_of: Callable[[ir.Node], int | None]) -> list[ir.Node]:
    """This node, and the later products of its input that can join it. `size_of` gives such a weight's bytes."""
    found, source = [ctx.node], ctx.node.inputs[0]
    assert source is not None
    room = ctx.program.target.binding_bytes - (size_of(ctx.node) or ctx.program.target.binding_bytes)
    for node in ctx.values.pending_readers(source):
        if node is not ctx.node and node.inputs[0] is source and (size := size_of(node)) and size <= room:
            found.append(node)
            room -= size
    return found


def _share(ctx: LoweringContext, widths: dict[ir.Node, int], read: Callable[[Index, int], Scalar]) -> None:
    """Give each sibling its columns of one product. The first holds the regions for them all."""
    choices = ctx.program.choices
    for node, first in zip(widths, accumulate(widths.values(), initial=0), strict=False):
        choices.setdefault(node.name or "", replace(choices[ctx.node.name or ""], regions={}))
        ctx.values.products[node] = lambda at, shift=first: read(at, shift)  # type: ignore[misc]


def _with_weight(ctx: LoweringContext, own: np.ndarray) -> Tensor:
    program, dtype, k = ctx.program, ctx.dtype, own.shape[1]

    def size_of(node: ir.Node) -> int | None:
        weight = _weight_of(ctx, node)
        return (
            None
            if weight is None or weight.shape[1] != k
            else weight.size * program.target.storage(dtype).bitwidth // 8
        )

    if ctx.node not in ctx.values.products:
        siblings = {node: weight for node in _siblings(ctx, size_of) if (weight := _weight_of(ctx, node)) is not None}
        blocks = [list(siblings.values())] if len(siblings) > 1 else [[rows] for rows in program.row_blocks(own, dtype)]
        read = _project(ctx, [(program.constant_buffer(b, dtype), sum(map(len, b))) for b in blocks], k)
        _share(ctx, {node: len(weight) for node, weight in siblings.items()}, read)
    return Tensor(ctx.shape, dtype, ctx.values.products[ctx.node])


def _of_activations(ctx: LoweringContext, transposed: Sequence[bool] = (False, False)) -> Tensor:
    program = ctx.program
    a, b = (program.inline(ctx.input(slot), cheap=True) for slot in (0, 1))
    left = (1, *a.shape) if len(a.shape) == 1 else swapped(a.shape, transposed[0])
    right = (*b.shape, 1) if len(b.shape) == 1 else swapped(b.shape, transposed[1])
    batches, (m, k), n = program.dims.broadcast(left[:-2], right[:-2]), left[-2:], right[-1]
    if k == 0:
        return ctx.moved(lambda _: scalar.constant(0), [])

    def element(tensor: Tensor, flip: bool, batch: Dim, i: Dim, j: Dim) -> Scalar:
        if len(tensor.shape) == 1:
            return tensor.at((i + j,))
        return tensor.broadcast(
            (*expr.unravel(batch, batches), *((j, i) if flip else (i, j))), (*batches, *tensor.shape[-2:])
        )

    if k == 1 and min(len(a.shape), len(b.shape)) > 1 and not any(transposed):  # an outer product
        return ctx.computed(lambda at: a.broadcast(at, ctx.shape) * b.broadcast(at, ctx.shape), [a, b])
    result, buffer = program.result(ctx.shape, ctx.dtype)
    count = expr.product(batches)
    kernel = tiled_matmul(
        program,
        ctx.node.op_type,
        batch=count,
        m=m,
        n=n,
        k=k,
        left=lambda *at: element(a, transposed[0], *at),
        right=lambda *at: element(b, transposed[1], *at),
        epilogue=writer(
            {"row": count * m, "column": n}, lambda row, column, total: [Store(buffer, row * n + column, total)]
        ),
    )
    program.steps.append(kernel)
    return result


def _matmul(ctx: LoweringContext) -> Tensor:
    if not ctx.dtype.is_floating_point():
        raise Unsupported("no kernel multiplies integer matrices")
    weight, attr = _weight_of(ctx, ctx.node), ctx.op.attr
    product = (
        _of_activations(ctx, (attr("transA", 0), attr("transB", 0))) if weight is None else _with_weight(ctx, weight)
    )
    beta = attr("beta", 1.0)
    return _scaled(ctx, product, ctx.optional(2) if beta else None, attr("alpha", 1.0), beta)


def _scaled(
    ctx: LoweringContext, product: Tensor, bias: Tensor | None, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    def at(index: Index) -> Scalar:
        value = product.at(index) * scalar.constant(alpha)
        return value + bias.broadcast(index, ctx.shape) * scalar.constant(beta) if bias else value

    return ctx.computed(at, [product, bias]) if bias or alpha != 1 else product


def _matmul_nbits(ctx: LoweringContext) -> Tensor:
    op, slots = ctx.op, (1, 2, 3)
    if op.has(4) or op.attr("weight_prepacked", 0):
        raise Unsupported("no kernel takes g_idx or prepacked weights")

    def layout(node: ir.Node) -> Hashable:
        """Equal for weights whose arrays can be laid end to end; None for one that cannot."""
        arrays, n = constants_of(ctx, node, slots), node.attributes.get_int("N", 0)
        given = [value is not None for value in (*node.inputs[1:5], None, None)[:4]]
        if op_name(node) != op_name(ctx.node) or not n or given != [*(a is not None for a in arrays), False]:
            return None
        if any(array is not None and array.nbytes % 4 for array in arrays):
            return None
        names = ("K", "bits", "block_size", "weight_prepacked")
        return (*map(node.attributes.get_int, names), *(a is not None and (a.dtype, a.size / n) for a in arrays))

    def size_of(node: ir.Node) -> int | None:
        alike = (own := layout(ctx.node)) is not None and layout(node) == own
        return getattr(constants_of(ctx, node, slots)[0], "nbytes", None) if alike else None

    if ctx.node not in ctx.values.products:
        widths = {node: node.attributes.get_int("N") or op.required("N") for node in _siblings(ctx, size_of)}
        n, k = sum(widths.values()), op.required("K")
        _share(
            ctx,
            widths,
            _project(ctx, [(quantized(ctx, list(widths), slots, n, k, op.required("block_size")), n)], k),
        )
    return _scaled(ctx, Tensor(ctx.shape, ctx.dtype, ctx.values.products[ctx.node]), ctx.optional(5))


def _gather_quantized(ctx: LoweringContext) -> Tensor:
    op, picks = ctx.op, ctx.input(1)
    rows, width = op.shape()[0], ctx.shape[-1]
    plain = (
        len(op.shape()) == 2 and op.axis(op.attr("gather_axis", 0)) == 0 and op.axis(op.attr("quantize_axis", 1)) == 1
    )
    if not plain or not isinstance(rows, int) or not isinstance(width, int):
        raise Unsupported("no kernel gathers other than whole rows of a matrix")
    element = quantized(ctx, [ctx.node], (0, 2, 3), rows, width, op.attr("block_size", 128))
    return ctx.computed(lambda at: element(ctx.program.index(picks.at(at[:-1]), rows, ctx.node), at[-1]), [picks])


LOWERINGS: dict[str, Lowering] = {
    "Gemm": _matmul,
    "MatMul": _matmul,
    f"{MICROSOFT}.GatherBlockQuantized": _gather_quantized,
    f"{MICROSOFT}.MatMulNBits": _matmul_nbits,
}
