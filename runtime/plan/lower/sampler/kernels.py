"""The sampler's launches, and the buffers that each binds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, Store, reader, writer
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.lower.sampler.layout import MAX_LOGPROBS, Summary
from runtime.plan.lower.sampler.options import (
    THREADS,
    AcceptOptions,
    DrawOptions,
    FinishOptions,
    HistogramOptions,
    SamplerOptions,
    ScanOptions,
)

_TOKENS_PER_THREAD = 8  # unless that would take too many splits
_MAX_SPLITS = 128
_ACCEPT_THREADS = 32
_GROUPS_PER_MULTIPROCESSOR = 16  # of all requests. More would only repeat the reductions that end each
_LAST_RAW_SHIFTS = {ir.DataType.BFLOAT16: 16, ir.DataType.FLOAT16: 8}
_LIST_PASSES = 9  # one for each byte of a key and each filter, and one that draws
_FIXED_LOOP_ITERATIONS = 1024  # a bound on a kernel's reductions and searches


@dataclass(frozen=True, kw_only=True)
class Drafts:
    """The tokens of a call that scores several: the request's last one, and then those that were drafted."""

    rows: Dim
    token: Callable[[Dim], Scalar]  # the one that a row was fed
    store_kept: Callable[[Scalar], Store]  # of the number of rows that count, in the lengths


@dataclass(frozen=True, kw_only=True)
class SamplerCall:
    """What one request's sampling reads and writes."""

    logits: Buffer  # starts with [rows, vocabulary]
    vocabulary: int
    position: Dim  # the request's tokens before the first draw, which with the seed decides the noise
    active: Dim  # 0 or 1. With 0, nothing is written
    buffers: Mapping[str, Buffer]  # the request's own, by the names of `request_buffers`
    result: Buffer  # int32[rows, RESULT_WORDS], which is never read
    drafts: Drafts | None = None  # without them there is one row, and these two are used:
    next_token: Buffer | None = None  # int32[1], which receives max(token, 0)
    afterwards: tuple[Store, ...] = ()  # made with the token, when no kernel of the run reads its lengths any more

    @property
    def rows(self) -> Dim:
        return self.drafts.rows if self.drafts else 1


def add_sampler(program: Program, call: SamplerCall) -> None:
    """Add kernels that serve any settings. Those that a request does not need leave at once."""
    to_fill_device = -(-_GROUPS_PER_MULTIPROCESSOR * program.target.multiprocessors // program.total_bound(call.rows))
    num_splits = min(-(-call.vocabulary // (THREADS * _TOKENS_PER_THREAD)), to_fill_device, _MAX_SPLITS)
    tokens_per_thread = -(-call.vocabulary // (THREADS * num_splits))
    tokens_per_split = tokens_per_thread * THREADS
    summaries = program.scratch(ir.DataType.INT32, call.rows * num_splits * Summary.words)
    undecided = program.scratch(ir.DataType.INT32, call.rows * num_splits * tokens_per_split)
    drawn = call.next_token or program.scratch(ir.DataType.INT32, call.rows)

    scoring = {name: Array(buffer) for name, buffer in call.buffers.items()}
    scoring["summaries"] = Array(summaries, written=True)
    drawing = {**scoring, "undecided": Array(undecided, written=True)}
    accepting = {
        "settings": Array(call.buffers["settings"]),
        "counts": Array(call.buffers["counts"], written=True),
        "drawn": Array(drawn, written=True),
        "result": Array(call.result, written=True),
    }
    finishing = {**accepting, "summaries": Array(summaries), "undecided": Array(undecided)}

    sizes = {"num_splits": num_splits, "max_rows": program.bound(call.rows)}
    finish = FinishOptions(
        **sizes, tokens_per_split=tokens_per_split, last_raw_shift=_LAST_RAW_SHIFTS.get(call.logits.dtype, 0)
    )
    draw = DrawOptions(**sizes, tokens_per_split=tokens_per_split)
    scan_iterations = (MAX_LOGPROBS + 2) * tokens_per_thread
    finish_iterations = _LIST_PASSES * (tokens_per_split // finish.lanes_per_split + 1)
    program.steps += [
        _kernel(call, "scan", ScanOptions(**sizes), scoring, iterations=scan_iterations),
        _kernel(call, "histogram", HistogramOptions(**sizes), scoring, iterations=tokens_per_thread),
        _kernel(call, "draw", draw, drawing, iterations=2 * tokens_per_thread),
        _kernel(call, "finish", finish, finishing, iterations=finish_iterations),
    ]
    if call.drafts:
        program.steps.append(_accept_kernel(call.drafts, accepting))


def _kernel(
    call: SamplerCall, name: str, options: SamplerOptions, arrays: Mapping[str, Array], *, iterations: int
) -> Kernel:
    def logit(row: Dim, token: Dim) -> Scalar:
        return scalar.load(call.logits, row * call.vocabulary + token)

    reads_every_logit = not isinstance(options, FinishOptions)
    extents = {"row": call.rows, "token": call.vocabulary}
    functions = {"logit": reader(extents, logit)}
    if reads_every_logit:
        functions["times_drafted"] = reader(extents, partial(_times_drafted, call.drafts, options.max_rows))
    else:
        functions["afterwards"] = Function((), stores=call.afterwards)
    return Kernel(
        label=f"sample ({name})",
        options=options,
        groups=call.rows * (options.num_splits if reads_every_logit else 1),
        threads=THREADS,
        functions=functions,
        arrays=arrays,
        sizes={"VOCABULARY": call.vocabulary, "POSITION": call.position, "ACTIVE": call.active},
        loop_iterations=iterations + _FIXED_LOOP_ITERATIONS,
        bytes_moved=call.rows * call.vocabulary * (call.logits.dtype.bitwidth // 8) if reads_every_logit else 0,
    )


def _times_drafted(drafts: Drafts | None, max_rows: int, row: Dim, token: Dim) -> Scalar:
    """How often a token is among the drafts that a row follows. The penalties' counts do not have those yet."""
    times = scalar.dim(0)
    for number in range(1, max_rows):
        assert drafts is not None
        is_token = scalar.apply("Equal", drafts.token(expr.minimum(number, row)), scalar.dim(token))
        times += scalar.convert(scalar.apply("And", is_token, scalar.less(number - 1, row)), "i")
    return times


def _accept_kernel(drafts: Drafts, arrays: Mapping[str, Array]) -> Kernel:
    return Kernel(
        label="sample (accept)",
        options=AcceptOptions(),
        groups=1,
        threads=_ACCEPT_THREADS,
        functions={
            "drafted": reader({"row": drafts.rows}, drafts.token),
            "store_kept": writer({}, lambda kept: [drafts.store_kept(kept)], kinds="i"),
        },
        arrays=arrays,
        sizes={"ROWS": drafts.rows},
        bytes_moved=0,
    )
