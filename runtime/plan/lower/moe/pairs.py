"""The work around the two matmuls: picking each token's experts, sorting those pairs, and mixing their results."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import add

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.ops.moe import ROUTER_WEIGHTS, SCORES, Geometry
from runtime.ops.moe.routes import TILE_FIELDS
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel, Store, reader, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.scalar import Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.moe.call import ExpertsCall

_SORT_THREADS = {"cuda": 1024, "webgpu": 256}
_MAX_SORT_UNROLL = 8
_MAX_SORT_GROUPS = 16
_PAIRS_PER_SORT_GROUP = 1024


@dataclass(frozen=True, kw_only=True)
class RouteOptions(Options):
    template = "portable/experts_route.wgsl"

    geometry: Geometry

    @property
    def summed(self) -> int:
        """How many of a token's best experts make up the total that its weights are divided by."""
        if self.geometry.normalizes:
            return self.geometry.top_k
        return 0 if self.geometry.has_router_weights else self.geometry.experts


@dataclass(frozen=True, kw_only=True)
class SortOptions(Options):
    template = "portable/experts_sort.wgsl"

    experts: int
    tile_rows: int
    unroll: int  # the pairs that an invocation loads at once


def ranking_threads(experts: int) -> int:
    """An invocation for each expert, as far as a workgroup goes."""
    return min(-(-experts // 32) * 32, 256)


def pick_experts(call: ExpertsCall) -> None:
    """Fills the regions `picks` and `weights`."""
    geometry = call.geometry

    def by_token(slot: int) -> Function:
        source = call.program.inline(call.ctx.input(slot))
        return reader({"token": call.tokens, "expert": geometry.experts}, lambda *at: source.at(at))

    def stores(token: Dim, slot: Dim, expert: Scalar, weight: Scalar) -> list[Store]:
        pair = token * geometry.top_k + slot
        return [Store(call.regions["picks"], pair, expert), Store(call.regions["weights"], pair, weight)]

    functions = {"score": by_token(SCORES), "put": writer({"token": call.tokens, "slot": geometry.top_k}, stores, "if")}
    if geometry.has_router_weights:
        functions["router_weight"] = by_token(ROUTER_WEIGHTS)
    kernel = Kernel(
        label=f"{call.label} pick",
        options=RouteOptions(geometry=geometry),
        groups=call.tokens,
        threads=ranking_threads(geometry.experts),
        functions=functions,
        sizes={"ROWS": call.tokens, "WIDTH": geometry.experts},
    )
    call.program.steps.append(kernel)


def sort_pairs(call: ExpertsCall, tile_rows: int) -> Dim:
    """Fills the regions `positions`, `order` and `tiles`, and returns the number of tiles, the unused ones included."""
    geometry = call.geometry
    regions = call.regions
    pairs = call.all_pairs
    tiles = expr.minimum(pairs, pairs // tile_rows + geometry.experts)

    def place(pair: Dim, position: Scalar) -> list[Store]:
        token = scalar.dim(pair // geometry.top_k)
        return [
            Store(regions["positions"], pair, position),
            Store(regions["order"], scalar.as_index(position, pairs), token),
        ]

    def describe(tile: Dim, *fields: Scalar) -> list[Store]:
        return [Store(regions["tiles"], tile * TILE_FIELDS + slot, field) for slot, field in enumerate(fields)]

    max_pairs = call.program.bound(pairs)
    threads = _SORT_THREADS[call.program.target.backend]
    unroll = min(-(-max_pairs // threads), _MAX_SORT_UNROLL)
    kernel = Kernel(
        label=f"{call.label} sort",
        options=SortOptions(experts=geometry.experts, tile_rows=tile_rows, unroll=unroll),
        groups=min(-(-max_pairs // _PAIRS_PER_SORT_GROUP), _MAX_SORT_GROUPS),
        threads=threads,
        functions={
            "pick": reader({"pair": pairs}, lambda pair: scalar.load(regions["picks"], pair)),
            "put_position": writer({"pair": pairs}, place, "i"),
            "describe": writer({"tile": tiles}, describe, "i" * TILE_FIELDS),
        },
        sizes={"PAIRS": pairs, "TILES": tiles},
        loop_iterations=2 * pairs // (threads * unroll) + 4 * geometry.experts,
        bytes_moved=12 * pairs,
    )
    call.add_for_all_tokens(kernel)
    return tiles


def mixed(call: ExpertsCall) -> Tensor:
    """The node's output: each token's results times their weights, added in the order of its picks."""
    geometry = call.geometry
    regions = call.regions

    def term(pair: Dim, channel: Dim) -> Scalar:
        position = pair
        if "positions" in regions:
            position = scalar.as_index(scalar.load(regions["positions"], pair), call.all_pairs)
        result = scalar.load(regions["results"], position * geometry.hidden_size + channel)
        return result * scalar.load(regions["weights"], pair)

    def element(index: Index) -> Scalar:
        token = expr.ravel(index[:-1], call.ctx.shape[:-1])
        return reduce(add, (term(token * geometry.top_k + slot, index[-1]) for slot in range(geometry.top_k)))

    return call.ctx.computed(element, [])
