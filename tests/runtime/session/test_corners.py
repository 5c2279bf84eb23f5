"""Values at the edges of their types, and use over a long time or from several threads."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import runtime
from runtime.graph.loading import load
from runtime.ops.accuracy import relative_error
from runtime.session.sample_feeds import sample_feeds
from tests.cases import op_cases
from tests.support import LLAMA, TOLERANCES, Graph, on_onnxruntime

MS = {"domain": "com.microsoft"}
HALF = np.float16


def run(model, backend, feeds, **options):
    return runtime.InferenceSession(model, backend, strict=True, **options).run(None, feeds)


def test_64_bit_integers_keep_their_values(gpu):
    g, random = Graph(), np.random.default_rng(0)
    feeds = {"x": random.integers(-(2**50), 2**50, (3, 700)), "ids": random.integers(0, 2**17, (3, 700))}
    x, ids = (g.like(name, array) for name, array in feeds.items())
    hashed = g.Mul(ids, 2_000_000_011)
    outputs = [
        *(g.Mod(hashed, 1_000_003), g.Mod(x, -(2**35)), g.Div(x, 2**33 + 1), g.Add(x, np.arange(700) * 2**40)),
        *(g.Abs(x), g.Sign(x), g.Where(g.Less(x, hashed), x, g.Neg(x)), g.Cast(x, to=6), g.Cast(x, to=1)),
        *(g.CumSum(x, 1), g.ReduceMax(x, [0]), g.ArgMax(x, axis=1), *g.TopK(x, [5], outputs=2)),
        *(g.BitwiseAnd(x, hashed), g.BitwiseOr(x, hashed), g.BitwiseXor(x, hashed), g.Gather(g.Transpose(x), [699, 0])),
    ]
    model = g.model(*outputs, g.ReduceSum(x, [1]))
    *results, total = run(model, gpu, feeds)
    for actual, wanted in zip(results, on_onnxruntime(model, feeds), strict=False):
        np.testing.assert_array_equal(actual, wanted)
    np.testing.assert_array_equal(total, feeds["x"].sum(1, keepdims=True))


def test_integers_widen_when_a_feed_or_a_product_needs_it(gpu):
    g = Graph()
    x = g.input("x", np.int64, [3])
    session = runtime.InferenceSession(g.model(g.Mul(x, x), g.Less(x, 3), g.GreaterOrEqual(x, -2)), gpu, strict=True)
    for feed in ([-3, 2, 3], [-70_000, 4, -2], [-3, 2, 3]):
        results = session.run(None, {"x": feed})
        assert [a.tolist() for a in results] == [[n * n for n in feed], [n < 3 for n in feed], [n >= -2 for n in feed]]


@pytest.mark.parametrize("name", op_cases.CASES)
@pytest.mark.sweep(every=6)
def test_generated_kernels_in_64_bits(name, webgpu, monkeypatch):
    monkeypatch.setattr("runtime.session.executor.may_be_wide", lambda *_: True)
    model = op_cases.build(name)
    wide = run(model, webgpu, op_cases.FEEDS)
    for actual, wanted in zip(wide, run(model, webgpu, op_cases.FEEDS, adapter_limits={"int64": False}), strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_generation_in_64_bits(webgpu, exports, monkeypatch):
    prompts, path = [[1, 17, 5, 9], [3]], exports(LLAMA)[1]
    narrow = runtime.Generator(path, webgpu, 64)
    monkeypatch.setattr("runtime.plan.integers.may_be_wide", lambda *_: True)
    wide = runtime.Generator(path, webgpu, 64)
    assert (narrow.driver.options.target.int64, wide.driver.options.target.int64) == (False, True)
    assert wide.generate_batch(prompts, 9) == narrow.generate_batch(prompts, 9)


def test_an_adapter_without_64_bits_refuses_what_it_cannot_hold(webgpu):
    g = Graph()
    model = g.model(g.Neg(g.input("x", np.int64, [1])))
    with pytest.raises(ValueError, match="32 bits"):
        run(model, webgpu, {"x": np.array([2**40])}, adapter_limits={"int64": False})


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_the_extremes_of_nothing(dtype, gpu):
    g, feeds = Graph(), {"x": np.zeros((2, 0), dtype)}
    x = g.like("x", feeds["x"])
    least, greatest = run(g.model(g.ReduceMax(x, [1]), g.ReduceMin(x, [1])), gpu, feeds)
    wanted = (-np.inf, np.inf) if dtype is np.float32 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert (least[0, 0], greatest[1, 0]) == wanted


def test_a_norm_over_a_channel_of_800(gpu):
    g, x = Graph(23), np.random.default_rng(0).standard_normal((3, 96)).astype(HALF)
    x[:, 7] = 800
    gain, exact = np.ones(96, HALF), x.astype(np.float64)
    model = g.model(g.RMSNormalization(g.like("x", x), gain), g.LayerNormalization("x", gain))
    for actual, rows in zip(run(model, gpu, {"x": x}), (exact, exact - exact.mean(1, keepdims=True)), strict=True):
        assert relative_error(actual, rows / np.sqrt((rows**2).mean(1, keepdims=True) + 1e-5)) < TOLERANCES[HALF]


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("corner", ["large scores", "masked row", "garbage in the cache"])
@pytest.mark.sweep(every=3)
def test_attention_in_float16(corner, tokens, gpu):
    random, past, capacity, size = np.random.default_rng(0), 37, 150, 64
    total, g = past + tokens, Graph()
    query, keys, values = (random.standard_normal((n, size)).astype(HALF) for n in (tokens, total, total))
    bias = np.zeros((tokens, total), HALF)
    if corner == "large scores":  # every product is past 65504, and they differ by little once scaled
        query[:, 0] = keys[:, 0] = 260
    elif corner == "masked row":
        bias[-1] = -np.inf
    caches = np.full((2, 1, 1, capacity, size), np.nan if corner == "garbage in the cache" else 0, HALF)
    caches[:, 0, 0, :past] = keys[:past], values[:past]
    feeds = {"q": query[None], "k": keys[None, past:], "v": values[None, past:], "pk": caches[0], "pv": caches[1]}
    feeds |= {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
    inputs = [g.like(name, array, 0) for name, array in feeds.items()]
    given_bias = [None, None, None, bias[None, None]] * (corner == "masked row")
    output, *_ = g.GroupQueryAttention(*inputs, *given_bias, outputs=3, num_heads=1, kv_num_heads=1, **MS)
    actual = run(g.model(output), gpu, feeds)[0][0]
    scores = query.astype(np.float64) @ keys.astype(np.float64).T / 8
    scores[np.arange(total) > past + np.arange(tokens)[:, None]] = -np.inf
    weights = np.exp(scores - scores.max(1, keepdims=True))
    wanted = weights / weights.sum(1, keepdims=True) @ values.astype(np.float64)
    if corner == "masked row":
        wanted[-1] = 0
    assert np.isfinite(actual).all()
    # float32 holds a score of 8450 to within 1e-3, which adds to the rounding of the result.
    assert np.abs(actual - wanted).max() < TOLERANCES[HALF] * np.abs(values).max() * (1 + (corner == "large scores"))


@pytest.mark.parametrize("sessions", [1, 4], ids=["one session", "a session each"])
def test_threads(sessions, backend, exports):
    path = exports(LLAMA)[1]
    opened, sample = [runtime.InferenceSession(path, backend) for _ in range(sessions)], sample_feeds(load(path))
    tokens = ("input_ids", "attention_mask", "position_ids")
    feeds = [sample | {name: sample[name][:, : 1 + n % 8] for name in tokens} for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: opened[n % sessions].run(None, feeds[n])[0], range(24)))
    wanted = [on_onnxruntime(path, each)[0] for each in feeds[:8]]
    assert max(relative_error(actual, wanted[n % 8]) for n, actual in enumerate(results)) < 1e-5


@pytest.fixture
def live_buffers(gpu):
    """Counts the device memory that the backend's library has handed out and not got back."""

    def count():
        gc.collect()
        if gpu == "cuda":
            import cupy

            return sum(each.size for each in gc.get_objects() if isinstance(each, cupy.cuda.BaseMemory))
        import wgpu

        return {name: row["count"] for name, row in wgpu.diagnostics.object_counts.get_dict().items()}

    return count


def test_fifty_sessions_leak_nothing(gpu, live_buffers):
    g, feeds, counts = Graph(), {"x": np.ones((3, 64), np.float32)}, []
    model = g.model(g.Softmax(g.MatMul(g.like("x", feeds["x"]), np.eye(64, dtype=np.float32))))
    for turn in range(52):
        session = runtime.InferenceSession(model, gpu)
        session.run(None, feeds)
        gone = weakref.ref(session)
        del session
        assert gone() is None
        if turn in (1, 51):
            counts.append(live_buffers())
    assert counts[0] == counts[1]


def test_ten_thousand_steps_leak_nothing(gpu, live_buffers, exports):
    generator, counts = runtime.Generator(exports(LLAMA)[1], gpu, 101), []
    for turn in range(102):
        assert len(list(generator.generate([1], 100))) == 100
        if turn in (1, 101):
            counts.append((live_buffers(), len(gc.get_objects())))
    assert counts[0][0] == counts[1][0] and counts[1][1] - counts[0][1] < 100


def test_constant_quotients_round_toward_zero_at_the_least_integer(gpu):
    g = Graph()
    least = np.iinfo(np.int32).min
    quotients = g.Div(np.array([-3, least, least, 7], np.int32), np.array([least, 3, least, -2], np.int32))
    model = g.model(g.Add(g.input("x", np.int32, [4]), quotients))
    assert run(model, gpu, {"x": np.zeros(4, np.int32)})[0].tolist() == [0, -715827882, 1, -3]
