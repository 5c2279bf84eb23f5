"""Reading the region `candidates`, in which sparse_check.wgsl leaves a call's status and each token's rows."""

from __future__ import annotations

from functools import partial, reduce

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.op_table import REDUCTIONS
from runtime.ops.dsa import OP_TYPE, Status
from runtime.ops.dsa.routes import FEW_TOKENS
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, apply
from runtime.plan.lower.dsa.call import SparseCall
from runtime.plan.lower.rows import Rows, add_reduce

_STATUS_CODES = 16  # a fault is a rank times this, plus a status


class Candidates:
    """The region holds the call's first fault, each token's fault, each token's count, and each token's rows."""

    def __init__(self, call: SparseCall) -> None:
        self._call = call
        self._buffer = call.regions["candidates"]
        self._max_tokens = call.program.bound(call.tokens)

    def add_status_reduction(self) -> None:
        """Find the call's first fault in a launch of its own, unless the tokens are few enough for `status` to."""
        if self._max_tokens <= FEW_TOKENS:
            return
        rows = Rows((self._call.tokens,), [0])
        add_reduce(
            self._call.program,
            rows,
            label=f"{OP_TYPE} (status)",
            element=rows.reader(lambda at: self._fault(at[0])),
            out=self._buffer,
            reduction=REDUCTIONS["ReduceMin"],
        )

    def _fault(self, token: Dim) -> Scalar:
        return scalar.load(self._buffer, 1 + token)

    def status(self) -> Scalar:
        if self._max_tokens <= FEW_TOKENS:
            faults = (self._fault(expr.clamp(token, self._call.tokens)) for token in range(self._max_tokens))
            first = reduce(partial(apply, "Min"), faults)
        else:
            first = scalar.load(self._buffer, 0)
        return apply("Mod", first, scalar.dim(_STATUS_CODES))

    def is_valid(self) -> Scalar:
        return apply("Equal", self.status(), scalar.dim(int(Status.VALID)))

    def count(self, token: Dim) -> Scalar:
        """The number of a token's candidates. An invalid call has none, which makes its output zero."""
        offset = 1 + self._call.tokens + token
        return apply("Where", self.is_valid(), scalar.load(self._buffer, offset), scalar.dim(0))

    def row(self, token: Dim, slot: Dim) -> Scalar:
        first = 1 + 2 * self._call.tokens + token * self._call.max_candidates
        return scalar.load(self._buffer, first + slot)
