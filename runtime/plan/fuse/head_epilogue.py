"""Moves the kernel that reads a head kernel's results into that kernel's `put`.

The consumer may be a map, or the RMS norm of each head. For a norm, the template passes each result through the new
function `normed`, normalizes the head with `output_norm_epsilon`, and then calls `put`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel, Store, call_substitution
from runtime.plan.ir.options import HeadOptions, NormOptions


def with_epilogue(kernel: Kernel, consumer: Kernel) -> Kernel | None:
    """`kernel` with the work of `consumer` added, or None if it cannot take that over.

    Where the consumer reads a result at any element but its own, the fused kernel still reads the results' buffer.
    """
    store = kernel.functions["put"].plain_store
    if store is None or consumer.reads() & kernel.writes() != {store.buffer}:
        return None
    if consumer.writes() & (kernel.reads() | kernel.writes()):
        return None
    if consumer.is_map:
        return _with_map(kernel, store, consumer)
    return _with_rms_norm(kernel, store, consumer)


def _with_map(kernel: Kernel, store: Store, consumer: Kernel) -> Kernel | None:
    if consumer.sizes["COUNT"] != store.buffer.count:
        return None
    element = consumer.functions["element"]
    substitution = _forwarding(store, element, {"i": store.offset})
    stores = tuple(each.rebuilt(substitution) for each in element.stores)
    put = replace(kernel.functions["put"], stores=stores)
    return replace(kernel, functions={**kernel.functions, "put": put})


def _with_rms_norm(kernel: Kernel, store: Store, norm: Kernel) -> Kernel | None:
    assert isinstance(kernel.options, HeadOptions)
    head_size = kernel.options.output_head_size
    if head_size is None or not isinstance(norm.options, NormOptions) or norm.options.centered:
        return None
    if norm.sizes["WIDTH"] != head_size or norm.sizes["ROWS"] * head_size != store.buffer.count:
        return None
    row = store.offset // head_size
    channel = expr.index("d", head_size)
    if expr.mentions([row], channel):
        return None  # a head is not one row of the norm
    indices = {"row": row, "column": channel}

    put = kernel.functions["put"]
    element = norm.functions["element"]
    assert element.result is not None
    normed = replace(put, stores=(), result=_forwarding(store, element, indices).scalar(element.result))

    # `put` is now given the normalized value instead of the result, so nothing is forwarded to it.
    norm_put = norm.functions["put"]
    substitution = call_substitution(norm_put.scalars(), indices)
    put = replace(put, stores=tuple(each.rebuilt(substitution) for each in norm_put.stores))
    options = replace(kernel.options, output_norm_epsilon=norm.options.epsilon, output_head_size=None)
    return replace(kernel, functions={**kernel.functions, "put": put, "normed": normed}, options=options)


def _forwarding(store: Store, function: Function, indices: Mapping[str, Dim]) -> scalar.Substitution:
    """Calls `function` at `indices`, with the value of `store` in place of a load of that element."""
    stored = {(store.buffer, store.offset): scalar.cast(store.value, store.buffer.dtype)}
    return call_substitution(function.scalars(), indices, on_load=lambda buffer, offset: stored.get((buffer, offset)))
