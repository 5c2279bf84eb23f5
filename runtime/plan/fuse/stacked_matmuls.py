"""Make one matmul of the matmuls of all requests. Its epilogue finds each row's request in the table."""

from __future__ import annotations

from dataclasses import replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.interface import SEQUENCE
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Store
from runtime.plan.ir.matmul import MatmulStep
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.stacking import FIRST_TOKEN, REQUEST, Stacking


def stacked_matmul(step: MatmulStep, stacking: Stacking) -> MatmulStep:
    """`step` has the same number of rows for each request, or for each token."""
    m = stacking.total(step.m)
    row = expr.index("row", m)
    per_token, per_request = stacking.share(step.m)
    request: Dim = 0
    if not stacking.is_single:
        request = stacking.entry(stacking.owners + row // per_token) if per_token else row // per_request

    values = {name: stacking.entry(start + request) for name, start in stacking.columns.items()}
    values[REQUEST] = request
    if stacking.is_single:
        values[FIRST_TOKEN] = 0
    mapping = {expr.as_atom(expr.symbol(name, int(name == SEQUENCE))): value for name, value in values.items()}
    own_row = row - per_token * values[FIRST_TOKEN] - per_request * request
    mapping[expr.as_atom(expr.index("row", step.m))] = own_row

    def start(buffer: Buffer) -> Dim:
        return expr.substitute(stacking.start(buffer), mapping)

    def load(buffer: Buffer, offset: Dim) -> Scalar:
        return scalar.load(buffer, start(buffer) + offset)

    substitution = scalar.Substitution(mapping, load)

    def moved(store: Store) -> Store:
        store = store.rebuilt(substitution)
        return replace(store, offset=start(store.buffer) + store.offset)

    function = step.epilogue.function
    function = replace(function, stores=tuple(map(moved, function.stores)))
    return replace(step, m=m, epilogue=replace(step.epilogue, function=function))
