"""Lowerings of matrix products. Products of one input with several weights become one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index, op_name
from runtime.ops import product as contract
from runtime.plan import scalar
from runtime.plan.kernel import Store, writer
from runtime.plan.product import Product, tiled_kernel
from runtime.plan.routing import choose_route, region_buffers
from runtime.plan.scalar import Buffer, Scalar, Unsupported
from runtime.plan.site import Lowering, Site
from runtime.plan.tensor import Program, Tensor

Weight = Buffer | Callable[[Dim, Dim], Scalar]


def _weight_of(site: Site, node: ir.Node) -> np.ndarray | None:
    """A product's weight as `[n, k]`, if it is a constant matrix."""
    array = site.planner.graph.array(node.inputs[1]) if op_name(node) in ("MatMul", "Gemm") else None
    if array is None or array.ndim != 2 or array.size == 0 or node.attributes.get_int("transA"):
        return None
    return array if node.attributes.get_int("transB", 0) else array.T


def _project(site: Site, weights: Sequence[tuple[Weight, int]], k: int) -> Callable[[Index, int], Scalar]:
    """Multiply the first input by weights laid end to end. The result reads an index, shifted by a column."""
    program, source = site.program, site.input(0)
    x, rows, total = program.dense(source), source.shape[:-1], sum(n for _, n in weights)
    m, first = expr.product(rows), 0
    geometry = contract.Geometry(source.dtype, total, k, quantised=not isinstance(weights[0][0], Buffer))
    route, out = choose_route(site, contract.ROUTES, geometry, m), program.scratch(source.dtype, m * total)
    region_buffers(site, contract.recipe(route, geometry))
    for weight, n in weights:
        program.steps.append(
            Product(site.node.op_type, route.name, x, weight, out, m, program.bound(m), n, k, first, total)
        )
        first += n
    return lambda at, shift: scalar.load(out, expr.ravel(at[:-1], rows) * total + shift + at[-1])


def _with_weight(site: Site, own: np.ndarray) -> Tensor:
    program, planner, dtype = site.program, site.planner, site.dtype
    if site.node not in planner.products:
        source = site.node.inputs[0]
        assert source is not None
        siblings = {site.node: own}
        room = program.target.binding_bytes * 8 // program.target.storage(dtype).bitwidth - own.size
        for node in planner.pending_readers(source):
            weight = _weight_of(site, node) if node.inputs[0] is source and node is not site.node else None
            if weight is not None and weight.shape[1] == own.shape[1] and weight.size <= room:
                siblings[node], room = weight, room - weight.size
        blocks = [list(siblings.values())] if len(siblings) > 1 else [[rows] for rows in program.row_blocks(own, dtype)]
        read = _project(site, [(program.constant_buffer(b, dtype), sum(map(len, b))) for b in blocks], own.shape[1])
        first = 0
        for node, weight in siblings.items():
            own_choice = program.choices[site.node.name or ""]  # which holds the regions for them all
            program.choices.setdefault(node.name or "", replace(own_choice, regions={}))
            planner.products[node] = lambda at, shift=first: read(at, shift)  # type: ignore[misc]
            first += len(weight)
    return Tensor(site.shape, dtype, planner.products[site.node])


def _of_activations(site: Site, transposed: Sequence[bool] = (False, False)) -> Tensor:
    program = site.program
    a, b = (program.inline(site.input(slot), cheap=True) for slot in (0, 1))
    left = (1, *a.shape) if len(a.shape) == 1 else a.shape[::-1] if transposed[0] else a.shape
    right = (*b.shape, 1) if len(b.shape) == 1 else b.shape[::-1] if transposed[1] else b.shape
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
    return _scaled(site, product, site.optional(2), attr("alpha", 1.0), attr("beta", 1.0))


def _scaled(site: Site, product: Tensor, bias: Tensor | None, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    def at(index: Index) -> Scalar:
        value = product.at(index) * scalar.constant(alpha)
        return value + bias.broadcast(index, site.shape) * scalar.constant(beta) if bias else value

    return site.computed(at, [product, bias]) if bias or alpha != 1 else product


def _packed(program: Program, packed: np.ndarray, width: int) -> Callable[[Dim], Scalar]:
    """Read unsigned fields of `width` bits from bytes, the lowest first, without expanding them."""
    raw = packed.reshape(-1)
    words = (np.pad(raw, (0, -raw.size % 4)) if raw.size % 4 else raw).view(np.int32)
    table, fields = program.constant(words, ir.DataType.INT32), 32 // width
    return lambda field: scalar.convert(scalar.bits(table.at((field // fields,)), field % fields * width, width), "f")


def _dequantiser(site: Site, slots: tuple[int, int, int], n: int, k: int, block: int) -> Callable[[Dim, Dim], Scalar]:
    """Element `(n, k)` of a weight quantised in blocks along `k`. `slots` hold its data, scales and zero points."""
    program, width, blocks = site.program, site.op.attr("bits", 4), -(-k // block)
    data, zeros = (site.planner.graph.array(site.node.inputs[s]) if site.op.has(s) else None for s in slots[::2])
    scales = site.input(slots[1])
    if data is None or data.dtype != np.uint8 or width not in (2, 4, 8) or (site.op.has(slots[2]) and zeros is None):
        raise Unsupported("its weights are not constant bytes of 2, 4 or 8 bits a value")
    row, zero_row = data.size // n * 8 // width, -(-blocks * width // 8) * 8 // width
    zero_count = n * (zero_row * width // 8 if zeros is not None and zeros.dtype == np.uint8 else blocks)
    if row < k or scales.count != n * blocks or (zeros is not None and zeros.size != zero_count):
        raise Mismatch("the sizes of its weights, scales and zero points do not agree")
    level = _packed(program, data, width)
    packed_zero = _packed(program, zeros, width) if zeros is not None and zeros.dtype == np.uint8 else None

    def element(column: Dim, depth: Dim) -> Scalar:
        at = (column, depth // block)
        if packed_zero is not None:
            zero = packed_zero(column * zero_row + at[1])
        else:
            zero = (
                scalar.constant(1 << (width - 1)) if zeros is None else site.input(slots[2]).reshaped(at, (n, blocks))
            )
        return (level(column * row + depth) - zero) * scales.reshaped(at, (n, blocks))

    return element


def _matmul_nbits(site: Site) -> Tensor:
    op = site.op
    if op.has(4) or op.attr("weight_prepacked", 0):
        raise Unsupported("no kernel takes g_idx or prepacked weights")
    n, k = op.required("N"), op.required("K")
    read = _project(site, [(_dequantiser(site, (1, 2, 3), n, k, op.required("block_size")), n)], k)
    return _scaled(site, Tensor(site.shape, site.dtype, lambda at: read(at, 0)), site.optional(5))


def _gather_quantized(site: Site) -> Tensor:
    op, picks = site.op, site.input(1)
    rows, width = op.shape()[0], site.shape[-1]
    plain = (
        len(op.shape()) == 2 and op.axis(op.attr("gather_axis", 0)) == 0 and op.axis(op.attr("quantize_axis", 1)) == 1
    )
    if not plain or not isinstance(rows, int) or not isinstance(width, int):
        raise Unsupported("no kernel gathers other than whole rows of a matrix")
    element = _dequantiser(site, (0, 2, 3), rows, width, op.attr("block_size", 128))
    return site.computed(lambda at: element(site.program.index(picks.at(at[:-1]), rows, site.node), at[-1]), [picks])


LOWERINGS: dict[str, Lowering] = {
    "Gemm": _matmul,
    "MatMul": _matmul,
    f"{MICROSOFT}.GatherBlockQuantized": _gather_quantized,
    f"{MICROSOFT}.MatMulNBits": _matmul_nbits,
}
