"""Fewer launches in a decode step: a kernel that works head by head takes over the small kernels around it.

`Kernel.by_head` names functions whose last index runs along a head. Such a function can stand in for a norm or a sum
over that head: it then takes the sum of `NAME_term` as an argument, and the template is told so in `sums`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan import scalar
from runtime.plan.kernel import Function, Kernel, Store
from runtime.plan.scalar import Buffer, Scalar
from runtime.plan.tensor import Program, Step

_TOTAL = scalar.argument("total")


def fuse_heads(steps: list[Step], outputs: Collection[Buffer], program: Program) -> list[Step]:
    if not any(isinstance(step, Kernel) and step.by_head for step in steps):
        return steps
    touches = Counter(buffer for step in steps for buffer in step.reads() | step.writes())
    touches.update(outputs)
    done: list[Step] = []

    def joins(joined: Kernel | None, other: Step, passed: Buffer) -> bool:
        """Put `joined` in the last kernel's place, if `passed` only went between that kernel and `other`."""
        private = passed.kind == "scratch" and touches[passed] == 2
        if joined is None or not private or passed in joined.reads() or not program.can_bind(joined):
            return False
        for step, change in ((done[-1], -1), (other, -1), (joined, 1)):
            touches.update(dict.fromkeys(step.reads() | step.writes(), change))
        done[-1] = joined
        return True

    for step in steps:
        last = done[-1] if done else None
        if isinstance(last, Kernel) and last.takes_map and isinstance(step, Kernel):
            passed = last.functions["put"].stores[0].buffer
            if joins(_with_map_after(last, step), step, passed):
                continue
        done.append(step)
        if not isinstance(step, Kernel) or not step.by_head:
            continue
        overwritten = step.writes()
        for position in range(len(done) - 2, max(len(done) - 12, -1), -1):
            before, kernel = done[position], done[-1]
            assert isinstance(kernel, Kernel)
            if isinstance(before, Kernel) and len(before.writes()) == 1 and not before.reads() & overwritten:
                (passed,) = before.writes()
                if passed in kernel.reads() and joins(_with_kernel_before(kernel, before), before, passed):
                    del done[position]
                    continue
            overwritten |= before.writes()
    return done


def _called(value: Scalar, indices: dict[str, Dim], argument: Scalar | None = None) -> Scalar:
    return _calling([value], indices, argument).scalar(value)


def _calling(
    scalars: Iterable[Scalar],
    indices: dict[str, Dim],
    argument: Scalar | None = None,
    on_load: Callable[[Buffer, Dim], Scalar | None] = lambda *_: None,
) -> scalar.Substitution:
    """Gives a function's indices, by name, and its one argument."""
    offsets = (offset for value in scalar.walk(*scalars) for offset in scalar.offsets_of(value))
    mapping = {
        each: indices[each.name] for each in expr.symbols(*offsets) if each.end is not None and each.name in indices
    }
    return scalar.Substitution(mapping, on_load, {} if argument is None else {scalar.argument("a0"): argument})


def _with_map_after(kernel: Kernel, after: Kernel) -> Kernel | None:
    """If a map reads each result only at its own element, `put` can do the map's work."""
    put = kernel.functions["put"]
    store = _plain_store(put)
    if store is None or not after.is_map or after.sizes["COUNT"] != store.buffer.count:
        return None
    if after.writes() & (kernel.reads() | kernel.writes()) or after.reads() & kernel.writes() != {store.buffer}:
        return None
    element, stored = after.functions["element"], scalar.cast(store.value, store.buffer.dtype)
    change = _calling(
        element.scalars(), {"i": store.offset}, None, lambda *at: stored if at == (store.buffer, store.offset) else None
    )
    stores = tuple(each.rebuilt(change) for each in element.stores)
    return replace(kernel, functions=kernel.functions | {"put": replace(put, stores=stores)})


def _with_kernel_before(kernel: Kernel, before: Kernel) -> Kernel | None:
    functions, sums = dict(kernel.functions), list(kernel.options["sums"])
    (passed,) = before.writes()
    for name in (name for each in kernel.by_head for name in (each, f"{each}_term") if name in kernel.functions):
        function = functions[name]
        offsets = {v.data[1] for v in scalar.walk(*function.scalars()) if v.op == "load" and v.data[0] is passed}
        if not offsets:
            continue
        if before.is_map:
            values = _mapped(before, offsets)
        elif name in kernel.by_head and name not in sums and (found := _summed(before, offsets, kernel.by_head[name])):
            functions[f"{name}_term"], values = Function(function.indices, result=found[0]), found[1]
            function, sums = replace(function, arguments=(_TOTAL,)), [*sums, name]
        else:
            return None
        loads = {(passed, offset): scalar.cast(value, passed.dtype) for offset, value in values.items()}
        change = scalar.Substitution({}, lambda *at, loads=loads: loads.get(at))  # type: ignore[misc]
        stores = tuple(store.rebuilt(change) for store in function.stores)
        functions[name] = replace(function, result=function.result and change.scalar(function.result), stores=stores)
    return replace(kernel, functions=functions, options=kernel.options | {"sums": sums})


def _plain_store(function: Function) -> Store | None:
    return function.stores[0] if len(function.stores) == 1 and function.stores[0].condition is None else None


def _mapped(before: Kernel, offsets: set[Dim]) -> dict[Dim, Scalar]:
    """What a map leaves at these offsets."""
    store = _plain_store(before.functions["element"])
    if store is None or store.offset != expr.index("i", store.buffer.count):
        return {}
    return {offset: _called(store.value, {"i": offset}) for offset in offsets}


def _summed(before: Kernel, offsets: set[Dim], size: int) -> tuple[Scalar, dict[Dim, Scalar]] | None:
    """The term of a head's sum, and what `before` leaves at these offsets, if they all belong to that one head."""
    is_norm = before.template == "portable/norm.wgsl" and not before.options["centred"]
    if not (is_norm or before.is_sum) or before.sizes["WIDTH"] != size:
        return None
    store, element, d = _plain_store(before.functions["put"]), before.functions["element"], expr.index("d", size)
    own = expr.index("row", before.sizes["ROWS"])
    rows = {offset // size if is_norm else offset for offset in offsets}
    if store is None or store.offset != (own * size + expr.index("column", size) if is_norm else own):
        return None
    row = rows.pop()
    if rows or expr.mentions([row], d) or any(symbol.payload is not None for symbol in expr.symbols(row)):
        return None

    def read(column: Dim) -> Scalar:
        return _called(element.scalars()[0], {"row": row, "column": column})

    if not is_norm:
        return read(d), dict.fromkeys(offsets, _called(store.value, {"row": row}, _TOTAL))
    mean = scalar.apply("Div", _TOTAL, scalar.constant(size)) + scalar.constant(before.options["epsilon"])
    factor = scalar.apply("Reciprocal", scalar.apply("Sqrt", mean))
    return read(d) * read(d), {
        offset: _called(store.value, {"row": row, "column": offset % size}, read(offset % size) * factor)
        for offset in offsets
    }
