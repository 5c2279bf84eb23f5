"""The bias, the repetition penalty and the filters against transformers' logits processors."""

import numpy as np
import pytest

from runtime.backends.devices import open_device
from runtime.generation.sampling import Sampling, adjusted_scores, gumbel_noise, kept_tokens
from tests.sampler_rig import SamplerRig

torch = pytest.importorskip("torch")
processors = pytest.importorskip("transformers.generation.logits_process")

VOCABULARY = 4099
CASES = [
    Sampling(1.0, repetition_penalty=1.8),
    Sampling(0.7, top_k=40, top_p=0.9, repetition_penalty=1.3),
    Sampling(1.4, top_p=0.8, repetition_penalty=0.7),
    Sampling(2.0, top_k=900, min_p=0.05),
    Sampling(1.2, top_k=300, top_p=0.95, min_p=0.01, repetition_penalty=1.5, logit_bias={7: 9.0, 11: -4.0}),
]


def request(seed):
    """Logits, a prompt and generated tokens. The likeliest logits are positive for some seeds, negative for others."""
    random = np.random.default_rng(seed)
    logits = random.normal(-10 * (seed % 2), 2.5, VOCABULARY).astype(np.float32)
    likely = np.argsort(-logits)[:30]
    return logits, [7, *random.choice(likely, 10)], [11, *random.choice(likely, 10)]


def by_transformers(logits, sampling, tokens):
    """The scores over the temperature, with -inf for a token that is dropped."""
    steps = processors.LogitsProcessorList()
    if sampling.logit_bias:
        steps.append(processors.SequenceBiasLogitsProcessor({(t,): bias for t, bias in sampling.logit_bias.items()}))
    steps.append(processors.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
    steps.append(processors.TemperatureLogitsWarper(sampling.temperature))
    if sampling.top_k:
        steps.append(processors.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        steps.append(processors.TopPLogitsWarper(sampling.top_p))
    steps.append(processors.MinPLogitsWarper(sampling.min_p))
    return steps(torch.tensor([tokens]), torch.tensor(logits[None], dtype=torch.float64))[0].numpy()


@pytest.mark.parametrize("sampling", CASES)
def test_the_host_keeps_the_same_tokens_with_the_same_scores(sampling):
    for seed in range(10):
        logits, prompt, generated = request(seed)
        expected = by_transformers(logits, sampling, prompt + generated)
        scores = adjusted_scores(logits, sampling, prompt=prompt, generated=generated)
        kept = kept_tokens(scores, sampling)
        np.testing.assert_array_equal(kept, np.flatnonzero(expected > -np.inf))
        np.testing.assert_allclose(scores[kept] / sampling.temperature, expected[kept], rtol=1e-12)


def test_the_device_draws_from_the_same_scores(gpu):
    rig = SamplerRig(open_device(gpu), VOCABULARY)
    for sampling in CASES:
        for seed in range(10):
            logits, prompt, generated = request(seed)
            tokens = prompt + generated
            noisy = by_transformers(logits, sampling, tokens) + gumbel_noise(seed, len(tokens), VOCABULARY)
            assert rig.draw(logits, sampling, seed=seed, prompt=prompt, generated=generated).token == noisy.argmax()
