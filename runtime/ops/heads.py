"""What the two attention ops share: how their heads are declared, and how the log states them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import onnx_ir as ir

from runtime.graph.dims import Mismatch
from runtime.graph.facts import Op


class HeadCounts(NamedTuple):
    heads: int
    kv_heads: int


class HeadGeometry(Protocol):
    """The fields that the geometries of both ops have."""

    @property
    def dtype(self) -> ir.DataType: ...
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...
    @property
    def scale(self) -> float: ...


def head_counts(op: Op) -> HeadCounts:
    """The numbers of query heads and KV heads that a node declares."""
    heads = op.required("num_heads")
    kv_heads = op.required("kv_num_heads")
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise Mismatch(f"{heads} heads cannot share {kv_heads} key heads")
    if len(op.shape()) != 3:
        raise Mismatch("the query must have rank 3")
    return HeadCounts(heads, kv_heads)


def are_same(op: Op, first: int, second: int) -> bool:
    """Whether two inputs are one value, or are both absent."""
    if not (op.has(first) and op.has(second)):
        return op.has(first) == op.has(second)
    return op.node.inputs[first] is op.node.inputs[second]


def head_facts(geometry: HeadGeometry) -> dict[str, object]:
    """What the rewrite log says about a fused node's heads."""
    return {
        "dtype": geometry.dtype.numpy().name,
        "heads": geometry.heads,
        "kv_heads": geometry.kv_heads,
        "head_size": geometry.head_size,
        "scale": geometry.scale,
    }
