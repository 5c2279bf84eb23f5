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
from runtime.ops import product as contract
from runtime.plan import scalar
from runtime.plan.kernel import Store, writer
from runtime.plan.product import Product, tiled_kernel
from runtime.plan.quantised import Quantised, constants_of, quantised
from runtime.plan.routing import choose_route, region_buffers
from runtime.plan.scalar import Buffer, Scalar, Unsupported
from runtime.plan.site import Lowering, Site
from runtime.plan.tensor import Tensor


def _weight_of(site: Site, node: ir.Node) -> np.ndarray | None:
    """A product's weight as `[n, k]`, if it is a constant matrix."""
    array = site.planner.graph.array(node.inputs[1]) if op_name(node) in ("MatMul", "Gemm") else None
    if array is None or array.ndim != 2 or array.size == 0 or node.attributes.get_int("transA"):
        return None
    return array if node.attributes.get_int("transB", 0) else array.T


def _project(site: Site, weights: Sequence[tuple[Buffer | Quantised, int]], k: int) -> Callable[[Index, int], Scalar]:
    """Multiply the first input by weights laid end to end. The result reads an index, shifted by a column."""
    program, source, (sample, _) = site.program, site.input(0), weights[0]
    x, rows, total = program.dense(source), source.shape[:-1], sum(n for _, n in weights)
    m, first = expr.product(rows), 0
    packing = (sample.bits, sample.words is not None) if isinstance(sample, Quantised) else (0, k % 8 == 0)
    geometry = contract.Geometry(source.dtype, max(program.bound(m), 1), total, k, *packing)
    route, out = choose_route(site, contract.ROUTES, geometry, m), program.scratch(source.dtype, m * total)
    splits = max(contract.split_count(geometry, program.target), 2) if route.name == "split_k" else 1
    regions = region_buffers(site, contract.recipe(route, geometry, rows=m, splits=splits))
    for weight, n in weights:
        if isinstance(weight, Quantised) and (unpacked := regions.get("unpacked")):
            program.copy(Tensor((n, k), source.dtype, weight.at, label="unpack"), unpacked)
            weight = unpacked
        step = Product(
            site.node.op_type, route.name, x, weight, out, m, n, k, first, total, regions.get("partials"), splits
        )
        program.steps.append(step)
        first += n
    return lambda at, shift: scalar.load(out, expr.ravel(at[:-1], rows) * total + shift + at[-1])


def _siblings(site: Site, size_of: Callable[[ir.Node], int | None]) -> list[ir.Node]:
    """This node, and the later products of its input that can join it. `size_of` gives such a weight's bytes."""
    found, source = [site.node], site.node.inputs[0]
    assert source is not None
    room = site.program.target.binding_bytes - (size_of(site.node) or site.program.target.binding_bytes)
    for node in site.planner.pending_readers(source):
        if node is not site.node and node.inputs[0] is source and (size := size_of(node)) and size <= room:
            found.append(node)
            room -= size
    return found


def _share(site: Site, widths: dict[ir.Node, int], read: Callable[[Index, int], Scalar]) -> None:
    """Give each sibling its columns of one product. The first holds the regions for them all."""
    choices = site.program.choices
    for node, first in zip(widths, accumulate(widths.values(), initial=0), strict=False):
        choices.setdefault(node.name or "", replace(choices[site.node.name or ""], regions={}))
        site.planner.products[node] = lambda at, shift=first: read(at, shift)  # type: ignore[misc]


def _with_weight(site: Site, own: np.ndarray) -> Tensor:
    program, dtype, k = site.program, site.dtype, own.shape[1]

    def size_of(node: ir.Node) -> int | None:
        weight = _weight_of(site, node)
        return (
            None
            if weight is None or weight.shape[1] != k
            else weight.size * program.target.storage(dtype).bitwidth // 8
        )

    if site.node not in site.planner.products:
        siblings = {node: weight for node in _siblings(site, size_of) if (weight := _weight_of(site, node)) is not None}
        blocks = [list(siblings.values())] if len(siblings) > 1 else [[rows] for rows in program.row_blocks(own, dtype)]
        read = _project(site, [(program.constant_buffer(b, dtype), sum(map(len, b))) for b in blocks], k)
        _share(site, {node: len(weight) for node, weight in siblings.items()}, read)
    return Tensor(site.shape, dtype, site.planner.products[site.node])


def _of_activations(site: Site, transposed: Sequence[bool] = (False, False)) -> Tensor:
    program = site.program
    a, b = (program.inline(site.input(slot), cheap=True) for slot in (0, 1))
    left = (1, *a.shape) if len(a.shape) == 1 else swapped(a.shape, transposed[0])
    right = (*b.shape, 1) if len(b.shape) == 1 else swapped(b.shape, transposed[1])
    batches, (m, k), n = program.dims.broadcast(left[:-2], right[:-2]), left[-2:], right[-1]
    if k == 0:
        return site.moved(lambda _: scalar.constant(0), [])

    def element(tensor: Tensor, flip: bool, batch: Dim, i: Dim, j: Dim) -> Scalar:
        if len(tensor.shape) == 1:
            return tensor.at((i + j,))
        return tensor.broadcast(
            (*expr.unravel(batch, batches), *((j, i) if flip else (i, j))), (*batches, *tensor.shape[-2:])
        )

    if k == 1 and min(len(a.shape), len(b.shape)) > 1 and not any(transposed):  # an outer product
        return site.computed(lambda at: a.broadcast(at, site.shape) * b.broadcast(at, site.shape), [a, b])
    result, buffer = program.result(site.shape, site.dtype)
    count = expr.product(batches)
    kernel = tiled_kernel(
        program,
        site.node.op_type,
        (count, m, n, k),
        lambda *at: element(a, transposed[0], *at),
        lambda *at: element(b, transposed[1], *at),
        writer({"row": count * m, "column": n}, lambda row, column, total: [Store(buffer, row * n + column, total)]),
    )
    program.steps.append(kernel)
    return result


def _matmul(site: Site) -> Tensor:
    if not site.dtype.is_floating_point():
        raise Unsupported("no kernel multiplies integer matrices")
    weight, attr = _weight_of(site, site.node), site.op.attr
    product = (
        _of_activations(site, (attr("transA", 0), attr("transB", 0))) if weight is None else _with_weight(site, weight)
    )
    beta = attr("beta", 1.0)
    return _scaled(site, product, site.optional(2) if beta else None, attr("alpha", 1.0), beta)


def _scaled(site: Site, product: Tensor, bias: Tensor | None, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    def at(index: Index) -> Scalar:
        value = product.at(index) * scalar.constant(alpha)
        return value + bias.broadcast(index, site.shape) * scalar.constant(beta) if bias else value

    return site.computed(at, [product, bias]) if bias or alpha != 1 else product


def _matmul_nbits(site: Site) -> Tensor:
    op, slots = site.op, (1, 2, 3)
    if op.has(4) or op.attr("weight_prepacked", 0):
        raise Unsupported("no kernel takes g_idx or prepacked weights")

    def layout(node: ir.Node) -> Hashable:
        """Equal for weights whose arrays can be laid end to end; None for one that cannot."""
        arrays, n = constants_of(site, node, slots), node.attributes.get_int("N", 0)
        given = [value is not None for value in (*node.inputs[1:5], None, None)[:4]]
        if op_name(node) != op_name(site.node) or not n or given != [*(a is not None for a in arrays), False]:
            return None
        if any(array is not None and array.nbytes % 4 for array in arrays):
            return None
        names = ("K", "bits", "block_size", "weight_prepacked")
        return (*map(node.attributes.get_int, names), *(a is not None and (a.dtype, a.size / n) for a in arrays))

    def size_of(node: ir.Node) -> int | None:
        alike = (own := layout(site.node)) is not None and layout(node) == own
        return getattr(constants_of(site, node, slots)[0], "nbytes", None) if alike else None

    if site.node not in site.planner.products:
        widths = {node: node.attributes.get_int("N") or op.required("N") for node in _siblings(site, size_of)}
        n, k = sum(widths.values()), op.required("K")
        _share(
            site,
            widths,
            _project(site, [(quantised(site, list(widths), slots, n, k, op.required("block_size")), n)], k),
        )
    return _scaled(site, Tensor(site.shape, site.dtype, site.planner.products[site.node]), site.optional(5))


def _gather_quantized(site: Site) -> Tensor:
    op, picks = site.op, site.input(1)
    rows, width = op.shape()[0], site.shape[-1]
    plain = (
        len(op.shape()) == 2 and op.axis(op.attr("gather_axis", 0)) == 0 and op.axis(op.attr("quantize_axis", 1)) == 1
    )
    if not plain or not isinstance(rows, int) or not isinstance(width, int):
        raise Unsupported("no kernel gathers other than whole rows of a matrix")
    element = quantised(site, [site.node], (0, 2, 3), rows, width, op.attr("block_size", 128))
    return site.computed(lambda at: element(site.program.index(picks.at(at[:-1]), rows, site.node), at[-1]), [picks])


LOWERINGS: dict[str, Lowering] = {
    "Gemm": _matmul,
    "MatMul": _matmul,
    f"{MICROSOFT}.GatherBlockQuantized": _gather_quantized,
    f"{MICROSOFT}.MatMulNBits": _matmul_nbits,
}
