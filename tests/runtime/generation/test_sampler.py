"""The device's sampler against the float64 one on the host, and both against the released way of drawing."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest

from runtime.backends.devices import open_device
from runtime.errors import FeedError
from runtime.generation.device_sampling import initial_contents, mask_contents
from runtime.generation.sampling import Draw, Sampling, draw, gumbel_noise
from runtime.ops.routing import Target
from runtime.plan.lower.sampler import RESULT_WORDS, request_buffers
from tests.released_sampler import choose
from tests.sampler_rig import SamplerRig, plan_sampler

F32, F16, BF16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
SMALL = (37, F32)  # less than a workgroup
MEDIUM = (4099, F16)  # three splits
LARGE = (50257, BF16)  # more splits than the 16 lanes that merge them
WIDE = (4099, F32)
SHAPES = pytest.mark.parametrize("shape", [SMALL, MEDIUM, WIDE, LARGE], ids=str)
LOGPROB_TOLERANCE = 2e-5  # of a float32 sum and logarithm
FILTERS = [
    Sampling(),
    Sampling(0.8),
    Sampling(1.0, top_k=1),
    Sampling(1.3, top_k=20),
    Sampling(1.0, top_p=0.35),
    Sampling(0.7, top_k=40, top_p=0.9),
    Sampling(2.0, top_k=3000, top_p=0.6),
]


@cache
def rig_of(backend, shape):
    return SamplerRig(open_device(backend), *shape)


def assert_same(actual, expected):
    assert actual.token == expected.token
    assert (actual.logprobs is None) == (expected.logprobs is None)
    if expected.logprobs is not None:
        assert actual.logprobs.token == expected.token
        assert actual.logprobs.logprob == pytest.approx(expected.logprobs.logprob, abs=LOGPROB_TOLERANCE)
        assert list(actual.logprobs.top) == list(expected.logprobs.top)
        assert actual.logprobs.top == pytest.approx(expected.logprobs.top, abs=LOGPROB_TOLERANCE)


def checked_token(rig, logits, sampling, *, seed=0, prompt=(), generated=(), allowed=None):
    request = {"seed": seed, "prompt": prompt, "generated": generated, "allowed": allowed}
    expected = draw(rig.rounded(logits), sampling, **request)
    assert_same(rig.draw(logits, sampling, **request), expected)
    assert rig.words("next_token")[0] == max(expected.token, 0)
    return expected.token


def random_sampling(random, vocabulary):
    def either(*values):
        return values[random.integers(len(values))]

    favoured, banned, other = random.choice(vocabulary, 3, replace=False)
    return Sampling(
        temperature=either(0, 0.6, 1.0, 3.0),
        top_k=either(0, 0, 2, 30, vocabulary // 2, vocabulary - 1),
        top_p=either(1.0, 0.95, 0.3),
        min_p=either(0, 0, 0.02, 0.6),
        repetition_penalty=either(1, 1, 1.7, 0.8),
        presence_penalty=either(0, 0, 0.9),
        frequency_penalty=either(0, 0, 0.4, -0.3),
        logit_bias=either({}, {favoured: 7.3, banned: -np.inf, other: -100}),
        logprobs=either(None, None, None, 0, 3, 20),
    )


@SHAPES
def test_any_mix_of_settings_gives_the_hosts_draw(gpu, shape):
    rig = rig_of(gpu, shape)
    random = np.random.default_rng(1)
    for seed in range(50):
        logits = random.normal(random.choice([-9, 0, 5]), random.choice([0.01, 1, 4]), rig.vocabulary)
        logits[random.random(rig.vocabulary) < random.choice([0, 0.4])] = -np.inf
        likely = np.argsort(-logits)[:12]
        allowed = random.random(rig.vocabulary) < 0.3 if seed % 3 == 0 else None
        history = {"prompt": random.choice(likely, 6), "generated": random.choice(likely, 9)}
        checked_token(rig, logits, random_sampling(random, rig.vocabulary), seed=seed, allowed=allowed, **history)


@SHAPES
def test_a_seed_gives_the_tokens_of_the_released_sampler(gpu, shape):
    rig = rig_of(gpu, shape)
    random = np.random.default_rng(2)
    for sampling in FILTERS:
        for seed in (0, 77, 2**31, 2**32 - 1):
            logits = rig.rounded(random.normal(0, 2, rig.vocabulary))
            prompt = [0] * random.integers(1, 5000)
            token = checked_token(rig, logits, sampling, seed=seed, prompt=prompt, generated=[1])
            assert token == choose(logits, sampling, seed, len(prompt) + 1)


def with_luckiest_token_at(rank, logits, seed):
    """Gives the token that has the most noise the logit of that rank. It then wins whenever it is kept."""
    lucky = int(gumbel_noise(seed, 0, len(logits)).argmax())
    other = np.argsort(-logits)[rank]
    logits[[lucky, other]] = logits[[other, lucky]]
    return lucky


@pytest.mark.parametrize("shape", [MEDIUM, WIDE, LARGE], ids=str)
@pytest.mark.parametrize(("mean", "spread"), [(0, 3), (-2, 0.2), (0, 1e-3), (0, 1e-4)])
def test_the_cut_is_exact(gpu, shape, mean, spread):
    """A token just inside each filter is drawn, and one just outside is not. The least spread fills a single bin."""
    rig = rig_of(gpu, shape)
    temperature = 100 * spread
    for seed, rank in enumerate([40, rig.vocabulary // 3, rig.vocabulary - 50]):
        logits = rig.rounded(np.random.default_rng(seed).normal(mean, spread, rig.vocabulary)).astype(np.float64)
        lucky = with_luckiest_token_at(rank, logits, seed)
        above = logits > logits[lucky]
        mass = np.exp((logits - logits.max()) / temperature)
        top_k = rank + 30
        within_top_k = mass[logits >= np.sort(logits)[-top_k]].sum()
        for margin in (0.4, -0.4):
            needed = mass[above].sum() + margin * mass[lucky]
            for sampling in (
                Sampling(temperature, top_k=above.sum() + (margin > 0)),
                Sampling(temperature, top_p=needed / mass.sum()),
                Sampling(temperature, top_k=top_k, top_p=needed / within_top_k),
                Sampling(temperature, min_p=mass[lucky] * (1 - 1e-5 * margin)),
            ):
                assert (checked_token(rig, logits, sampling, seed=seed) == lucky) == (margin > 0), sampling


def test_a_long_tail_of_unlikely_tokens_counts_towards_top_p(gpu):
    rig = rig_of(gpu, LARGE)
    logits = np.full(rig.vocabulary, -19.0)
    logits[:2] = (0, -0.125)
    seed = next(seed for seed in range(99) if np.diff(gumbel_noise(seed, 0, 2)) > 1)
    share_of_first = 1 / np.exp(logits).sum()
    assert checked_token(rig, logits, Sampling(1.0, top_p=share_of_first + 2e-6), seed=seed) == 1
    assert checked_token(rig, logits, Sampling(1.0, top_p=share_of_first - 2e-6), seed=seed) == 0


@SHAPES
def test_equal_logits_are_kept_together(gpu, shape):
    rig = rig_of(gpu, shape)
    zeros = np.where(np.arange(rig.vocabulary) % 2, 0.0, -0.0)
    for logits in (zeros, np.full(rig.vocabulary, -3.5)):
        for seed, sampling in enumerate(FILTERS):
            token = checked_token(rig, logits, replace(sampling, logprobs=2), seed=seed)
            assert token == (gumbel_noise(seed, 0, rig.vocabulary).argmax() if sampling.temperature else 0)


@pytest.mark.parametrize("shape", [SMALL, MEDIUM], ids=str)
def test_a_row_without_a_usable_logit_reports_no_token(gpu, shape):
    rig = rig_of(gpu, shape)
    last = np.arange(rig.vocabulary) == rig.vocabulary - 1
    logits = np.random.default_rng(3).normal(size=rig.vocabulary)
    for sampling in (Sampling(), Sampling(1.0), Sampling(1.0, 5, 0.9, presence_penalty=1, logprobs=4)):
        for spoiled in (np.nan, -np.nan, np.inf):
            assert checked_token(rig, np.where(last, spoiled, logits), sampling) == -1
            assert checked_token(rig, np.where(last, spoiled, logits), sampling, allowed=~last) == -1
        assert checked_token(rig, np.full(rig.vocabulary, -np.inf), sampling) == -1
        assert checked_token(rig, np.where(last, -np.inf, logits), sampling, allowed=last) == -1
        assert checked_token(rig, logits, sampling, allowed=np.zeros_like(last)) == -1
        if sampling.penalises:
            assert not rig.words("counts")[: rig.vocabulary].any()
        assert checked_token(rig, np.where(last, logits, -np.inf), sampling) == rig.vocabulary - 1


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1e-50, top_k=3),
        Sampling(1e-15, top_p=0.9),
        Sampling(1e300, top_k=9),
        Sampling(10**400, top_k=9, top_p=0.5),
        Sampling(np.float16(0.5), top_k=np.int8(4)),
        Sampling(1.0, top_k=10**30),
        Sampling(1.0, top_p=1e-60),
        Sampling(1.0, top_k=5, top_p=1e-60),
        Sampling(1.0, top_p=1 - 1e-12),
        Sampling(1.0, min_p=1),
        Sampling(1.0, min_p=1e-300),
        Sampling(1.0, top_k=4, repetition_penalty=3e38),
        Sampling(1.0, top_k=4, repetition_penalty=2e-38),
        Sampling(1.0, top_p=0.9, frequency_penalty=3e38, presence_penalty=3e38),
        Sampling(1.0, top_k=4, top_p=0.9, logit_bias={1: 3e38, 2: -3e38}),
    ],
    ids=lambda sampling: str(sampling)[9:150],
)
def test_extreme_settings_and_logits_give_a_token(gpu, sampling):
    rig = rig_of(gpu, WIDE)
    for seed in range(3):
        logits = np.random.default_rng(seed).normal(0, 3, rig.vocabulary)
        logits[::2] = np.finfo(np.float32).min
        history = {"prompt": [0, 1], "generated": [2, 2, logits.argmax()]}
        assert checked_token(rig, logits, sampling, seed=seed, **history) >= 0


def test_the_device_counts_its_own_tokens_and_follows_a_changing_mask(gpu):
    rig = rig_of(gpu, SMALL)
    random = np.random.default_rng(4)
    logits = rig.rounded(random.normal(0, 3, rig.vocabulary))
    sampling = Sampling(0.5, top_k=6, repetition_penalty=1.2, presence_penalty=0.3, frequency_penalty=0.6)
    prompt = [int(logits.argmax()), 5]
    generated = []
    rig.start(logits, sampling, seed=9, prompt=prompt, allowed=np.ones(rig.vocabulary, bool))
    for _ in range(60):
        allowed = random.random(rig.vocabulary) < 0.7
        rig.write(mask_contents(allowed))
        expected = draw(logits, sampling, seed=9, prompt=prompt, generated=generated, allowed=allowed)
        assert rig.step(sampling, len(prompt) + len(generated)) == expected
        generated.append(expected.token)
    resumed = initial_contents(sampling, seed=9, prompt=prompt, generated=generated, vocabulary=37, masked=True)
    np.testing.assert_array_equal(rig.words("counts")[: rig.vocabulary], resumed["counts"])


def test_a_step_writes_only_what_it_must(gpu):
    rig = rig_of(gpu, MEDIUM)
    logits = np.random.default_rng(5).normal(size=rig.vocabulary)

    def written_by_step(sampling, active):
        rig.start(logits, sampling, seed=1)
        before = {name: rig.words(name) for name in rig.spans}
        rig.run(0, active=active)
        return {name for name in rig.spans if not np.array_equal(rig.words(name), before[name])}

    everything = Sampling(1.0, 40, 0.9, presence_penalty=1, logit_bias={3: 1}, logprobs=5)
    assert written_by_step(everything, active=0) == set()
    assert written_by_step(everything, active=1) == {"scratch", "next_token", "result", "counts"}
    assert written_by_step(Sampling(), active=1) == {"scratch", "next_token", "result"}


def filtered_softmax(logits, sampling):
    """For logits without ties."""
    order = np.argsort(-logits)
    weights = np.exp(logits[order].astype(np.float64) / sampling.temperature)
    weights[sampling.top_k or len(weights) :] = 0
    weights[(weights.cumsum() - weights) / weights.sum() >= sampling.top_p] = 0
    weights[weights < sampling.min_p * weights[0]] = 0
    return (weights / weights.sum())[np.argsort(order)]


@pytest.mark.parametrize(
    "sampling", [Sampling(2.0), Sampling(0.8, top_k=12, top_p=0.85), Sampling(1.0, top_p=0.97, min_p=0.1)]
)
def test_draws_follow_the_filtered_softmax(gpu, sampling):
    rig = rig_of(gpu, SMALL)
    logits = rig.rounded(np.random.default_rng(6).normal(size=rig.vocabulary))
    rig.start(logits, sampling, seed=123)
    tokens = [rig.step(sampling, position).token for position in range(1000)]
    observed = np.bincount(tokens, minlength=rig.vocabulary)
    expected = len(tokens) * filtered_softmax(logits, sampling)
    kept = expected > 0
    assert expected[kept].min() > 5
    assert not observed[~kept].any()
    chi_square = ((observed - expected)[kept] ** 2 / expected[kept]).sum()
    # Wilson and Hilferty's approximation of the 99.9th percentile.
    freedom = kept.sum() - 1
    variance = 2 / (9 * freedom)
    assert chi_square < freedom * (1 - variance + 3.09 * variance**0.5) ** 3


def test_presence_and_frequency_count_generated_tokens_only():
    logits = np.array([3.0, 2.9, 2.0, 0.0])
    history = {"seed": 0, "prompt": [0, 0, 0], "generated": [1, 1]}
    assert draw(logits, Sampling(presence_penalty=5, frequency_penalty=5), **history) == Draw(0, None)
    assert draw(logits, Sampling(presence_penalty=-0.06), **history).token == 0
    assert draw(logits, Sampling(frequency_penalty=-0.06), **history).token == 1
    assert draw(logits, Sampling(repetition_penalty=2), **history).token == 2


def test_log_probabilities_are_those_of_the_raw_logits():
    logits = np.append(np.log([0.2, 0.5, 0.3]) + 7, -np.inf)
    sampling = Sampling(0.1, top_k=1, logit_bias={0: 50}, logprobs=20)
    token, logprobs = draw(logits, sampling, seed=0, prompt=[1], generated=[])
    assert token == logprobs.token == 0
    assert logprobs.logprob == pytest.approx(np.log(0.2))
    assert list(logprobs.top) == [1, 2, 0]
    assert list(logprobs.top.values()) == pytest.approx(np.log([0.5, 0.3, 0.2]))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("min_p", [-0.1, 1.1, np.nan, True, "0.1", None]),
        ("repetition_penalty", [0, -1, 1e-50, 1e39, 10**400, np.nan, np.inf, True]),
        ("presence_penalty", [np.nan, np.inf, -1e39, False, [1]]),
        ("frequency_penalty", [np.nan, -np.inf, 1e39, True, "1"]),
        ("logit_bias", [[1], None, {-1: 0}, {"1": 0}, {True: 0}, {1.0: 0}]),
        ("logit_bias", [{1: np.nan}, {1: np.inf}, {1: 1e39}, {1: True}, {1: "2"}]),
        ("logprobs", [-1, 21, 1.0, True, "3"]),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(FeedError, match=name):
            Sampling(**{name: value})


def test_a_bias_is_copied_and_must_fit_the_vocabulary():
    biases = {np.int64(9): 1}
    sampling = Sampling(logit_bias=biases)
    biases[3] = 2
    assert sampling.logit_bias == {9: 1.0}
    with pytest.raises(TypeError):
        sampling.logit_bias[3] = 2
    assert {sampling} == {pickle.loads(pickle.dumps(sampling))}
    sampling.check_vocabulary(10)
    with pytest.raises(FeedError, match="token 9"):
        sampling.check_vocabulary(9)


@pytest.mark.parametrize("vocabulary", [1, 37, 128256, 1_000_003])
def test_the_plan_fits_the_baseline_of_webgpu(vocabulary):
    plan = plan_sampler(Target("webgpu", bindings=8, loop_iterations=65535), vocabulary, F32)
    assert len(plan.launches) == 4
    assert all(launch.threads <= 256 for launch in plan.launches)
    assert all(count % 4 == 0 for _, count in request_buffers(vocabulary).values())
    assert RESULT_WORDS % 4 == 0


@pytest.mark.parametrize(("architecture", "dtype"), [(75, F16), (90, F32)])
def test_the_kernels_compile_for_cuda(architecture, dtype, described, nvrtc):
    card = described(architecture)
    SamplerRig(card, 128256, dtype)
    assert len(card.compile()) == 4
