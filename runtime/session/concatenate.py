"""Concatenate or stack any number of tensors on the device, with no plan that depends on their number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.backends.base import COPY_ALIGNMENT
from runtime.errors import BackendError, FeedError
from runtime.execution.executable import Executable
from runtime.execution.memory import DeviceArray, bucket, on_host, store
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.kernel import Store, map_kernel
from runtime.plan.ir.scalar import STORABLE, Buffer, Unsupported
from runtime.plan.planner import Planner
from runtime.session.workspace import Workspace

_MAX_CACHED_COPIES = 8


@dataclass(frozen=True)
class _StridedCopy:
    """A plan that copies `count` elements of `source`, in rows of `width`, to column `start` of `destination`.

    The rows of `destination` are `stride` long. All four numbers are given at launch.
    """

    executable: Executable
    source: Buffer
    destination: Buffer


class Concatenator:
    """Joins tensors for a graph and the bodies inside it, and keeps the few plans that this takes."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._copies: dict[tuple[ir.DataType, int, int], _StridedCopy] = {}  # by type and the sizes of both buffers

    def join(self, graph: Graph, node: ir.Node, pieces: Sequence[Any], *, axis: int, stack: bool) -> Any:
        """`pieces` end to end along `axis`, which is a new one with `stack`."""
        rank = pieces[0].ndim + 1 if stack else pieces[0].ndim
        axis = checked_axis(node, axis, rank)
        shape = _joined_shape(node, pieces, axis=axis, stack=stack)
        if 0 in shape:
            return np.empty(shape, pieces[0].dtype)
        dtype = ir.DataType.from_numpy(pieces[0].dtype)
        if dtype not in STORABLE:
            self._workspace.leave_to_host(node, f"no kernel takes {pieces[0].dtype.name}")
            arrays = on_host(list(pieces))
            return np.stack(arrays, axis) if stack else np.concatenate(arrays, axis)

        pieces = [piece for piece in pieces if piece.size]
        num_rows = math.prod(shape[:axis])
        itemsize = self._workspace.target.storage(dtype).numpy().itemsize
        if num_rows == 1 and all(piece.size * itemsize % COPY_ALIGNMENT == 0 for piece in pieces):
            return self._join_contiguous(node, pieces, shape, dtype)
        try:
            copy = self._strided_copy(graph, dtype, max(piece.size for piece in pieces), math.prod(shape))
        except Unsupported as reason:
            raise BackendError(f"{node.op_type} node {node.name!r} gives too large a result: {reason}") from None
        self._copy_rows(node, copy, pieces, num_rows)
        return self._workspace.copy_of(copy.executable.spans[copy.destination], shape, dtype)

    def _join_contiguous(
        self, node: ir.Node, pieces: Sequence[Any], shape: tuple[int, ...], dtype: ir.DataType
    ) -> DeviceArray:
        """Each piece is one aligned run of the result, so plain copies do."""
        result = self._workspace.empty(shape, dtype)
        span = result.span
        for piece in pieces:
            store(self._workspace.device, span, piece, stored=result.stored, name=node.name)
            span = span._replace(offset=span.offset + piece.size * result.stored.itemsize)
        return result

    def _copy_rows(self, node: ir.Node, copy: _StridedCopy, pieces: Sequence[Any], num_rows: int) -> None:
        """Launch `copy` once for each piece, which leaves the result in its destination."""
        stride = sum(piece.size for piece in pieces) // num_rows
        start = 0
        for piece in pieces:
            width = piece.size // num_rows
            sizes = {"count": piece.size, "width": width, "stride": stride, "start": start}
            self._workspace.write_input(copy.executable, copy.source, piece, name=node.name, remember=False)
            self._workspace.launch(copy.executable, sizes)
            start += width

    def _strided_copy(self, graph: Graph, dtype: ir.DataType, source_size: int, destination_size: int) -> _StridedCopy:
        """A plan whose buffers have room for at least these numbers of elements."""
        target = self._workspace.target
        max_size = min(target.binding_bytes // (target.storage(dtype).bitwidth // 8), 2**31 - 1)
        source_size = max(min(bucket(source_size), max_size), source_size)
        destination_size = max(min(bucket(destination_size), max_size), destination_size)
        key = (dtype, source_size, destination_size)
        if key in self._copies:
            return self._copies[key]

        limits = {"count": source_size, "width": source_size, "stride": destination_size, "start": destination_size}
        planner = Planner(graph, target, limits, limits)
        source = planner.program.scratch(dtype, source_size)
        destination = planner.program.scratch(dtype, destination_size)
        count = expr.symbol("count", 1)
        width = expr.symbol("width", 1)
        stride = expr.symbol("stride", 1)
        start = expr.symbol("start", 0)

        def stores(i: Dim) -> list[Store]:
            element = scalar.load(source, i, scalar.kind_of(dtype))
            return [Store(destination, i // width * stride + start + i % width, element)]

        planner.program.steps.append(map_kernel("join", count, stores))
        if len(self._copies) >= _MAX_CACHED_COPIES:
            oldest = next(iter(self._copies))
            del self._copies[oldest]
        executable = self._workspace.load(planner.finish([source], [destination]))
        self._copies[key] = _StridedCopy(executable, source, destination)
        return self._copies[key]


def checked_axis(node: ir.Node, axis: int, rank: int) -> int:
    """`axis`, counted from the front."""
    if not -rank <= axis < rank:
        raise FeedError(f"{node.op_type} node {node.name!r} names axis {axis}, which does not exist at rank {rank}")
    return axis % rank


def _joined_shape(node: ir.Node, pieces: Sequence[Any], *, axis: int, stack: bool) -> tuple[int, ...]:
    """Raises `FeedError` if the pieces differ in anything but their length along `axis`."""
    first = pieces[0]
    after_axis = axis if stack else axis + 1
    leading = first.shape[:axis]
    trailing = first.shape[after_axis:]
    for piece in pieces:
        same_kind = piece.dtype == first.dtype and piece.ndim == first.ndim
        if not same_kind or piece.shape[:axis] != leading or piece.shape[after_axis:] != trailing:
            described = " and ".join(f"{each.dtype}{list(each.shape)}" for each in (first, piece))
            raise FeedError(f"{node.op_type} node {node.name!r} cannot join {described} along axis {axis}")
    length = len(pieces) if stack else sum(piece.shape[axis] for piece in pieces)
    return (*leading, length, *trailing)
