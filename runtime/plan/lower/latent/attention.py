"""The launches of latent attention: one that attends and, if that is split, one that merges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, op_name
from runtime.ops import gqa, latent
from runtime.plan.ir.kernel import Array, Function, Kernel, Work, reader
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.addresses import Run, narrowed, runs_of, stored_element
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.latent.options import (
    PORTABLE_THREADS,
    HopperLatentOptions,
    LatentMergeOptions,
    PortableLatentOptions,
    TensorLatentOptions,
)

ReadRow = Callable[[Tensor, Index], Scalar]  # takes a tensor of rows, and an index without the channel
_HOPPER_THREADS = 3 * 128  # one warpgroup fetches, and two multiply
_STORED_TOGETHER = 16  # channels of the output


def latent_splits(
    ctx: LoweringContext, kernel: latent.LatentKernel, *, heads: int, lists: Dim, tokens: Dim, max_keys: Dim
) -> int:
    """For `lists` lists of up to `max_keys` rows, each of which `tokens` tokens share."""
    program = ctx.program
    workgroups = kernel.tiling(heads, program.bound(tokens)).workgroups(lists, tokens)
    return kernel.split_count(
        program.target,
        workgroups=program.total_bound(workgroups),
        tokens=program.total_bound(lists * tokens),
        rows=program.bound(max_keys),
    )


def _channels_read(ctx: LoweringContext, head_size: int) -> int:
    """How many channels of each head's output the graph reads. It slices off those that only the keys need."""
    graph = ctx.values.graph
    value = ctx.node.outputs[0]
    for op_type in ("Reshape", "Slice"):
        readers = [node for node in value.consumers() if op_name(node) == op_type and node.inputs[0] is value]
        if graph.uses[value] != 1 or len(readers) != 1:
            return head_size
        source = graph.analysis.facts[value]
        value = readers[0].outputs[0]
    sliced = graph.analysis.facts[value]
    if not source.shape or source.shape[-1] != head_size or not sliced.shape or sliced.view is None:
        return head_size
    at = tuple(expr.index(f"i{axis}", size) for axis, size in enumerate(sliced.shape))
    width = sliced.shape[-1]
    if not isinstance(width, int) or width < 2 or sliced.view(at)[-1] != at[-1]:
        return head_size
    return min(-(-width // _STORED_TOGETHER) * _STORED_TOGETHER, head_size)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Each of `lists` lists of rows is shared by `tokens` tokens. `LatentOptions` describes the functions."""

    ctx: LoweringContext
    kernel: latent.LatentKernel
    geometry: gqa.Geometry
    lists: Dim
    tokens: Dim
    splits: int
    queries: Tensor  # of any shape whose elements are in the order `[lists, tokens, heads, head size]`
    caches: Sequence[Tensor]  # wherever these are joined from pieces, rows are read in runs
    row: Callable[[Dim, Dim, ReadRow], Scalar]  # reads a row of a list
    max_row: Dim
    first_key: Callable[[Dim, Dim], Scalar]
    end_key: Callable[[Dim, Dim], Scalar]
    entry: Function | None = None
    bias: Function | None = None
    sink: Function | None = None
    out: Buffer
    partials: Buffer | None
    rows_read: Dim  # by all tokens together, if each row is read once
    keys_per_token: Dim

    @cached_property
    def _tiling(self) -> latent.Tiling:
        return self.kernel.tiling(self.geometry.heads, self.ctx.program.bound(self.tokens))

    @cached_property
    def _value_size(self) -> int:
        return _channels_read(self.ctx, self.geometry.head_size)

    @property
    def _on_tensor_cores(self) -> bool:
        return self.kernel in (latent.HOPPER, latent.TENSOR_CORES)

    @property
    def _shape(self) -> tuple[Dim, Dim, int, int]:
        return self.lists, self.tokens, self.geometry.heads, self.geometry.head_size

    def add_launches(self) -> None:
        attention = self._attention_kernel()  # which may first put queries and new rows in memory
        self.ctx.program.steps.append(attention)
        if self.partials:
            self.ctx.program.steps.append(self._merge_kernel(self.partials))

    def _readers(
        self, name: str, extents: dict[str, Dim], runs: Sequence[Run], read: Callable[..., Scalar]
    ) -> dict[str, Function]:
        """A function for each run. `read` takes the indices, and then what reads that run of a row."""
        indices = [expr.index(*extent) for extent in extents.items()]
        as_address = self._on_tensor_cores

        def function(run: Run) -> Function:
            d = 0 if as_address else expr.index("d", run.width)

            def read_run(tensor: Tensor, at: Index) -> Scalar:
                return stored_element(self.ctx.program, narrowed(tensor, run), (*at, d), as_address=as_address)

            names = tuple(extents) if as_address else (*extents, "d")
            return Function(names, result=read(*indices, read_run), wide=as_address)

        return {f"{name}{number}": function(run) for number, run in enumerate(runs)}

    def _attention_kernel(self) -> Kernel:
        geometry = self.geometry
        by_head = partial(self.queries.reshaped, shape=self._shape)
        queries = Tensor(self._shape, self.queries.dtype, by_head, label="queries")
        query_runs = runs_of([queries, *self.caches], geometry.head_size)
        runs = runs_of(self.caches, geometry.head_size) if self._on_tensor_cores else query_runs
        token_extents = {"b": self.lists, "s": self.tokens}
        optional = {"entry": self.entry, "bias": self.bias, "sink": None if self.partials else self.sink}
        functions = {
            "first_key": reader(token_extents, self.first_key),
            "end_key": reader(token_extents, self.end_key),
            **{name: function for name, function in optional.items() if function},
            **self._readers(
                "query",
                {**token_extents, "h": geometry.heads},
                query_runs,
                lambda b, s, h, read: read(queries, (b, s, h)),
            ),
            **self._readers("row", {"b": self.lists, "t": self.max_row}, runs, self.row),
        }
        settings: dict[str, Any] = {
            "geometry": geometry,
            "tiling": self._tiling,
            "runs": runs,
            "query_runs": query_runs,
            "value_size": self._value_size,
            "splits": self.splits,
            "listed": "entry" in functions,
            "has_bias": "bias" in functions,
            "has_sink": "sink" in functions,
        }
        options = PortableLatentOptions(**settings)
        work = self._work()
        kernel = Kernel(
            label=f"{self.ctx.node.op_type} ({self.kernel.route})",
            options=options,
            groups=self._tiling.workgroups(self.lists, self.tokens) * self.splits,
            threads=PORTABLE_THREADS,
            functions=functions,
            arrays={options.result_array: Array(self.partials or self.out, written=True)},
            sizes={"SEQUENCE": self.tokens},
            loop_iterations=self._loop_iterations(len(runs)),
            bytes_moved=work.bytes_moved,
            operations=work.operations,
        )
        if self.kernel is latent.HOPPER:
            shared_bytes = latent.hopper_shared_bytes(geometry.head_size)
            return replace(
                kernel, options=HopperLatentOptions(**settings), threads=_HOPPER_THREADS, shared_bytes=shared_bytes
            )
        if self.kernel is latent.TENSOR_CORES:
            shared_bytes = latent.tensor_shared_bytes(geometry.head_size)
            threads = 8 * self._tiling.queries
            return replace(kernel, options=TensorLatentOptions(**settings), threads=threads, shared_bytes=shared_bytes)
        return kernel

    def _loop_iterations(self, runs: int) -> int:
        """Of an invocation of the portable kernel."""
        keys = self.ctx.program.bound(self.max_row if self.entry is None else self.keys_per_token)
        tiles = keys // (latent.TILE_KEYS * self.splits) + 2
        return tiles * (12 * (self.geometry.head_size // 128 + runs) + 20)

    def _work(self) -> Work:
        geometry = self.geometry
        queries = self.lists * self.tokens * geometry.heads
        channels = geometry.head_size + self._value_size
        elements = self.rows_read * geometry.head_size + queries * channels
        return Work(elements * (geometry.dtype.bitwidth // 8), 2 * queries * self.keys_per_token * channels)

    def _merge_kernel(self, partials: Buffer) -> Kernel:
        all_tokens = self.lists * self.tokens
        together = self._tiling.tokens

        def keys_of_workgroup(token: Dim) -> Scalar:
            b, s = expr.unravel(token, (self.lists, self.tokens))
            first = s // together * together
            return self.end_key(b, expr.clamp(first + together - 1, self.tokens)) - self.first_key(b, first)

        options = LatentMergeOptions(
            geometry=self.geometry,
            value_size=self._value_size,
            splits=self.splits,
            has_sink=self.sink is not None,
            listed=self.entry is not None,
        )
        functions = {"total": reader({"token": all_tokens}, keys_of_workgroup)}
        return Kernel(
            label=f"{self.ctx.node.op_type} (merge)",
            options=options,
            groups=all_tokens * self.geometry.heads * options.workgroups_per_query,
            threads=options.slices * options.lanes,
            functions=functions | ({"sink": self.sink} if self.sink else {}),
            arrays={"partials": Array(partials, width=4), "out": Array(self.out, written=True)},
        )
