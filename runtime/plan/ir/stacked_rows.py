"""A function of the rows of one request, made to serve those of all. It finds each row's request in the table."""

from __future__ import annotations

from dataclasses import replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.interface import SEQUENCE
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Store
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.stacking import FIRST_TOKEN, REQUEST, Stacking


def for_all_rows(function: Function, rows: Dim, stacking: Stacking) -> Function:
    """Its index `row` is below `rows`, which is the same for each request, or for each token."""
    row = expr.index("row", stacking.total(rows))
    per_token, per_request = stacking.share(rows)
    request: Dim = 0
    if not stacking.is_single:
        request = stacking.entry(stacking.owners + row // per_token) if per_token else row // per_request

    values = {name: stacking.entry(start + request) for name, start in stacking.columns.items()}
    values[REQUEST] = request
    if stacking.is_single:
        values[FIRST_TOKEN] = 0
    mapping = {expr.as_atom(expr.symbol(name, int(name == SEQUENCE))): value for name, value in values.items()}
    own_row = row - per_token * values[FIRST_TOKEN] - per_request * request
    mapping[expr.as_atom(expr.index("row", rows))] = own_row

    def start(buffer: Buffer) -> Dim:
        return expr.substitute(stacking.start(buffer), mapping)

    def load(buffer: Buffer, offset: Dim) -> Scalar:
        return scalar.load(buffer, start(buffer) + offset)

    substitution = scalar.Substitution(mapping, load)

    def moved(store: Store) -> Store:
        store = store.rebuilt(substitution)
        return replace(store, offset=start(store.buffer) + store.offset)

    result = function.result and substitution.scalar(function.result)
    return replace(function, result=result, stores=tuple(map(moved, function.stores)))
