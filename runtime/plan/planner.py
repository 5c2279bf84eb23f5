"""Lower nodes one after another, then fuse, generate source and assign memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from runtime.errors import FeedError
from runtime.graph import expr
from runtime.graph.bodies import BODY_RULES
from runtime.graph.dims import GuardedDims
from runtime.graph.facts import Fact, Op, Unknown, op_name
from runtime.graph.inference import blaming
from runtime.graph.op_table import elementwise_row
from runtime.graph.rules import apply_rule
from runtime.graph.views import VIEWS
from runtime.ops.routing import ALIGNMENT, MAX_ELEMENTS, Target
from runtime.plan import arena
from runtime.plan.codegen.bindings import Layout
from runtime.plan.codegen.launch import Launch
from runtime.plan.codegen.source import generate
from runtime.plan.fuse.dead_steps import drop_dead_steps
from runtime.plan.fuse.heads import fuse_heads
from runtime.plan.fuse.maps import merge_maps
from runtime.plan.fuse.matmuls import fuse_matmuls
from runtime.plan.fuse.register_norms import fuse_register_norms
from runtime.plan.fuse.side_by_side import join_maps, join_norms
from runtime.plan.fuse.stacked_matmuls import stacked_matmul
from runtime.plan.fuse.vectorize import vectorized
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.kernel import Gemm, Kernel
from runtime.plan.ir.matmul import MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import STORABLE, Buffer, Unsupported
from runtime.plan.ir.stacking import Stacking
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower import elementwise
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.indexer.node import IndexerLowering
from runtime.plan.lower.matmul.registry import matmul_kernels
from runtime.plan.lower.registry import EMPTY_INPUT_OPS, LEVEL_OPS, LOWERINGS
from runtime.plan.lower.values import ValueTable
from runtime.plan.plan import LENGTHS, Plan
from runtime.plan.reach import check_reach


class Planner(ValueTable):
    """`limits` bounds each symbol, and `example` is one assignment of them that the plan must serve.

    With `stacking`, the nodes are lowered for one request, and the plan runs them for many.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        limits: Mapping[str, int],
        example: Mapping[str, int],
        stacking: Stacking | None = None,
    ) -> None:
        when_lowering = None if stacking and stacking.is_alone else stacking
        super().__init__(graph, Program(target, GuardedDims(example), limits, when_lowering))
        self._stacking = stacking
        self._can_shrink = stacking is not None or dict(limits) != dict(example)  # the caller has smaller plans to try
        self.lengths = stacking.table if stacking else Buffer(ir.DataType.INT32, len(limits), "external", LENGTHS)

    def start_over(self) -> None:
        super().start_over()
        self._indexers = IndexerLowering(self, self.graph.indexers)

    def lower(self, node: ir.Node) -> None:
        """Raises `Unsupported` if the node must run on the host."""
        known = {value: self.fact(value) for value in node.inputs if value is not None and value.name}
        op = Op(node, known, self.program.dims, self.graph.opset)
        first_step = len(self.program.steps)
        with _explained(op):
            ctx = LoweringContext(self, op, apply_rule(op, self.graph.analysis.rules))
            is_known = all(fact.contents is not None for fact in ctx.results)
            tensors = [] if is_known or self._indexers.defer(ctx) else self._lower(ctx)
        for step in self.program.steps[first_step:]:
            for buffer in step.writes():
                buffer.node = buffer.node or node.name or ""
        self.facts.update(zip(node.outputs, ctx.results, strict=False))
        self._bind_results(node, zip(node.outputs, tensors, strict=False))

    def lower_all(self, nodes: Sequence[ir.Node]) -> None:
        """They may share kernels with each other. `Unsupported` names the node."""
        self.together = set(nodes)
        for node in nodes:
            try:
                self.lower(node)
            except Unsupported as reason:
                raise Unsupported(f"{node.op_type} node {node.name!r}: {reason}") from None

    def tensor(self, value: ir.Value) -> Tensor:
        """A node that was deferred is lowered when its value is first read."""
        node = value.producer()
        if node is not None and node in self._indexers.deferred and not self.is_bound(value):
            ctx = self._indexers.deferred[node]
            with _explained(ctx.op):
                fused = self._indexers.fused(value)
                self._bind_results(node, fused.items() or zip(node.outputs, self._lower(ctx), strict=False))
        return super().tensor(value)

    def _bind_results(self, node: ir.Node, results: Iterable[tuple[ir.Value, Tensor | None]]) -> None:
        for value, tensor in results:
            if tensor is not None:
                tensor.label = node.op_type
                tensor.node = node.name or ""
                self.bind(value, tensor, self.facts.get(value))

    def _lower(self, ctx: LoweringContext) -> list[Tensor | None]:
        name = op_name(ctx.node)
        if ctx.dtype not in STORABLE:
            raise Unsupported(f"no kernel takes {ctx.dtype.numpy().name}")
        if ctx.results[0].view is not None:
            if name in ("Flatten", "Reshape") and self.program.bound(ctx.input(0).count) > MAX_ELEMENTS:
                self.program.materialize(ctx.input(0))  # its index counts all elements, so it must be seen as vast
            return [_view(ctx, fact) for fact in ctx.results]
        if 0 in ctx.shape and name not in EMPTY_INPUT_OPS:
            if any(ctx.is_used(slot) and 0 not in (fact.shape or ()) for slot, fact in enumerate(ctx.results)):
                raise Unsupported("no kernel carries state past an empty input")
            zero = scalar.constant(0, scalar.kind_of(ctx.dtype))
            return [Tensor(f.shape or (), f.dtype or ctx.dtype, lambda _: zero) for f in ctx.results]
        if ctx.dtype in scalar.LEVELS and name not in LEVEL_OPS:
            raise Unsupported(f"no kernel computes in {ctx.dtype.numpy().name}")
        if name in LOWERINGS:
            result = LOWERINGS[name](ctx)
        elif row := elementwise_row(name, ctx.op.attr):
            result = elementwise.lower_table_op(ctx, row)
        else:
            raise Unsupported("it has no kernel")
        return result if isinstance(result, list) else [result]

    def finish(self, inputs: Collection[Buffer], outputs: Collection[Buffer]) -> Plan:
        """`inputs` are filled before a run and `outputs` read after it."""
        program = self.program
        target = program.target
        kernels = self._fused_kernels(outputs)
        check_reach(kernels, outputs, program, can_shrink=self._can_shrink)
        launches = self._generate(kernels)
        touched = [launch.buffers for launch in launches]
        sizes = {buffer: self._size(buffer) for buffers in (*touched, outputs) for buffer in buffers}
        used_inputs = [buffer for buffer in inputs if buffer in sizes]
        offsets, arena_bytes = arena.assign(touched, sizes, used_inputs, outputs, target.buffer_bytes)
        assert not any(arena.overlap(buffers, offsets, sizes) for buffers in touched)
        for position, launch in enumerate(launches):
            if isinstance(launch, Launch) and len(launch.buffers) > target.bindings:
                launches[position] = self._with_shared_bindings(launch, offsets, sizes)
        expr.forget()
        return Plan(
            launches=launches,
            limits=program.limits,
            dims=program.dims,
            sizes=sizes,
            offsets=offsets,
            arena_bytes=arena_bytes,
            checks=list(dict.fromkeys(program.checks)),
            choices=program.choices,
            outputs=tuple(outputs),
        )

    def _fused_kernels(self, outputs: Collection[Buffer]) -> list[Kernel | Gemm]:
        program = self.program
        target = program.target
        steps = drop_dead_steps(program.steps, outputs)
        steps = fuse_matmuls(steps, outputs, target)
        steps = fuse_heads(steps, outputs, program)
        steps = merge_maps(steps, target)
        steps = join_norms(steps, program, self.lengths)
        steps = fuse_register_norms(steps, outputs, target)
        steps = join_maps(steps, program, self.lengths)
        kernels: list[Kernel | Gemm] = []
        for step in steps:
            if isinstance(step, MatmulStep):
                kernels += self._matmul_kernels(step)
            else:
                assert isinstance(step, Kernel)
                kernels.append(step)
        for kernel in kernels:
            if isinstance(kernel, Kernel) and program.bound(kernel.loop_iterations) > target.loop_iterations:
                raise Unsupported(f"{kernel.label} would loop for longer than this adapter allows")
        return [vectorized(kernel, program) if isinstance(kernel, Kernel) else kernel for kernel in kernels]

    def _matmul_kernels(self, step: MatmulStep) -> Sequence[Kernel | Gemm]:
        program = self.program
        if program.stacking is None or not step.stacks_rows:
            return matmul_kernels(step, program)
        kernels = matmul_kernels(stacked_matmul(step, program.stacking), program)
        return [replace(each, for_all_requests=True) if isinstance(each, Kernel) else each for each in kernels]

    def _layout(self) -> Layout:
        program = self.program
        slots = {name: slot for slot, name in enumerate(program.limits)}
        return Layout(program.target, self.lengths, slots, self._size, stacking=self._stacking)

    def _generate(self, kernels: list[Kernel | Gemm]) -> list[Launch | Gemm]:
        layout = self._layout()
        return [generate(kernel, layout) if isinstance(kernel, Kernel) else kernel for kernel in kernels]

    def _with_shared_bindings(self, launch: Launch, offsets: dict[Buffer, int], sizes: dict[Buffer, int]) -> Launch:
        """A launch with too many buffers for the adapter, generated again so that scratch buffers share bindings."""
        target = self.program.target
        addressed_by_template = {array.buffer for array in launch.kernel.arrays.values()}
        shareable = set(launch.buffers) - addressed_by_template
        windows = arena.add_windows(shareable, offsets, sizes, target)
        launch = generate(launch.kernel, replace(self._layout(), windows=windows))
        count = len(launch.buffers)
        if count > target.bindings:
            raise Unsupported(f"its kernel needs {count} buffers, and the adapter binds {target.bindings}")
        return launch

    def _size(self, buffer: Buffer) -> int:
        """The most bytes of a buffer, aligned."""
        return max(-(-self.program.max_bytes(buffer) // ALIGNMENT), 1) * ALIGNMENT


def _view(ctx: LoweringContext, fact: Fact) -> Tensor:
    source = ctx.input(0)
    view = fact.view
    assert view is not None and fact.shape is not None
    return ctx.lazy(fact.shape, lambda at: source.at(view(at)), [source], computes=False)


@contextmanager
def _explained(op: Op) -> Iterator[None]:
    """Turn what goes wrong with a node into an error that names the cause."""
    try:
        with blaming(op, FeedError):
            yield
    except Unknown:
        raise Unsupported(_why_no_shapes(op_name(op.node))) from None


def _why_no_shapes(op: str) -> str:
    if op in (*BODY_RULES, "ConcatFromSequence"):
        return "the host drives it"
    if op in LOWERINGS or op in VIEWS:
        return "its shapes depend on the data"
    return "it has no kernel"
