"""The kernels that verify drafts, and the state that they leave, against float64."""

import numpy as np
import pytest

import runtime
from runtime.ops.accuracy import relative_error
from runtime.ops.gdn.reference import recur
from tests import support
from tests.conftest import need
from tests.runtime.generation.drafters import full_width  # noqa: F401
from tests.runtime.generation.test_engine_in_16_bits import VOCABULARY, WIDTH, Decoder, LatentDecoder, QuantizedDecoder

pytestmark = pytest.mark.usefixtures("full_width")
FAVOURED = (5, 77)  # the tokens that a bias leaves, so that half of all drafts are right


class RecurrentDecoder(Decoder):
    """A delta rule in place of the attention. With `norms`, those of its heads are nodes around it."""

    def __init__(self, sizes, rule="gated_delta", *, per_key=False, norms=False):
        super().__init__(8, None)
        self.sizes, self.rule, self.norms = sizes, rule, norms
        key_heads, heads, key_size, value_size = sizes
        self.shapes = {"query": (key_heads, key_size), "key": (key_heads, key_size), "value": (heads, value_size)}
        self.shapes |= {"decay": (heads, key_size) if per_key else (heads,), "beta": (heads,)}
        random = np.random.default_rng(key_size)
        shapes = {name: (WIDTH, np.prod(shape)) for name, shape in self.shapes.items()} | {
            "out": (heads * value_size, WIDTH)
        }
        self.weights |= {n: random.normal(0, shape[0] ** -0.5, shape).astype(np.float16) for n, shape in shapes.items()}

    def add_attention(self, g, x, last, total):
        _, heads, key_size, value_size = self.sizes
        q, k, v, decay, beta = (g.Reshape(g.MatMul(x, self.weights[n]), [0, 0, *s]) for n, s in self.shapes.items())
        if self.norms:
            q, k = (g.SimplifiedLayerNormalization(each, np.full(key_size, 0.0625, np.float16)) for each in (q, k))
        decay = g.Mul(g.Sigmoid(g.Cast(decay, to=1)), -0.2) if "gated" in self.rule else None
        beta = g.Sigmoid(g.Cast(beta, to=1)) if "delta" in self.rule else None
        state = g.input("state", np.float32, ["batch", heads, value_size, key_size])
        attributes = {
            "domain": "com.microsoft",
            "update_rule": self.rule,
            "qk_l2_norm": int(not self.norms),
            "scale": 1.0,
        }
        mixed, present = g.GatedDeltaNet(q, k, v, None, decay, beta, state, outputs=2, **attributes)
        if self.norms:
            mixed = g.SimplifiedLayerNormalization(mixed, np.ones(value_size, np.float16))
        return g.Reshape(mixed, [0, 0, -1]), present

    def attention(self, w, earlier, x):
        rows = np.concatenate([earlier, x])
        q, k, v, decay, beta = ((rows @ w[name]).reshape(len(rows), *shape) for name, shape in self.shapes.items())
        length = 0.0625 * self.sizes[2] ** 0.5 if self.norms else 1
        q, k = (length * each / np.linalg.norm(each, axis=-1, keepdims=True) for each in (q, k))
        gates = {"decay": -0.2 / (1 + np.exp(-decay)) if "gated" in self.rule else None}
        gates["beta"] = 1 / (1 + np.exp(-beta)) if "delta" in self.rule else None
        state = np.zeros((*v.shape[1:], q.shape[-1]))
        mixed = recur(query=q, key=k, value=v, **gates, state=state, scale=1.0).outputs[len(earlier) :]
        if self.norms:
            mixed /= np.sqrt((mixed**2).mean(-1, keepdims=True) + 1e-5)
        return mixed.reshape(len(x), -1)


DECODERS = {
    "64": lambda: Decoder(64, None),
    "128-window": lambda: Decoder(128, 70),
    "256": lambda: Decoder(256, None),
    "40-window": lambda: Decoder(40, 5),
    "latent": lambda: LatentDecoder(512, None),
    "sparse-latent": lambda: LatentDecoder(128, 99),
    "int4": lambda: QuantizedDecoder(4),
    "delta-128": lambda: RecurrentDecoder((2, 4, 128, 128), norms=True),
    "delta-per-key": lambda: RecurrentDecoder((1, 3, 36, 70), per_key=True),
    "delta-ungated": lambda: RecurrentDecoder((2, 2, 64, 200), "delta"),
    "delta-odd-keys": lambda: RecurrentDecoder((1, 2, 10, 8), "gated"),
}


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("backend_name", ["cuda"])
def test_many_requests(name, backend_name):
    check(DECODERS[name](), need(backend_name), [30, 120, 250, 1100, *range(2, 14)], 40)


@pytest.mark.sweep()
def test_a_few_requests(webgpu):
    check(DECODERS["delta-per-key"](), "webgpu", [2, 60], 16)


def check(decoder, backend, lengths, count):
    random = np.random.default_rng(0)
    prompts = [random.integers(0, VOCABULARY, length).tolist() for length in lengths]

    def draft(_tokens, most):
        return random.choice(FAVOURED, random.integers(0, most + 1), p=[0.85, 0.15])

    settings = {
        "temperature": 20.0,
        "logit_bias": dict(zip(FAVOURED, (1035, 1000), strict=True)),
        "logprobs": 20,
        "seed": 0,
    }
    with runtime.Engine(decoder.model(), backend, 1200, draft=draft, max_requests=len(prompts), strict=True) as engine:
        replies = [engine.submit(prompt, count + 3 * index, **settings) for index, prompt in enumerate(prompts)]
        completions = [reply.result(timeout=300) for reply in replies]
        report = engine.report()
    assert count // 4 < report["accepted"] < report["drafted"] and report["fallback"] is None
    for prompt, completion in zip(prompts, completions, strict=True):
        wanted = decoder.logprobs(prompt[:-1], prompt[-1:] + completion.tokens[:-1])
        for found, row in zip(completion.logprobs, wanted, strict=True):
            assert relative_error(np.array([*found.top.values()]), row[[*found.top]]) < support.TOLERANCES[np.float16]


@pytest.mark.parametrize("name", ["64", "delta-128"])
def test_verifying_takes_the_launches_of_decoding_and_those_that_accept_and_commit(name, described):
    described(90)
    generator = runtime.Generator(DECODERS[name]().model(), max_context=300, draft="ngram")
    list(generator.generate([1], 1))
    blueprint = generator.driver.model.blueprint
    (decode,), (verify,) = blueprint.decode[0].plans, blueprint.verify[0].plans
    assert len(verify.launches) == len(decode.launches) + (2 if "delta" in name else 1)
    assert any("_verify" in launch.label + launch.kernel.options.template for launch in verify.launches)
