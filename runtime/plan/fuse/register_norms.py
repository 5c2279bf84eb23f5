"""Norms whose rows a CUDA block holds in registers. They read memory once, and can take over the map before them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import reduce
from operator import add

from runtime.graph import expr
from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel, Store, call_substitution
from runtime.plan.ir.options import MapOptions, NormOptions
from runtime.plan.ir.program import Step
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.vectors import LANES

_WARP_SIZE = 32
_MAX_THREADS = 1024
_WIDTHS = range(_WARP_SIZE * LANES, _MAX_THREADS * LANES + 1, LANES)  # each thread holds one vector of the row


def fuse_register_norms(steps: list[Step], outputs: Collection[Buffer], target: Target) -> list[Step]:
    if target.backend != "cuda":
        return list(steps)
    readers = Counter([*outputs, *(buffer for step in steps for buffer in step.reads())])
    fused: list[Step] = []
    for step in steps:
        if not isinstance(step, Kernel) or not _fits_in_registers(step):
            fused.append(step)
            continue
        previous = fused[-1] if fused else None
        input_store = None
        label = step.label
        if isinstance(previous, Kernel):
            input_store = _fusable_store(previous, step)
            if input_store:
                label = f"{previous.label}, {label}"
                fused.pop()
        # A norm after the residual sum, as in BERT, is that sum's only reader.
        is_private = input_store and input_store.buffer.kind == "scratch" and readers[input_store.buffer] == 1
        fused.append(_in_registers(replace(step, label=label), input_store, keeps_input=not is_private))
    return fused


def _fits_in_registers(kernel: Kernel) -> bool:
    if not isinstance(kernel.options, NormOptions):
        return False
    width = kernel.sizes["WIDTH"]
    return isinstance(width, int) and width in _WIDTHS


def _fusable_store(producer: Kernel, norm: Kernel) -> Store | None:
    """The producer's store, if it is a map that writes exactly the rows that the norm reads, as a residual sum does."""
    if not producer.is_map:
        return None
    store = producer.functions["element"].plain_store
    num_rows = norm.sizes["ROWS"]
    width = norm.sizes["WIDTH"]
    count = num_rows * width
    if store is None or producer.sizes["COUNT"] != count or store.offset != expr.index("i", count):
        return None
    row_major_offset = expr.index("row", num_rows) * width + expr.index("column", width)
    if norm.functions["element"].result is not scalar.load(store.buffer, row_major_offset):
        return None
    reads = producer.reads() | scalar.buffers_of(*norm.functions["put"].scalars())
    writes = producer.writes() | norm.writes()
    return None if reads & writes else store


def _normalized(values: list[Scalar], options: NormOptions, row_mean: Callable[[list[Scalar]], Scalar]) -> list[Scalar]:
    """One thread's values after the norm. `row_mean` averages every thread's terms."""
    if options.centered:
        mean = row_mean(values)
        values = [value - mean for value in values]
    mean_square = row_mean([value * value for value in values])
    rms = scalar.apply("Sqrt", mean_square + scalar.constant(options.epsilon))
    scale = scalar.apply("Reciprocal", rms)
    return [value * scale for value in values]


def _in_registers(norm: Kernel, input_store: Store | None, *, keeps_input: bool) -> Kernel:
    """The norm as a map, with a block for each row and a thread for each vector of columns.

    With `input_store`, the map also computes the norm's input, and stores it if it `keeps_input`. Spare threads repeat
    the last vector.
    """
    assert isinstance(norm.options, NormOptions)
    num_rows = norm.sizes["ROWS"]
    (width,) = expr.fixed([norm.sizes["WIDTH"]])
    num_vectors = width // LANES
    threads = -(-num_vectors // _WARP_SIZE) * _WARP_SIZE
    row, thread = expr.unravel(expr.index("i", num_rows * threads), (num_rows, threads))
    first_column = expr.clamp(thread, num_vectors) * LANES
    columns = [first_column + lane for lane in range(LANES)]

    def row_mean(terms: list[Scalar]) -> Scalar:
        thread_sum = scalar.apply("Where", scalar.less(thread, num_vectors), reduce(add, terms), scalar.constant(0))
        return scalar.apply("Div", scalar.over_block(thread_sum), scalar.constant(width))

    stores = []
    values = []
    for column in columns:
        if input_store:
            store = input_store.rebuilt(call_substitution(input_store.scalars(), {"i": row * width + column}))
            if keeps_input:
                stores.append(store)
            values.append(scalar.cast(store.value, store.buffer.dtype))
        else:
            (element,) = norm.functions["element"].scalars()
            values.append(call_substitution([element], {"row": row, "column": column}).scalar(element))

    put = norm.functions["put"]
    put_calls = [
        call_substitution(put.scalars(), {"row": row, "column": column}, value)
        for column, value in zip(columns, _normalized(values, norm.options, row_mean), strict=True)
    ]
    for store in put.stores:
        stores += [store.rebuilt(call) for call in put_calls]
    return Kernel(
        label=norm.label,
        options=MapOptions(),
        groups=num_rows,
        threads=threads,
        functions={"element": Function(("i",), stores=tuple(stores), vectors=True)},
        sizes={"COUNT": num_rows * threads},
        elements=num_rows * width,
    )
