"""What the two attention ops share: how their heads are declared, and how the log states them."""

from __future__ import annotations

from typing import Any

from runtime.graph.dims import Mismatch
from runtime.graph.facts import Op


def head_counts(op: Op) -> tuple[int, int]:
    """Those of the queries and of the keys."""
    heads, kv_heads = op.required("num_heads"), op.required("kv_num_heads")
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise Mismatch(f"{heads} heads cannot share {kv_heads} key heads")
    if len(op.shape()) != 3:
        raise Mismatch("the query must have rank 3")
    return heads, kv_heads


def head_facts(geometry: Any) -> dict[str, Any]:
    """Of either op's geometry."""
    return {
        "dtype": geometry.dtype.numpy().name,
        "heads": geometry.heads,
        "kv_heads": geometry.kv_heads,
        "head_size": geometry.head_size,
        "scale": geometry.scale,
    }
