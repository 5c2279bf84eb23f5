"""An attention's indices and counts from its lists of keys, in one launch or at the end of the one that selects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Kernel, Store, reader, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Scalar, apply
from runtime.plan.ir.tensor import Tensor

THREADS = 256
_SLOTS_PER_THREAD = 4  # in one round
_ROUND_ITERATIONS = 20  # of the loops that combine the threads' results


@dataclass(frozen=True, kw_only=True)
class ListOptions(Options):
    """List N of a row is `listedN(row, slot)` below `SLOTSN`. Its keys go to `put_key(row, slot, key)` from the front,
    and its empty slots from the back of all `SLOTS`. `put_count(row, count)` is told the number of keys.
    """

    template = "portable/indexer_list.wgsl"

    drops_repeats: tuple[bool, ...] = ()  # for each list


@dataclass(frozen=True)
class KeyList:
    keys: Tensor  # `[batch, sequence, slots]`
    drops_repeats: bool = False
    shift: Tensor | None = None  # is added to each key

    def at(self, row: Dim, slot: Dim) -> Scalar:
        key = self.keys.at((*expr.unravel(row, self.keys.shape[:2]), slot))
        if self.shift is None:
            return key
        return apply("Where", apply("Less", key, scalar.dim(0)), scalar.dim(-1), key + self.shift.at(()))


def loop_iterations(slots: int, *, drops_repeats: bool) -> int:
    """Of one thread, at worst: a key that is not above all before it is looked for among them."""
    rounds = -(-slots // (THREADS * _SLOTS_PER_THREAD))
    return rounds * (_ROUND_ITERATIONS + (_SLOTS_PER_THREAD * slots if drops_repeats else 0))


def add_listing(program: Program, lists: Sequence[KeyList], select: Kernel | None) -> tuple[Tensor, Tensor]:
    """Returns the indices and the counts. `select` is the last launch, if each row may go on from its own picks."""
    batch, sequence, _ = lists[0].keys.shape
    rows = batch * sequence
    slots = sum(each.keys.shape[2] for each in lists)
    lists = [each for each in lists if each.keys.shape[2] != 0]
    indices, index_buffer = program.result((batch, sequence, slots), ir.DataType.INT32)
    counts, count_buffer = program.result((batch, sequence, 1), ir.DataType.INT32)

    def key_stores(row: Dim, slot: Dim, key: Scalar) -> list[Store]:
        return [Store(index_buffer, row * slots + slot, key)]

    functions = {
        "put_key": writer({"row": rows, "slot": slots}, key_stores, "i"),
        "put_count": writer({"row": rows}, lambda row, count: [Store(count_buffer, row, count)], "i"),
    }
    sizes: dict[str, Dim] = {"SLOTS": slots}
    iterations = 0
    for number, each in enumerate(lists):
        own_slots = sizes[f"SLOTS{number}"] = each.keys.shape[2]
        functions[f"listed{number}"] = reader({"row": rows, "slot": own_slots}, each.at)
        iterations += loop_iterations(program.bound(own_slots), drops_repeats=each.drops_repeats)
    drops_repeats = tuple(each.drops_repeats for each in lists)
    kernel = Kernel(
        label="Indexer (list)",
        options=ListOptions(drops_repeats=drops_repeats),
        groups=rows,
        threads=THREADS,
        functions=functions,
        sizes=sizes,
        loop_iterations=iterations,
        bytes_moved=8 * rows * slots,
    )
    if select is not None:
        kernel = _joined(program, select, kernel, drops_repeats)
    program.steps.append(kernel)
    return indices, counts


def _joined(program: Program, select: Kernel, listing: Kernel, drops_repeats: tuple[bool, ...]) -> Kernel:
    """One launch in place of both, if the adapter allows it."""
    assert isinstance(select.options, ListOptions)
    both = replace(
        select,
        label="Indexer (select, list)",
        options=replace(select.options, drops_repeats=drops_repeats),
        functions={**select.functions, **listing.functions},
        sizes={**select.sizes, **listing.sizes},
        loop_iterations=select.loop_iterations + listing.loop_iterations,
    )
    has_same_rows = select.groups == listing.groups * select.options.cluster_size
    if not has_same_rows or program.bound(both.loop_iterations) > program.target.loop_iterations:
        return listing
    program.steps.remove(select)
    return both
