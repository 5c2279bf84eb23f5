"""The choices that a kernel's template is filled in with. Each template has a record of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from runtime.plan.ir.scalar import Buffer


@dataclass(frozen=True, kw_only=True)
class Options:
    """A template sees each public field and property of its record under that name."""

    template: ClassVar[str]  # its path under `runtime/kernels`
    # CUDA functions that start their loads when given their indices, and take their arguments in a second call.
    prefetching_functions: ClassVar[tuple[str, ...]] = ()
    # Later kernels read lengths that it writes. They would do so before it has ended, so they need a run of their own.
    changes_lengths: ClassVar[bool] = False

    @property
    def cluster_size(self) -> int:
        """The CUDA blocks that run together."""
        return 1

    @property
    def resident_blocks(self) -> int | None:
        """How many CUDA blocks are to share a multiprocessor's registers, if that is not left to the compiler."""
        return None

    @property
    def starts_next_kernel(self) -> bool:
        """Whether a CUDA template calls `let_next_kernel_start` itself. Otherwise that is the first thing it does."""
        return False

    def template_variables(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in dir(self) if not name.startswith("_")}


@dataclass(frozen=True, kw_only=True)
class HeadOptions(Options):
    """Of a kernel that works head by head. They say what `fuse/heads.py` may move into it, and what it has moved."""

    # Functions whose last index runs along a head, with that head's size. Each may take over a norm or a sum over it.
    head_functions: Mapping[str, int] = field(default_factory=dict)
    # Those that have done so. Function NAME then takes the head's sum of `NAME_term` as an argument.
    sums: tuple[str, ...] = ()
    # Whether `put` is called once for each result, so that it may take over the elementwise kernel after it.
    accepts_epilogue: bool = False
    # The size of the heads whose results one workgroup holds, so that it may take over their RMS norm.
    output_head_size: int | None = None
    # Set once it has done so. Each result then passes through the function `normed`.
    output_norm_epsilon: float | None = None


@dataclass(frozen=True, kw_only=True)
class MapOptions(Options):
    """One invocation calls `element(i)` for each `i` below `COUNT`."""

    template = "portable/map.wgsl"


@dataclass(frozen=True)
class RmsNorm:
    """An RMS norm of whole rows of a buffer, which a matrix-vector kernel can apply as it reads them."""

    source: Buffer
    gain: Buffer
    epsilon: float
    width: int


@dataclass(frozen=True, kw_only=True)
class NormOptions(Options):
    """`put(row, column, x)` is given `element(row, column)`, normalised along `WIDTH` columns in each of `ROWS`."""

    template = "portable/norm.wgsl"

    lanes: int  # the invocations that share a row
    rows_per_group: int
    centered: bool  # a layer norm, or else an RMS norm
    epsilon: float
    as_prologue: RmsNorm | None = None  # the same work, if a matmul could do it


@dataclass(frozen=True, kw_only=True)
class ReduceOptions(Options):
    """`put(row, total)` is given `element(row, column)`, combined along `WIDTH` columns in each of `ROWS`."""

    template = "portable/reduce.wgsl"

    lanes: int  # the invocations that share a row
    rows_per_group: int
    serial: bool  # one invocation walks a row alone
    type: str  # of the total, in the kernel's language
    combine: str  # source text, with `{0}` and `{1}` for the operands
    start: float | None  # None starts from the row's first element
    is_float_sum: bool

    @property
    def initial_total(self) -> str:
        start = "element(row, 0)" if self.start is None else self.start
        return f"{self.type}({start})"

    @property
    def next_total(self) -> str:
        return self.combine.format("total", f"{self.type}(element(row, column))")
