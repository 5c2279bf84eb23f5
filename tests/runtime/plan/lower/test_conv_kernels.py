"""`Conv` along any number of axes, and the other ways to pad, against their definitions in float64."""

import itertools

import numpy as np
import pytest

import runtime
from runtime.ops.accuracy import relative_error
from tests.support import TOLERANCES, Graph, on_onnxruntime, run_twice

# The input's shape, the weight's, the attributes, and whether a stored weight gets a matmul route.
CONVOLUTIONS = {
    "patches": ((2, 3, 35, 49), (24, 3, 16, 16), {"strides": [16, 16]}, True),
    "speech": ((3, 40, 77), (72, 40, 3), {"strides": [2], "pads": [1, 1]}, True),
    "one position": ((1, 9, 3, 3), (5, 9, 3, 3), {}, True),
    "dilated volume": (
        (1, 5, 6, 9, 7),
        (3, 5, 2, 3, 2),
        {"dilations": [2, 1, 3], "pads": [1, 0, 2, 0, 3, 1]},
        True,
    ),
    "groups": ((2, 15, 11, 13), (21, 5, 3, 3), {"group": 3, "pads": [1, 2, 0, 1]}, False),
    "depthwise": ((2, 5, 9, 10), (10, 1, 7, 7), {"group": 5, "pads": [3, 3, 3, 3]}, False),
    "short": ((2, 6, 9, 10), (6, 2, 3, 2), {"group": 3, "strides": [2, 1], "pads": [4, 0, 0, 2]}, False),
}


def convolved(x, weight, bias, group=1, strides=None, dilations=None, pads=None):
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    x = x.reshape(len(x), group, -1, *x.shape[2:])
    weight = weight.reshape(group, -1, *weight.shape[1:])
    total = 0
    for tap in itertools.product(*map(range, weight.shape[3:])):
        axes = zip(tap, weight.shape[3:], x.shape[3:], strides, dilations, strict=True)
        under = x[(..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, n, s, d in axes))]
        total += np.einsum("bgc...,gmc->bgm...", under, weight[(..., *tap)])
    return total.reshape(len(x), -1, *total.shape[3:]) + bias.reshape(-1, *[1] * rank)


@pytest.mark.parametrize(("dtype", "is_fed"), [(np.float32, False), (np.float16, False), (np.float32, True)])
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.sweep(every=4)
def test_conv(name, dtype, is_fed, gpu):
    shape, weight_shape, attributes, has_route = CONVOLUTIONS[name]
    random = np.random.default_rng(0)
    x, weight, bias = (random.standard_normal(each).astype(dtype) for each in (shape, weight_shape, weight_shape[0]))
    g = Graph()
    feeds = {"x": x, "w": weight} if is_fed else {"x": x}
    g.input("x", dtype, ["batch", shape[1], *(f"length{axis}" for axis in range(x.ndim - 2))])
    model = g.model(g.Conv("x", g.like("w", weight) if is_fed else weight, bias, **attributes))
    session = runtime.InferenceSession(model.SerializeToString(), gpu, strict=True)
    (found,) = run_twice(session, feeds)
    wanted = convolved(x, weight, bias, **attributes)
    assert found.shape == wanted.shape
    assert relative_error(found, wanted) < TOLERANCES[dtype]
    assert bool(session.report()["routes"]) == (has_route and not is_fed)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.sweep(every=3)
def test_padding_that_follows_from_the_lengths(mode, gpu):
    random = np.random.default_rng(0)
    g = Graph()
    g.input("x", np.float32, [1, 5, "height", "width"])
    model = g.model(g.Conv("x", random.standard_normal((4, 5, 4, 2), np.float32), auto_pad=mode, strides=[2, 3]))
    session = runtime.InferenceSession(model.SerializeToString(), gpu, strict=True)
    for height, width in ((8, 9), (7, 7), (4, 2), (5, 8)):
        feeds = {"x": random.standard_normal((1, 5, height, width), np.float32)}
        np.testing.assert_allclose(session.run(None, feeds)[0], on_onnxruntime(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_padding_may_be_longer_than_its_axis(mode, gpu):
    g = Graph(opset=21)
    g.input("x", np.float32, ["rows", "columns"])
    session = runtime.InferenceSession(g.model(g.Pad("x", [7, 2, 0, 9], mode=mode)).SerializeToString(), gpu, True)
    for shape in ((9, 11), (3, 4), (1, 2)):
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.pad(x, [(7, 0), (2, 9)], mode))


def test_an_rms_norm_gives_its_inverse_deviation(gpu):
    x = np.random.default_rng(0).standard_normal((3, 5, 77), np.float32) + 2
    g = Graph()
    results = g.SimplifiedLayerNormalization(g.like("x", x, dynamic=2), np.ones(77, np.float32), outputs=2)
    _, found = runtime.InferenceSession(g.model(*results).SerializeToString(), gpu, True).run(None, {"x": x})
    np.testing.assert_allclose(found, (np.square(x, dtype=np.float64).mean(-1, keepdims=True) + 1e-5) ** -0.5, 1e-5)
