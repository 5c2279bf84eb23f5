"""Scalar expressions and stores as straight-line code, in which each distinct expression is computed once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from runtime.graph import expr
from runtime.graph.expr import Atom, Call, Dim, Symbol
from runtime.graph.op_table import ELEMENTWISE
from runtime.plan.codegen.bindings import Bindings
from runtime.plan.codegen.type_names import COMPUTE_TYPES, STORAGE_TYPES
from runtime.plan.ir.kernel import Store
from runtime.plan.ir.literals import float_literal
from runtime.plan.ir.scalar import Buffer, Scalar, Unsupported, cast, convert, kind_of, walk
from runtime.plan.ir.vectors import VectorLane, vector_lane, vector_width

# Mesa's software adapter orders a 64-bit integer and a constant wrongly, but finds their minimum.
_COMPARISONS_BY_MIN = {
    "Less": "min({0}, {1}) != {1}",
    "LessOrEqual": "min({0}, {1}) == {0}",
    "Greater": "min({0}, {1}) != {0}",
    "GreaterOrEqual": "min({0}, {1}) == {1}",
    "Sign": "clamp({0}, literal(-1), literal(1))",
}
_INT64_MIN = -(1 << 63)
_INT64_MAX = (1 << 63) - 1


class Statements:
    """`dim` and `scalar` append what is needed to `lines`, and return the text that stands for the value."""

    def __init__(self, bindings: Bindings, *, vectorized: bool = False) -> None:
        self.lines: list[str] = []
        self._bindings = bindings
        self._vectorized = vectorized
        self._variables: dict[Hashable, str] = {}

    def dim(self, value: Dim) -> str:
        return expr.render(value, self._atom)

    def scalar(self, value: Scalar) -> str:
        if value.op == "constant":
            return self._constant(value)
        if value.op == "argument":
            return str(value.data)
        return self._variables.get(value) or self._define(value, self._expression(value))

    def start_loads(self, values: Sequence[Scalar]) -> None:
        """Issue the loads of `values` all at once, since a compiler moves no load ahead of a store or a branch."""
        for value in walk(*values, indices=False):
            if value.op == "load" and not any(each.op == "argument" for each in walk(value)):
                self._load(*value.data)

    def store_run(self, run: Sequence[Store]) -> None:
        """Write stores to one buffer. They go as vectors where they fill those, under one condition."""
        first = run[0]
        place = _first_vector(run) if len(run) > 1 else None
        if len(run) > 1 and place is None:
            for store in run:
                self.store_run([store])
            return
        condition = first.condition
        if condition is None or condition.op == "constant":
            if condition is None or condition.data:
                self._write(run, place)
            return
        self.lines.append(f"if ({self.scalar(condition)}) {{")
        outer_scope = dict(self._variables)
        self._write(run, place)
        self._variables = outer_scope
        self.lines.append("}")

    def _define(self, key: Hashable, text: str) -> str:
        name = f"v{len(self.lines)}"
        self._variables[key] = name
        self.lines.append(f"let {name} = {text};")
        return name

    def _atom(self, atom: Atom) -> str:
        if atom in self._variables:
            return self._variables[atom]
        if isinstance(atom, Call):
            return self._define(atom, self._call(atom))
        assert isinstance(atom, Symbol)
        if atom.payload is not None:  # an index that comes from data
            index_type = "integer" if self._bindings.wide else "i32"
            return self._define(atom, f"{index_type}({self.scalar(atom.payload)})")
        if atom.end is not None:  # an index of the function
            return atom.name
        return self._widened(self._bindings.length_variable(atom.name))

    def _widened(self, text: str) -> str:
        return f"integer({text})" if self._bindings.wide else text

    def _call(self, call: Call) -> str:
        left, right = (self._widened(self.dim(arg)) for arg in call.args)
        if call.function != "floordiv":
            return f"{call.function}({left}, {right})"
        if expr.nonnegative(call.args[0]):
            return f"({left}) / ({right})"
        return f"floor_div({left}, {right})"

    def _constant(self, value: Scalar) -> str:
        if value.kind == "f":
            return float_literal(value.data)
        if value.kind == "b":
            return str(value.data).lower()
        limit = 1 << (63 if self._bindings.int64 else 31)
        infinities = {_INT64_MIN: -limit, _INT64_MAX: limit - 1}
        number = infinities.get(value.data, value.data)
        if not -limit <= number < limit:
            raise Unsupported(f"the integer {number} does not fit in this adapter's 32 bits")
        convert = "integer" if self._bindings.cuda else "literal"
        if number == -limit:  # whose magnitude is no valid literal
            return f"{convert}({number + 1} - 1)"
        return f"{convert}({number})"

    def _expression(self, value: Scalar) -> str:
        if value.op == "address":
            buffer, offset = value.args[0].data
            return f"integer(&{self._bindings.name_of(buffer)}[{self.dim(offset)}])"
        args = [self.scalar(arg) for arg in value.args]
        match value.op:
            case "dim":
                return f"integer({self.dim(value.data)})"
            case "load":
                return f"{COMPUTE_TYPES[value.kind]}({self._load(*value.data)})"
            case "convert":
                return f"{COMPUTE_TYPES[value.kind]}({args[0]})"
            case "round":
                return f"round_to_{STORAGE_TYPES[value.data]}({args[0]})"
            case "over_block" | "one_plus_erf":
                return f"{value.op}({args[0]})"
            case "bits":
                return f"integer((u32({args[0]}) >> u32({args[1]})) & {(1 << value.data) - 1}u)"
        return self._snippet(value).format(*args)

    def _snippet(self, value: Scalar) -> str:
        wgsl_in_64_bits = self._bindings.int64 and not self._bindings.cuda
        if wgsl_in_64_bits and value.args[0].kind == "i" and value.op in _COMPARISONS_BY_MIN:
            return _COMPARISONS_BY_MIN[value.op]
        operand = value.args[-1 if value.op == "Where" else 0]
        snippet = ELEMENTWISE[value.op].snippet(operand.kind)
        assert snippet is not None
        return snippet

    def _load(self, buffer: Buffer, offset: Dim) -> str:
        """An element in its stored type. Converting it would wait for the load."""
        place = vector_lane(buffer, offset) if self._vectorized else None
        if place is not None:
            key = ("vector", buffer, place.vector)
            vector = self._variables.get(key) or self._define(key, self._vector(buffer, place.vector, "const "))
            return f"{vector}.at[{place.lane}]"
        if (buffer, offset) not in self._variables:
            *earlier, last = self._bindings.accesses(buffer, self.dim(offset))
            text = last.element
            for access in reversed(earlier):
                text = f"select({text}, {access.element}, {access.condition})"
            self._define((buffer, offset), text)
        return self._variables[buffer, offset]

    def _vector(self, buffer: Buffer, index: Dim, qualifier: str = "") -> str:
        vector = f"Vector<{STORAGE_TYPES[buffer.dtype]}, {vector_width(buffer)}>"
        return f"(({qualifier}{vector}*){self._bindings.name_of(buffer)})[{self.dim(index)}]"

    def _stored_value(self, store: Store) -> str:
        dtype = store.buffer.dtype
        # WGSL converts a constant as it compiles, and refuses one that does not fit.
        value = cast(store.value, dtype) if store.value.op == "constant" else convert(store.value, kind_of(dtype))
        return f"{STORAGE_TYPES[dtype]}({self.scalar(value)})"

    def _write(self, run: Sequence[Store], place: VectorLane | None) -> None:
        buffer = run[0].buffer
        values = [self._stored_value(store) for store in run]
        if place is not None:
            width = vector_width(buffer)
            for start in range(0, len(run), width):
                vector = self._vector(buffer, place.vector + start // width)
                elements = ", ".join(values[start : start + width])
                self.lines.append(vector + " = {{" + elements + "}};")
            return
        accesses = self._bindings.accesses(buffer, self.dim(run[0].offset))
        if len(accesses) == 1:
            self.lines.append(f"{accesses[0].element} = {values[0]};")
            return
        branches = [f"if ({access.condition}) {{ {access.element} = {values[0]}; }}" for access in accesses]
        self.lines.append(" else ".join(branches))


def _first_vector(run: Sequence[Store]) -> VectorLane | None:
    """Where the run starts, if that is a vector's start and the stores are consecutive and share their condition."""
    first = run[0]
    for position, store in enumerate(run):
        if store.offset - first.offset != position or store.condition is not first.condition:
            return None
    place = vector_lane(first.buffer, first.offset)
    return place if place is not None and place.lane == 0 else None
