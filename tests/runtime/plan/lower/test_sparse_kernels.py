"""DynamicSparseAttention on every backend: against float64, on worked examples, and on each fault."""

import numpy as np
import pytest

import runtime
from runtime.ops.accuracy import relative_error
from runtime.ops.dsa import Slot
from tests.cases.sparse_cases import EVERYTHING, F32, LOCAL, SELECTIONS, SparseCase, sparse_model
from tests.conftest import has_tensor_cores
from tests.support import TOLERANCES, run_twice

NAN = float("nan")


def assert_matches(results, wanted, case):
    assert results[0].dtype == case.output_dtype
    assert relative_error(results[0], wanted[0]) < TOLERANCES[case.output_dtype]
    for present, exact in zip(results[1:3], wanted[1:3], strict=True):
        assert present.dtype == exact.dtype
        assert relative_error(present, exact) < TOLERANCES[case.dtype]
    assert results[3].tolist() == wanted[3].tolist() == [0]


@pytest.mark.parametrize("case", SELECTIONS, ids=str)
@pytest.mark.sweep(every=5)
def test_matches_float64(case, backend):
    model, feeds, wanted = case.build()
    session = runtime.InferenceSession(model, backend, strict=True)
    first = run_twice(session, feeds)
    assert_matches(first, wanted, case)
    is_mixed = "int8" in case.features or "output" in case.features
    generic = backend == "cuda" and (case.dtype is F32 or is_mixed or not has_tensor_cores(backend))
    by_tokens = "split_decode" if case.tokens == 1 else "split_verify" if case.tokens <= 8 else "grouped_prefill"
    route = "generic" if generic else by_tokens
    if "same" in case.features and case.heads[1] == 1:
        route = "latent"  # on CUDA, the kernel's name comes before that
    (taken,) = session.report()["routes"].values()
    assert taken.endswith("numpy" if backend == "cpu" else route)


@pytest.mark.parametrize(
    "case", [EVERYTHING, SparseCase(F32, (4, 2, 24), 1, (99,), 70, 5, EVERYTHING.features)], ids=str
)
@pytest.mark.sweep(every=2)
def test_baseline_limits(case, webgpu):
    model, feeds, wanted = case.build()
    limits = {"bindings": 8, "float16": False, "subgroups": False}
    assert_matches(runtime.InferenceSession(model, webgpu, True, adapter_limits=limits).run(None, feeds), wanted, case)


def call(backend, given, **attributes):
    """One head of size 2. `given` holds lists by the slot's name, without the axes of size 1."""
    arrays = {}
    for name, items in given.items():
        slot = Slot[name]
        whole = name in ("INDICES", "COUNTS", "SEQLENS_K", "TOTAL", "COMMITTED")
        quantized = name.startswith("PAST") and "K_SCALE" in given
        array = np.array(
            items, np.int32 if whole else np.int8 if quantized else np.int64 if name == "POSITIONS" else F32
        )
        batch = len(given["SEQLENS_K"])
        shape = (batch, -1, 2) if slot <= Slot.VALUE else (batch, 1, -1, 2) if slot < Slot.INDICES else array.shape
        arrays[slot] = array.reshape(shape)
    attributes = {"num_heads": 1, "kv_num_heads": 1, "scale": 1.0} | attributes
    model, feeds = sparse_model(arrays, **{name: value for name, value in attributes.items() if value is not None})
    output, key, value, status = runtime.InferenceSession(model, backend, strict=True).run(None, feeds)
    return output.reshape(-1, 2), key.reshape(-1, 2).tolist(), value.reshape(-1, 2).tolist(), status.item()


PREFILL = {
    "QUERY": [[1, 0], [0, 1], [1, 2]],
    "KEY": [[1, 0], [0, 1], [1, 1]],
    "VALUE": [[1, 2], [3, 4], [5, 6]],
    "INDICES": [[-1, -1], [1, 0], [2, 0]],
    "COUNTS": [0, 2, 2],
    "SEQLENS_K": [2],
    "TOTAL": 3,
}
DECODE = {
    "QUERY": [1, 2],
    "KEY": [1, 1],
    "VALUE": [5, 6],
    "PAST_KEY": [[1, 0], [0, 1], [9, 9], [7, 7]],
    "PAST_VALUE": [[1, 2], [3, 4], [9, 9], [7, 7]],
    "INDICES": [[2, 0, -1]],
    "COUNTS": [2],
    "SEQLENS_K": [2],
    "TOTAL": 3,
}
QUANTIZED = {
    "QUERY": [0, -1],
    "KEY": [1.25, -0.75],
    "VALUE": [0.625, -40],
    "PAST_KEY": [[4, 0], [0, 0]],
    "PAST_VALUE": [[4, 8], [0, 0]],
    "INDICES": [[0, 1]],
    "COUNTS": [2],
    "SEQLENS_K": [1],
    "TOTAL": 2,
    "COS": [[1], [0]],
    "SIN": [[0], [1]],
    "K_SCALE": [0.5, 0.5],
    "V_SCALE": [0.25, 0.25],
}
RAGGED = {name: items * 2 for name, items in DECODE.items()} | {
    "INDICES": [[2, 0, -1], [1, -1, -1]],
    "COUNTS": [2, 1],
    "SEQLENS_K": [2, 1],
    "TOTAL": 3,
}
R = [4.523188, 5.523188]


@pytest.mark.parametrize(
    ("scale", "rows"),
    [(1.0, [[2.462117, 3.462117], R]), (None, [[2.339523, 3.339523], [4.217719, 5.217719]]), (0.0, [[2, 3], [3, 4]])],
)
def test_prefill_without_a_past(scale, rows, backend):
    output, *rest = call(backend, PREFILL, scale=scale)
    assert np.abs(output - [[0, 0], *rows]).max() < 2e-6
    assert rest == [PREFILL["KEY"], PREFILL["VALUE"], 0]


@pytest.mark.parametrize(
    ("sink", "smooth", "row"),
    [({}, 0, [3.940292, 4.304468]), ({}, 1, [3.830424, 4.184444]), ({"SINK": [1]}, 0, [3.655293, 3.993128])],
)
def test_a_window_and_auxiliary_rows(sink, smooth, row, backend):
    given = DECODE | {"AUXILIARY_KEY": [[2, 0], [0, -1]], "INDICES": [[0, -1]], "COUNTS": [1]} | sink
    output, *rest = call(backend, given, **LOCAL, local_window_size=2, auxiliary_kv_shared=1, smooth_softmax=smooth)
    assert np.abs(output - row).max() < 2e-6
    assert rest == [[[1, 0], [0, 1], [1, 1], [7, 7]], [[1, 2], [3, 4], [5, 6], [7, 7]], 0]


def test_rotary_and_int8(backend):
    output, *rest = call(backend, QUANTIZED, do_rotary=1)
    assert np.abs(output - [0.865529, -7.144008]).max() < 2e-6
    assert rest == [[[4, 0], [2, 2]], [[4, 8], [2, -128]], 0]


@pytest.mark.parametrize(
    ("given", "rows"), [(DECODE | {"COMMITTED": [2]}, [R]), (RAGGED | {"COMMITTED": [2, 1]}, [R, [5, 6]])]
)
def test_a_cursor_that_agrees(given, rows, backend):
    output, *_, status = call(backend, given)
    assert status == 0
    assert np.abs(output - rows).max() < 2e-6


MANY = {name: items * 11 for name, items in DECODE.items()} | {"TOTAL": 3}
FAULTS = [
    (1, DECODE, {"COUNTS": [4]}),
    (1, DECODE, {"COUNTS": [-1]}),
    (2, DECODE, {"INDICES": [[2, 0, 1]]}),
    (3, DECODE, {"INDICES": [[2, -1, 0]], "COUNTS": [3]}),
    (3, DECODE, {"INDICES": [[-(2**31), 9, 0]]}),
    (4, DECODE, {"INDICES": [[2, 3, 0]], "COUNTS": [3], "COMMITTED": [3]}),
    (4, DECODE, {"INDICES": [[0, 2**31 - 1, 0]], "COUNTS": [3]}),
    (5, DECODE, {"INDICES": [[0, 0, 2]], "COUNTS": [3]}),
    (5, DECODE, {"INDICES": [[0, 0, 7]], "COUNTS": [3]}),
    (6, PREFILL, {"INDICES": [[-1, -1], [2, 0], [2, 0]]}),
    (7, DECODE, {"SEQLENS_K": [4]}),
    (7, DECODE, {"SEQLENS_K": [3], "COUNTS": [9]}),
    (7, DECODE, {"SEQLENS_K": [-1]}),
    (7, DECODE, {"SEQLENS_K": [2**31 - 1], "TOTAL": 2**31 - 1}),
    (8, QUANTIZED, {"POSITIONS": [[2]], "COUNTS": [3]}),
    (9, DECODE, {"COMMITTED": [3]}),
    (9, RAGGED, {"COMMITTED": [2]}),
    (9, RAGGED, {"COMMITTED": [1, 1]}),
    (2, RAGGED, {"COMMITTED": [1, 1], "COUNTS": [2, 0]}),
    (5, RAGGED, {"INDICES": [[0, 0, -1], [1, -1, -1]], "COUNTS": [2, 4]}),
    (3, MANY, {"COUNTS": [2] * 8 + [3, 4, 1]}),
    (10, QUANTIZED, {"K_SCALE": [0.5, 0], "SEQLENS_K": [5]}),
    (10, QUANTIZED, {"V_SCALE": [NAN, 1]}),
]


@pytest.mark.parametrize(("code", "valid", "change"), FAULTS)
def test_an_invalid_call_gives_its_code_and_zeros_and_keeps_the_cache(code, valid, change, backend):
    output, key, value, status = call(backend, valid | change, do_rotary=int("COS" in valid))
    assert status == code
    assert not output.any()
    assert [key, value] == [valid.get(name, [[0, 0]] * 3) for name in ("PAST_KEY", "PAST_VALUE")]


@pytest.mark.parametrize(
    ("code", "slot", "place", "value"),
    [
        (1, "COUNTS", 0, 334),
        (2, "COUNTS", 0, 300),
        (3, "INDICES", (0, 332), -(2**31)),
        (4, "INDICES", (0, 7), 2**31 - 1),
        (5, "INDICES", (0, [3, 330]), 700),
        (7, "SEQLENS_K", 0, 2**31 - 1),
        (7, "SEQLENS_K", 0, -5),
    ],
)
@pytest.mark.sweep(every=7)
def test_a_fault_in_a_half_precision_decode(code, slot, place, value, backend):
    model, feeds, _ = SELECTIONS[0].build()
    feeds[slot][place] = value
    output, key, _, status = runtime.InferenceSession(model, backend).run(None, feeds)
    assert status.tolist() == [code] and not output.any() and np.array_equal(key, feeds["PAST_KEY"])


def test_a_repeat_far_into_a_long_cache(backend):
    case = SELECTIONS[-2]
    model, feeds, _ = case.build()
    feeds["INDICES"][0, [3, 1400]] = 299_999
    assert runtime.InferenceSession(model, backend).run(None, feeds)[3].tolist() == [5]


@pytest.mark.parametrize(
    ("change", "attributes", "message"),
    [
        ({"COMMITTED": [2, 1, 0]}, {}, "committed_length must have one element, or one for each request"),
        ({"COUNTS": [2]}, {}, "must be equal"),
        ({"AUXILIARY_KEY": [[2, 0]] * 2}, {}, "no auxiliary"),
        ({}, {"scale": -1.0}, "scale"),
        ({}, LOCAL, "local_window_size"),
    ],
)
def test_what_does_not_fit_is_refused(change, attributes, message, backend):
    with pytest.raises(ValueError, match=message):
        call(backend, RAGGED | change, **attributes)
