"""The kernel that validates a call on the device, and lists the rows that each token attends to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import ClassVar

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.ops.dsa import OP_TYPE, Slot, Status
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Array, Function, Kernel, reader, writer
from runtime.plan.ir.options import Options
from runtime.plan.ir.scalar import Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.dsa.call import SparseCall
from runtime.plan.lower.dsa.new_tokens import NewTokens
from runtime.plan.lower.rows import Rows, add_reduce

_MAX_THREADS = {"cuda": 1024, "webgpu": 256}
_MAX_BITMAP_WORDS = {"cuda": 8192, "webgpu": 4064}


@dataclass(frozen=True, kw_only=True)
class IndexCheck:
    """What sparse_check.wgsl is filled in with, as a kernel of its own or inside split_decode.cu."""

    status: ClassVar[type[Status]] = Status

    window: int
    bitmap_words: int  # of workgroup memory, in which repeated indices are found
    lists_rows: bool  # whether it writes each token's rows, besides its fault and its count
    prepares: bool = False  # whether further workgroups call `prepare(i)`

    @property
    def bitmap_bits(self) -> int:
        return 32 * self.bitmap_words


@dataclass(frozen=True, kw_only=True)
class SparseCheckOptions(Options):
    template = "portable/sparse_check.wgsl"

    check: IndexCheck


def add_check(call: SparseCall, *, prepared: NewTokens | None) -> None:
    """Fill the region `candidates`, and store any `prepared` tokens. If the bindings allow it, in one launch."""
    program = call.program
    max_selected = program.bound(call.selected)
    threads = min(_MAX_THREADS[program.target.backend], max(-(-max_selected // 64) * 64, 128))
    check = IndexCheck(window=call.geometry.window, bitmap_words=bitmap_words(call), lists_rows=True)
    functions = check_functions(call)
    groups = call.tokens
    if prepared and call.can_bind_all_inputs:
        check = replace(check, prepares=True)
        preparing_groups = expr.ceil_div(prepared.tensors[Slot.QUERY].count, threads)
        functions["prepare"] = writer({"i": preparing_groups * threads}, prepared.stores, kinds="")
        groups += preparing_groups
    elif prepared:
        prepared.add_copies()
    passes = _max_index(call) // check.bitmap_bits + 1
    pass_iterations = passes * (check.bitmap_words + max_selected) // threads
    repeat_search_iterations = max_selected * (max_selected // threads + 1)
    kernel = Kernel(
        label=f"{OP_TYPE} (check)",
        options=SparseCheckOptions(check=check),
        groups=groups,
        threads=threads,
        functions=functions,
        arrays=check_arrays(call),
        sizes=check_sizes(call),
        loop_iterations=pass_iterations + repeat_search_iterations,
    )
    program.steps.append(kernel)


def _max_index(call: SparseCall) -> int:
    """An upper bound on the indices that are looked up in the bitmap."""
    return call.program.bound(call.auxiliary_rows if call.geometry.window else call.capacity + 1)


def bitmap_words(call: SparseCall) -> int:
    return min(_max_index(call) // 32 + 1, _MAX_BITMAP_WORDS[call.program.target.backend])


def check_arrays(call: SparseCall) -> dict[str, Array]:
    return {"candidates": Array(call.regions["candidates"], written=True)}


def check_sizes(call: SparseCall) -> dict[str, Dim]:
    return {
        "TOKENS": call.tokens,
        "SEQUENCE": call.sequence,
        "SELECTED": call.selected,
        "CAPACITY": call.capacity,
        "AUXILIARY": call.auxiliary_rows,
    }


def check_functions(call: SparseCall) -> dict[str, Function]:
    """The functions that sparse_check.wgsl calls. This adds any launches whose results they read."""
    bad_scales = _bad_scales(call)
    faults = Tensor((call.tokens,), ir.DataType.INT32, partial(_fault, call, bad_scales), label=f"{OP_TYPE} (lengths)")
    if not call.can_bind_all_inputs:
        call.program.materialize(faults)

    def index(token: Dim, slot: Dim) -> Scalar:
        return scalar.dim(-1) if call.selected == 0 else call.inputs[Slot.INDICES].at((token, slot))

    return {
        "fault": reader({"token": call.tokens}, lambda token: faults.at((token,))),
        "chosen": reader({"token": call.tokens}, lambda token: call.inputs[Slot.COUNTS].at((token,))),
        "total_length": reader({"b": call.batch}, call.total_length),
        "index": reader({"token": call.tokens, "slot": call.selected}, index),
    }


def _any(*conditions: Scalar) -> Scalar:
    return reduce(partial(apply, "Or"), conditions)


def _outside(value: Scalar, low: Dim, high: Dim) -> Scalar:
    return _any(apply("Less", value, scalar.dim(low)), apply("Greater", value, scalar.dim(high)))


def _bad_scales(call: SparseCall) -> Scalar:
    """Whether any cache scale is not finite and positive. A launch counts those that are not."""
    if not call.geometry.quantized:
        return scalar.constant(False, "b")

    def is_bad(at: Index) -> Scalar:
        zero = scalar.constant(0)
        one = scalar.constant(1)
        tests = []
        for slot in (Slot.K_SCALE, Slot.V_SCALE):
            scale = call.inputs[slot].at(at)
            tests += [apply("IsNaN", scale), apply("IsInf", scale, one, one), apply("LessOrEqual", scale, zero)]
        return scalar.convert(_any(*tests), "i")

    rows = Rows(call.inputs[Slot.K_SCALE].shape, [0])
    found = call.regions["bad_scales"]
    add_reduce(call.program, rows, label=f"{OP_TYPE} (scales)", element=rows.reader(is_bad), out=found)
    return scalar.load(found, 0, "b")


def _fault(call: SparseCall, bad_scales: Scalar, at: Index) -> Scalar:
    """A token's first fault that is not in its indices."""
    (token,) = at
    inputs = call.inputs
    b = token // call.sequence
    total_length = call.total_length(b)
    exceeds_total = apply("Greater", total_length, inputs[Slot.TOTAL].reshaped((), ()))
    tests = {
        Status.SCALE: bad_scales,
        Status.LENGTH: _any(exceeds_total, _outside(total_length, call.sequence, call.capacity)),
    }
    if call.geometry.rotary:
        tests[Status.POSITION] = _outside(call.rotary_position(token), 0, inputs[Slot.COS].shape[0] - 1)
    tests[Status.COUNT] = _outside(inputs[Slot.COUNTS].at(at), 0, call.selected)
    if Slot.COMMITTED in inputs:
        cursors = inputs[Slot.COMMITTED]  # one for each request, or one for all
        cursor = cursors.reshaped((expr.clamp(b, cursors.count),), (cursors.count,))
        tests[Status.CURSOR] = apply("Not", apply("Equal", cursor, total_length - scalar.dim(call.sequence)))
    code = scalar.dim(int(Status.VALID))
    for status, test in reversed(tests.items()):
        code = apply("Where", test, scalar.dim(int(status)), code)
    return code
