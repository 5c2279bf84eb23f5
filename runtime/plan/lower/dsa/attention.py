"""The steps that the routes share: preparation, the launch of the attention kernel, and the merge of its splits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops import gqa
from runtime.ops.dsa import KEYS, OP_TYPE, VALUES, KvSlots, Slot
from runtime.ops.dsa.routes import SparseRoute, workgroups_per_token
from runtime.plan.ir.kernel import MAP_THREADS, Array, Function, Kernel, Store, reader, writer
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.lower.dsa.call import SparseCall
from runtime.plan.lower.dsa.candidates import Candidates
from runtime.plan.lower.dsa.kv_cache import KvCache
from runtime.plan.lower.dsa.new_tokens import NewTokens
from runtime.plan.lower.dsa.validation import add_check
from runtime.plan.lower.split_options import MergeSplitsOptions


@dataclass(frozen=True, kw_only=True)
class SparseAttention:
    """What a route's lowering is given. It has to validate the call, and to fill `out`."""

    call: SparseCall
    route: SparseRoute
    splits: int
    candidates: Candidates
    out: Buffer

    @property
    def label(self) -> str:
        return f"{OP_TYPE} ({self.route.name})"

    @property
    def is_split(self) -> bool:
        return self.splits > 1

    @property
    def groups(self) -> Dim:
        return self.call.tokens * workgroups_per_token(self.route, self.call.geometry) * self.splits

    @property
    def has_sink(self) -> bool:
        return Slot.SINK in self.call.inputs or self.call.geometry.smooth

    def as_dense(self, *, kv_heads: int) -> gqa.Geometry:
        """To the kernels of GroupQueryAttention, each token is a request with one query."""
        geometry = self.call.geometry
        return gqa.Geometry(
            dtype=geometry.dtype,
            heads=geometry.heads,
            kv_heads=kv_heads,
            head_size=geometry.head_size,
            scale=geometry.scale,
        )

    def prepare(self) -> NewTokens:
        """Add the launches that validate the call, list its candidates and store its new tokens."""
        new_tokens = NewTokens(self.call, prepared=True)
        add_check(self.call, prepared=new_tokens)
        self.candidates.add_status_reduction()
        return new_tokens

    def candidate_functions(self) -> dict[str, Function]:
        entry = reader({"b": self.call.tokens, "slot": self.call.max_candidates}, self.candidates.row)
        return {"total": self._count_reader(), "entry": entry}

    def _count_reader(self) -> Function:
        return reader({"b": self.call.tokens}, self.candidates.count)

    def sink_functions(self, new_tokens: NewTokens) -> dict[str, Function]:
        return {"sink": reader({"h": self.call.geometry.heads}, new_tokens.sink)} if self.has_sink else {}

    def output_functions(self, new_tokens: NewTokens) -> dict[str, Function]:
        """For a portable kernel that finishes the softmax and writes the output."""
        geometry = self.call.geometry
        shape = (self.call.tokens, 1, geometry.heads, geometry.head_size)

        def stores(b: Dim, s: Dim, h: Dim, d: Dim, x: Scalar) -> list[Store]:
            return [Store(self.out, expr.ravel((b, s, h, d), shape), x)]

        put = writer(dict(zip("bshd", shape, strict=True)), stores)
        return {"put": put} | self.sink_functions(new_tokens)

    def launch(self, kernel: Kernel, cache: KvCache, row_reader: Callable[[KvSlots], Function]) -> None:
        """Add the attention kernel, with the functions `key` and `value`. A split one gets `partials` and a merge."""
        program = self.call.program
        if self.is_split:
            partials = Array(self.call.regions["partials"], written=True)
            kernel = replace(kernel, arrays={**kernel.arrays, "partials": partials})

        def with_row_readers() -> Kernel:
            readers = {kv.name: row_reader(kv) for kv in (KEYS, VALUES)}
            return replace(kernel, functions={**kernel.functions, **readers})

        # WebGPU promises only 8 bindings, so caches that are in pieces may have to be copied into one buffer each.
        complete = with_row_readers()
        for tensor in cache.tensors():
            if program.can_bind(complete):
                break
            program.materialize(tensor)
            complete = with_row_readers()
        program.steps.append(self.with_work(complete, cache))
        if self.is_split:
            program.steps.append(self._merge_kernel(cache.new_tokens))

    def with_work(self, kernel: Kernel, cache: KvCache) -> Kernel:
        """The queries, the output, and each row that can be a candidate, once."""
        call = self.call
        geometry = call.geometry
        tensors = 1 if cache.values_are_keys() else 2
        row_bytes = tensors * geometry.kv_heads * geometry.head_size * geometry.cache_dtype.bitwidth // 8
        rows = expr.minimum(call.tokens * call.max_candidates, call.batch * (call.capacity + call.auxiliary_rows))
        moved = rows * row_bytes + 2 * self.out.size
        return replace(kernel, bytes_moved=moved, operations=4 * self.out.count * call.max_candidates)

    def _merge_kernel(self, new_tokens: NewTokens) -> Kernel:
        geometry = self.as_dense(kv_heads=self.call.geometry.kv_heads)
        return Kernel(
            label=f"{OP_TYPE} (merge)",
            options=MergeSplitsOptions(geometry=geometry, splits=self.splits, has_sink=self.has_sink),
            groups=expr.ceil_div(self.call.tokens * geometry.heads * geometry.head_size, MAP_THREADS),
            threads=MAP_THREADS,
            functions={"total": self._count_reader()} | self.output_functions(new_tokens),
            arrays={"partials": Array(self.call.regions["partials"])},
            sizes={"BATCH": self.call.tokens},
        )
