"""Moves the kernel that produces an input of a head kernel into the functions that read that input.

The producer may be a map, or a sum or an RMS norm over each head. The last two need a sum over the head, which the
template computes: it adds up the new function `NAME_term` over the channels, and passes the total to function NAME as
a further argument. NAME is then listed in the options' `sums`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel, call_substitution
from runtime.plan.ir.options import HeadOptions, NormOptions, ReduceOptions
from runtime.plan.ir.scalar import Buffer, Scalar

_TOTAL = scalar.argument("total")


@dataclass(frozen=True)
class _Inlined:
    """A producer's results as expressions."""

    values: Mapping[Dim, Scalar]  # by their offset in its output
    term: Scalar | None = None  # if they use `_TOTAL`: what channel `d` adds to it


def with_prologue(kernel: Kernel, producer: Kernel) -> Kernel | None:
    """`kernel` with the work of `producer` added, or None if it cannot take that over.

    Only head functions and their terms are rewritten. Any other reader of the producer's output still reads it.
    """
    options = kernel.options
    assert isinstance(options, HeadOptions)
    (intermediate,) = producer.writes()
    functions = dict(kernel.functions)
    sums = list(options.sums)
    for name in _rewritable_functions(kernel, options):
        function = functions[name]
        offsets = _loaded_offsets(function, intermediate)
        if not offsets:
            continue
        if producer.is_map:
            inlined = _inline_map(producer, offsets)
        elif name in options.head_functions and name not in sums:  # a function takes at most one sum
            inlined = _inline_reduction(producer, offsets, options.head_functions[name])
        else:
            return None
        if inlined is None:
            return None
        if inlined.term is not None:
            functions[f"{name}_term"] = Function(function.indices, result=inlined.term)
            function = replace(function, arguments=(_TOTAL,))
            sums.append(name)
        functions[name] = _replace_loads(function, intermediate, inlined.values)
    return replace(kernel, functions=functions, options=replace(options, sums=tuple(sums)))


def _rewritable_functions(kernel: Kernel, options: HeadOptions) -> list[str]:
    names = []
    for name in options.head_functions:
        names += [name, f"{name}_term"]
    return [name for name in names if name in kernel.functions]


def _loaded_offsets(function: Function, buffer: Buffer) -> set[Dim]:
    loads = [value.data for value in scalar.walk(*function.scalars()) if value.op == "load"]
    return {offset for source, offset in loads if source is buffer}


def _replace_loads(function: Function, buffer: Buffer, values: Mapping[Dim, Scalar]) -> Function:
    """The values are rounded as storing them in `buffer` would."""
    stored = {(buffer, offset): scalar.cast(value, buffer.dtype) for offset, value in values.items()}
    substitution = scalar.Substitution({}, lambda source, offset: stored.get((source, offset)))
    stores = tuple(store.rebuilt(substitution) for store in function.stores)
    result = None if function.result is None else substitution.scalar(function.result)
    return replace(function, result=result, stores=stores)


def _inline_map(producer: Kernel, offsets: set[Dim]) -> _Inlined | None:
    store = producer.functions["element"].plain_store
    if store is None or store.offset != expr.index("i", store.buffer.count):
        return None
    return _Inlined({offset: _evaluate(store.value, {"i": offset}) for offset in offsets})


def _inline_reduction(producer: Kernel, offsets: set[Dim], head_size: int) -> _Inlined | None:
    options = producer.options
    if not isinstance(options, NormOptions | ReduceOptions) or producer.sizes["WIDTH"] != head_size:
        return None
    if isinstance(options, NormOptions) and not options.centered:
        return _inline_rms_norm(producer, offsets, head_size, options.epsilon)
    if isinstance(options, ReduceOptions) and options.is_float_sum:
        return _inline_sum(producer, offsets, head_size)
    return None


def _inline_sum(producer: Kernel, offsets: set[Dim], head_size: int) -> _Inlined | None:
    store = producer.functions["put"].plain_store
    if store is None or store.offset != expr.index("row", producer.sizes["ROWS"]):
        return None
    row = _single_row(offsets, head_size)
    if row is None:
        return None
    term = _input_at(producer, row, expr.index("d", head_size))
    total = _evaluate(store.value, {"row": row}, _TOTAL)
    return _Inlined(dict.fromkeys(offsets, total), term)


def _inline_rms_norm(producer: Kernel, offsets: set[Dim], head_size: int, epsilon: float) -> _Inlined | None:
    store = producer.functions["put"].plain_store
    row_major = expr.index("row", producer.sizes["ROWS"]) * head_size + expr.index("column", head_size)
    if store is None or store.offset != row_major:
        return None
    row = _single_row({offset // head_size for offset in offsets}, head_size)
    if row is None:
        return None
    mean_square = scalar.apply("Div", _TOTAL, scalar.constant(head_size))
    inverse_rms = scalar.apply("Reciprocal", scalar.apply("Sqrt", mean_square + scalar.constant(epsilon)))
    element = _input_at(producer, row, expr.index("d", head_size))
    square = element * element
    values = {}
    for offset in offsets:
        column = offset % head_size
        normalized = _input_at(producer, row, column) * inverse_rms
        values[offset] = _evaluate(store.value, {"row": row, "column": column}, normalized)
    return _Inlined(values, square)


def _single_row(rows: set[Dim], head_size: int) -> Dim | None:
    """The producer's row that a head reads, if there is only one, and it depends on neither the channel nor data."""
    if len(rows) != 1:
        return None
    (row,) = rows
    depends_on_data = any(symbol.payload is not None for symbol in expr.symbols(row))
    if depends_on_data or expr.mentions([row], expr.index("d", head_size)):
        return None
    return row


def _input_at(producer: Kernel, row: Dim, column: Dim) -> Scalar:
    element = producer.functions["element"].result
    assert element is not None
    return _evaluate(element, {"row": row, "column": column})


def _evaluate(body: Scalar, indices: Mapping[str, Dim], *arguments: Scalar) -> Scalar:
    """An expression from a function's body, for a call with these indices and arguments."""
    return call_substitution([body], indices, *arguments).scalar(body)
