"""Fuse into a matmul the RMS norm before it, as its prologue, and the map after it, as its epilogue."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.routing import Target
from runtime.plan.fuse.maps import is_map
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Kernel
from runtime.plan.ir.matmul import Epilogue, MatmulStep
from runtime.plan.ir.options import NormOptions
from runtime.plan.ir.program import Step
from runtime.plan.ir.scalar import Buffer, Scalar

_MATMUL_BINDINGS = 5  # that are kept for a matmul's own buffers, beside those of its epilogue


class _Dataflow:
    """The steps that read and that write each buffer."""

    def __init__(self, steps: list[Step], outputs: Collection[Buffer]) -> None:
        self._outputs = outputs
        self._readers: dict[Buffer, list[Step]] = defaultdict(list)
        self._writers: dict[Buffer, list[Step]] = defaultdict(list)
        for step in steps:
            for buffer in step.reads():
                self._readers[buffer].append(step)
            for buffer in step.writes():
                self._writers[buffer].append(step)

    def is_private(self, buffer: Buffer) -> bool:
        """Whether it only carries a result from one step to one other, so that fusing the two does away with it."""
        if buffer.kind != "scratch" or buffer in self._outputs:
            return False
        return len(self._readers[buffer]) == 1 and len(self._writers[buffer]) == 1

    def only_reader(self, buffer: Buffer) -> Step:
        (step,) = self._readers[buffer]
        return step

    def only_writer(self, buffer: Buffer) -> Step:
        (step,) = self._writers[buffer]
        return step


def fuse_matmuls(steps: list[Step], outputs: Collection[Buffer], target: Target) -> list[Step]:
    dataflow = _Dataflow(steps, outputs)
    replacements: dict[Step, Step | None] = {}  # what runs in a step's place, if anything does
    for step in steps:
        if not isinstance(step, MatmulStep):
            continue
        matmul = step
        if matmul.fusible.norm_prologue and dataflow.is_private(matmul.x):
            producer = dataflow.only_writer(matmul.x)
            if with_prologue := _with_prologue(matmul, producer):
                matmul = with_prologue
                replacements[producer] = None
                replacements[step] = matmul
        # With an epilogue the matmul runs later, in the map's place. Only a scratch `x` is sure to be unchanged there.
        if matmul.fusible.max_epilogue_parts and matmul.x.kind == "scratch" and dataflow.is_private(matmul.out):
            consumer = dataflow.only_reader(matmul.out)
            if consumer in replacements:
                continue
            if with_epilogue := _with_epilogue(matmul, consumer, target):
                replacements[step] = None
                replacements[consumer] = with_epilogue
    replaced = (replacements.get(step, step) for step in steps)
    return [step for step in replaced if step is not None]


def _with_prologue(matmul: MatmulStep, producer: Step) -> MatmulStep | None:
    """The matmul doing the work of `producer`, if that is an RMS norm of the rows of `x`."""
    if not isinstance(producer, Kernel) or not isinstance(producer.options, NormOptions):
        return None
    norm = producer.options.as_prologue
    if norm is None or norm.width != matmul.k:
        return None
    if matmul.stacks_rows:
        if norm.source.kind != "scratch" or norm.source.count != matmul.x.count:
            return None
        norm.source.holds_matrix = True
    return replace(matmul, x=norm.source, norm=norm)


def _with_epilogue(matmul: MatmulStep, consumer: Step, target: Target) -> MatmulStep | None:
    """The matmul doing the work of `consumer`, if that is a map whose elements read only their own row and column.

    An element may read its column in several parts: at `column + offset`, for a few constant offsets.
    """
    if not is_map(consumer) or len(consumer.reads() | consumer.writes()) + _MATMUL_BINDINGS > target.bindings:
        return None
    count = consumer.sizes["COUNT"]
    columns = _columns_of_map(matmul, count)
    if columns is None:
        return None
    row = expr.index("row", matmul.m)
    column = expr.index("column", columns)
    offsets: list[Dim] = []

    def sum_for_load(buffer: Buffer, position: Dim) -> Scalar | None:
        if buffer is not matmul.out:
            return None
        offset = position - row * matmul.out_stride - column
        if offset not in offsets:
            offsets.append(offset)
        return scalar.argument(f"a{offsets.index(offset)}")

    element = expr.as_atom(expr.index("i", count))
    substitution = scalar.Substitution({element: row * columns + column}, sum_for_load)
    stores = tuple(store.rebuilt(substitution) for store in consumer.functions["element"].stores)

    part_offsets = []
    for offset in offsets:
        if not isinstance(offset, int) or not 0 <= offset <= matmul.n - columns or offset % matmul.part_multiple:
            return None
        part_offsets.append(offset)
    if not 1 <= len(part_offsets) <= matmul.fusible.max_epilogue_parts:
        return None
    sums = tuple(scalar.argument(f"a{part}") for part in range(len(part_offsets)))
    function = Function(("row", "column"), sums, stores=stores)
    return replace(matmul, epilogue=Epilogue(function=function, columns=columns, part_offsets=tuple(part_offsets)))


def _columns_of_map(matmul: MatmulStep, count: Dim) -> int | None:
    """The elements that a map of `count` has for each of the matmul's rows, if an epilogue can have that many."""
    columns, remainder = expr.divide(count, matmul.m)
    if remainder != 0 or not isinstance(columns, int):
        return None
    if not 1 < columns <= matmul.n or columns % matmul.fusible.epilogue_run:
        return None
    return columns
