"""The rest of GroupQueryAttention's schema, against onnxruntime's CPU kernel where that has it."""

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.ops.accuracy import relative_error
from runtime.ops.gqa import Geometry
from runtime.ops.gqa.reference import attend
from tests.cases.schema_cases import (
    FLOAT8,
    HEADS,
    KV_HEADS,
    SIZE,
    WITH_ONNXRUNTIME,
    WITH_REFERENCE,
    SchemaCase,
    evicting,
)
from tests.support import TOLERANCES, Graph, on_onnxruntime


def assert_same(case, actual, wanted):
    for ours, theirs in zip(case.specified(actual), case.specified(wanted), strict=True):
        if ours.dtype.itemsize == 1:
            assert ours.tobytes() == theirs.astype(ours.dtype).tobytes()
        else:
            assert relative_error(ours, theirs) < TOLERANCES[case.dtype]


@pytest.mark.parametrize("case", WITH_ONNXRUNTIME, ids=str)
@pytest.mark.sweep(every=7)
def test_matches_onnxruntime(case, gpu):
    model, feeds, _ = case.build()
    actual, wanted = runtime.InferenceSession(model, gpu, strict=True).run(None, feeds), on_onnxruntime(model, feeds)
    assert [(array.dtype, array.shape) for array in actual] == [(array.dtype, array.shape) for array in wanted]
    assert_same(case, actual, wanted)


@pytest.mark.parametrize("case", WITH_REFERENCE, ids=str)
@pytest.mark.sweep(every=4)
def test_matches_the_reference(case, gpu):
    model, given, _ = case.build()
    geometry = Geometry(ir.DataType.FLOAT, HEADS, KV_HEADS, SIZE, SIZE**-0.5)
    scales = [
        given[n].reshape(-1, SIZE if given[n].size > 1 else 1) if case.cache else np.ones((1, 1))
        for n in ("K_SCALE", "V_SCALE")
    ]
    stored = [lambda x, s=s: (x.astype(np.float32) / s).astype(FLOAT8).astype(np.float64) * s for s in scales]
    wanted = [np.zeros(given[name].shape) for name in ("QUERY", "PAST_KEY", "PAST_VALUE")]
    for b, total in enumerate(case.totals):
        past = total - case.tokens
        pasts = [
            given[n][b, :, :past].astype(np.float64) * s[:, None]
            for n, s in zip(("PAST_KEY", "PAST_VALUE"), scales, strict=True)
        ]
        more = {name.lower(): given[name][past:total] for name in ("COS", "SIN") if name in given}
        more |= {"stored": stored} if case.cache else {"gains": (given["Q_NORM"], given["K_NORM"]), "epsilon": 0.5}
        new = {name.lower(): given[name][b] for name in ("QUERY", "KEY", "VALUE")}
        wanted[0][b], *rows = attend(geometry, **new, past_key=pasts[0], past_value=pasts[1], **more)
        wanted[1][b, :, :total], wanted[2][b, :, :total] = (x / s[:, None] for x, s in zip(rows, scales, strict=True))
    assert_same(case, runtime.InferenceSession(model, gpu, strict=True).run(None, given), wanted)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (SchemaCase(1, (9,), 5, attributes=evicting(8)), "room for that many"),
        (SchemaCase(1, (3,), 5, attributes={"k_quant_type": "PER_TENSOR"}), "quantized cache"),
    ],
    ids=str,
)
def test_what_does_not_fit_is_refused(case, message, gpu):
    model, feeds, _ = case.build()
    with pytest.raises(ValueError, match=message):
        runtime.InferenceSession(model, gpu).run(None, feeds)


def decoder(shared, cache=np.float32, **attributes):
    """One layer as a builder writes it. A cache that is not in `shared` has another reader, so it cannot be aliased."""
    g, random = Graph(), np.random.default_rng(0)

    def weight(*shape):
        return random.standard_normal(shape, np.float32)

    x = g.Gather(weight(50, (HEADS + 2 * KV_HEADS) * SIZE), g.input("ids", np.int64, ["b", "s"]))
    mask = g.input("mask", np.int64, ["b", "t"])
    pasts = [g.input(name, cache, ["b", KV_HEADS, "p", SIZE]) for name in "kv"]
    lengths = g.Cast(g.Sub(g.ReduceSum(mask, [1], keepdims=0), 1), to=6), g.Cast(g.Shape(mask, start=1), to=6)
    scales = [None] * 5 + [np.float32([0.03])] * 2 if cache is np.int8 else []
    mixed, *presents = g.GroupQueryAttention(
        x, None, None, *pasts, *lengths, *scales,
        outputs=3, domain="com.microsoft", num_heads=HEADS, kv_num_heads=KV_HEADS, **attributes,
    )  # fmt: skip
    for past in (past for past in pasts if past not in shared):
        mixed = g.Add(mixed, g.Mul(g.ReduceSum(g.Pad(past, [0, 0, 1, 0, 0, 0, 0, 0]), keepdims=0), 0.01))
    return g.model(g.MatMul(mixed, weight(HEADS * SIZE, 50)), *presents)


@pytest.mark.parametrize(
    ("model", "copies"),
    [
        (decoder("kv"), 0),
        (decoder("k"), 1),
        (decoder("v"), 1),
        (decoder(""), 2),
        (decoder("kv", **evicting(5)), 2),
        (decoder("kv", np.int8, k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR", kv_cache_bit_width=8), 0),
    ],
    ids=["both aliased", "keys aliased", "values aliased", "neither aliased", "a window", "int8"],
)
@pytest.mark.sweep(every=6)
def test_state_on_the_device(model, copies, gpu, tmp_path):
    compiler.optimize(model).save(tmp_path / "model.onnx")
    ours, cpu = (runtime.Generator(tmp_path / "model.onnx", backend, 32) for backend in (gpu, "cpu"))
    for prompt in ([3, 9, 27, 31, 4, 4, 8], [7]):
        assert list(ours.generate(prompt, 12)) == list(cpu.generate(prompt, 12))
        assert relative_error(ours.driver.last_logits(), cpu.driver.last_logits()) < 1e-5
    assert ours.report()["replay"]
    assert sum(launch.label.count("copy of the cache") for launch in ours.driver.model.last_plan.launches) == copies


@pytest.mark.parametrize("case", [WITH_ONNXRUNTIME[index] for index in (1, 7, 12, 16)], ids=str)
@pytest.mark.sweep(every=4)
def test_baseline_limits(case, webgpu):
    model, feeds, _ = case.build()
    session = runtime.InferenceSession(model, webgpu, True, adapter_limits={"bindings": 8, "float16": False})
    assert_same(case, session.run(None, feeds), on_onnxruntime(model, feeds))
