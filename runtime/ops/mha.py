"""The contract of `com.microsoft.MultiHeadAttention`. It has the kernels and the routes of GroupQueryAttention."""

from __future__ import annotations

import math
from dataclasses import replace
from enum import IntEnum

from runtime.graph.attention_rules import split_heads
from runtime.graph.dims import Mismatch
from runtime.graph.facts import Op, Unknown
from runtime.ops.gqa import Geometry
from runtime.ops.gqa import routes as gqa_routes

OP_TYPE = "MultiHeadAttention"
HEAD_MULTIPLE = 8  # up to which heads are padded
MASK_FILTER_VALUE = -1e4  # the default of that attribute


class Slot(IntEnum):
    """The positions of the node's inputs."""

    QUERY = 0
    KEY = 1  # `[batch, keys, heads * size]`, or `[batch, heads, keys, size]`
    VALUE = 2
    PROJECTION_BIAS = 3
    PADDING = 4
    BIAS = 5
    PAST_KEY = 6
    PAST_VALUE = 7


def padded_head_size(key_size: int, value_size: int) -> int:
    return math.ceil(max(key_size, value_size) / HEAD_MULTIPLE) * HEAD_MULTIPLE


def geometry_of(op: Op) -> Geometry:
    """As the kernels see it: all keys are given, and whatever hides some of them is a bias."""
    heads = op.required("num_heads")
    if heads < 1:
        raise Mismatch(f"num_heads is {heads}")
    sizes = []
    for slot in (Slot.QUERY, Slot.KEY, Slot.VALUE):
        shape = op.shape(slot)
        batch, own_heads, _, size = split_heads(shape, heads)
        if not isinstance(size, int):
            raise Unknown
        if not size or own_heads != heads or (len(shape) == 3 and shape[2] != heads * size):
            raise Mismatch(f"input {int(slot)} does not hold {heads} heads")
        op.dims.equal(batch, op.shape()[0])
        sizes.append(size)
    query_size, key_size, value_size = sizes
    if query_size != key_size:
        raise Mismatch(f"queries have heads of size {query_size}, and keys of size {key_size}")
    op.require(Slot.PROJECTION_BIAS, heads * sum(sizes))
    return Geometry(
        dtype=op.dtype(),
        heads=heads,
        kv_heads=heads,
        head_size=padded_head_size(key_size, value_size),
        scale=op.attr("scale", 0.0) or key_size**-0.5,
        causal=False,
        shares_kv=True,
    )


def _routes() -> tuple[gqa_routes.AttentionRoute, ...]:
    """Those that read whole keys. None rotates its queries into a region."""
    routes = [
        route
        for route in gqa_routes.ROUTES
        if not route.latent and route.name not in ("in_place_decode", "split_verify")
    ]
    return tuple(
        replace(route, own_region=None) if route.own_region is gqa_routes.query_region else route for route in routes
    )


ROUTES = _routes()
