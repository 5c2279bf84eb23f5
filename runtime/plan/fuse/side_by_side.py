"""Small kernels that do not depend on each other share a launch, which in a decode step costs more than their work."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel, Store, call_substitution, map_kernel
from runtime.plan.ir.options import NormOptions, Options
from runtime.plan.ir.program import Program, Step
from runtime.plan.ir.scalar import Buffer

_MAX_DISTANCE = 12  # in steps
_MAX_MAP_ELEMENTS = 1 << 14
_MAX_NORM_ROWS = 8
_MAX_PARTS = 6
_WARP_SIZE = 32


class NormPart(NamedTuple):
    first_group: int
    rows: int
    width: int
    centered: bool
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class SeveralNormsOptions(Options):
    """Norm `j` calls `element{j}` and `put{j}`, as `NormOptions` describes them."""

    template = "portable/several_norms.wgsl"

    parts: tuple[NormPart, ...]


def join_norms(steps: list[Step], program: Program, lengths: Buffer) -> list[Step]:
    return _joined(steps, program, lengths, _is_small_norm, _one_norm)


def join_maps(steps: list[Step], program: Program, lengths: Buffer) -> list[Step]:
    return _joined(steps, program, lengths, _is_small_map, _one_map)


def _is_small_norm(kernel: Kernel) -> bool:
    if not isinstance(kernel.options, NormOptions):
        return False
    rows = kernel.sizes["ROWS"]
    return isinstance(rows, int) and rows <= _MAX_NORM_ROWS and isinstance(kernel.sizes["WIDTH"], int)


def _is_small_map(kernel: Kernel) -> bool:
    if not kernel.is_map or kernel.functions["element"].vectors or any(each.part == 0 for each in kernel.writes()):
        return False
    count = kernel.sizes["COUNT"]
    return isinstance(count, int) and count <= _MAX_MAP_ELEMENTS


def _label(kernels: list[Kernel]) -> str:
    return ", ".join(kernel.label for kernel in kernels)


def _one_norm(norms: list[Kernel]) -> Kernel:
    """A workgroup for each row of each."""
    parts = []
    functions: dict[str, Function] = {}
    groups = 0
    for number, norm in enumerate(norms):
        assert isinstance(norm.options, NormOptions)
        rows, width = expr.fixed([norm.sizes["ROWS"], norm.sizes["WIDTH"]])
        parts.append(NormPart(groups, rows, width, norm.options.centered, norm.options.epsilon))
        functions |= {f"{name}{number}": function for name, function in norm.functions.items()}
        groups += rows
    return Kernel(
        label=_label(norms),
        options=SeveralNormsOptions(parts=tuple(parts)),
        groups=groups,
        threads=max(norm.threads for norm in norms),
        functions=functions,
        loop_iterations=sum(norm.loop_iterations for norm in norms),
        bytes_moved=sum(norm.work.bytes_moved for norm in norms),
    )


def _one_map(maps: list[Kernel]) -> Kernel:
    """Their elements lie end to end, and each map starts a warp."""
    counts = expr.fixed(each.sizes["COUNT"] for each in maps)
    spans = [-(-count // _WARP_SIZE) * _WARP_SIZE for count in counts]

    def stores(i: Dim) -> list[Store]:
        found = []
        for each, count, span in zip(maps, counts, spans, strict=True):
            is_own = scalar.apply("And", scalar.less(-1, i), scalar.less(i, count))
            element = each.functions["element"]
            call = call_substitution(element.scalars(), {"i": expr.clamp(i, count)})
            for store in (store.rebuilt(call) for store in element.stores):
                condition = scalar.apply("And", is_own, store.condition) if store.condition else is_own
                found.append(replace(store, condition=condition))
            i -= span
        return found

    moved = sum(each.work.bytes_moved for each in maps)
    return replace(map_kernel(_label(maps), sum(spans), stores), bytes_moved=moved)


def _memory(buffer: Buffer) -> Hashable:
    return buffer.key if buffer.kind == "external" else buffer


@dataclass
class _Launch:
    """Steps that will run as one. Any kernel may read the lengths."""

    steps: list[Step]
    reads: set[Hashable]
    writes: set[Hashable]
    can_join: bool

    def is_independent_of(self, other: _Launch) -> bool:
        return self.writes.isdisjoint(other.reads | other.writes) and other.writes.isdisjoint(self.reads)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]


def _joined(
    steps: list[Step],
    program: Program,
    lengths: Buffer,
    is_small: Callable[[Kernel], bool],
    as_one: Callable[[list[Kernel]], Kernel],
) -> list[Step]:
    """A small kernel moves up to an earlier one if the steps between them allow it, or else that one moves down."""
    launches: list[_Launch] = []

    def join(later: _Launch) -> bool:
        for position in reversed(range(max(len(launches) - _MAX_DISTANCE, 0), len(launches))):
            earlier, *between = launches[position:]
            if not earlier.can_join or len(earlier.steps) == _MAX_PARTS or not earlier.is_independent_of(later):
                continue
            moves_up = all(map(later.is_independent_of, between))
            if not (moves_up or all(map(earlier.is_independent_of, between))):
                continue
            both = _Launch(
                earlier.steps + later.steps, earlier.reads | later.reads, earlier.writes | later.writes, True
            )
            if program.can_bind(as_one(both.kernels)):
                launches[position:] = [both, *between] if moves_up else [*between, both]
                return True
        return False

    for step in steps:
        can_join = isinstance(step, Kernel) and not step.for_all_requests and is_small(step)
        launch = _Launch(
            [step], set(map(_memory, {lengths, *step.reads()})), set(map(_memory, step.writes())), can_join
        )
        if not (can_join and join(launch)):
            launches.append(launch)
    return [as_one(launch.kernels) if len(launch.steps) > 1 else launch.steps[0] for launch in launches]
