"""The steps planned so far, and the rules for when a lazy tensor goes to memory."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import GuardedDims
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import FOLD_LIMIT, Index
from runtime.ops.routing import MAX_ELEMENTS, Target
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Store, map_kernel
from runtime.plan.ir.repacking import Repacking
from runtime.plan.ir.scalar import Buffer, Scalar, kind_of
from runtime.plan.ir.stacking import Stacking
from runtime.plan.ir.tensor import Tensor, from_buffer, pick

_MAX_COST = 96  # the ops that one expression may inline
_MAX_LEAVES = 6  # the buffers that it may read


class Step(Protocol):
    def reads(self) -> set[Buffer]: ...
    def writes(self) -> set[Buffer]: ...


@dataclass(frozen=True)
class RangeCheck:
    """Indices that must lie in `[-extent, extent)`: all of a fed buffer, or up to a symbolic greatest."""

    indices: Buffer | Dim
    extent: Dim
    node: str
    offsets: bool = False  # they must also rise from 0 to the greatest index


class RegionSize(NamedTuple):
    size: int  # in bytes
    lifetime: str


@dataclass(frozen=True)
class RouteChoice:
    """A node's route, why each other one is not taken, and the bytes and the lifetime of each region of its recipe."""

    route: str
    ruled_out: dict[str, str]
    regions: dict[str, RegionSize] = field(default_factory=dict)
    geometry: object = None


@dataclass
class Program:
    """The steps planned so far, and the rules for when a tensor goes to memory."""

    target: Target
    dims: GuardedDims
    limits: Mapping[str, int]
    stacking: Stacking | None = None  # given if the plan is run for many requests at once
    steps: list[Step] = field(default_factory=list)
    checks: list[RangeCheck] = field(default_factory=list)
    choices: dict[str, RouteChoice] = field(default_factory=dict)
    updated: set[Buffer] = field(default_factory=set)  # state that a kernel has already overwritten with its successor
    appended: set[Buffer] = field(default_factory=set)  # state that became its successor by gaining rows alone
    # For tentative state that a kernel has recorded the changes to: what makes those of so many tokens.
    commits: dict[Buffer, Callable[[Dim], Step]] = field(default_factory=dict)
    _constants: dict[object, Buffer] = field(default_factory=dict)

    def bound(self, dim: Dim) -> int:
        return expr.interval(dim, self.limits)[1]

    def total_bound(self, count: Dim) -> int:
        """The most that a count of one request comes to over all requests of a run."""
        return self.bound(self.stacking.total(count) if self.stacking else count)

    def max_count(self, buffer: Buffer) -> int:
        return self.bound(self.stacking.count(buffer) if self.stacking else buffer.count)

    def max_bytes(self, buffer: Buffer) -> int:
        return self.max_count(buffer) * (buffer.dtype.bitwidth // 8)

    def can_bind(self, kernel: Step) -> bool:
        """Whether the adapter has bindings for a kernel's buffers, and one more for the lengths."""
        buffers = kernel.reads() | kernel.writes()
        if self.stacking:
            buffers.discard(self.stacking.table)
        needed = sum(self.target.pieces(self.max_bytes(buffer)) for buffer in buffers)
        return needed < self.target.bindings

    def scratch(self, dtype: ir.DataType, count: Dim) -> Buffer:
        return Buffer(self.target.storage(dtype), count)

    def result(self, shape: Shape, dtype: ir.DataType) -> tuple[Tensor, Buffer]:
        buffer = self.scratch(dtype, expr.product(shape))
        return from_buffer(buffer, shape, dtype), buffer

    def constant_buffer(self, parts: Sequence[np.ndarray], dtype: ir.DataType) -> Buffer:
        """Weights are told apart by where they lie, so a tied embedding is uploaded once."""
        stored = self.target.storage(dtype)
        if dtype == ir.DataType.INT64 != stored and any(np.abs(part).max(initial=0) >= 2**31 for part in parts):
            raise scalar.Unsupported("a constant does not fit in this adapter's 32-bit integers")
        places = tuple(map(_identity, parts))
        buffer = Buffer(stored, sum(part.size for part in parts), "constant", (stored, places), tuple(parts))
        return self._constants.setdefault(buffer.key, buffer)

    def repacked_buffer(self, parts: Sequence[np.ndarray], dtype: ir.DataType, repacking: Repacking) -> Buffer:
        """One array of a quantized weight, which is repacked as it is uploaded. It is shared as other weights are."""
        key = (dtype, tuple(map(_identity, parts)), repacking)
        buffer = Buffer(dtype, repacking.size * 8 // dtype.bitwidth, "constant", key, tuple(parts), repacking=repacking)
        return self._constants.setdefault(key, buffer)

    def row_blocks(self, array: np.ndarray, dtype: ir.DataType) -> list[np.ndarray]:
        """`array` cut along its first axis into pieces that each fit one binding."""
        rows = max(self.target.max_elements(dtype) // max(array[:1].size, 1), 1)
        return [array[start : start + rows] for start in range(0, max(len(array), 1), rows)]

    def constant(self, array: np.ndarray, dtype: ir.DataType) -> Tensor:
        """An array as a tensor. Only the elements that are chosen at run time are read from a buffer."""
        kind = kind_of(dtype)
        is_symbolic = array.dtype == object
        small = array.reshape(-1) if array.size <= FOLD_LIMIT else None

        def literal(item: Dim, _offset: Dim = 0) -> Scalar:
            if isinstance(item, expr.Expr):
                return scalar.convert(scalar.dim(item), kind)
            return scalar.constant(item, kind)

        def at(index: Index) -> Scalar:
            if small is not None and (small.size == 0 or (small == small[0]).all()):
                return literal(small[0] if small.size else 0)
            offset = expr.ravel(index, array.shape)
            if is_symbolic:
                return pick(offset, [(1, partial(literal, item)) for item in array.flat])
            if isinstance(offset, int):
                return scalar.constant(array[np.unravel_index(offset, array.shape)], kind)
            return self._load_constant(array, dtype, *index)

        return Tensor(array.shape, dtype, at, array=None if is_symbolic else array)

    def _load_constant(self, array: np.ndarray, dtype: ir.DataType, *index: Dim) -> Scalar:
        blocks = self.row_blocks(array, dtype)
        if array.size <= MAX_ELEMENTS or self.target.backend == "cuda":
            buffers = [self.constant_buffer([block], dtype) for block in blocks]
            pieces = [(buffer.count, partial(scalar.load, buffer, kind=kind_of(dtype))) for buffer in buffers]
            return pick(expr.ravel(index, array.shape), pieces)

        # An offset into the whole would not fit in 32 bits, so the first index picks the block.
        if len(array) > MAX_ELEMENTS:
            raise scalar.Unsupported(f"a weight has an axis of {len(array)}, and WebGPU counts in 32 bits")

        def in_block(block: np.ndarray, row: Dim) -> Scalar:
            if block.size > MAX_ELEMENTS:  # it is a single row
                return self._load_constant(block[0], dtype, *index[1:])
            return self._load_constant(block, dtype, row, *index[1:])

        return pick(index[0], [(len(block), partial(in_block, block)) for block in blocks])

    def lazy(
        self,
        shape: Shape,
        dtype: ir.DataType,
        at: Callable[[Index], Scalar],
        sources: Iterable[Tensor],
        *,
        computes: bool,
    ) -> Tensor:
        """A tensor defined by `at`. Its sources go to memory first if the expression would grow too large."""
        tensor = Tensor(shape, dtype, at, tuple(sources), computes)
        for source in sorted(tensor.sources, key=_cost, reverse=True):
            if _cost(tensor) <= _MAX_COST and _count_leaves(tensor) <= _MAX_LEAVES:
                break
            if source.sources:
                self.materialize(source)
        return tensor

    def inline(self, tensor: Tensor, *, cheap: bool = False) -> Tensor:
        """Prepare `tensor` to be read inside a kernel: whatever in it others also read is computed once.

        With `cheap`, so is all its arithmetic, because the kernel reads each element many times.
        """
        order = _cone(tensor)
        readers = Counter(source for each in order for source in each.sources)
        readers[tensor] += 1
        shared = {each for each in order if readers[each] < each.uses}
        if cheap:
            shared.add(tensor)
        for each in reversed(order):
            if each in shared and not each.computes:
                shared.update(each.sources)
        for each in order:
            if each in shared and each.computes and each.count != 0:
                element = each.flat()
                if element.op != "load" and scalar.buffers_of(element):
                    self._store(each)
        return tensor

    def materialize(self, tensor: Tensor) -> Buffer:
        """A buffer that starts with the tensor in row-major order."""
        return self.existing_buffer(self.inline(tensor), exact=True) or self._store(tensor)

    def as_matrix(self, source: Tensor, buffer: Buffer) -> Buffer:
        """A scratch buffer that holds `source` and nothing else. `buffer` starts with it."""
        if buffer.kind != "scratch" or buffer.count != source.count:
            buffer = self.scratch(source.dtype, source.count)
            self.copy(source, buffer)
        buffer.holds_matrix = True
        return buffer

    def existing_buffer(self, tensor: Tensor, *, exact: bool = False) -> Buffer | None:
        """The buffer that already starts with the tensor; with `exact`, only if it is of the tensor's type."""
        if tensor.count == 0:
            return None
        element = tensor.flat()
        if element.op != "load" or element.data[1] != expr.index("i", tensor.count):
            return None
        buffer: Buffer = element.data[0]
        return buffer if not exact or buffer.dtype == self.target.storage(tensor.dtype) else None

    def _store(self, tensor: Tensor) -> Buffer:
        stored, buffer = self.result(tensor.shape, tensor.dtype)
        self.copy(tensor, buffer)
        tensor.read_from(stored)
        return buffer

    def copy(self, tensor: Tensor, buffer: Buffer, layout: Shape | None = None, corner: Index = ()) -> None:
        """Write `tensor` into a buffer of shape `layout`, by default its own, starting at `corner`."""

        def stores(i: Dim) -> list[Store]:
            at = expr.unravel(i, tensor.shape)
            destination = tuple(map(operator.add, at, corner)) if corner else at
            return [Store(buffer, buffer.offset(destination, layout or tensor.shape), tensor.at(at))]

        buffer.node = buffer.node or tensor.node
        if tensor.count != 0:
            self.steps.append(map_kernel(tensor.label or "copy", tensor.count, stores))

    def index(self, value: Scalar, extent: Dim, node: ir.Node, *, checked: bool = True) -> Dim:
        """An ONNX index, which counts from the end when negative. One that the host can see is checked before a run."""
        known = scalar.as_dim(value)
        if value.op == "load" and checked:
            self.checks.append(RangeCheck(value.data[0], extent, node.name or ""))
        if known is not None and expr.nonnegative(known):
            if not expr.nonnegative(extent - 1 - known) and (greatest := _greatest(known)) is not None:
                self.checks.append(RangeCheck(greatest, extent, node.name or ""))
        else:
            negative = scalar.apply("Less", value, scalar.dim(0))
            value = scalar.apply("Where", negative, value + scalar.dim(extent), value)
        return scalar.as_index(value, extent)


def _identity(array: np.ndarray) -> Hashable:
    """A small array is known by its contents, and a large one by where it lies."""
    if array.size <= FOLD_LIMIT:
        return array.dtype.name, array.tobytes()
    return array.ctypes.data, array.shape, array.strides


def _count_leaves(tensor: Tensor) -> int:
    """The inputs of its expression, other than single constants."""
    return sum(not each.sources and (each.array is None or each.array.size > 1) for each in _cone(tensor))


def _greatest(index: Dim) -> Dim | None:
    """The greatest value of a sum of index variables with positive strides."""
    variables = {symbol: symbol.end - 1 for symbol in expr.symbols(index) if symbol.end is not None}
    plain = all(isinstance(atom, expr.Symbol) and atom.payload is None for atom in expr.atoms(index))
    return expr.substitute(index, variables) if plain and min(expr.terms(index).values()) >= 0 else None


def _cone(tensor: Tensor) -> list[Tensor]:
    """The tensors that are inlined into `tensor`, sources first."""
    found: dict[Tensor, None] = {}

    def visit(each: Tensor) -> None:
        if each not in found:
            for source in each.sources:
                visit(source)
            found[each] = None

    visit(tensor)
    return list(found)


def _cost(tensor: Tensor) -> int:
    costs: dict[Tensor, int] = {}
    for each in _cone(tensor):
        costs[each] = 1 + sum(costs[source] for source in each.sources)
    return costs[tensor]
