"""Buffers, and the expressions that compute one element of a tensor from them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from runtime.graph import expr, folding
from runtime.graph.dims import Dims
from runtime.graph.expr import Atom, Dim, Symbol
from runtime.graph.facts import Unknown
from runtime.graph.op_table import ELEMENTWISE

_NUMPY = {"f": np.float32, "i": np.int64, "b": np.bool_}
BYTES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.FLOAT8E4M3FN)  # which are moved, but not computed in
STORABLE = frozenset(
    (
        *BYTES,
        ir.DataType.FLOAT,
        ir.DataType.FLOAT16,
        ir.DataType.BFLOAT16,
        ir.DataType.INT32,
        ir.DataType.INT64,
        ir.DataType.BOOL,
    )
)
_SMALL = 1 << 20  # larger integers stay out of index arithmetic, which is 32 bits wide


class Unsupported(Exception):
    """A backend cannot run a node. The message says why."""


@dataclass(eq=False)
class Buffer:
    """`count` elements, stored as `dtype`.

    A `scratch` buffer lives in the arena. A `constant` one holds `parts`, joined along their first axis, and is shared
    by `key`. A `zeroed` one starts as zeros, and every kernel leaves it so. An `external` one is supplied,
    under its `key`, by whoever runs the plan.
    """

    dtype: ir.DataType
    count: Dim
    kind: str = "scratch"
    key: Hashable = None
    parts: tuple[np.ndarray, ...] = ()

    @property
    def size(self) -> Dim:
        return self.count * (self.dtype.bitwidth // 8)


def kind_of(dtype: ir.DataType) -> str:
    return "b" if dtype == ir.DataType.BOOL else "f" if dtype.is_floating_point() else "i"


class Scalar:
    """An interned expression: equal ones are the same object. `op` is a row of the op table or one of these.

    constant (`data`), dim (`data`, a symbolic integer), load (`data`: buffer and offset), argument (`data`: its name),
    convert (to `kind`), round (to the type in `data`), bits (`data` of them from a word, at a shift),
    and on CUDA address (of a load) and over_block (the sum over a block's threads).
    """

    __slots__ = ("__weakref__", "args", "data", "kind", "op", "serial")
    op: str
    kind: str
    args: tuple[Scalar, ...]
    data: Any
    serial: int

    def __add__(self, other: Scalar) -> Scalar:
        return apply("Add", self, other)

    def __sub__(self, other: Scalar) -> Scalar:
        return apply("Sub", self, other)

    def __mul__(self, other: Scalar) -> Scalar:
        return apply("Mul", self, other)


_interned: WeakValueDictionary[Hashable, Scalar] = WeakValueDictionary()
_serials = itertools.count()


def _make(op: str, kind: str, args: tuple[Scalar, ...] = (), data: Any = None) -> Scalar:
    key = (op, kind, args, repr(data) if op == "constant" else data)
    if (found := _interned.get(key)) is None:
        found = _interned[key] = Scalar()
        found.op, found.kind, found.args, found.data, found.serial = op, kind, args, data, next(_serials)
    return found


def constant(value: Any, kind: str = "f") -> Scalar:
    with np.errstate(all="ignore"):
        return _make("constant", kind, data=np.asarray(value).astype(_NUMPY[kind]).item())


def dim(value: Dim) -> Scalar:
    return _make("dim", "i", data=value) if isinstance(value, expr.Expr) else constant(value, "i")


def argument(name: str, kind: str = "f") -> Scalar:
    return _make("argument", kind, data=name)


def load(buffer: Buffer, offset: Dim, kind: str | None = None) -> Scalar:
    own = kind_of(buffer.dtype)
    return convert(_make("load", own, data=(buffer, offset)), kind or own)


def bits(word: Scalar, shift: Dim, width: int) -> Scalar:
    return _make("bits", "i", (word, dim(shift)), width)


def address(element: Scalar) -> Scalar:
    """Where a loaded element lies, or 0 for one that is not in memory."""
    return _make("address", "i", (element,)) if element.op == "load" else constant(0, "i")


def over_block(term: Scalar) -> Scalar:
    """Every thread of the block must compute it, so it may not be under a store's condition."""
    return _make("over_block", "f", (term,))


def as_dim(value: Scalar) -> Dim | None:
    small = value.op == "constant" and value.kind == "i" and abs(value.data) <= _SMALL
    return value.data if small or value.op == "dim" else None


def convert(value: Scalar, kind: str) -> Scalar:
    if value.kind == kind:
        return value
    if value.op == "constant":
        return constant(value.data, kind)
    if value.op == "convert" and value.args[0].kind == "b":
        return convert(value.args[0], kind)
    return _make("convert", kind, (value,))


def cast(value: Scalar, dtype: ir.DataType) -> Scalar:
    """Convert, and round or wrap as storing in `dtype` would."""
    value = convert(value, kind_of(dtype))
    narrow = dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT8E4M3FN, ir.DataType.INT32)
    if value.op == "constant" and narrow:
        with np.errstate(all="ignore"):
            return constant(np.asarray(value.data).astype(dtype.numpy()), value.kind)
    exact = value.op == "dim" or (value.op == "load" and value.data[0].dtype == dtype)
    return _make("round", value.kind, (value,), dtype) if narrow and not exact else value


def apply(row: str, *args: Scalar) -> Scalar:
    """A row of the op table, folded where that is exact."""
    entry = ELEMENTWISE[row]
    if entry.snippet(args[-1].kind if row == "Where" else args[0].kind) is None:
        raise Unsupported(f"{row} has no kernel for this type")
    kind = "b" if entry.predicate else args[-1].kind if row == "Where" else args[0].kind
    known = [arg.data if arg.op == "constant" else None for arg in args]
    if None not in known:
        with np.errstate(all="ignore"):
            return constant(entry.numpy(*(_NUMPY[arg.kind](arg.data) for arg in args)), kind)
    if row == "Where" and (known[0] is not None or args[1] is args[2]):
        return args[1] if known[0] else args[2]
    for slot in (1, 0) if row in ("Add", "Mul", "And", "Or") else (1,) if row in ("Sub", "Div") else ():
        if known[slot] is not None and known[slot] == (row in ("Mul", "Div", "And")):
            return args[1 - slot]
        if known[slot] is not None and row in ("And", "Or"):
            return args[slot]
    if row == "Pow" and known[1] in (2, 3, 0.5):
        square = args[0] * args[0]
        return square if known[1] == 2 else square * args[0] if known[1] == 3 else apply("Sqrt", args[0])
    dims = [as_dim(arg) for arg in args]
    if None not in dims and (row != "Mul" or all(abs(value or 0) <= 1024 for value in known)):
        try:
            result = folding.symbolic(row, dims, Dims())
            return constant(result, "b") if entry.predicate else dim(result)
        except Unknown:
            pass
    return _make(row, kind, args)


def less(a: Dim, b: Dim) -> Scalar:
    return apply("Less", dim(a), dim(b))


def select(condition: Scalar, chosen: Callable[[], Scalar], otherwise: Callable[[], Scalar]) -> Scalar:
    """A kernel computes both sides, so each must be safe to compute. A side that is never chosen is not built."""
    if condition.op == "constant":
        return chosen() if condition.data else otherwise()
    return apply("Where", condition, chosen(), otherwise())


def as_index(value: Scalar, extent: Dim) -> Dim:
    """An integer as the nearest index into `extent`, so that no access strays whatever the data."""
    if (known := as_dim(value)) is not None:
        return expr.clamp(known, extent)
    inside = apply("Max", apply("Min", value, dim(extent - 1)), constant(0, "i"))
    return inside.data if inside.op == "constant" else expr.symbol(f"@{inside.serial:012}", 0, extent, inside)


def offsets_of(value: Scalar) -> tuple[Dim, ...]:
    return (value.data,) if value.op == "dim" else (value.data[1],) if value.op == "load" else ()


def walk(*roots: Scalar, indices: bool = True) -> Iterator[Scalar]:
    """Every expression under `roots`. Without those that compute `indices`, the order is always the same."""
    seen, pending = set(roots), list(roots)
    while pending:
        value = pending.pop()
        yield value
        computed = (symbol.payload for symbol in expr.symbols(*offsets_of(value)) if symbol.payload is not None)
        for child in (*value.args, *(computed if indices else ())):
            if child not in seen:
                seen.add(child)
                pending.append(child)


def buffers_of(*roots: Scalar) -> set[Buffer]:
    return {value.data[0] for value in walk(*roots) if value.op == "load"}


class Substitution:
    """Rebuilds expressions with other indices and `arguments`, and with the loads that `on_load` answers for."""

    def __init__(
        self,
        mapping: Mapping[Any, Dim],
        on_load: Callable[[Buffer, Dim], Scalar | None],
        arguments: Mapping[Scalar, Scalar] | None = None,
    ) -> None:
        self._mapping, self._on_load = mapping, on_load
        self._done = dict(arguments or {})

    def _atom(self, atom: Atom) -> Dim | None:
        if isinstance(atom, Symbol) and atom.payload is not None and atom.end is not None:
            return as_index(self.scalar(atom.payload), atom.end)
        return self._mapping.get(atom)

    def dim(self, value: Dim) -> Dim:
        return expr.rewrite(value, self._atom)

    def scalar(self, value: Scalar) -> Scalar:
        if value not in self._done:
            if value.op == "dim":
                found = dim(self.dim(value.data))
            elif value.op == "load":
                buffer, offset = value.data[0], self.dim(value.data[1])
                found = self._on_load(buffer, offset) or load(buffer, offset)
            else:
                args = tuple(map(self.scalar, value.args))
                found = (
                    apply(value.op, *args) if value.op in ELEMENTWISE else _make(value.op, value.kind, args, value.data)
                )
            self._done[value] = found
        return self._done[value]
