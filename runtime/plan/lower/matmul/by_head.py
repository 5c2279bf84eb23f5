"""Matmuls with a weight for each head. The result lies token by token, as attention and the next projection read it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.ops.matmul_by_head import ROUTES, Geometry
from runtime.ops.routing import MAX_ELEMENTS
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, Store, reader, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.stacked_rows import for_all_rows
from runtime.plan.ir.stacking import Stacking
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.addresses import stored_element
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.routing import choose_route
from runtime.plan.lower.tiled_matmul import tiled_matmul

_MAX_RING_BYTES = 110 << 10  # so that a multiprocessor can hold two blocks
_DEPTH = 64  # how much of k a stage of the ring holds
_MATVEC_COLUMNS = 64  # of a workgroup


@dataclass(frozen=True, kw_only=True)
class TensorByHeadOptions(Options):
    template = "cuda/matmul_by_head.cu"

    geometry: Geometry
    tile_rows: int
    tile_columns: int
    stages: int


@dataclass(frozen=True, kw_only=True)
class MatvecByHeadOptions(Options):
    template = "portable/matvec_by_head.wgsl"

    geometry: Geometry


@dataclass(frozen=True, kw_only=True)
class _Product:
    program: Program
    geometry: Geometry
    x: Tensor  # `[rows, heads, k]`, of one request
    weight: Buffer
    out: Buffer
    stacking: Stacking | None  # given if one launch takes the rows of all requests

    @property
    def rows(self) -> Dim:
        return self.stacking.total(self.x.shape[0]) if self.stacking else self.x.shape[0]

    def for_launch(self, function: Function) -> Function:
        """`function` takes a `row` of one request."""
        return for_all_rows(function, self.x.shape[0], self.stacking) if self.stacking else function

    def x_reader(self) -> Function:
        extents = {"batch": self.geometry.heads, "row": self.x.shape[0], "k": self.geometry.k}
        return self.for_launch(reader(extents, lambda head, row, depth: self.x.at((row, head, depth))))

    def store(self, row: Dim, head: Dim, column: Dim, total: Scalar) -> list[Store]:
        return [Store(self.out, (row * self.geometry.heads + head) * self.geometry.n + column, total)]


def _on_tensor_cores(product: _Product) -> Kernel:
    geometry = product.geometry
    program = product.program
    tile_rows = min(max(1 << (geometry.rows - 1).bit_length(), 16), 128)
    tile_columns = 64 if tile_rows <= 32 else 128
    stage_bytes = 2 * (tile_rows * (_DEPTH + 8) + _DEPTH * (tile_columns + 8))
    stages = min(-(-geometry.k // _DEPTH), min(program.target.shared_bytes, _MAX_RING_BYTES) // stage_bytes)

    def address(row: Dim, head: Dim) -> Scalar:
        return stored_element(program, product.x, (row, head, 0), as_address=True)

    x_row = reader({"row": product.x.shape[0], "head": geometry.heads}, address, wide=True)
    return Kernel(
        label="",
        options=TensorByHeadOptions(geometry=geometry, tile_rows=tile_rows, tile_columns=tile_columns, stages=stages),
        groups=expr.ceil_div(product.rows, tile_rows) * geometry.heads * -(-geometry.n // tile_columns),
        threads=128,
        functions={"x_row": product.for_launch(x_row)},
        arrays={"weight": Array(product.weight), "out": Array(product.out, written=True)},
        sizes={"M": product.rows},
        shared_bytes=stages * stage_bytes,
    )


def _matvec(product: _Product) -> Kernel:
    geometry = product.geometry
    put = writer({"row": product.rows, "head": geometry.heads, "column": geometry.n}, product.store)
    return Kernel(
        label="",
        options=MatvecByHeadOptions(geometry=geometry),
        groups=geometry.heads * -(-geometry.n // _MATVEC_COLUMNS),
        threads=256,
        functions={"x": product.x_reader(), "put": put},
        arrays={"weight": Array(product.weight, width=4)},
        sizes={"M": product.rows},
        loop_iterations=geometry.k // 16,
    )


def _tiled(product: _Product) -> Kernel:
    geometry = product.geometry
    rows = product.rows

    def stores(head_and_row: Dim, column: Dim, total: Scalar) -> list[Store]:
        head, row = expr.unravel(head_and_row, (geometry.heads, rows))
        return product.store(row, head, column, total)

    def weight(*at: Dim) -> Scalar:
        return scalar.load(product.weight, expr.ravel(at, (geometry.heads, geometry.k, geometry.n)))

    kernel = tiled_matmul(
        product.program,
        "",
        batch=geometry.heads,
        m=rows,
        n=geometry.n,
        k=geometry.k,
        left=lambda *_: scalar.constant(0),
        right=weight,
        epilogue=writer({"row": geometry.heads * rows, "column": geometry.n}, stores),
    )
    return replace(kernel, functions={**kernel.functions, "left": product.x_reader()})


_ROUTE_LOWERINGS: dict[str, Callable[[_Product], Kernel]] = {
    "tensor_by_head": _on_tensor_cores,
    "matvec_by_head": _matvec,
    "tiled_by_head": _tiled,
}


def weight_by_head(ctx: LoweringContext) -> np.ndarray | None:
    """The constant `[heads, k, n]`, if the node multiplies `[..., heads, m, k]` by one that fits a binding."""
    array = ctx.values.graph.array(ctx.node.inputs[1])
    if array is None or array.ndim < 3 or array.size == 0 or array.size != np.prod(array.shape[-3:]):
        return None
    heads, k, _ = array.shape[-3:]
    shape = ctx.op.shape(0)
    if len(shape) != len(ctx.shape) or shape[-3] != heads or shape[-1] != k:
        return None
    fits = array.size <= min(ctx.program.target.max_elements(ctx.dtype), MAX_ELEMENTS)
    return array[(0,) * (array.ndim - 3)] if fits else None


def multiply_by_head(ctx: LoweringContext, weight: np.ndarray) -> Tensor:
    program = ctx.program
    heads, k, n = weight.shape
    source = program.inline(ctx.input(0), cheap=True)
    row_shape = (*ctx.shape[:-3], ctx.shape[-2])
    own_rows = expr.product(row_shape)

    def x_element(at: Index) -> Scalar:
        *outer, inner = expr.unravel(at[0], row_shape)
        return source.at((*outer, at[1], inner, at[2]))

    stacking = program.stacking if program.stacking and program.stacking.is_even(own_rows) else None
    rows = stacking.total(own_rows) if stacking else own_rows
    geometry = Geometry(ctx.dtype, max(program.bound(rows), 1), heads, n, k)
    route = choose_route(ctx, ROUTES, geometry, rows)
    out = program.scratch(ctx.dtype, own_rows * heads * n)
    out.holds_matrix = stacking is not None
    product = _Product(
        program=program,
        geometry=geometry,
        x=Tensor((own_rows, heads, k), ctx.dtype, x_element),
        weight=program.constant_buffer([weight], ctx.dtype),
        out=out,
        stacking=stacking,
    )
    kernel = replace(
        _ROUTE_LOWERINGS[route.name](product),
        label=f"{ctx.node.op_type} ({route.name})",
        bytes_moved=product.weight.size + rows * heads * (k + n) * (out.dtype.bitwidth // 8),
        operations=2 * rows * weight.size,
        for_all_requests=stacking is not None,
    )
    program.steps.append(kernel)

    def element(at: Index) -> Scalar:
        *outer, head, inner, column = at
        return scalar.load(out, (expr.ravel((*outer, inner), row_shape) * heads + head) * n + column)

    return Tensor(ctx.shape, ctx.dtype, element)
