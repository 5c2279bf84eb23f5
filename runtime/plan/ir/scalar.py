"""Buffers, and the expressions that compute one element of a tensor from them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from runtime.graph import expr, folding
from runtime.graph.dims import Dims
from runtime.graph.expr import Atom, Dim, Shape, Symbol
from runtime.graph.facts import Index, Unknown
from runtime.graph.levels import LEVEL_TYPES
from runtime.graph.op_table import ELEMENTWISE
from runtime.plan.ir.repacking import Repacking

_NUMPY = {"f": np.float32, "i": np.int64, "b": np.bool_}
# The types of quantized levels, which are moved and converted, but not computed in.
LEVELS = (*LEVEL_TYPES, ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.FLOAT8E4M3FN)
STORABLE = frozenset(
    (
        *LEVELS,
        ir.DataType.FLOAT,
        ir.DataType.FLOAT16,
        ir.DataType.BFLOAT16,
        ir.DataType.INT32,
        ir.DataType.INT64,
        ir.DataType.BOOL,
    )
)
_SMALL = 1 << 20  # larger integers stay out of index arithmetic, which is 32 bits wide
_NARROW_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT8E4M3FN, ir.DataType.INT32)
_SMALL_FACTOR = 1024
# The operand that leaves the other as it is.
_IDENTITIES = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "And": True, "Or": False}

BufferKind = Literal["scratch", "constant", "zeroed", "external"]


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
    kind: BufferKind = "scratch"
    key: Hashable = None
    parts: tuple[np.ndarray, ...] = ()
    node: str = ""  # the name of the node that fills it, for error messages
    repacking: Repacking | None = None  # of `parts`, whose rows are then a quantized weight's columns
    # The rest matters only to a plan for many requests; see `stacking.py`.
    part: Dim | None = None  # its memory holds several of it end to end, and this is the number of the request's own
    holds_matrix: bool = False  # whose rows, for all requests, lie end to end without a gap
    paged_offset: Callable[[Index], Dim] | None = None  # where an element of a tensor lies, if it is kept in pages

    @property
    def size(self) -> Dim:
        return self.count * (self.dtype.bitwidth // 8)

    def offset(self, at: Index, layout: Shape) -> Dim:
        """Of an element of the tensor that it holds, whose shape is at most `layout`."""
        return self.paged_offset(at) if self.paged_offset else expr.ravel(at, layout)


def kind_of(dtype: ir.DataType) -> str:
    """What a kernel computes a type in: `f` for float32, `i` for an integer, or `b` for a boolean."""
    if dtype == ir.DataType.BOOL:
        return "b"
    return "f" if dtype.is_floating_point() else "i"


class Scalar:
    """An interned expression: equal ones are the same object.

    `op` is an elementwise op of the op table, or one of these:

    - `constant`: the number in `data`.
    - `dim`: the symbolic integer in `data`.
    - `load`: an element; `data` is its buffer and its offset.
    - `argument`: the function's argument that `data` names.
    - `convert`: its operand, converted to `kind`.
    - `round`: its operand, rounded to the type in `data`.
    - `bits`: `data` bits of a word, at a shift.
    - `address`, on CUDA: where a load's element lies.
    - `over_block`, on CUDA: the sum of its operand over a block's threads.
    - `one_plus_erf`, on CUDA: that function, as exactly as a 16-bit result needs it.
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
_interning = threading.Lock()
_serials = itertools.count()


def _make(op: str, kind: str, args: tuple[Scalar, ...] = (), data: Any = None) -> Scalar:
    key = (op, kind, args, repr(data) if op == "constant" else data)
    if (found := _interned.get(key)) is not None:
        return found
    made = Scalar()
    made.op = op
    made.kind = kind
    made.args = args
    made.data = data
    made.serial = next(_serials)
    with _interning:  # another thread may have made it meanwhile
        return _interned.setdefault(key, made)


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


def one_plus_erf(value: Scalar) -> Scalar:
    return _make("one_plus_erf", "f", (value,))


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
    narrow = dtype in _NARROW_TYPES
    if value.op == "constant" and narrow:
        with np.errstate(all="ignore"):
            return constant(np.asarray(value.data).astype(dtype.numpy()), value.kind)
    exact = value.op == "dim" or (value.op == "load" and value.data[0].dtype == dtype)
    return _make("round", value.kind, (value,), dtype) if narrow and not exact else value


def apply(op: str, *args: Scalar) -> Scalar:
    """An elementwise op of the op table, folded where that is exact."""
    entry = ELEMENTWISE[op]
    operand_kind = args[-1 if op == "Where" else 0].kind
    if entry.snippet(operand_kind) is None:
        raise Unsupported(f"{op} has no kernel for this type")
    kind = "b" if entry.predicate else operand_kind
    known = [arg.data if arg.op == "constant" else None for arg in args]
    if None not in known:
        with np.errstate(all="ignore"):
            return constant(entry.numpy(*(_NUMPY[arg.kind](arg.data) for arg in args)), kind)
    return _simplified(op, args, known) or _as_index_arithmetic(op, args, known) or _make(op, kind, args)


def _simplified(op: str, args: tuple[Scalar, ...], known: list[Any]) -> Scalar | None:
    """A cheaper form, if some operands allow one. `known` has the value of each constant operand."""
    if op == "Where" and (known[0] is not None or args[1] is args[2]):
        return args[1] if known[0] else args[2]
    if op in _IDENTITIES:
        slots = (1,) if op in ("Sub", "Div") else (1, 0)
        for slot in slots:
            if known[slot] == _IDENTITIES[op]:
                return args[1 - slot]
            if known[slot] is not None and op in ("And", "Or"):
                return args[slot]
    if op == "Pow" and known[1] == 0.5:
        is_minus_infinity = apply("IsInf", args[0], constant(1), constant(0))
        return apply("Where", is_minus_infinity, constant(np.inf), apply("Sqrt", args[0]))
    if op == "Pow" and known[1] in (2, 3):
        square = args[0] * args[0]
        return square if known[1] == 2 else square * args[0]
    return None


def _as_index_arithmetic(op: str, args: tuple[Scalar, ...], known: list[Any]) -> Scalar | None:
    """The op as a symbolic integer, if its operands are such and the result stays within 32 bits."""
    dims = [as_dim(arg) for arg in args]
    if None in dims:
        return None
    if op == "Mul" and any(abs(factor or 0) > _SMALL_FACTOR for factor in known):
        return None
    try:
        result = folding.symbolic(op, dims, Dims())
    except Unknown:
        return None
    return constant(result, "b") if ELEMENTWISE[op].predicate else dim(result)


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
    """The symbolic integers that an expression holds itself."""
    if value.op == "dim":
        return (value.data,)
    if value.op == "load":
        return (value.data[1],)
    return ()


def walk(*roots: Scalar, indices: bool = True) -> Iterator[Scalar]:
    """Every expression under `roots`. Without those that compute `indices`, the order is always the same."""
    seen = set(roots)
    pending = list(roots)
    while pending:
        value = pending.pop()
        yield value
        computed = (symbol.payload for symbol in expr.symbols(*offsets_of(value)) if symbol.payload is not None)
        for child in (*value.args, *(computed if indices else ())):
            if child not in seen:
                seen.add(child)
                pending.append(child)


def mentions(root: Scalar, variable: Dim) -> bool:
    """Whether an expression depends on an index variable."""
    return expr.mentions((offset for value in walk(root) for offset in offsets_of(value)), variable)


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
        self._mapping = mapping
        self._on_load = on_load
        self._done = dict(arguments or {})

    def _atom(self, atom: Atom) -> Dim | None:
        if isinstance(atom, Symbol) and atom.payload is not None and atom.end is not None:
            return as_index(self.scalar(atom.payload), self.dim(atom.end))
        return self._mapping.get(atom)

    def dim(self, value: Dim) -> Dim:
        return expr.rewrite(value, self._atom)

    def scalar(self, value: Scalar) -> Scalar:
        if value not in self._done:
            self._done[value] = self._rebuilt(value)
        return self._done[value]

    def _rebuilt(self, value: Scalar) -> Scalar:
        if value.op == "dim":
            return dim(self.dim(value.data))
        if value.op == "load":
            buffer, old_offset = value.data
            offset = self.dim(old_offset)
            return self._on_load(buffer, offset) or load(buffer, offset)
        args = tuple(map(self.scalar, value.args))
        if value.op in ELEMENTWISE:
            return apply(value.op, *args)
        if value.op == "convert":
            return convert(args[0], value.kind)
        if value.op == "round" and args[0].op == "constant":
            return cast(args[0], value.data)
        return _make(value.op, value.kind, args, value.data)
