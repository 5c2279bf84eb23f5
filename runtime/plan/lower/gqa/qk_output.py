"""GroupQueryAttention's optional output of the scores. No route keeps its scores, so they are computed again."""

from __future__ import annotations

from functools import partial

import numpy as np

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.ops.gqa import OP_TYPE
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Store, writer
from runtime.plan.ir.scalar import Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.rows import Rows, add_softmax
from runtime.plan.lower.tiled_matmul import tiled_matmul

_LABEL = f"{OP_TYPE} (scores)"
_BEFORE_SOFTMAX = 1  # a value of the attribute qk_output
_LOWEST = float(np.finfo(np.float32).min)


def qk_output(call: AttentionCall) -> Tensor:
    """The scores before or after the softmax. Either way they are zero for masked keys."""
    _add_dot_products(call)
    if call.geometry.qk_output == _BEFORE_SOFTMAX:
        return Tensor(_shape(call), call.geometry.dtype, partial(_score, call, masked=0), computes=True)
    return _softmax(call)


def _shape(call: AttentionCall) -> Shape:
    return tuple(call.score_extents.values())


def _add_dot_products(call: AttentionCall) -> None:
    """Fill the region `scores`, with one matmul for each request and head."""
    geometry = call.geometry
    heads = geometry.heads
    keys = call.lengths.max_keys
    matmuls = call.batch * heads

    def query(matmul: Dim, s: Dim, d: Dim) -> Scalar:
        return call.query(matmul // heads, s, matmul % heads, d)

    def key(matmul: Dim, d: Dim, t: Dim) -> Scalar:
        return call.cache.keys.read(matmul // heads, matmul % heads // geometry.group, t, d)

    def store(row: Dim, t: Dim, dot: Scalar) -> list[Store]:
        return [Store(call.regions["scores"], row * keys + t, dot)]

    kernel = tiled_matmul(
        call.program,
        _LABEL,
        batch=matmuls,
        m=call.sequence,
        n=keys,
        k=geometry.head_size,
        left=query,
        right=key,
        epilogue=writer({"row": matmuls * call.sequence, "column": keys}, store),
    )
    call.program.steps.append(kernel)


def _score(call: AttentionCall, at: Index, *, masked: float) -> Scalar:
    """`masked` is the score of a key that the query does not see."""
    geometry = call.geometry
    lengths = call.lengths
    b, _, s, t = at
    score = scalar.load(call.regions["scores"], expr.ravel(at, _shape(call))) * scalar.constant(geometry.scale)
    if geometry.softcap:
        score = apply("Tanh", score * scalar.constant(1 / geometry.softcap)) * scalar.constant(geometry.softcap)
    last_visible = lengths.num_keys(b) - scalar.dim(1)
    if geometry.causal:
        last_visible = apply("Min", lengths.key_index(b, s), last_visible)
    distance = last_visible - scalar.dim(t)
    is_not_later = apply("Greater", distance, scalar.dim(-1))
    is_in_window = apply("Less", distance, scalar.dim(geometry.window or lengths.max_keys))
    is_visible = apply("And", is_not_later, is_in_window)
    return apply("Where", is_visible, score + call.bias(*at), scalar.constant(masked))


def _softmax(call: AttentionCall) -> Tensor:
    """Each row has one more column, for the sink. Its weight is not stored."""
    shape = _shape(call)
    keys = call.lengths.max_keys
    rows = Rows((*shape[:3], keys + 1), [3])
    result, out = call.program.result(shape, call.geometry.dtype)

    def logit(at: Index) -> Scalar:
        b, h, s, t = at
        sink = call.sink(h) if call.has_sink else scalar.constant(_LOWEST)
        score = _score(call, (b, h, s, expr.clamp(t, keys)), masked=_LOWEST)
        return apply("Where", scalar.less(t, keys), score, sink)

    def store(row: Dim, t: Dim, weight: Scalar) -> list[Store]:
        return [Store(out, row * keys + t, weight, scalar.less(t, keys))]

    element = rows.reader(logit)
    put = writer({"row": rows.count, "column": rows.width}, store)
    add_softmax(call.program, rows, label=_LABEL, element=element, put=put)
    return result
