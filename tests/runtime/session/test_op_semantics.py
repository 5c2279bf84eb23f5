"""Elementwise ops at the edges of their domains, and constants that a shader's compiler would refuse."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import runtime
from tests.support import Graph, on_onnxruntime

F32 = np.float32
NAN = np.nan
INF = np.inf


def run(model, backend, feeds, **options):
    return runtime.InferenceSession(model, backend, strict=True, **options).run(None, feeds)


def test_a_float_remainder_is_exact(gpu):
    edges = [0.0, -0.0, 1e-45, 1e-38, 0.7, -0.7, 1.0, 5.5, -5.5, 12345678.0, 3e38, INF, -INF, NAN]
    any_bits = np.random.default_rng(0).integers(0, 2**32, 100, np.uint32).view(F32)
    numbers = np.concatenate([F32(edges), any_bits[np.isfinite(any_bits)]])
    feeds = {"a": numbers[:, None], "b": numbers[None, :]}
    g = Graph()
    (result,) = run(g.model(g.Mod(*(g.like(*feed) for feed in feeds.items()), fmod=1)), gpu, feeds)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result, np.fmod(feeds["a"], feeds["b"]))
    assert result[edges.index(12345678.0), edges.index(0.7)] == pytest.approx(0.11, abs=0.005)
    assert result[edges.index(5.5), edges.index(INF)] == 5.5


@pytest.mark.parametrize("dtype", [F32, np.float16])
def test_a_nan_passes_through_a_maximum(dtype, gpu):
    row = np.array([NAN, -2, 0.5, 3], dtype)
    wide = np.ones((3, 70), dtype)
    wide[0, 0] = wide[1, 69] = NAN
    g = Graph()
    x = g.like("x", row)
    zero, one = dtype(0), dtype(1)
    wanted = {
        g.Max(x, zero): [NAN, 0, 0.5, 3],
        g.Max(zero, x): [NAN, 0, 0.5, 3],
        g.Min(one, x): [NAN, -2, 0.5, 1],
        g.Min(x, dtype(NAN)): [NAN] * 4,
        g.Relu(x): [NAN, 0, 0.5, 3],
        g.Clip(x, zero, one): [NAN, 0, 0.5, 1],
        g.HardSigmoid(x, alpha=0.5): [NAN, 0, 0.75, 1],
        g.ReduceMin(x): [NAN],
        g.ReduceMax(g.like("wide", wide), [1], keepdims=0): [NAN, NAN, 1],
    }
    for result, values in zip(run(g.model(*wanted), gpu, {"x": row, "wide": wide}), wanted.values(), strict=True):
        np.testing.assert_array_equal(result, np.array(values, dtype))


def test_powers_and_signs_of_special_values(gpu):
    numbers = F32([0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 2.5, 1e30, -1e30, INF, -INF, NAN])
    feeds = {"a": numbers[:, None], "b": numbers[None, :]}
    g = Graph()
    a, b = (g.like(*feed) for feed in feeds.items())
    model = g.model(g.Pow(a, b), g.Pow(a, 0.5), g.Sign(a))
    for result, wanted in zip(run(model, gpu, feeds), on_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5)


def test_sines_of_large_angles(gpu):
    x = np.concatenate([np.geomspace(1e3, 3e38, 500), -np.geomspace(2e5, 2e7, 100), [INF, NAN]]).astype(F32)
    g = Graph()
    name = g.like("x", x)
    with np.errstate(invalid="ignore"):
        wanted = [np.sin(x.astype(np.float64)), np.cos(x.astype(np.float64))]
    np.testing.assert_allclose(run(g.model(g.Sin(name), g.Cos(name)), gpu, {"x": x}), wanted, rtol=0, atol=2e-6)


def test_arg_max_without_keepdims_broadcasts_as_its_own_shape(gpu):
    x = np.random.default_rng(0).standard_normal((4, 4, 5), F32)
    g = Graph()
    best = g.ArgMax(g.like("x", x), axis=2, keepdims=0)
    results = run(g.model(g.Add(best, np.arange(4)), g.Transpose(best)), gpu, {"x": x})
    np.testing.assert_array_equal(results, [x.argmax(2) + np.arange(4), x.argmax(2).T])


def test_int32_wraps_within_a_kernel(gpu):
    feeds = {"x": np.int32([3, 70_000, 2**31 - 1, -(2**31)]), "wide": np.array([2**40])}
    g = Graph()
    x, wide = (g.like(*feed) for feed in feeds.items())
    hashed = g.Add(g.Mul(x, np.int32(1_000_003)), x)
    model = g.model(g.Mod(hashed, np.int32(97)), g.Less(g.Neg(x), np.int32(0)), g.Add(g.Cast(hashed, to=7), wide))
    for result, wanted in zip(run(model, gpu, feeds), on_onnxruntime(model, feeds), strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_top_k_before_opset_10_has_k_as_an_attribute(backend):
    g = Graph(opset=9)
    x = F32([[1, 5, 3, 4], [9, 2, 9, 0]])
    values, indices = run(g.model(*g.TopK(g.like("x", x), k=2, outputs=2)), backend, {"x": x})
    assert values.tolist() == [[5, 4], [9, 9]]
    assert indices.tolist() == [[1, 3], [0, 2]]


@pytest.mark.parametrize("wide", [False, True])
def test_what_folds_to_a_constant_is_converted_as_one(wide, gpu, monkeypatch):
    monkeypatch.setattr("runtime.session.executor.may_be_wide", lambda *_: wide)
    g = Graph()
    feeds = {"x": F32([[1, -2, 3]]), "flags": np.array([[True, False, True]])}
    x, flags = (g.like(*feed) for feed in feeds.items())
    never = g.And(flags, np.False_)
    always = g.Or(g.Less(x, 0.0), np.True_)
    large = g.ConstantOfShape(g.Shape(x), value=numpy_helper.from_array(np.float16([60000])))
    casts = [g.Cast(each, to=to) for each in (never, always) for to in (TensorProto.INT32, TensorProto.INT64)]
    model = g.model(never, always, *casts, g.ReduceSum(casts[-1]), g.Add(large, large))
    for result, wanted in zip(run(model, gpu, feeds), on_onnxruntime(model, feeds), strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
