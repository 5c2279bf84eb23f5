"""Kernels as CUDA C++ or WGSL. Only numbers and generated names reach the source, never text from a model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache

import jinja2
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Atom, Call, Dim, Symbol
from runtime.graph.op_table import ELEMENTWISE
from runtime.ops.routing import Target
from runtime.plan.codegen.launch import Launch
from runtime.plan.ir.kernel import Function, Kernel, Store
from runtime.plan.ir.literals import float_literal
from runtime.plan.ir.scalar import Buffer, Scalar, Unsupported, kind_of, walk
from runtime.plan.ir.vectors import LANES, width_of, within_vector

_KINDS = {"f": "f32", "i": "integer", "b": "bool"}
_TYPES = {
    ir.DataType.FLOAT: "f32",
    ir.DataType.FLOAT16: "f16",
    ir.DataType.BFLOAT16: "bf16",
    ir.DataType.FLOAT8E4M3FN: "f8",
    ir.DataType.INT8: "i8",
    ir.DataType.UINT8: "u8",
    ir.DataType.INT32: "i32",
    ir.DataType.INT64: "integer",
    ir.DataType.BOOL: "bool",
}
# Mesa's software adapter orders a 64-bit integer and a constant wrongly, but finds their minimum.
_WITHOUT_ORDER = {
    "Less": "min({0}, {1}) != {1}",
    "LessOrEqual": "min({0}, {1}) == {0}",
    "Greater": "min({0}, {1}) != {0}",
    "GreaterOrEqual": "min({0}, {1}) == {1}",
    "Sign": "clamp({0}, literal(-1), literal(1))",
}

# For a buffer that has no binding of its own: the stretch of the arena that is bound, and its first element there.
Windows = Mapping[Buffer, tuple[Buffer, int]]


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("runtime", "kernels")
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, auto_reload=False
    )
    environment.filters["f32"] = float_literal
    return environment


class _Source:
    """Collects a kernel's bindings and symbols while its functions are written."""

    def __init__(
        self, kernel: Kernel, target: Target, symbols: dict[str, int], size: Callable[[Buffer], int], windows: Windows
    ) -> None:
        self._target, self._size, self._windows, self.starts = target, size, windows, dict[str, int]()
        if any(target.pieces(size(array.buffer)) > 1 for array in kernel.arrays.values()):
            raise Unsupported(f"a buffer of {kernel.label} is larger than the adapter can bind")
        self.cuda, self.symbols = target.backend == "cuda", symbols
        self.int64 = self.cuda or target.int64
        self.bindings: list[tuple[str, Buffer, int]] = [(name, a.buffer, a.width) for name, a in kernel.arrays.items()]
        self.used: set[int] = set()

    def binding(self, buffer: Buffer, start: int = 0) -> str:
        for name, bound, width in self.bindings:
            if bound is buffer and (width == 1 or self.cuda) and self.starts.get(name, 0) == start:
                return name
        self.starts[name := f"buffer{len(self.bindings)}"] = start
        self.bindings.append((name, buffer, 1))
        return name

    def element(self, buffer: Buffer, offset: str) -> list[tuple[str, str]]:
        """For each piece of a buffer: the test that `offset` lies before its end, and the element there."""
        if buffer in self._windows:
            window, start = self._windows[buffer]
            return [("true", f"{self.binding(window)}[{start} + {offset}]")]
        size, count = self._target.binding_bytes, self._target.binding_bytes * 8 // buffer.dtype.bitwidth
        if (pieces := self._target.pieces(self._size(buffer))) == 1:
            return [("true", f"{self.binding(buffer)}[{offset}]")]
        return [
            (
                f"{offset} < {(n + 1) * count}",
                f"{self.binding(buffer, n * size)}[clamp({offset} - {n * count}, 0, {count - 1})]",
            )
            for n in range(pieces)
        ]

    def function(self, name: str, function: Function, in_two_calls: bool) -> str:
        body = _Body(self, function.vectors)
        body.start_loads([store.value for store in function.stores if store.condition is None])
        body.start_loads([function.result] if function.result and in_two_calls else [])
        loads = len(body.lines)
        for start in range(0, len(function.stores), lanes := LANES if function.vectors else 1):
            body.store_run(function.stores[start : start + lanes])
        returns = None
        if function.result is not None:
            returns = "f32" if function.result.kind == "f" else "integer" if function.wide else "i32"
            body.lines.append(f"return {returns}({body.scalar(function.result)});")
        parameters = [(index, "i32") for index in function.indices] + [
            (a.data, _KINDS[a.kind]) for a in function.arguments
        ]
        declared, split = [f"{kind} {each}" for each, kind in parameters], len(function.indices)
        if in_two_calls:
            body.lines[loads:] = [f"return [=]({', '.join(declared[split:])}) {{", *body.lines[loads:], "};"]
            del declared[split:]
        text = "".join(f"    {line}\n" for line in body.lines)
        if self.cuda:
            return f"  auto {name} = [&]({', '.join(declared)}) {{\n{text}  }};"
        head = f"fn {name}({', '.join(f'{each}: {kind}' for each, kind in parameters)})"
        return f"{head}{f' -> {returns}' if returns else ''} {{\n{text}}}"


class _Body:
    """Straight-line code in which each distinct expression is computed once."""

    def __init__(self, source: _Source, vectors: bool = False) -> None:
        self._source, self._vectors = source, vectors
        self.lines: list[str] = []
        self._names: dict[Hashable, str] = {}

    def _let(self, key: Hashable, text: str) -> str:
        name = self._names[key] = f"v{len(self.lines)}"
        self.lines.append(f"let {name} = {text};")
        return name

    def dim(self, value: Dim) -> str:
        return expr.render(value, self._atom)

    def _atom(self, atom: Atom) -> str:
        if atom in self._names:
            return self._names[atom]
        if isinstance(atom, Call):
            a, b = (self.dim(arg) for arg in atom.args)
            if atom.function != "floordiv":
                return self._let(atom, f"{atom.function}({a}, {b})")
            return self._let(atom, f"({a}) / ({b})" if expr.nonnegative(atom.args[0]) else f"floor_div({a}, {b})")
        assert isinstance(atom, Symbol)
        if atom.payload is not None:
            return self._let(atom, f"i32({self.scalar(atom.payload)})")
        if atom.end is not None:
            return atom.name
        self._source.used.add(self._source.symbols[atom.name])
        return f"length{self._source.symbols[atom.name]}"

    def scalar(self, value: Scalar) -> str:
        if value.op == "constant":
            return self._constant(value)
        if value.op == "argument":
            return str(value.data)
        return self._names.get(value) or self._let(value, self._spell(value))

    def _constant(self, value: Scalar) -> str:
        if value.kind != "i":
            return float_literal(value.data) if value.kind == "f" else str(value.data).lower()
        limit = 1 << (63 if self._source.int64 else 31)
        number = {-(1 << 63): -limit, (1 << 63) - 1: limit - 1}.get(value.data, value.data)  # the integers' infinities
        if not -limit <= number < limit:
            raise Unsupported(f"the integer {number} does not fit in this adapter's 32 bits")
        wrap = "integer" if self._source.cuda else "literal"
        return f"{wrap}({number})" if number > -limit else f"{wrap}({number + 1} - 1)"

    def _spell(self, value: Scalar) -> str:
        if value.op == "address":
            buffer, offset = value.args[0].data
            return f"integer(&{self._source.binding(buffer)}[{self.dim(offset)}])"
        args = [self.scalar(arg) for arg in value.args]
        match value.op:
            case "dim":
                return f"integer({self.dim(value.data)})"
            case "load":
                return f"{_KINDS[value.kind]}({self._loaded(*value.data)})"
            case "convert":
                return f"{_KINDS[value.kind]}({args[0]})"
            case "round":
                return f"round_to_{_TYPES[value.data]}({args[0]})"
            case "over_block":
                return f"over_block({args[0]})"
            case "bits":
                return f"integer((u32({args[0]}) >> u32({args[1]})) & {(1 << value.data) - 1}u)"
        snippet = ELEMENTWISE[value.op].snippet(value.args[-1 if value.op == "Where" else 0].kind)
        assert snippet is not None
        if self._source.int64 and not self._source.cuda and value.args[0].kind == "i":
            snippet = _WITHOUT_ORDER.get(value.op, snippet)
        return snippet.format(*args)

    def _loaded(self, buffer: Buffer, offset: Dim) -> str:
        """An element as it is stored. Converting it would wait for it."""
        if self._vectors and (place := within_vector(buffer, offset)):
            key = "vector", buffer, place[0]
            return f"{self._names.get(key) or self._let(key, self._vector(buffer, place[0], 'const '))}.at[{place[1]}]"
        if (buffer, offset) not in self._names:
            *earlier, (_, text) = self._source.element(buffer, self.dim(offset))
            for inside, element in reversed(earlier):
                text = f"select({text}, {element}, {inside})"
            self._let((buffer, offset), text)
        return self._names[buffer, offset]

    def _vector(self, buffer: Buffer, index: Dim, qualifier: str = "") -> str:
        vector = f"Vector<{_TYPES[buffer.dtype]}, {width_of(buffer)}>"
        return f"(({qualifier}{vector}*){self._source.binding(buffer)})[{self.dim(index)}]"

    def _stored(self, store: Store) -> str:
        value, kind = self.scalar(store.value), kind_of(store.buffer.dtype)
        return f"{_TYPES[store.buffer.dtype]}({value if store.value.kind == kind else f'{_KINDS[kind]}({value})'})"

    def start_loads(self, values: Sequence[Scalar]) -> None:
        """All at once, since a compiler moves no load ahead of a store or a branch."""
        for value in (value for value in walk(*values, indices=False) if value.op == "load"):
            if not any(each.op == "argument" for each in walk(value)):
                self._loaded(*value.data)

    def store_run(self, run: Sequence[Store]) -> None:
        """Stores to one buffer. They go as vectors where they fill those, under one condition."""
        first, width = run[0], width_of(run[0].buffer)
        place, condition = within_vector(first.buffer, first.offset), first.condition
        together = all((store.offset - first.offset, store.condition) == (n, condition) for n, store in enumerate(run))
        if len(run) > 1 and not (together and place and place[1] == 0):
            for store in run:
                self.store_run([store])
            return
        if condition is not None and condition.op == "constant":
            if not condition.data:
                return
            condition = None
        if condition is not None:
            self.lines.append(f"if ({self.scalar(condition)}) {{")
        outer = dict(self._names)
        values = [self._stored(store) for store in run]
        if place and len(run) > 1:
            for start in range(0, len(run), width):
                vector = self._vector(first.buffer, place[0] + start // width)
                self.lines.append(f"{vector} = {{{{{', '.join(values[start : start + width])}}}}};")
        else:
            pieces = [
                (test, f"{to} = {values[0]};")
                for test, to in self._source.element(first.buffer, self.dim(first.offset))
            ]
            self.lines.append(
                pieces[0][1]
                if len(pieces) == 1
                else " else ".join(f"if ({test}) {{ {line} }}" for test, line in pieces)
            )
        if condition is not None:
            self.lines.append("}")
            self._names = outer


def generate(
    kernel: Kernel,
    target: Target,
    symbols: dict[str, int],
    block: Buffer,
    size: Callable[[Buffer], int],
    windows: Windows,
) -> Launch:
    """`block` holds the value of each symbol, at the slot that `symbols` gives. `size` is a buffer's most bytes."""
    source = _Source(kernel, target, symbols, size, windows)
    functions = [
        source.function(name, each, name in kernel.options.prefetching_functions)
        for name, each in kernel.functions.items()
    ]
    sizes = _Body(source)
    for name, dim in {"GROUPS": kernel.groups, **kernel.sizes}.items():
        sizes.lines.append(f"let {name} = {sizes.dim(dim)};")
    lengths = {slot: f"{source.binding(block)}[{slot}]" for slot in sorted(source.used)}
    shared: list[tuple[str, str, int]] = []

    def declare_shared(name: str, kind: str, count: int) -> str:
        shared.append((name, kind, count))
        return ""

    types = {f"{name}_type": _TYPES[array.buffer.dtype] for name, array in kernel.arrays.items()}
    context = {
        "threads": kernel.threads,
        "cuda": source.cuda,
        "shared": declare_shared,
        **types,
        **kernel.options.template_variables(),
    }
    body = _templates().get_template(kernel.options.template).render(context)
    written = kernel.writes()
    tiled = tuple((slot, *array.tile) for slot, array in enumerate(kernel.arrays.values()) if array.tile)
    # WebGPU cannot bind one buffer both ways in a dispatch, and all scratch is one buffer.
    writable = tuple(buffer in written or buffer.kind == "scratch" for _, buffer, _ in source.bindings)
    text = (
        _templates()
        .get_template("cuda/frame.cu" if source.cuda else "webgpu/frame.wgsl")
        .render(
            bindings=[(n, _TYPES[b.dtype], w, flag) for (n, b, w), flag in zip(source.bindings, writable, strict=True)],
            maps=[name for name, array in kernel.arrays.items() if array.tile],
            int64=source.int64,
            lengths=lengths,
            sizes=sizes.lines,
            functions=functions,
            shared=shared,
            body=body,
            threads=kernel.threads,
            paired=kernel.options.cluster_size == 2,
            waits_itself=kernel.options.template.startswith("cuda/"),
        )
    )
    buffers = tuple(buffer for _, buffer, _ in source.bindings)
    starts = tuple(source.starts.get(name, 0) for name, _, _ in source.bindings)
    return Launch(
        kernel.label, text, buffers, writable, starts, kernel.groups, kernel.threads, kernel.shared_bytes, tiled, kernel
    )
