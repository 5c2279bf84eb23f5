"""A kernel before it is source text: a template, and the generated functions through which it reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.options import MapOptions, Options
from runtime.plan.ir.scalar import Buffer, Scalar

MAP_THREADS = 256


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Dim
    value: Scalar
    condition: Scalar | None = None

    def scalars(self) -> list[Scalar]:
        return [self.value, scalar.dim(self.offset), *([self.condition] if self.condition else [])]

    def rebuilt(self, change: scalar.Substitution) -> Store:
        condition = self.condition and change.scalar(self.condition)
        return Store(self.buffer, change.dim(self.offset), change.scalar(self.value), condition)


@dataclass(frozen=True)
class Function:
    """Takes `indices`, which the caller keeps in range, then `arguments`. Returns `result` or performs `stores`."""

    indices: tuple[str, ...]
    arguments: tuple[Scalar, ...] = ()
    result: Scalar | None = None
    stores: tuple[Store, ...] = ()
    wide: bool = False  # an integer result keeps the backend's full width, instead of the 32 bits of an index
    vectors: bool = False  # its stores come in runs of neighbouring elements, which may be loaded and stored together

    def scalars(self) -> list[Scalar]:
        return ([] if self.result is None else [self.result]) + [x for store in self.stores for x in store.scalars()]

    @property
    def plain_store(self) -> Store | None:
        return self.stores[0] if len(self.stores) == 1 and self.stores[0].condition is None else None


def call_substitution(
    scalars: Iterable[Scalar],
    indices: Mapping[str, Dim],
    *arguments: Scalar,
    on_load: Callable[[Buffer, Dim], Scalar | None] = lambda *_: None,
) -> scalar.Substitution:
    """Gives a function's indices, by name, and its arguments."""
    offsets = (offset for value in scalar.walk(*scalars) for offset in scalar.offsets_of(value))
    mapping = {
        each: indices[each.name] for each in expr.symbols(*offsets) if each.end is not None and each.name in indices
    }
    return scalar.Substitution(mapping, on_load, {scalar.argument(f"a{n}"): x for n, x in enumerate(arguments)})


def reader(extents: Mapping[str, Dim], element: Callable[..., Scalar], *, wide: bool = False) -> Function:
    indices = (expr.index(name, size) for name, size in extents.items())
    return Function(tuple(extents), result=element(*indices), wide=wide)


def writer(extents: Mapping[str, Dim], stores: Callable[..., Iterable[Store]], kinds: str = "f") -> Function:
    """`stores` is given the indices, then one value for each letter of `kinds`."""
    arguments = tuple(scalar.argument(f"a{slot}", kind) for slot, kind in enumerate(kinds))
    indices = (expr.index(name, size) for name, size in extents.items())
    return Function(tuple(extents), arguments, stores=tuple(stores(*indices, *arguments)))


def buffer_reader(buffer: Buffer) -> Function:
    """Of `(i)`: the element at that offset."""
    return reader({"i": buffer.count}, lambda i: scalar.load(buffer, i))


def buffer_writer(buffer: Buffer) -> Function:
    """Of `(i, value)`, which it stores at that offset."""
    return writer({"i": buffer.count}, lambda i, value: [Store(buffer, i, value)])


@dataclass(frozen=True)
class Array:
    """A buffer that a template addresses itself. In WGSL its elements are vectors of `width`."""

    buffer: Buffer
    written: bool = False
    width: int = 1
    tile: tuple[int, int] | None = None  # for the copy engine: the length of its rows, and how many make a tile
    in_words: bool = False  # in WGSL, a vector of float16 comes as half as many u32, for `unpack2x16float`


class Work(NamedTuple):
    """What a launch cannot avoid, against which a profile measures it."""

    bytes_moved: Dim
    operations: Dim  # of its matrix multiplications


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """`groups` workgroups of `threads`, running the template that `options` belongs to."""

    label: str
    options: Options
    groups: Dim
    threads: int
    functions: Mapping[str, Function] = field(default_factory=dict)
    arrays: Mapping[str, Array] = field(default_factory=dict)
    sizes: Mapping[str, Dim] = field(default_factory=dict)  # which become integers in the source
    shared_bytes: int = 0  # of CUDA's dynamic shared memory
    loop_iterations: Dim = 0  # an upper bound for one invocation, where it can be large
    bytes_moved: Dim | None = None  # given where `work` would count them wrongly
    elements: Dim | None = None  # of a map, which touches no more than that of any buffer
    operations: Dim = 0
    for_all_requests: bool = False  # a plan for many requests runs it once, on whole buffers, and not once for each

    @property
    def is_map(self) -> bool:
        return isinstance(self.options, MapOptions)

    @property
    def work(self) -> Work:
        if self.bytes_moved is not None:
            return Work(self.bytes_moved, self.operations)
        elements = self.elements or self.sizes.get("ROWS", 1) * self.sizes.get("WIDTH", self.groups)
        tables = self._indexed_by_data()
        total: Dim = 0
        for buffer in self.reads() | self.writes():
            in_part = self.elements or buffer in tables
            count = expr.minimum(buffer.count, elements) if in_part else buffer.count
            total += count * (buffer.dtype.bitwidth // 8)
        return Work(total, self.operations)

    def _indexed_by_data(self) -> set[Buffer]:
        roots = [value for function in self.functions.values() for value in function.scalars()]
        loads = [value.data for value in scalar.walk(*roots) if value.op == "load"]
        return {buffer for buffer, offset in loads if any(symbol.payload for symbol in expr.symbols(offset))}

    def function_buffers(self) -> set[Buffer]:
        """Those that the generated functions load from or store to."""
        alone = replace(self, arrays={})
        return alone.reads() | alone.writes()

    def reads(self) -> set[Buffer]:
        loaded = scalar.buffers_of(*(value for function in self.functions.values() for value in function.scalars()))
        return loaded | {array.buffer for array in self.arrays.values()}

    def writes(self) -> set[Buffer]:
        stored = {store.buffer for function in self.functions.values() for store in function.stores}
        return stored | {array.buffer for array in self.arrays.values() if array.written}


def map_kernel(label: str, count: Dim, stores: Callable[[Dim], Iterable[Store]]) -> Kernel:
    """One invocation for each of `count` elements."""
    return Kernel(
        label=label,
        options=MapOptions(),
        groups=expr.ceil_div(count, MAP_THREADS),
        threads=MAP_THREADS,
        functions={"element": writer({"i": count}, stores, kinds="")},
        sizes={"COUNT": count},
        elements=count,
    )


@dataclass(frozen=True)
class Gemm:
    """`out[m, n] = x[m, k] @ weight[n, k].T` by the vendor's library."""

    label: str
    x: Buffer
    weight: Buffer
    out: Buffer
    m: Dim
    n: int
    k: int

    @property
    def work(self) -> Work:
        return Work(self.x.size + self.weight.size + self.out.size, 2 * self.m * self.n * self.k)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.x, self.weight, self.out

    def reads(self) -> set[Buffer]:
        return {self.x, self.weight}

    def writes(self) -> set[Buffer]:
        return {self.out}
