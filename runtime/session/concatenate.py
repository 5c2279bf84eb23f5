"""Concatenate or stack any number of tensors on the device, with no plan that depends on their number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.backends.base import COPY_ALIGNMENT
from runtime.errors import BackendError, FeedError
from runtime.execution.executable import Executable
from runtime.execution.memory import bucket, on_host, store
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.kernel import Store, map_kernel
from runtime.plan.ir.scalar import STORABLE, Buffer, Unsupported
from runtime.plan.planner import Planner
from runtime.session.workspace import Workspace

_KEPT_JOINERS = 8


def checked_axis(node: ir.Node, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise FeedError(f"{node.op_type} node {node.name!r} names axis {axis}, which does not exist at rank {rank}")
    return axis % rank


def join(space: Workspace, graph: Graph, node: ir.Node, pieces: Sequence[Any], axis: int, *, stack: bool) -> Any:
    """`pieces` end to end along `axis`, which is a new one with `stack`."""
    axis = checked_axis(node, axis, pieces[0].ndim + stack)
    shapes = [(*piece.shape[:axis], 1, *piece.shape[axis:]) if stack else piece.shape for piece in pieces]
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    for piece, own in zip(pieces, shapes, strict=True):
        if (piece.dtype, piece.ndim, own[:axis], own[axis + 1 :]) != (pieces[0].dtype, pieces[0].ndim, before, after):
            described = " and ".join(f"{each.dtype}{list(each.shape)}" for each in (pieces[0], piece))
            raise FeedError(f"{node.op_type} node {node.name!r} cannot join {described} along axis {axis}")
    shape = (*before, sum(own[axis] for own in shapes), *after)
    if 0 in shape:
        return np.empty(shape, pieces[0].dtype)
    dtype = ir.DataType.from_numpy(pieces[0].dtype)
    if dtype not in STORABLE:
        space.leave_to_host(node, f"no kernel takes {pieces[0].dtype.name}")
        return (np.stack if stack else np.concatenate)(on_host(list(pieces)), axis)
    pieces, rows = [piece for piece in pieces if piece.size], math.prod(before)
    stored = space.device.target.storage(dtype).numpy()
    if rows == 1 and all(piece.size * stored.itemsize % COPY_ALIGNMENT == 0 for piece in pieces):
        result = space.pool.empty(shape, dtype)
        span = result.span
        for piece in pieces:
            store(space.device, span, stored, piece, node.name)
            span = span._replace(offset=span.offset + piece.size * stored.itemsize)
        return result
    total, start = math.prod(shape), 0
    try:
        executable, part, whole = _joiner(space, graph, dtype, max(piece.size for piece in pieces), total)
    except Unsupported as reason:
        raise BackendError(f"{node.op_type} node {node.name!r} gives too large a result: {reason}") from None
    for piece in pieces:
        store(space.device, executable.spans[part], stored, piece, node.name)
        width = piece.size // rows
        space.launch(executable, {"count": piece.size, "width": width, "stride": total // rows, "start": start})
        start += width
    return space.pool.copy_of(executable.spans[whole], shape, dtype)


def _joiner(
    space: Workspace, graph: Graph, dtype: ir.DataType, largest: int, total: int
) -> tuple[Executable, Buffer, Buffer]:
    """A plan that puts the rows of one buffer, each `width` long, at column `start` of another's."""
    target = space.device.target
    room = min(target.binding_bytes // (target.storage(dtype).bitwidth // 8), 2**31 - 1)
    largest, total = (max(min(bucket(count), room), count) for count in (largest, total))
    key = (dtype, largest, total)
    if key not in space.joiners:
        limits = {"count": largest, "width": largest, "stride": total, "start": total}
        count, width, stride, start = (expr.symbol(name, int(name != "start")) for name in limits)
        planner = Planner(graph, target, limits, limits)
        part, whole = planner.program.scratch(dtype, largest), planner.program.scratch(dtype, total)

        def stores(i: Dim) -> list[Store]:
            return [Store(whole, i // width * stride + start + i % width, scalar.load(part, i, scalar.kind_of(dtype)))]

        planner.program.steps.append(map_kernel("join", count, stores))
        if len(space.joiners) >= _KEPT_JOINERS:
            del space.joiners[next(iter(space.joiners))]
        space.joiners[key] = space.load(planner.finish([part], [whole])), part, whole
    return space.joiners[key]
