"""Fewer launches in a decode step: a kernel that works head by head takes over the small kernels around it.

`Kernel.by_head` names functions whose last index runs along a head. Such a function can stand in for a norm or a sum
over that head: it then takes the sum of `NAME_term` as an argument, and the template is told so in `sums`. One with
`takes_norm` can also norm its results: it then passes each through `normed`, and is given the `epsilon`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel, Store, calling
from runtime.plan.ir.options import HeadOptions, NormOptions, ReduceOptions
from runtime.plan.ir.program import Program, Step
from runtime.plan.ir.scalar import Buffer, Scalar

_TOTAL = scalar.argument("total")


def fuse_heads(steps: list[Step], outputs: Collection[Buffer], program: Program) -> list[Step]:
    if not any(isinstance(step, Kernel) and _options(step).head_functions for step in steps):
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
        if isinstance(last, Kernel) and _options(last).accepts_epilogue and isinstance(step, Kernel):
            passed = last.functions["put"].stores[0].buffer
            if joins(_with_kernel_after(last, step), step, passed):
                continue
        done.append(step)
        if not isinstance(step, Kernel) or not _options(step).head_functions:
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


def _called(value: Scalar, indices: dict[str, Dim], *arguments: Scalar) -> Scalar:
    return calling([value], indices, *arguments).scalar(value)


def _with_kernel_after(kernel: Kernel, after: Kernel) -> Kernel | None:
    """`put` can do the work of a map, or of the norm of a head, that reads each result only at its own element."""
    put = kernel.functions["put"]
    store = put.plain_store
    if store is None or after.reads() & kernel.writes() != {store.buffer}:
        return None
    indices = _indices_after(store, after, _options(kernel).output_head_size or 0)
    if indices is None or after.writes() & (kernel.reads() | kernel.writes()):
        return None
    own = {(store.buffer, store.offset): scalar.cast(store.value, store.buffer.dtype)}
    element, ending = after.functions["element"], after.functions["element" if after.is_map else "put"]
    change = calling(element.scalars(), indices, on_load=lambda *at: own.get(at))
    if element.result is not None:
        normed = {"normed": replace(put, stores=(), result=change.scalar(element.result))}
        options = replace(_options(kernel), output_norm_epsilon=_epsilon(after), output_head_size=None)
        kernel = replace(kernel, functions={**kernel.functions, **normed}, options=options)
        change = calling(ending.scalars(), indices)  # the norm's `put` is no longer given the result itself
    stores = tuple(each.rebuilt(change) for each in ending.stores)
    return replace(kernel, functions={**kernel.functions, "put": replace(put, stores=stores)})


def _indices_after(store: Store, after: Kernel, size: int) -> dict[str, Dim] | None:
    """Those of the next kernel for the element that is stored, if it is a map or the norm of heads of `size`."""
    if after.is_map:
        return {"i": store.offset} if after.sizes["COUNT"] == store.buffer.count else None
    if not _is_rms_norm(after) or after.sizes["WIDTH"] != size or after.sizes["ROWS"] * size != store.buffer.count:
        return None
    row, d = store.offset // size, expr.index("d", size)
    return None if expr.mentions([row], d) else {"row": row, "column": d}


def _is_rms_norm(kernel: Kernel) -> bool:
    return isinstance(kernel.options, NormOptions) and not kernel.options.centered


def _with_kernel_before(kernel: Kernel, before: Kernel) -> Kernel | None:
    functions, sums = dict(kernel.functions), list(_options(kernel).sums)
    (passed,) = before.writes()
    for name in (
        name for each in _options(kernel).head_functions for name in (each, f"{each}_term") if name in kernel.functions
    ):
        function = functions[name]
        offsets = {v.data[1] for v in scalar.walk(*function.scalars()) if v.op == "load" and v.data[0] is passed}
        if not offsets:
            continue
        if before.is_map:
            values = _mapped(before, offsets)
        elif (
            name in _options(kernel).head_functions
            and name not in sums
            and (found := _summed(before, offsets, _options(kernel).head_functions[name]))
        ):
            functions[f"{name}_term"], values = Function(function.indices, result=found[0]), found[1]
            function, sums = replace(function, arguments=(_TOTAL,)), [*sums, name]
        else:
            return None
        loads = {(passed, offset): scalar.cast(value, passed.dtype) for offset, value in values.items()}
        change = scalar.Substitution({}, lambda *at, loads=loads: loads.get(at))  # type: ignore[misc]
        stores = tuple(store.rebuilt(change) for store in function.stores)
        functions[name] = replace(function, result=function.result and change.scalar(function.result), stores=stores)
    return replace(kernel, functions=functions, options=replace(_options(kernel), sums=tuple(sums)))


def _mapped(before: Kernel, offsets: set[Dim]) -> dict[Dim, Scalar]:
    """What a map leaves at these offsets."""
    store = before.functions["element"].plain_store
    if store is None or store.offset != expr.index("i", store.buffer.count):
        return {}
    return {offset: _called(store.value, {"i": offset}) for offset in offsets}


def _summed(before: Kernel, offsets: set[Dim], size: int) -> tuple[Scalar, dict[Dim, Scalar]] | None:
    """The term of a head's sum, and what `before` leaves at these offsets, if they all belong to that one head."""
    is_norm = _is_rms_norm(before)
    if (
        not (is_norm or (isinstance(before.options, ReduceOptions) and before.options.is_float_sum))
        or before.sizes["WIDTH"] != size
    ):
        return None
    store, element, d = before.functions["put"].plain_store, before.functions["element"], expr.index("d", size)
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
    mean = scalar.apply("Div", _TOTAL, scalar.constant(size)) + scalar.constant(_epsilon(before))
    factor = scalar.apply("Reciprocal", scalar.apply("Sqrt", mean))
    return read(d) * read(d), {
        offset: _called(store.value, {"row": row, "column": offset % size}, read(offset % size) * factor)
        for offset in offsets
    }


def _options(kernel: Kernel) -> HeadOptions:
    return kernel.options if isinstance(kernel.options, HeadOptions) else HeadOptions()


def _epsilon(norm: Kernel) -> float:
    assert isinstance(norm.options, NormOptions)
    return norm.options.epsilon
