"""Make one matmul of the matmuls of all requests."""

from __future__ import annotations

from dataclasses import replace

from runtime.plan.ir.matmul import MatmulStep
from runtime.plan.ir.stacked_rows import for_all_rows
from runtime.plan.ir.stacking import Stacking


def stacked_matmul(step: MatmulStep, stacking: Stacking) -> MatmulStep:
    """`step` has the same number of rows for each request, or for each token."""
    function = for_all_rows(step.epilogue.function, step.m, stacking)
    return replace(step, m=stacking.total(step.m), epilogue=replace(step.epilogue, function=function))
