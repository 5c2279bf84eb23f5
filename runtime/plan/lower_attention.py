"""The lowering of GroupQueryAttention: choose a route from its contract, and hand the kernels their readers."""

from __future__ import annotations

import math

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.ops.gqa import OP_TYPE, Geometry, Slot, geometry_of, routes
from runtime.plan import scalar
from runtime.plan.kernel import MAP_THREADS, Array, Function, Kernel, Store, map_kernel, reader, writer
from runtime.plan.lower_indexing import rotated
from runtime.plan.routing import choose_route, region_buffers
from runtime.plan.scalar import Buffer, Scalar
from runtime.plan.site import Lowering, Site
from runtime.plan.tensor import Tensor, from_buffer

_PORTABLE_KEYS, _PORTABLE_QUERIES, _FLASH_QUERIES = 64, 32, 64
DECODE_THREADS, DECODE_DEPTH = 256, 4


class _Call:
    """One node's tensors, seen by request, token and head."""

    def __init__(self, site: Site, geometry: Geometry) -> None:
        self.site, self.program, self.geometry = site, site.program, geometry
        self.batch, self.sequence, _ = site.shape
        self.bound: Dim = site.op.values(Slot.TOTAL)[0]
        self.reach = min(self.program.bound(self.bound), geometry.window or 1 << 31)  # the most keys that a query sees
        self.present_shape = site.results[1].shape or ()
        caches = (Slot.PAST_KEY, Slot.PAST_VALUE, Slot.TOTAL)
        self.tensors = {
            slot: self.program.inline(t) for slot in Slot if slot not in caches and (t := site.optional(slot))
        }
        if not self.program.dims.holds(self.bound - self.sequence):
            raise Mismatch("total_sequence_length is less than the number of new tokens")
        if geometry.rotary and not self.program.dims.holds(self.tensors[Slot.COS].shape[0] - self.bound):
            raise Mismatch("the context is longer than the rotary tables")
        self.presents = [self._present(slot, output) for output, slot in enumerate(caches[:2], 1)]

    def total(self, b: Dim) -> Scalar:
        """The keys of request `b`, new ones included."""
        last = self.program.index(
            self.tensors[Slot.SEQLENS_K].reshaped((b,), (self.batch,)), self.bound, self.site.node
        )
        return scalar.dim(last + 1)

    def fresh(self, b: Dim) -> Scalar:
        """The new tokens of request `b` that are not padding on the right."""
        most, given = (
            scalar.apply("Min", self.total(b), scalar.dim(self.sequence)),
            self.tensors.get(Slot.QUERY_SEQLENS),
        )
        return scalar.apply("Max", scalar.apply("Min", given.at((b,)), most), scalar.dim(0)) if given else most

    def _present(self, slot: Slot, output: int) -> tuple[Tensor, Buffer, Dim]:
        """The cache to append to, with its capacity: the state itself where it stays on the device, else a copy."""
        past, outputs = self.site.optional(slot), self.site.node.outputs
        if past and past.cache and past.uses == 1 and past.cache.successor in outputs[output : output + 1]:
            present = from_buffer(past.cache.buffer, self.present_shape, past.dtype, past.cache.capacity)
            present.cache = past.cache
            return present, past.cache.buffer, past.cache.capacity[2]
        present, buffer = self.program.result(self.present_shape, self.geometry.dtype)

        def kept(at: tuple[Dim, ...]) -> Scalar:
            if past is None or past.count == 0:
                return scalar.constant(0)
            length = scalar.apply("Min", self.total(at[0]) - self.fresh(at[0]), scalar.dim(past.shape[2]))
            inside = scalar.apply("Less", scalar.dim(at[2]), length)
            return scalar.apply(
                "Where", inside, past.at((*at[:2], expr.clamp(at[2], past.shape[2]), at[3])), scalar.constant(0)
            )

        if past is not None:
            self.program.inline(past)
        if (past is not None and past.count != 0) or self.site.is_used(output):
            copy = Tensor(self.present_shape, self.geometry.dtype, kept, label="copy of the cache")
            self.program.copy(copy, buffer)
        return present, buffer, self.present_shape[2]

    def _position(self, b: Dim, s: Dim) -> Dim:
        given, rows = self.tensors.get(Slot.POSITIONS), self.tensors[Slot.COS].shape[0]
        if given is None:
            return scalar.as_index(self.total(b) - self.fresh(b) + scalar.dim(s), rows)
        # Without query_seqlens, a first prompt counts on from its very first position id.
        counts_on = scalar.apply("Equal", scalar.dim(self.bound), scalar.dim(self.sequence))
        position = scalar.select(
            scalar.constant(False, "b") if Slot.QUERY_SEQLENS in self.tensors else counts_on,
            lambda: given.at((0,) * len(given.shape)) + scalar.dim(s),
            lambda: given.broadcast((b, s), (self.batch, self.sequence)),
        )
        return self.program.index(position, rows, self.site.node)

    def new(self, slot: Slot, b: Dim, s: Dim, head: Dim, d: Dim) -> Scalar:
        """A new query, key or value, after the rotary embedding."""
        geometry = self.geometry
        if Slot.KEY not in self.tensors:
            head = head + (0, geometry.heads, geometry.heads + geometry.kv_heads)[slot]
        source = self.tensors.get(slot, self.tensors[Slot.QUERY])

        def table(pair: Dim) -> tuple[Scalar, Scalar]:
            at = (self._position(b, s), pair)
            return self.tensors[Slot.COS].at(at), self.tensors[Slot.SIN].at(at)

        width = 0 if slot == Slot.VALUE else geometry.rotary
        return rotated(
            lambda c: source.at((b, s, head * geometry.head_size + c)), table, d, width, geometry.interleaved
        )

    def cache_offset(self, which: int, b: Dim, head: Dim, t: Dim, d: Dim) -> Dim:
        return ((b * self.geometry.kv_heads + head) * self.presents[which][2] + t) * self.geometry.head_size + d

    def prepare(self, query: Buffer) -> None:
        """Rotate the queries into `query`, and append the keys and values."""
        geometry = self.geometry
        shape = (self.batch, self.sequence, geometry.heads, geometry.head_size)

        def stores(i: Dim) -> list[Store]:
            b, s, head, d = expr.unravel(i, shape)
            kv = expr.minimum(head, geometry.kv_heads - 1)
            t = scalar.as_index(self.total(b) - self.fresh(b) + scalar.dim(s), self.bound)
            real = scalar.apply(
                "And", scalar.less(head, geometry.kv_heads), scalar.apply("Less", scalar.dim(s), self.fresh(b))
            )
            return [Store(query, i, self.new(Slot.QUERY, b, s, head, d))] + [
                Store(self.presents[which][1], self.cache_offset(which, b, kv, t, d), self.new(slot, b, s, kv, d), real)
                for which, slot in enumerate((Slot.KEY, Slot.VALUE))
            ]

        self.program.steps.append(map_kernel("rotate and append", expr.product(shape), stores))

    def kernel(self, template: str, route: str, groups: Dim, threads: int) -> Kernel:
        """A kernel that can read lengths, the bias and the sinks."""
        geometry, bias, sink = self.geometry, self.tensors.get(Slot.BIAS), self.tensors.get(Slot.SINK)
        functions = {
            name: reader({"b": self.batch}, read) for name, read in (("total", self.total), ("fresh", self.fresh))
        }
        scores = {"b": self.batch, "h": geometry.heads, "s": self.sequence, "t": self.bound}
        if bias is not None:
            functions["bias"] = reader(scores, lambda *at: bias.broadcast(at, tuple(scores.values())))
            if functions["bias"].result is scalar.constant(0):
                del functions["bias"]
        if sink is not None or self.site.op.attr("smooth_softmax", 0) == 1:
            functions["sink"] = reader({"h": geometry.heads}, lambda h: sink.at((h,)) if sink else scalar.constant(0))
        options = {"g": geometry, "has_bias": "bias" in functions, "has_sink": "sink" in functions}
        kernel = Kernel(template, f"{OP_TYPE} ({route})", groups, threads, functions, options=options)
        kernel.sizes = {"BATCH": self.batch, "SEQUENCE": self.sequence}
        self.program.steps.append(kernel)
        return kernel

    def with_arrays(self, kernel: Kernel, *, appends: bool, **arrays: Array) -> None:
        caches = {name: Array(self.presents[which][1], appends) for which, name in enumerate(("keys", "values"))}
        kernel.arrays = caches | arrays
        kernel.sizes |= {"KEY_CAPACITY": self.presents[0][2], "VALUE_CAPACITY": self.presents[1][2]}

    def with_readers(self, kernel: Kernel, query: Buffer) -> None:
        geometry = self.geometry
        cache = {"b": self.batch, "h": geometry.kv_heads, "t": self.bound, "d": geometry.head_size}
        for which, name in enumerate(("key", "value")):
            buffer = self.presents[which][1]
            kernel.functions[name] = reader(cache, lambda *at: scalar.load(buffer, self.cache_offset(which, *at)))  # noqa: B023
        tokens = self.token_extents()
        kernel.functions["query"] = reader(
            tokens, lambda *at: scalar.load(query, expr.ravel(at, tuple(tokens.values())))
        )

    def token_extents(self) -> dict[str, Dim]:
        return {"b": self.batch, "s": self.sequence, "h": self.geometry.heads, "d": self.geometry.head_size}

    def output_writer(self, out: Buffer) -> Function:
        tokens = self.token_extents()
        return writer(tokens, lambda *args: [Store(out, expr.ravel(args[:4], tuple(tokens.values())), args[4])])


def _cuda_decode(call: _Call, regions: dict[str, Buffer], out: Buffer, splits: int) -> None:
    geometry, tiles = call.geometry, routes.decode_head_tiles(call.geometry)
    kernel = call.kernel(
        "cuda/split_decode.cu", "split_decode", call.batch * geometry.kv_heads * tiles * splits, DECODE_THREADS
    )
    call.with_arrays(
        kernel, appends=True, out=Array(out, True), **{name: Array(b, True) for name, b in regions.items()}
    )
    for name, slot in (("query", Slot.QUERY), ("key", Slot.KEY), ("value", Slot.VALUE)):
        extents = {
            "b": call.batch,
            "h": geometry.heads if slot == Slot.QUERY else geometry.kv_heads,
            "d": geometry.head_size,
        }
        kernel.functions[name] = reader(extents, lambda b, h, d: call.new(slot, b, 0, h, d))  # noqa: B023
    lengths = scalar.buffers_of(*kernel.functions["total"].scalars(), *kernel.functions["fresh"].scalars())
    # The cache can be read before the previous kernel ends if no kernel of this step writes it or its lengths.
    early = not lengths and all(present.cache is not None for present, _, _ in call.presents)
    kernel.options |= {
        "splits": splits,
        "head_tiles": tiles,
        "lanes": _decode_lanes(geometry),
        "depth": _decode_depth(geometry),
        "early": early,
    }


def _decode_lanes(geometry: Geometry) -> int:
    return 1 << math.ceil(math.log2(geometry.head_size / 8))


def _decode_depth(geometry: Geometry) -> int:
    return max(DECODE_DEPTH * 16 // geometry.dtype.bitwidth, 1)


def _portable_decode(call: _Call, regions: dict[str, Buffer], out: Buffer, splits: int) -> None:
    geometry, partials = call.geometry, regions["partials"]
    kernel = call.kernel(
        "portable/split_decode.wgsl", "split_decode", call.batch * geometry.kv_heads * splits, _PORTABLE_KEYS
    )
    call.with_readers(kernel, regions["query"])
    kernel.arrays = {"partials": Array(partials, True)}
    kernel.options |= {"splits": splits, "listed": False, "finishes": False}
    kernel.loop_turns = (call.reach // (_PORTABLE_KEYS * splits) + 2) * (geometry.head_size + 56)
    kernel.functions.pop("sink", None)
    groups = expr.ceil_div(call.batch * geometry.heads * geometry.head_size, MAP_THREADS)
    merge = call.kernel("portable/merge_splits.wgsl", "merge", groups, MAP_THREADS)
    merge.arrays, merge.options["splits"] = {"partials": Array(partials)}, splits
    merge.functions.pop("bias", None)
    merge.functions["put"] = call.output_writer(out)


def _lower(site: Site) -> list[Tensor | None]:
    geometry, program = geometry_of(site.op), site.program
    route = choose_route(site, routes.ROUTES, geometry, site.shape[1])
    call, cuda = _Call(site, geometry), route.backend == "cuda"
    fused = cuda and route.name == "split_decode"
    tile = _decode_depth(geometry) * DECODE_THREADS // _decode_lanes(geometry) if fused else _PORTABLE_KEYS
    splits = routes.split_count(
        geometry, program.target, batch=program.bound(call.batch), context=call.reach, tile=tile
    )
    regions = region_buffers(
        site, routes.recipe(route, geometry, batch=call.batch, sequence=call.sequence, splits=splits)
    )
    result, out = program.result(site.shape, site.dtype)
    if not fused:
        call.prepare(regions["query"])
    if route.name == "split_decode":
        (_cuda_decode if cuda else _portable_decode)(call, regions, out, splits)
    elif route.name == "flash_prefill":
        groups = call.batch * geometry.heads * expr.ceil_div(call.sequence, _FLASH_QUERIES)
        kernel = call.kernel("cuda/flash_prefill.cu", route.name, groups, 128)
        call.with_arrays(kernel, appends=False, queries=Array(regions["query"]), out=Array(out, True))
        kernel.shared_bytes = routes.flash_shared_bytes(geometry)
    else:
        groups = call.batch * geometry.heads * expr.ceil_div(call.sequence, _PORTABLE_QUERIES)
        kernel = call.kernel("portable/attention.wgsl", route.name, groups, 64)
        call.with_readers(kernel, regions["query"])
        kernel.functions["put"] = call.output_writer(out)
        kernel.loop_turns = (call.reach // 32 + 2) * (38 * -(-geometry.head_size // 32) + 2)
    return [result, *(present for present, _, _ in call.presents)]


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{OP_TYPE}": _lower}
