"""Drafts change how many passes a reply takes, and nothing else."""

import json
import re
import shutil
import sys
from array import array
from collections import Counter
from itertools import product

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.generation.engine.drafters import ngram
from runtime.generation.sampling import Sampling, adjusted_scores, kept_tokens
from runtime.graph.interface import Interface, step_feeds
from runtime.graph.loading import load
from tests import support
from tests.runtime.generation import test_committed_length as own_cache
from tests.runtime.generation import test_engine
from tests.runtime.generation import test_independence as small
from tests.runtime.generation.drafters import KINDS, Oracle, full_width  # noqa: F401
from tests.runtime.generation.test_chat import QUESTION, SCHEMA, save_files
from tests.runtime.generation.test_engine import CONTEXT, HYBRID, WINDOWED, random_requests, small_pages_and_chunks  # noqa: F401
from tests.runtime.generation.text_support import byte_level
from tests.support import LLAMA

pytestmark = pytest.mark.usefixtures("full_width")
SPARSE = ["dsa-deepseek-v32-mask", "dsa-qwen4-hybrid-gather", "dsa-deepseek-v4-csa"]
KINDS_OF_STATE = [LLAMA, WINDOWED, HYBRID, SPARSE[0]]
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
PROMPT = [3, 9, 27, 4, 5]


def backends(cases, on_webgpu):
    """Parameters for `case` and `backend`. A software adapter compiles slowly, so it gets only some cases."""
    pairs = [*product(cases, ["cpu", "cuda"]), *product(on_webgpu, ["webgpu"])]
    return pytest.mark.parametrize(("case", "backend"), pairs, indirect=["backend"], ids=str)


@backends(
    [*KINDS_OF_STATE, *SPARSE[1:], "gdn-qwen35-genai", "llama-dynamo-sdpa-op18-static", "gptoss-dynamo-eager-op18"],
    KINDS_OF_STATE,
)
@pytest.mark.sweep(only=LLAMA)
def test_tokens_are_those_without_a_drafter(case, backend, exports):
    path = exports(case)[1]
    context = 32 if "static" in case else 48
    count = context - len(PROMPT)
    oracle = Oracle(64)
    plain = runtime.Generator(path, backend, context)
    drafting = runtime.Generator(path, backend, context, draft=oracle)
    for settings in ({}, {"temperature": 1.5, "top_k": 30, "top_p": 0.95, "seed": 1, **PENALTIES}):
        wanted = list(plain.generate(PROMPT, count, end_tokens=(), **settings))
        oracle.texts = [PROMPT + wanted]
        for oracle.kind in KINDS:
            before = drafting.report()
            assert list(drafting.generate(PROMPT, count, end_tokens=(), **settings)) == wanted
            drafted, accepted = (drafting.report()[key] - before[key] for key in ("drafted", "accepted"))
            assert drafted > count // 2
            assert accepted == {"right": drafted, "wrong": 0}.get(oracle.kind, accepted)
    assert (drafting.report()["not_drafted"], drafting.report()["fallback"]) == (None, None)


@backends(list(product([LLAMA, WINDOWED, HYBRID, "dsa-qwen4-mask"], ["oracle", "itself"])), [(HYBRID, "oracle")])
@pytest.mark.sweep()
def test_requests_that_share_steps_pages_and_prefixes(case, backend, exports):
    """The second round finds what the first has left in the prefix cache, which must hold no drafted token."""
    name, drafter = case
    path = exports(name)[1]
    requests = random_requests(8)
    wanted = test_engine.alone(path, 8)
    texts = [request["prompt"] + reply for request, reply in zip(requests, wanted, strict=True)]
    draft = Oracle(128, texts) if drafter == "oracle" else path
    with runtime.Engine(path, backend, CONTEXT, 160, draft=draft, max_requests=4) as engine:
        replies = [engine.submit(**request) for request in requests]
        assert [reply.result(timeout=300).tokens for reply in replies] == wanted
        greedy = [index for index, request in enumerate(requests) if "seed" not in request]
        turns = [engine.submit(texts[index][:-3], 3, end_tokens=()).result() for index in reversed(greedy)]
        assert [turn.tokens for turn in turns] == [texts[index][-3:] for index in reversed(greedy)]
        report = engine.report()
    assert any(turn.cached_tokens for turn in turns)
    assert report["cache_tokens_held"] == 0 and report["steps"] < 0.7 * sum(map(len, wanted))
    if drafter == "itself":  # so its own state is taken back rightly, and it samples with the same noise
        assert report["accepted"] == report["drafted"] > 0


@backends([LLAMA, HYBRID], [])
def test_a_draft_model_goes_on_rightly_after_a_refusal(case, backend, exports, tmp_path):
    """Each of its drafts is what it would generate from the tokens so far."""
    original, path = exports(case)
    compiler.optimize(compiler.quantize(original, calibration="none").model).save(tmp_path / "draft.onnx")
    settings = {"temperature": 0.1, "seed": 2, "end_tokens": ()}
    generator = runtime.Generator(path, backend, 64, draft=tmp_path / "draft.onnx")
    drafter = generator.driver.speculation.drafter
    propose = drafter.propose
    rounds = []

    def noting(counts):
        ((job, drafts),) = (proposals := propose(counts)).items()
        rounds.append((job.tokens.tolist(), list(drafts)))
        return proposals

    drafter.propose = noting
    assert list(generator.generate(PROMPT, 50, **settings)) == list(
        runtime.Generator(path, "cpu").generate(PROMPT, 50, **settings)
    )
    assert 0 < generator.report()["accepted"] < generator.report()["drafted"]
    alone = runtime.Generator(tmp_path / "draft.onnx", "cpu", 64)
    assert all(drafts == list(alone.generate(tokens, len(drafts), **settings)) for tokens, drafts in rounds)


@backends(["for each", "from the mask"], ["for each"])
@pytest.mark.sweep()
def test_sparse_attention_is_taken_back_by_its_committed_length(case, backend):
    wanted = [own_cache.greedy(prompt, 12) for prompt in own_cache.PROMPTS]
    oracle = Oracle(own_cache.VOCABULARY, map(list.__add__, own_cache.PROMPTS, wanted))
    with runtime.Engine(own_cache.decoder(case), backend, own_cache.CAPACITY, draft=oracle, max_requests=4) as engine:
        replies = [engine.submit(prompt, 12) for prompt in own_cache.PROMPTS]
        assert [reply.result().tokens for reply in replies] == wanted
        assert 0 < engine.report()["accepted"] < engine.report()["drafted"]


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_no_draft_crosses_the_switch_of_a_rotary_table(backend):
    model = small.decoder(stretch=small.longrope)
    wanted = list(runtime.Generator(model, "cpu", 48).generate(PROMPT, 40, 2.0, seed=0))
    generator = runtime.Generator(model, backend, 48, draft=Oracle(small.VOCABULARY, [PROMPT + wanted], "right"))
    assert list(generator.generate(PROMPT, 40, 2.0, seed=0)) == wanted
    assert generator.report()["accepted"] > 25


def test_a_batch_of_a_generator(exports):
    path = exports(LLAMA)[1]
    prompts = [PROMPT, [1, 2], [7] * 9]
    wanted = runtime.Generator(path, "cpu", 64).generate_batch(prompts, 30, end_tokens=[5])
    for draft in ("ngram", path):
        assert runtime.Generator(path, "cpu", 64, draft=draft).generate_batch(prompts, 30, end_tokens=[5]) == wanted


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_sampled_tokens_have_the_models_distribution(backend):
    """The second and third token of 1500 replies, against their exact probabilities. The draft is likely, and fixed."""
    model = small.decoder()
    settings = {"temperature": 4.0, "top_k": 4, "frequency_penalty": 2.0}
    session = runtime.InferenceSession(model, "cpu")

    def chances(generated):
        ids = np.array([PROMPT + generated])
        feeds = step_feeds(load(model), Interface.read(model), ids, np.ones(ids.shape, bool), {})
        scores = adjusted_scores(
            session.run(None, feeds)[0][0, -1], Sampling(**settings), prompt=PROMPT, generated=generated
        )
        kept = kept_tokens(scores, Sampling(**settings))
        weights = np.exp(scores[kept] / settings["temperature"])
        return dict(zip(kept.tolist(), weights / weights.sum(), strict=True))

    exact = {(): 1.0}
    for _ in range(3):
        exact = {(*text, token): p * q for text, p in exact.items() for token, q in chances(list(text)).items()}

    def likeliest(tokens, count):
        start = tuple(tokens[len(PROMPT) :])
        return max((text for text in exact if text[: len(start)] == start), key=exact.get, default=())[len(start) :]

    count = 1500
    with runtime.Engine(model, backend, 16, draft=likeliest, max_requests=8) as engine:
        replies = [engine.submit(PROMPT, 4, seed=seed, **settings) for seed in range(count)]
        found = Counter(tuple(reply.result().tokens[:3]) for reply in replies)
        assert 0.1 * count < engine.report()["accepted"] < engine.report()["drafted"] - 0.1 * count
    assert set(found) <= set(exact)
    chi_square = sum((found[text] - count * p) ** 2 / (count * p) for text, p in exact.items())
    assert len(exact) == 64 and chi_square < 103.4  # which one in a thousand right samplers exceeds


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafting")
    compiler.optimize(support.export(LLAMA)).save(folder / "model.opt.onnx")
    save_files(folder)
    return folder


@pytest.mark.sweep()
def test_a_schema_stop_strings_end_tokens_and_logprobs(folder, backend):
    options = {"max_new_tokens": 40, "temperature": 1.0, "logprobs": 3, "seed": 1, **PENALTIES}
    with runtime.Engine(folder, backend, 128, max_requests=4) as engine:
        prompt = engine.tokenize(QUESTION)
        options["logit_bias"] = {engine.tokenize("<think>")[0]: -np.inf}
        free = engine.submit(prompt, end_tokens=(), **options).result()
        cases = [
            {"json_schema": SCHEMA},
            {"json_schema": {"const": [1, 2, 3]}, "end_tokens": ()},
            {"stop": free.text[11:13], "end_tokens": ()},
            {"end_tokens": [free.tokens[12]]},
            {"allowed_tokens": lambda generated: np.arange(128) % 3 == len(generated) % 3},
        ]
        wanted = [engine.submit(prompt, **options, **case).result() for case in cases]
    json.loads(wanted[0].text)
    oracle = Oracle(128)
    with runtime.Engine(folder, backend, 128, draft=oracle, max_requests=4) as engine:
        for case, plain in zip(cases, wanted, strict=True):
            oracle.texts = [prompt + plain.tokens + free.tokens[len(plain.tokens) :]]
            for oracle.kind in KINDS:
                before = engine.report()["accepted"]
                done = engine.submit(prompt, **options, **case).result()
                assert (done.tokens, done.text, done.finish_reason) == (plain.tokens, plain.text, plain.finish_reason)
                for found, exact in zip(done.logprobs, plain.logprobs, strict=True):
                    assert found.top == pytest.approx(exact.top, abs=1e-4)
                if oracle.kind == "right":
                    assert (engine.report()["accepted"] > before) == ("allowed_tokens" not in case)


@pytest.mark.parametrize(
    ("tokens", "wanted"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([9, 1, 2, 3, 3, 3, 1, 2, 7, 7, 7, 9, 1, 2], [3, 3, 3]),  # the longer match
        ([1, 2, 3, 3, 3, 1, 2, 7, 7, 7, 1, 2], [7, 7, 7]),  # the later one
        ([5, 6, 5, 6], [5, 6, 5]),
        ([4] * 40, [4, 4, 4]),
        ([1, 2, 3, 2], []),
        ([256, 512, 0, 9, 1, 2], []),  # the same bytes, across other tokens
        ([1], []),
    ],
)
def test_ngram_proposes_what_followed_the_longest_match(tokens, wanted):
    assert ngram(array("i", tokens), 3) == wanted


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("granite-dynamo-sdpa-op18-nocache", "no cache"),
        ("gdn-kimi-decode-step", "one token at a time"),
        ("trap-prefixlm-dynamo-sdpa-op18", "may depend on the call"),
    ],
)
def test_a_model_that_cannot_verify_says_why_and_still_generates(name, reason, exports):
    path = exports(name)[1]
    generator = runtime.Generator(path, "cpu", 32, draft="ngram")
    assert list(generator.generate([1, 2] * 3, 9)) == list(runtime.Generator(path, "cpu", 32).generate([1, 2] * 3, 9))
    assert reason in generator.report()["not_drafted"] and generator.report()["drafted"] == 0


@pytest.mark.parametrize("opener", [runtime.Engine, runtime.Generator])
def test_a_bad_draft_is_refused_with_the_cause(opener, folder, exports, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    byte_level(other, range(33, 127))
    compiler.optimize(small.decoder()).save(tmp_path / "small.onnx")
    for draft, cause in [
        (other, "another vocabulary: its token 0 is '!'"),
        (tmp_path / "small.onnx", "another vocabulary: it has 32 tokens, and the model has 128"),
        ("ngrams", "draft must be 'ngram' or the path of a model"),
        ("", "draft must be"),
        (3, "draft must be"),
        (exports(LLAMA)[0], "the draft model cannot be used.*optimize"),
        (exports("granite-dynamo-sdpa-op18-nocache")[1], "no cache"),
    ]:
        with pytest.raises(ValueError, match=cause):
            opener(folder, "cpu", 32, draft=draft)


def test_a_function_that_fails_ends_only_its_own_request(folder):
    def draft(tokens, count):
        assert type(tokens) is list
        return sys.exit() if tokens[0] == 2 else [1.5] if tokens[0] == 1 else [10**30, -1]

    with runtime.Engine(folder, "cpu", 32, draft=draft) as engine:
        *broken, sound = (engine.submit([token], 9, end_tokens=()) for token in (1, 2, 3))
        for reply in broken:
            with pytest.raises(runtime.FeedError, match="draft has failed"):
                reply.result()
        assert len(sound.result().tokens) == 9 and engine.report()["drafted"] == 0


@backends(["overflows", "is out of range"], [])
def test_a_draft_that_fails_the_pass_does_not_fail_its_request(case, backend):
    table = np.zeros((32 if case == "overflows" else 31, small.WIDTH), np.float32)
    table[31:] = np.inf
    model = small.decoder(small.plus(lambda g, x: g.Gather(table, "ids")))
    settings = {"max_new_tokens": 20, "temperature": 2.0, "seed": 0, "logit_bias": {31: -np.inf}}
    with runtime.Engine(
        model, backend, 48, draft=lambda tokens, count: [31] * (len(tokens) > 15), max_requests=2
    ) as engine:
        assert engine.submit(PROMPT, **settings).result().tokens == list(
            runtime.Generator(model, "cpu").generate(PROMPT, **settings)
        )
        assert engine.report()["drafted"] > 0 and engine.report()["cache_tokens_held"] == 0


def test_a_request_that_the_draft_model_cannot_take_goes_on_without_it(tmp_path):
    short_table = np.zeros((24, small.WIDTH), np.float32)
    draft = small.decoder(small.plus(lambda g, x: g.GatherND(short_table, g.Unsqueeze("positions", [2]))))
    ir.save(draft, tmp_path / "draft.onnx")
    alone = runtime.Generator(small.decoder(), "cpu")
    with runtime.Engine(small.decoder(), "cpu", 64, draft=tmp_path / "draft.onnx") as engine:
        for prompt in ([1] * 10, [2] * 30, [3]):
            before = engine.report()["accepted"]
            assert engine.submit(prompt, 20).result().tokens == list(alone.generate(prompt, 20))
            assert (engine.report()["accepted"] > before) == (len(prompt) < 24)


@pytest.mark.parametrize("opener", [runtime.Engine, runtime.Generator])
def test_the_budget_holds_both_models(opener, folder, described):
    described(90)
    with pytest.raises(runtime.TooLargeError, match="the draft model does not fit"):
        opener(folder, max_context=64, draft=folder, memory_budget="100KiB")
    memory = opener(folder, max_context=64, draft=folder, memory_budget="128MiB").report()["memory"]
    assert 0 < memory["draft"] < memory["total"] <= 128 << 20
    with pytest.raises(runtime.TooLargeError, match="beside the draft model's"):
        opener(folder, max_context=64, draft=folder, memory_budget=int(1.9 * memory["weights"]))


def test_generate_takes_a_draft(folder, cli, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "plain.onnx").write_bytes(support.export(LLAMA).SerializeToString())
    line = "runtime generate model.opt.onnx --backend cpu --prompt Why? --max-new-tokens 20"
    status, out, err = cli(f"{line} --draft plain.onnx")
    assert (status, out) == cli(line)[:2] and re.search(r"\n(\d\d) of \1 drafted tokens were accepted", err)
    status, _, err = cli(f"{line} --draft n-gram")
    assert status == 2 and "'n-gram'" in err and err.count("\n") == 1
