"""The prefill route of compute capability 9.0: a persistent kernel on warpgroup matmuls and the copy engine (TMA)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add, mul

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gqa import tiling
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Kernel, Store, map_kernel, reader
from runtime.plan.ir.scalar import Buffer, Scalar, Unsupported
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.gqa.options import AttentionOptions

_THREADS = 384  # one producer warpgroup and two consumers
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True, kw_only=True)
class Softcap:
    """`limit * tanh(x / limit)`, computed as `limit - span / (exp2(x * exp2_scale) + 1)`."""

    exp2_scale: float
    limit: float
    span: float


@dataclass(frozen=True, kw_only=True)
class HopperPrefillOptions(AttentionOptions):
    """The kernel keeps its scores unscaled, so its constants are in the units of a plain dot product."""

    template = "cuda/hopper_prefill.cu"

    splits: int  # the work items that share the keys of the same queries
    tile_keys: int
    stages: int  # the pairs of a key tile and a value tile in the ring buffer
    bias_is_per_key: bool  # it is the same for all queries, as a padding mask is, so tiles of zeros are cheap to skip
    counts_unbiased_keys: bool  # whether `unbiased_keys(b)` says how many of the first keys have a bias of 0

    @property
    def has_window(self) -> bool:
        return self.geometry.window is not None

    @property
    def exp2_scale(self) -> float:
        """Turns a dot product into the argument of a base-2 exponential."""
        return self.geometry.scale * _LOG2_E

    @property
    def inverse_scale(self) -> float:
        return 1 / self.geometry.scale

    @property
    def softcap(self) -> Softcap | None:
        cap = self.geometry.softcap
        scale = self.geometry.scale
        if not cap:
            return None
        return Softcap(exp2_scale=2 * _LOG2_E * scale / cap, limit=cap / scale, span=2 * cap / scale)


def _first_row(call: AttentionCall, buffer: Buffer, row_length: int) -> Dim:
    """That of the request's own part of a buffer."""
    stacking = call.program.stacking
    row, remainder = expr.divide(stacking.start(buffer) if stacking else 0, row_length)
    if remainder != 0:
        raise Unsupported("the copy engine needs each request's part of a buffer to start with a whole row")
    return row


def lower(call: AttentionCall) -> None:
    geometry = call.geometry
    call.add_rotate_and_append()
    tiles = tiling.hopper_tiling(geometry)
    options = HopperPrefillOptions(
        geometry=geometry,
        has_bias=call.has_bias,
        has_sink=call.has_sink,
        splits=call.splits,
        tile_keys=tiles.tile_keys,
        stages=tiles.stages,
        bias_is_per_key=call.bias_is_per_key,
        counts_unbiased_keys=call.unbiased_keys is not None,
    )
    functions = dict(call.common_functions)
    if call.unbiased_keys:
        functions["unbiased_keys"] = reader({"b": call.batch}, call.unbiased_keys)
    work_items = call.batch * geometry.heads * expr.ceil_div(call.sequence, tiling.HOPPER_QUERIES) * call.splits
    result_name, result = ("out", call.out) if call.splits == 1 else ("partials", call.regions["partials"])
    steps = call.row_steps
    key_pitch, value_pitch, query_pitch = (
        geometry.head_size * rows for rows in (steps.keys, steps.values, steps.queries)
    )
    kernel = call.attention_kernel(
        options,
        groups=expr.minimum(work_items, call.program.target.multiprocessors),
        threads=_THREADS,
        functions=functions,
        arrays={
            "keys": Array(call.cache.keys.buffer, tile=(key_pitch, tiles.tile_keys)),
            "values": Array(call.cache.values.buffer, tile=(value_pitch, tiles.tile_keys)),
            "queries": Array(call.queries, tile=(query_pitch, tiling.HOPPER_QUERIES)),
            result_name: Array(result, written=True),
        },
        shared_bytes=tiling.hopper_shared_bytes(geometry),
    )
    first_rows = {
        "FIRST_KEY_ROW": _first_row(call, call.cache.keys.buffer, key_pitch),
        "FIRST_VALUE_ROW": _first_row(call, call.cache.values.buffer, value_pitch),
        "FIRST_QUERY_ROW": _first_row(call, call.queries, query_pitch),
    }
    call.program.steps.append(replace(kernel, sizes={**kernel.sizes, **first_rows}))
    if call.splits > 1:
        call.program.steps.append(_merge_kernel(call))


def _merge_kernel(call: AttentionCall) -> Kernel:
    """Combines the splits in a fixed order. The sink is one more, with no values."""
    head_size = call.geometry.head_size
    shape = tuple(call.query_extents.values())

    def stores(i: Dim) -> list[Store]:
        b, s, h, d = expr.unravel(i, shape)

        def partials_at(column: Dim) -> list[Scalar]:
            layout = (*shape[:-1], call.splits, head_size + 2)
            offsets = [expr.ravel((b, s, h, split, column), layout) for split in range(call.splits)]
            return [scalar.load(call.regions["partials"], offset) for offset in offsets]

        sums = partials_at(d)
        max_scores = partials_at(head_size)
        denominators = partials_at(head_size + 1)
        if call.has_sink:
            max_scores.append(call.sink(h))
            denominators.append(scalar.constant(1))
        greatest = reduce(partial(scalar.apply, "Max"), max_scores)
        factors = [scalar.apply("Exp", score - greatest) for score in max_scores]
        denominator = reduce(add, map(mul, factors, denominators))
        result = scalar.apply("Div", reduce(add, map(mul, factors, sums)), denominator)
        zero = scalar.constant(0)
        return [Store(call.out, i, scalar.apply("Where", scalar.apply("Less", zero, denominator), result, zero))]

    return map_kernel(f"{call.ctx.node.op_type} (merge)", expr.product(shape), stores)
