"""A decoder with experts in `Generator` and `Engine`, against float64."""

import numpy as np
import pytest
from onnx import numpy_helper

import runtime
from runtime.ops.accuracy import relative_error
from runtime.ops.moe import reference
from tests.cases.expert_cases import F16, ExpertsCase
from tests.runtime.generation.test_engine_in_16_bits import VOCABULARY, WIDTH, Decoder
from tests.support import TOLERANCES

DENSE = ExpertsCase(F16, experts=7, k=3, hidden=WIDTH, width=40, biases=True)
QUANTIZED = ExpertsCase(F16, experts=7, k=2, hidden=WIDTH, width=48, bits=8)


class DecoderWithExperts(Decoder):
    """A token's scores come from a table, so that no rounding changes its experts."""

    def __init__(self, case):
        super().__init__(64, None)
        random = np.random.default_rng(0)
        self.case = case
        self.scores = random.standard_normal((VOCABULARY, case.experts)).astype(F16)
        self.initializers, self.layers = case.layers(random)

    def add_layer(self, g, x):
        g.weights += [numpy_helper.from_array(array, name) for name, array in self.initializers.items()]
        scores = g.Reshape(g.Gather(self.scores, "ids"), [-1, self.case.experts])
        g.nodes.append(self.case.node(self.initializers, g.Reshape(x, [-1, WIDTH]), scores, "mixed"))
        return g.Add(x, g.Reshape("mixed", g.Shape(x)))

    def layer(self, x, tokens):
        geometry = self.case.geometry
        return x + reference.mix(geometry, x, reference.route(geometry, self.scores[tokens]), **self.layers)


@pytest.mark.parametrize("case", [DENSE, QUANTIZED], ids=["MoE", "QMoE"])
@pytest.mark.sweep(every=2)
def test_requests_of_different_lengths(case, gpu):
    decoder = DecoderWithExperts(case)
    random = np.random.default_rng(0)
    count = 40 if gpu == "cuda" else 3
    prompts = [random.integers(0, VOCABULARY, random.integers(2, 60)).tolist() for _ in range(count)]
    with runtime.Engine(decoder.model(), gpu, 100, max_requests=count, strict=True) as engine:
        replies = [engine.submit(prompt, 4 + 3 * index % 30, logprobs=20) for index, prompt in enumerate(prompts)]
        completions = [reply.result(timeout=300) for reply in replies]
    for prompt, completion in zip(prompts, completions, strict=True):
        wanted = decoder.logprobs(prompt[:-1], prompt[-1:] + completion.tokens[:-1])
        for found, row in zip(completion.logprobs, wanted, strict=True):
            assert relative_error(np.array([*found.top.values()]), row[[*found.top]]) < TOLERANCES[F16]


@pytest.mark.sweep()
def test_generator(gpu):
    decoder = DecoderWithExperts(DENSE)
    generator = runtime.Generator(decoder.model(), gpu, 100, strict=True)
    prompt = list(range(50))
    tokens = prompt + list(generator.generate(prompt, 5))
    logits = generator.driver.last_logits()[0].astype(np.float64)
    wanted = decoder.logprobs(tokens[:-2], tokens[-2:-1])[0]
    assert relative_error(logits - np.logaddexp.reduce(logits), wanted) < TOLERANCES[F16]


def test_all_requests_share_one_reading_of_the_experts(described):
    card = described(90)
    runtime.Engine(DecoderWithExperts(DENSE).model(), max_context=300, max_requests=40, strict=True).close()
    launches = [launch for plan in card.plans for launch in plan if launch.label.endswith((" up", " down"))]
    assert {launch.label for launch in launches if not launch.kernel.for_all_requests} == {
        "MoE (matvec) up",  # which serves a lone token
        "MoE (matvec) down",
    }
    assert "MoE (hopper_grouped) up" in {launch.label for launch in launches}
