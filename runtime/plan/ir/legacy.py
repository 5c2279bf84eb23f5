"""A mutable kernel with untyped options, for the lowerings that have no `Options` record yet."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from runtime.graph.expr import Dim
from runtime.plan.ir.kernel import Array, Function, Kernel
from runtime.plan.ir.options import HeadOptions, RmsNorm


@dataclass(frozen=True, kw_only=True)
class _Untyped(HeadOptions):
    template: str  # type: ignore[misc]
    cluster_size: int  # type: ignore[misc]
    prefetching_functions: tuple[str, ...]  # type: ignore[misc]
    given: dict[str, Any]

    def template_variables(self) -> dict[str, Any]:
        moved = {"epsilon": self.output_norm_epsilon} if self.output_norm_epsilon is not None else {}
        return super().template_variables() | self.given | {"sums": self.sums} | moved


@dataclass(eq=False)
class LegacyKernel:
    template: str
    label: str
    groups: Dim
    threads: int
    functions: dict[str, Function] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    sizes: dict[str, Dim] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    shared_bytes: int = 0
    loop_iterations: Dim = 0
    plain_norm: RmsNorm | None = None
    moved: Dim | None = None
    operations: Dim = 0
    is_sum: bool = False
    by_head: dict[str, int] = field(default_factory=dict)
    takes_map: bool = False
    takes_norm: int = 0
    paired: bool = False
    in_two_calls: tuple[str, ...] = ()

    def reads(self) -> Any:
        return Kernel.reads(self)  # type: ignore[arg-type]

    def writes(self) -> Any:
        return Kernel.writes(self)  # type: ignore[arg-type]

    def frozen(self) -> Kernel:
        o = self.options
        options = _Untyped(
            template=self.template,
            cluster_size=2 if self.paired else 1,
            prefetching_functions=self.in_two_calls,
            given=o,
            head_functions=self.by_head,
            accepts_epilogue=self.takes_map,
            output_head_size=self.takes_norm or None,
        )
        return Kernel(
            label=self.label,
            options=options,
            groups=self.groups,
            threads=self.threads,
            functions=self.functions,
            arrays=self.arrays,
            sizes=self.sizes,
            shared_bytes=self.shared_bytes,
            loop_iterations=self.loop_iterations,
            bytes_moved=self.moved,
            operations=self.operations,
        )


def frozen(step: Any) -> Any:
    return step.frozen() if isinstance(step, LegacyKernel) else step
