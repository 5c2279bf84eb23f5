"""`Engine` gives each request the tokens that it gives alone, however requests share steps, pages and prefixes."""

import gc
import time
from functools import cache

import numpy as np
import pytest

import runtime
from compiler.estimate import estimate
from runtime.generation.engine.layout import PAGE_TOKENS
from runtime.generation.engine.limits import CHUNKS
from tests.allocator import Allocator
from tests.runtime.generation import test_independence as small
from tests.support import LLAMA

CONTEXT = 80
HYBRID = "gdn-qwen35-scan"
WINDOWED = "gemma2-dynamo-eager-op18"
NEAR_TIE = 1e-4


@pytest.fixture(autouse=True)
def small_pages_and_chunks(monkeypatch):
    """So that short requests have several of each, on every backend."""
    monkeypatch.setitem(PAGE_TOKENS, "cuda", 16)
    for backend in CHUNKS:
        monkeypatch.setitem(CHUNKS, backend, 32)


def engine_for(model, backend, **settings):
    return runtime.Engine(model, backend, **{"max_context": CONTEXT, "max_requests": 8} | settings)


def random_requests(count, vocabulary=128, context=CONTEXT):
    """Half of the prompts start alike, and a third of the requests sample."""
    random = np.random.default_rng(0)
    shared = random.integers(0, vocabulary, context).tolist()
    requests = []
    for index in range(count):
        length = int(random.integers(1, context * 0.55))
        common = int(random.integers(0, length + 1)) if index % 2 else 0
        prompt = shared[:common] + random.integers(0, vocabulary, length - common).tolist()
        settings = {"temperature": 0.9, "top_k": 20, "top_p": 0.95, "seed": index} if index % 3 == 0 else {}
        new_tokens = int(random.integers(context * 0.2, context * 0.45))
        requests.append({"prompt": prompt, "max_new_tokens": new_tokens, "end_tokens": (), **settings})
    return requests


@cache
def alone(path, count):
    generator = runtime.Generator(path, "cpu", CONTEXT)
    return [list(generator.generate(**request)) for request in random_requests(count)]


def assert_same_until_a_near_tie(completion, wanted):
    assert len(completion.tokens) == len(wanted)
    for logprobs, token in zip(completion.logprobs, wanted, strict=True):
        if logprobs.token != token:
            assert logprobs.logprob - logprobs.top.get(token, -np.inf) == pytest.approx(0, abs=NEAR_TIE)
            return


def arrive_at_random(engine, requests):
    random = np.random.default_rng(1)
    replies = []
    for request in requests:
        time.sleep(random.uniform(0, 0.002))
        replies.append(engine.submit(**request, logprobs=2))
    return [reply.result(timeout=300) for reply in replies]


@pytest.mark.parametrize(
    "name", [LLAMA, WINDOWED, HYBRID, "dsa-qwen4-mask", "qwen2-genai-fp32", "trap-prefixlm-dynamo-sdpa-op18"]
)
@pytest.mark.sweep(only=HYBRID)
def test_requests_give_what_they_give_alone(name, backend, exports):
    path = exports(name)[1]
    count = 12 if backend == "cpu" else 32
    requests = random_requests(count)
    wanted = alone(path, count)
    with engine_for(path, backend, cache_tokens=144) as engine:
        for completion, tokens in zip(arrive_at_random(engine, requests), wanted, strict=True):
            assert_same_until_a_near_tie(completion, tokens)
        report = engine.report()
    assert report["preemptions"] > 0
    assert (report["cache_tokens"], report["cache_tokens_held"], report["fallback"]) == (144, 0, None)
    if backend == "cpu":
        return
    with engine_for(path, backend) as engine:
        replies = [engine.submit(**request, logprobs=2) for request in requests]  # a fast card outruns any pause
        for reply, tokens in zip(replies, wanted, strict=True):
            assert_same_until_a_near_tie(reply.result(timeout=300), tokens)
        report = engine.report()
    assert (report["preemptions"], report["replay"], report["not_batched"]) == (0, True, None)
    assert report["steps"] < sum(map(len, wanted)) / 4


@pytest.mark.parametrize("name", [LLAMA, WINDOWED, HYBRID])
@pytest.mark.sweep(only=HYBRID)
def test_a_second_turn_computes_only_what_is_new(name, backend, exports):
    path = exports(name)[1]
    prompt = list(range(3, 24))
    with engine_for(path, backend) as engine:
        first = engine.submit(prompt, 30).result()
        history = prompt + first.tokens
        second = engine.submit([*history, 7, 8], 10).result()
        again = engine.submit(prompt, 30).result()
        page = engine.report()["page_tokens"]
    assert first.cached_tokens == 0
    assert len(history) - page <= second.cached_tokens <= len(history)
    assert second.tokens == list(runtime.Generator(path, "cpu", CONTEXT).generate([*history, 7, 8], 10))
    assert (again.cached_tokens, again.tokens) == (page, first.tokens)


@pytest.mark.parametrize(
    "settings",
    [
        {"stretch": small.longrope},
        {"stretch": small.dynamic_ntk},
        {"edit": small.EDITS["token mean"][0]},
        {"edit": small.plus(lambda g, x: g.ReduceMean(x, [0]))},
    ],
    ids=["switch", "new table at every length", "mean of the prompt", "mean of the batch"],
)
@pytest.mark.sweep(only="switch")
def test_a_model_that_mixes_its_tokens_or_its_batch(settings, backend):
    model = small.decoder(**settings)
    requests = random_requests(10, small.VOCABULARY, 48)
    generator = runtime.Generator(model, "cpu", 48)
    with engine_for(model, backend, max_context=48, cache_tokens=80) as engine:
        for request, completion in zip(requests * 2, arrive_at_random(engine, requests * 2), strict=True):
            assert_same_until_a_near_tie(completion, list(generator.generate(**request)))
        assert engine.report()["not_chunked"] == generator.report()["not_chunked"]


@pytest.mark.parametrize(
    "name", ["granite-dynamo-sdpa-op18-nocache", "gdn-kimi-decode-step", "llama-dynamo-sdpa-op18-static"]
)
def test_a_model_with_no_cache_or_one_token_a_call_or_a_static_cache(name, exports):
    path = exports(name)[1]
    requests = random_requests(4, context=32) * 2
    generator = runtime.Generator(path, "cpu", 32)
    with engine_for(path, "cpu", cache_tokens=48) as engine:
        for request, completion in zip(requests, arrive_at_random(engine, requests), strict=True):
            assert_same_until_a_near_tie(completion, list(generator.generate(**request)))


def test_a_model_with_no_cache_takes_a_prompt_in_one_call_and_reports_none_as_cached(exports):
    with engine_for(exports("granite-dynamo-sdpa-op18-nocache")[1], "cpu") as engine:
        assert [engine.submit(range(70), 1).result().cached_tokens for _ in range(2)] == [0, 0]
        assert engine.report()["steps"] == 2


@pytest.mark.sweep
def test_a_model_that_cannot_stay_on_the_device_runs_apart_and_says_why(gpu, exports):
    path = exports("granite-dynamo-sdpa-op18-nocache")[1]
    with engine_for(path, gpu) as engine:
        replies = [engine.submit([5, 6, token], 3) for token in range(2)]
        tokens = [reply.result().tokens for reply in replies]
        report = engine.report()
    assert tokens == runtime.Generator(path, "cpu").generate_batch([[5, 6, 0], [5, 6, 1]], 3)
    assert (report["replay"], report["fallback"], report["steps"]) == (False, "the model has no cache", 6)
    assert "through the host" in report["not_batched"]


@pytest.mark.sweep
def test_a_windowed_model_runs_in_a_cache_that_is_shorter_than_its_request(gpu, exports):
    path = exports("mistral-dynamo-sdpa-op18")[1]
    prompt = list(range(3, 43))
    with engine_for(path, gpu, cache_tokens=32) as engine:
        assert engine.submit(prompt, 40).result().tokens == list(runtime.Generator(path, "cpu").generate(prompt, 40))


def test_the_estimate_is_what_is_allocated_and_nothing_is_compiled_later(gpu, exports, monkeypatch):
    path = exports(HYBRID)[1]
    flags = {"device": None, "batch": 1, "budget": None, "routes": {}}
    total = estimate(path, backend=gpu, context=CONTEXT, cache_tokens=500, requests=8, **flags).counts["total"]
    allocator = Allocator(gpu, monkeypatch)
    with engine_for(path, gpu, cache_tokens=500) as engine:
        counts = allocator.allocations, allocator.compilations
        assert [each.finish_reason for each in arrive_at_random(engine, random_requests(12))] == ["length"] * 12
        assert (allocator.allocations, allocator.compilations) == counts
        assert allocator.peak <= total <= 1.05 * allocator.peak
        assert engine.report()["device_bytes"] <= allocator.live <= engine.report()["memory"]["total"] == total
    gc.collect()
    assert allocator.live == 0


def test_each_request_has_its_own_settings(backend, exports):
    """One is preempted, and its penalties must still count all of its tokens."""
    path = exports(HYBRID)[1]
    prompt = [5, 17, 99, 3]
    even = np.arange(128) % 2 == 0
    settings = [
        {"repetition_penalty": 1e6, "logit_bias": dict.fromkeys(range(128), 50.0)},
        {"frequency_penalty": 100.0},
        {"presence_penalty": 100.0, "temperature": 1.0, "seed": 1},
        {"logit_bias": {77: 100.0}},
        {"allowed_tokens": lambda tokens: even ^ (len(tokens) % 2 == 1)},
        {"temperature": 5.0, "min_p": 1.0},
        {},
    ]
    with engine_for(path, backend, cache_tokens=144) as engine:
        replies = [engine.submit(prompt, 40, **each) for each in settings]
        repeated, frequent, present, biased, masked, likeliest, greedy = (each.result().tokens for each in replies)
        assert engine.report()["preemptions"]
    assert len({*prompt, *repeated}) == 44
    assert len(set(frequent)) == len(set(present)) == 40 > len(set(greedy)) - 1
    assert biased == [77] * 40
    assert [token % 2 for token in masked] == [0, 1] * 20
    assert likeliest == greedy
