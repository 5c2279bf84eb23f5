"""Matmuls with a constant weight. Siblings, which multiply the same input, are packed into one: Q, K and V, say."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.ops import matmul
from runtime.ops.routing import MAX_ELEMENTS
from runtime.plan.ir import scalar
from runtime.plan.ir.matmul import DenseWeight, Epilogue, MatmulStep, Weight, store_sums
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.matmul.registry import ROUTE_LOWERINGS
from runtime.plan.lower.routing import choose_route, region_buffers


@dataclass(frozen=True)
class _Output:
    """The columns of `buffer[*row_shape, stride]` from `first_column` on."""

    buffer: Buffer
    row_shape: Shape
    stride: int
    first_column: int = 0

    def element(self, index: Index) -> Scalar:
        row = expr.ravel(index[:-1], self.row_shape)
        return scalar.load(self.buffer, row * self.stride + self.first_column + index[-1])


def find_siblings(ctx: LoweringContext, packed_bytes: Callable[[ir.Node], int | None]) -> list[ir.Node]:
    """This node, and the later matmuls of its input whose weights fit in one binding with its own.

    `packed_bytes` gives the size of a node's weight, or None if that cannot be packed with this node's.
    """
    siblings = [ctx.node]
    own_bytes = packed_bytes(ctx.node)
    if not own_bytes:
        return siblings
    room = min(ctx.program.target.binding_bytes, 2 * MAX_ELEMENTS) - own_bytes  # for elements of two bytes or more
    source = ctx.node.inputs[0]
    assert source is not None
    for node in ctx.values.pending_readers(source):
        if node is ctx.node or node.inputs[0] is not source:
            continue
        size = packed_bytes(node)
        if size and size <= room:
            siblings.append(node)
            room -= size
    return siblings


def packed(ctx: LoweringContext, arrays: Sequence[np.ndarray]) -> DenseWeight:
    """Matrices of shape `[n, k]`, laid end to end."""
    buffer = ctx.program.constant_buffer(arrays, ctx.dtype)
    return DenseWeight(n=sum(map(len, arrays)), k=arrays[0].shape[1], buffer=buffer)


def in_bindings(ctx: LoweringContext, array: np.ndarray) -> list[DenseWeight]:
    """A matrix of shape `[n, k]`, in as many pieces as it needs bindings."""
    return [packed(ctx, [block]) for block in ctx.program.row_blocks(array, ctx.dtype)]


def project(
    ctx: LoweringContext, weights: Sequence[Weight], widths: Mapping[ir.Node, int], source: Tensor | None = None
) -> None:
    """Multiply `source` by `weights`, laid end to end, and deal out the columns to the siblings in `widths`.

    By default it is the first input. This node's route serves them all, and this node holds its regions.
    """
    output = _add_steps(ctx, weights, source or ctx.input(0))
    choices = ctx.program.choices
    own_choice = choices[ctx.node.name or ""]
    first_column = 0
    for node, width in widths.items():
        choices.setdefault(node.name or "", replace(own_choice, regions={}))
        ctx.values.projections[node] = replace(output, first_column=first_column).element
        first_column += width


def _add_steps(ctx: LoweringContext, weights: Sequence[Weight], source: Tensor) -> _Output:
    """Choose one route for all the weights, and add a step for each."""
    program = ctx.program
    x = program.materialize(source)
    m = expr.product(source.shape[:-1])
    rows = m
    routes = matmul.ROUTES
    stacks_rows = _can_stack_rows(program, m, weights)
    if stacks_rows:
        assert program.stacking is not None
        rows = program.stacking.total(m)
        x = program.as_matrix(source, x)
    elif program.stacking:
        routes = tuple(route for route in routes if not route.needs_all_rows)
    geometry = matmul.Geometry(
        dtype=source.dtype,
        rows=max(program.bound(rows), 1),
        n=sum(weight.n for weight in weights),
        k=weights[0].k,
        bits=weights[0].bits,
        in_vectors=weights[0].vectors is not None,
        is_repacked=weights[0].repacked is not None,
    )
    route = choose_route(ctx, routes, geometry, rows)
    assert isinstance(route, matmul.MatmulRoute)
    splits = route.num_splits(geometry, program.target)
    regions = region_buffers(ctx, matmul.recipe(route, geometry, rows=m, splits=splits))
    out = program.scratch(source.dtype, m * geometry.n)
    out.holds_matrix = stacks_rows

    first_column = 0
    for weight in weights:
        if "unpacked" in regions:
            weight = _unpack(program, weight, source.dtype, regions["unpacked"])
        store = store_sums(out, rows=m, columns=weight.n, stride=geometry.n, first_column=first_column)
        step = MatmulStep(
            op_type=ctx.node.op_type,
            route=route.name,
            fusible=ROUTE_LOWERINGS[route.backend, route.name].fusible_for(geometry),
            x=x,
            weight=weight,
            m=m,
            epilogue=Epilogue(function=store, columns=weight.n),
            out=out,
            out_stride=geometry.n,
            splits=splits,
            partials=regions.get("partials"),
            stacks_rows=stacks_rows,
        )
        program.steps.append(step)
        first_column += weight.n
    return _Output(out, source.shape[:-1], geometry.n)


def _can_stack_rows(program: Program, m: Dim, weights: Sequence[Weight]) -> bool:
    """Whether the plan is for many requests, whose rows can be counted and whose weights are the same."""
    if program.stacking is None or m == 0 or not program.stacking.is_even(m):
        return False
    elements = [weight.element(expr.index("n", weight.n), expr.index("k", weight.k)) for weight in weights]
    offsets = [offset for value in scalar.walk(*elements) for offset in scalar.offsets_of(value)]
    has_lengths = any(symbol.end is None for symbol in expr.symbols(*offsets))
    return not has_lengths and all(buffer.kind == "constant" for buffer in scalar.buffers_of(*elements))


def _unpack(program: Program, weight: Weight, dtype: ir.DataType, buffer: Buffer) -> DenseWeight:
    """Add a step that writes out a quantized weight's elements."""
    elements = Tensor((weight.n, weight.k), dtype, lambda index: weight.element(*index), label="unpack")
    buffer.part = 0  # all requests share it
    program.copy(elements, buffer)
    return DenseWeight(n=weight.n, k=weight.k, buffer=buffer)
