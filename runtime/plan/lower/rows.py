"""A tensor seen as a matrix, and the kernels that work along its rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS, Reduction
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Function, Kernel, Store, reader, writer
from runtime.plan.ir.options import NormOptions, Options, ReduceOptions, RmsNorm
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor

_MAX_SERIAL_WIDTH = 32  # one invocation reduces a row up to this long
_MIN_LANES = 32
_MAX_LANES = 256
_COLUMNS_PER_LANE = 4
_MANY_ROWS_PER_MULTIPROCESSOR = 16  # beyond this, short rows share workgroups


@dataclass(frozen=True)
class Rows:
    """A shape seen as a matrix: `axes` are flattened into its columns, and the other axes into its rows."""

    shape: Shape
    axes: Sequence[int]

    @property
    def _row_extents(self) -> list[Dim]:
        return [extent for axis, extent in enumerate(self.shape) if axis not in self.axes]

    @property
    def _column_extents(self) -> list[Dim]:
        return [extent for axis, extent in enumerate(self.shape) if axis in self.axes]

    @property
    def count(self) -> Dim:
        return expr.product(self._row_extents)

    @property
    def width(self) -> Dim:
        return expr.product(self._column_extents)

    def index(self, row: Dim, column: Dim) -> Index:
        """The tensor's index of an element of the matrix."""
        row_index = iter(expr.unravel(row, self._row_extents))
        column_index = iter(expr.unravel(column, self._column_extents))
        return tuple(next(column_index if axis in self.axes else row_index) for axis in range(len(self.shape)))

    def reader(self, element: Callable[[Index], Scalar]) -> Function:
        """A kernel's function of `(row, column)` that returns `element` there."""
        extents = {"row": self.count, "column": self.width}
        return reader(extents, lambda row, column: element(self.index(row, column)), wide=True)

    def writer(
        self, buffer: Buffer, epilogue: Callable[[Index, Scalar], Scalar] | None = None, *, kind: str = "f"
    ) -> Function:
        """A kernel's function of `(row, column, value)` that stores the value in `buffer`, after any `epilogue`."""

        def stores(row: Dim, column: Dim, value: Scalar) -> list[Store]:
            index = self.index(row, column)
            offset = expr.ravel(index, self.shape)
            return [Store(buffer, offset, epilogue(index, value) if epilogue else value)]

        return writer({"row": self.count, "column": self.width}, stores, kind)


@dataclass(frozen=True, kw_only=True)
class RowLaunch:
    """How the rows of a matrix are dealt to workgroups."""

    rows: Rows
    groups: Dim
    threads: int
    lanes: int  # the invocations that share a row
    loop_iterations: Dim

    @property
    def rows_per_group(self) -> int:
        return self.threads // self.lanes

    def kernel(self, label: str, options: Options, functions: Mapping[str, Function]) -> Kernel:
        return Kernel(
            label=label,
            options=options,
            groups=self.groups,
            threads=self.threads,
            functions=functions,
            sizes={"ROWS": self.rows.count, "WIDTH": self.rows.width},
            loop_iterations=self.loop_iterations,
        )


def invocation_per_row(rows: Rows) -> RowLaunch:
    groups = expr.ceil_div(rows.count, MAP_THREADS)
    return RowLaunch(rows=rows, groups=groups, threads=MAP_THREADS, lanes=1, loop_iterations=rows.width + 1)


def workgroup_per_row(program: Program, rows: Rows) -> RowLaunch:
    wanted_lanes = max(program.bound(rows.width) // _COLUMNS_PER_LANE, _MIN_LANES)
    lanes = min(1 << math.ceil(math.log2(wanted_lanes)), _MAX_LANES)
    iterations = rows.width * 3 // lanes + 32  # up to three passes over the row, and the reductions between them
    return RowLaunch(rows=rows, groups=rows.count, threads=lanes, lanes=lanes, loop_iterations=iterations)


def _lanes_per_row(program: Program, rows: Rows) -> RowLaunch:
    """A workgroup for each row or, where there are many short rows, for several."""
    launch = workgroup_per_row(program, rows)
    if program.total_bound(rows.count) <= _MANY_ROWS_PER_MULTIPROCESSOR * program.target.multiprocessors:
        return launch
    return replace(launch, threads=MAP_THREADS, groups=expr.ceil_div(rows.count, MAP_THREADS // launch.lanes))


def accumulator_type(kind: str) -> str:
    """The type, in the kernels' language, in which scalars of `kind` are added up."""
    return "f32" if kind == "f" else "integer"


def add_reduce(
    program: Program,
    rows: Rows,
    *,
    label: str,
    element: Function,
    out: Buffer,
    epilogue: Callable[[Scalar], Scalar] = lambda total: total,
    reduction: Reduction = REDUCTIONS["ReduceSum"],
) -> None:
    """Add a kernel that combines `element(row, column)` along each row, and writes `epilogue` of that to `out`."""
    kind = element.scalars()[0].kind
    put = writer({"row": rows.count}, lambda row, total: [Store(out, row, epilogue(total))], kind)
    serial = program.bound(rows.width) <= _MAX_SERIAL_WIDTH
    launch = invocation_per_row(rows) if serial else _lanes_per_row(program, rows)
    combine = ELEMENTWISE[reduction.combine].snippet(kind)
    assert combine is not None
    options = ReduceOptions(
        lanes=launch.lanes,
        rows_per_group=launch.rows_per_group,
        serial=serial,
        type=accumulator_type(kind),
        combine=combine,
        start=None if reduction.combine in ("Min", "Max") else reduction.start,
        is_float_sum=reduction.combine == "Add" and kind == "f",
    )
    program.steps.append(launch.kernel(label, options, {"element": element, "put": put}))


@dataclass(frozen=True, kw_only=True)
class SoftmaxOptions(Options):
    """`put(row, column, x)` is given the softmax of `element(row, column)` along `WIDTH` columns."""

    template = "portable/softmax.wgsl"

    log: bool  # gives its logarithm instead


def add_softmax(
    program: Program, rows: Rows, *, label: str, element: Function, put: Function, log: bool = False
) -> None:
    """Add a kernel that hands the softmax of each row of `element(row, column)` to `put(row, column, x)`."""
    launch = workgroup_per_row(program, rows)
    program.steps.append(launch.kernel(label, SoftmaxOptions(log=log), {"element": element, "put": put}))


def add_norm(
    program: Program,
    rows: Rows,
    *,
    label: str,
    functions: Mapping[str, Function],
    epsilon: float,
    centered: bool = False,
    as_prologue: RmsNorm | None = None,
) -> None:
    """Add an RMS norm or, if `centered`, a layer norm. `functions` are the `element` and `put` of `NormOptions`."""
    launch = _lanes_per_row(program, rows)
    options = NormOptions(
        lanes=launch.lanes,
        rows_per_group=launch.rows_per_group,
        centered=centered,
        epsilon=epsilon,
        as_prologue=as_prologue,
    )
    program.steps.append(launch.kernel(label, options, functions))


def normalized_heads(
    program: Program,
    read: Callable[[Index], Scalar],
    *,
    op_type: str,
    shape: Shape,
    gain: Tensor,
    epsilon: float,
    out: Buffer,
) -> Callable[[Index], Scalar]:
    """Add the RMS norm along the last axis that an attention op applies itself. Returns a reader of the result."""
    rows = Rows(shape, [len(shape) - 1])
    functions = {
        "element": rows.reader(read),
        "put": rows.writer(out, lambda index, value: value * gain.at(index[-1:])),
    }
    add_norm(program, rows, label=f"{op_type} (norm)", functions=functions, epsilon=epsilon)
    return lambda index: scalar.load(out, expr.ravel(index, shape))
