"""What the lowerings of all matmul routes have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from runtime.graph import expr
from runtime.ops.matmul import Geometry
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Gemm, Kernel, call_substitution, reader
from runtime.plan.ir.matmul import Epilogue, Fusible, MatmulStep, QuantizedWeight, Repacked
from runtime.plan.ir.options import Options
from runtime.plan.ir.program import Program
from runtime.plan.ir.vectors import LANES


@dataclass(frozen=True, kw_only=True)
class RouteLowering:
    kernels: Callable[[MatmulStep, Program], Sequence[Kernel | Gemm]]  # called after fusion
    fusible: Fusible
    has_room_for_norm: Callable[[Geometry], bool] = lambda geometry: geometry.in_vectors

    def fusible_for(self, geometry: Geometry) -> Fusible:
        return self.fusible if self.has_room_for_norm(geometry) else replace(self.fusible, norm_prologue=False)


@dataclass(frozen=True, kw_only=True)
class EpilogueOptions(Options):
    """The options of a template that calls an `Epilogue`, with that record's sizes."""

    columns: int
    part_offsets: tuple[int, ...]

    @property
    def num_parts(self) -> int:
        return len(self.part_offsets)


def epilogue_in_runs(epilogue: Epilogue) -> Function:
    """The epilogue for a run of neighboring columns at once. It takes the run's sums of one part, then of the next."""
    run = expr.index("run", epilogue.columns // LANES)
    sums = tuple(scalar.argument(f"a{slot}") for slot in range(LANES * epilogue.num_parts))
    scalars = epilogue.function.scalars()
    calls = [call_substitution(scalars, {"column": run * LANES + lane}, *sums[lane::LANES]) for lane in range(LANES)]
    stores = tuple(store.rebuilt(call) for store in epilogue.function.stores for call in calls)
    return Function(("row", "run"), sums, stores=stores, vectors=True)


def repacked_weight(step: MatmulStep) -> Repacked:
    assert step.weight.repacked is not None, "the route's conditions ask for it"
    return step.weight.repacked


def matvec_arrays(step: MatmulStep) -> dict[str, Array]:
    """What a matrix-vector kernel reads in vectors: everything, unless the weight does not allow it."""
    if step.weight.vectors is None:
        return {}
    arrays = {"x": Array(step.x, width=4), "weight": Array(step.weight.vectors, width=4)}
    if step.norm:
        arrays["gain"] = Array(step.norm.gain, width=4)
    return arrays


def matvec_functions(step: MatmulStep) -> dict[str, Function]:
    """The epilogue of a matrix-vector kernel, and readers for what `matvec_arrays` leaves out."""
    functions = {"epilogue": step.epilogue.function}
    weight_extents = {"column": step.n, "k": step.k}
    if step.weight.vectors is None:
        functions["x"] = reader({"row": step.m, "k": step.k}, step.x_element)
        functions["weight"] = reader(weight_extents, step.weight.element)
    elif isinstance(step.weight, QuantizedWeight):
        functions["scale"] = reader(weight_extents, step.weight.scale)
        functions["zero_point"] = reader(weight_extents, step.weight.zero_point)
    return functions
