"""`Engine` with threads, with bad and abandoned requests, and when its device fails."""

import asyncio
import gc
import json
import os
import shutil
import signal
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.generation import settings
from runtime.generation.engine.host_model import HostModel
from runtime.generation.sampling import Sampling
from tests import support
from tests.null_device import NullRunner
from tests.runtime.generation import test_independence as small
from tests.support import LLAMA

PROMPT = [5, 17, 9, 3]
EVERY_TOKEN = np.ones(small.VOCABULARY, bool)


@pytest.fixture(scope="module")
def decoder():
    return small.decoder()


@pytest.fixture
def engine(decoder):
    with runtime.Engine(decoder, "cpu", max_context=64, cache_tokens=48) as engine:
        yield engine


class Gate:
    """As `allowed_tokens`, it holds the engine before a request's third token."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, tokens):
        if len(tokens) == 2:
            self.reached.set()
            assert self.opened.wait(30)
        return EVERY_TOKEN


def test_a_reply_streams_and_then_gives_its_result(engine, decoder):
    wanted = list(runtime.Generator(decoder, "cpu").generate(PROMPT, 9))
    reply = engine.submit(PROMPT, 9)
    assert [piece.token for piece in reply] == wanted == [piece.token for piece in reply]
    assert reply.result() == runtime.Completion(tokens=wanted, finish_reason="length", cached_tokens=0, logprobs=None)
    stopped = engine.submit(PROMPT, 9, end_tokens=[wanted[0]]).result()
    assert (stopped.tokens, stopped.finish_reason) == (wanted[:1], "stop")
    assert engine.submit(PROMPT, 0).result().tokens == []
    assert len(engine.submit(PROMPT).result().tokens) == 49 - len(PROMPT)


def test_replies_can_be_awaited_together(engine):
    async def tokens(prompt):
        return [piece.token async for piece in engine.submit(prompt, 6)]

    async def all_of_them():
        return await asyncio.gather(*(tokens([first, 2]) for first in range(5)))

    assert asyncio.run(all_of_them()) == [engine.submit([first, 2], 6).result().tokens for first in range(5)]


def test_threads_submit_cancel_and_report_at_once(backend, decoder):
    generator = runtime.Generator(decoder, "cpu")
    with runtime.Engine(decoder, backend, max_context=64, max_requests=8) as engine:

        def client(first):
            engine.submit([first], 50).cancel()
            reply = engine.submit([first, *PROMPT], 12)
            assert engine.report()["steps"] >= 0
            return [piece.token for piece in reply]

        with ThreadPoolExecutor(8) as threads:
            results = list(threads.map(client, range(24)))
        assert engine.report()["cache_tokens_held"] == 0
    assert results == [list(generator.generate([first, *PROMPT], 12)) for first in range(24)]


def test_a_cancelled_or_abandoned_request_frees_its_pages(engine):
    gate = Gate()
    reply = engine.submit(PROMPT, 40, allowed_tokens=gate)
    assert gate.reached.wait(30)
    assert engine.report()["cache_tokens_held"] == 16
    with pytest.raises(TimeoutError):
        reply.result(timeout=0.01)
    reply.cancel()
    gate.opened.set()
    assert (len(reply.result().tokens), reply.result().finish_reason) == (3, "cancelled")
    assert engine.report()["cache_tokens_held"] == 0

    gate = Gate()
    reply = engine.submit(PROMPT, 40, allowed_tokens=gate)
    assert gate.reached.wait(30)
    del reply
    gate.opened.set()
    engine.submit(PROMPT, 1).result()
    assert (engine.report()["cache_tokens_held"], engine.report()["steps"]) == (0, 7)


def test_closing_cancels_and_refuses(decoder):
    engine = runtime.Engine(decoder, "cpu", max_context=4000)
    replies = [engine.submit(PROMPT, 3900) for _ in range(40)]
    engine.close()
    engine.close()
    assert {reply.result().finish_reason for reply in replies} == {"cancelled"}
    assert engine.report()["cache_tokens_held"] == 0
    with pytest.raises(runtime.BackendError, match="closed"):
        engine.submit(PROMPT)


def test_an_engine_lives_as_long_as_a_reply_does(decoder):
    threads = threading.active_count()
    engine = runtime.Engine(decoder, "cpu", max_context=64)
    alive = weakref.ref(engine)
    reply = engine.submit(PROMPT, 20)
    del engine
    assert len(reply.result().tokens) == 20
    del reply
    assert (alive(), threading.active_count()) == (None, threads)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1.5]}, "token ids"),
        ({"prompt": "text"}, "token ids"),
        ({"prompt": b"\x01\x02"}, "token ids"),
        ({"prompt": {1, 2}}, "token ids"),
        ({"prompt": [32]}, "out of range"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 61}, "exceed max_context = 64"),
        ({"max_new_tokens": 46}, "need a cache of 64 tokens, and it has 48"),
        ({"temperature": float("nan")}, "temperature"),
        ({"min_p": 2}, "min_p"),
        ({"logit_bias": {32: 1.0}}, "token 32"),
        ({"logprobs": 21}, "logprobs"),
        ({"seed": -1}, "seed"),
        ({"end_tokens": 2}, "end_tokens"),
        ({"allowed_tokens": [1]}, "function"),
    ],
)
def test_a_bad_request_is_refused_at_once(engine, arguments, message):
    with pytest.raises(ValueError, match=message):
        engine.submit(**{"prompt": PROMPT} | arguments)
    assert engine.report()["steps"] == 0


@pytest.mark.parametrize("setting", [{"cache_tokens": 0}, {"max_requests": 257}, {"max_context": 0.5}])
def test_a_bad_setting_is_named(decoder, setting):
    with pytest.raises(runtime.FeedError, match=next(iter(setting))):
        runtime.Engine(decoder, "cpu", **setting)


@pytest.mark.parametrize("setting", [{"cache_tokens": 10**12}, {"max_context": 10**9}])
def test_a_vast_size_costs_nothing_on_the_host_and_is_refused_on_a_device(decoder, described, setting):
    with runtime.Engine(decoder, "cpu", **setting) as engine:
        assert len(engine.submit(PROMPT, 2).result().tokens) == 2
    described(90)
    with pytest.raises(runtime.BackendError, match=next(iter(setting))):
        runtime.Engine(decoder, max_requests=1, **setting)


def test_a_request_for_no_tokens_needs_no_room(engine):
    assert engine.submit([1] * 64, 0).result().finish_reason == "length"


def test_requests_may_fill_one_array_with_their_masks(engine):
    mask = EVERY_TOKEN.copy()

    def only(token):
        def fill(_):
            mask[:] = np.arange(len(mask)) == token
            return mask

        return fill

    gate = Gate()
    holder = engine.submit(PROMPT, 3, allowed_tokens=gate)
    assert gate.reached.wait(30)
    replies = [engine.submit(PROMPT, 4, allowed_tokens=only(token)) for token in (7, 8)]
    gate.opened.set()
    assert [reply.result().tokens for reply in replies] == [[7] * 4, [8] * 4]
    assert len(holder.result().tokens) == 3


@pytest.mark.parametrize("wait", [runtime.Reply.result, list])
def test_a_mask_may_submit_and_close_but_not_wait(engine, wait):
    with pytest.raises(runtime.FeedError, match="cannot wait"):
        engine.submit(PROMPT, 5, allowed_tokens=lambda _: wait(engine.submit(PROMPT, 1))).result(30)
    closing = engine.submit(PROMPT, 5, allowed_tokens=lambda _: engine.close() or EVERY_TOKEN)
    assert closing.result(30).finish_reason == "cancelled"


def test_a_failure_keeps_neither_its_reply_nor_a_closed_engines_memory(decoder):
    class Client:
        def __init__(self, engine):
            self.reply = engine.submit(PROMPT, 5, allowed_tokens=self.mask)

        def mask(self, _):
            return self.missing

    with runtime.Engine(decoder, "cpu", max_context=64) as engine:
        model = weakref.ref(engine._worker._model)
        client = Client(engine)
        with pytest.raises(runtime.FeedError, match="missing") as raised:
            client.reply.result()
        assert "return self.missing" in raised.value.__cause__.__notes__[0]
    gc.collect()
    assert model() is None
    reply = weakref.ref(client.reply)
    del client, raised
    gc.collect()
    assert reply() is None


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_closing_still_waits_after_an_interrupted_close(engine):
    gate = Gate()
    reply = engine.submit(PROMPT, 40, allowed_tokens=gate)
    assert gate.reached.wait(30)
    interrupt = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        interrupt.start()
        engine.close()
    signal.signal(signal.SIGUSR1, handler)
    threading.Timer(0.05, gate.opened.set).start()
    engine.close()
    assert reply.result(timeout=0).finish_reason == "cancelled"


def test_a_forked_process_is_refused_and_does_not_hang(engine, monkeypatch):
    gate = Gate()
    reply = engine.submit(PROMPT, 40, allowed_tokens=gate)
    assert gate.reached.wait(30)
    child = os.getpid() + 1
    with monkeypatch.context() as forked:
        forked.setattr(os, "getpid", lambda: child)
        for call in (lambda: engine.submit(PROMPT), reply.result, lambda: list(reply)):
            with pytest.raises(runtime.BackendError, match="fork"):
                call()
        engine.close()
    gate.opened.set()


def test_a_prompt_token_that_has_no_logit_is_not_penalised(described):
    random = np.random.default_rng(0)
    g = support.Graph()
    g.input("input_ids", np.int64, ["batch", "sequence"])
    g.input("past_key", np.float32, ["batch", "past", 8])
    x = g.Gather(random.standard_normal((32, 8), np.float32), "input_ids")
    logits = g.MatMul(x, random.standard_normal((8, 16), np.float32))
    model = compiler.optimize(g.model(logits, g.Concat("past_key", x, axis=1))).model

    def tokens(prompt):
        with runtime.Engine(model, "cpu", max_context=16, max_requests=1) as engine:
            return engine.submit(prompt, 4, repetition_penalty=9.0).result().tokens

    assert tokens([30, 2]) == tokens([2])
    described(90)
    assert len(tokens([30, 2])) == 4


def test_a_mask_is_checked_where_the_number_of_logits_is_not_known_beforehand(decoder, monkeypatch):
    monkeypatch.setattr("runtime.generation.engine.host_model.logits_width", lambda *_: None)
    with runtime.Engine(decoder, "cpu", max_context=64) as engine:
        with pytest.raises(runtime.FeedError, match="32 booleans"):
            engine.submit(PROMPT, 2, allowed_tokens=lambda _: [True] * 3).result()
        assert len(engine.submit(PROMPT, 2).result().tokens) == 2


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda _: 1 / 0, "division"),
        (lambda _: sys.exit(), "SystemExit"),
        (lambda _: [True], "32 booleans"),
        (lambda _: ~EVERY_TOKEN, "no token"),
    ],
)
def test_a_mask_that_fails_fails_only_its_request(engine, answer, message):
    bad = engine.submit(PROMPT, 5, allowed_tokens=answer)
    good = engine.submit(PROMPT, 5)
    with pytest.raises(runtime.FeedError, match=message):
        bad.result()
    assert len(good.result().tokens) == 5


def test_logits_that_are_not_finite_fail_alone_and_spoil_no_later_request(backend, decoder):
    poisoned = decoder.clone()
    table = next(node for node in poisoned.graph if node.op_type == "Gather" and node.inputs[1].name == "ids").inputs[0]
    embeddings = table.const_value.numpy().copy()
    embeddings[31] = np.nan
    table.const_value = ir.tensor(embeddings)
    ban = {"logit_bias": {31: -np.inf}}
    with runtime.Engine(poisoned, backend, max_context=64, cache_tokens=128, max_requests=8) as engine:
        wanted = engine.submit(PROMPT, 20, **ban).result().tokens
        for _ in range(3):
            bad = engine.submit([31] * 60, 3)
            good = engine.submit(PROMPT, 20, **ban)
            with pytest.raises(runtime.ModelError, match="not finite"):
                list(bad)
            assert good.result().tokens == wanted
        assert engine.report()["cache_tokens_held"] == 0


def test_a_lost_device_fails_every_open_request_with_the_cause(described, exports, monkeypatch):
    described(90)
    engine = runtime.Engine(exports(LLAMA)[1], max_context=64, max_requests=2)
    model = weakref.ref(engine._worker._model)
    submitted = threading.Event()

    def lost():
        assert submitted.wait(30)
        raise RuntimeError("the card fell off the bus")

    monkeypatch.setattr(NullRunner, "run", lambda *_: lost)
    replies = [engine.submit(PROMPT, 5) for _ in range(5)]
    submitted.set()
    for reply in replies:
        with pytest.raises(runtime.BackendError, match="fell off the bus") as raised:
            reply.result(timeout=30)
        assert isinstance(raised.value.__cause__, RuntimeError)
    with pytest.raises(runtime.BackendError, match="fell off the bus"):
        engine.submit(PROMPT)
    engine.close()
    gc.collect()
    assert model() is None


def test_input_that_the_model_refuses_fails_alone(engine, monkeypatch):
    run = HostModel._run

    def picky(self, work):
        if 30 in work[0].tokens:
            raise runtime.FeedError("the model cannot take these inputs")
        return run(self, work)

    monkeypatch.setattr(HostModel, "_run", picky)
    for _ in range(2):  # the pages of the first try must not be found by the second
        with pytest.raises(runtime.FeedError, match="cannot take"):
            engine.submit([30] + [1] * 20, 2).result()
    assert len(engine.submit(PROMPT, 1).result().tokens) == 1


def test_ten_thousand_requests_leave_memory_flat(described, exports):
    described(90)
    random = np.random.default_rng(0)
    with runtime.Engine(exports("gdn-qwen35-scan")[1], max_context=256, cache_tokens=2048, max_requests=16) as engine:

        def serve(count):
            for _ in range(count // 50):
                replies = [engine.submit(random.integers(0, 128, 140).tolist(), 2) for _ in range(50)]
                replies[0].cancel()
                assert all(reply.result().finish_reason == "length" for reply in replies[1:])
            del replies
            engine.submit(PROMPT, 1).result()
            gc.collect()
            return len(gc.get_objects()), tracemalloc.get_traced_memory()[0]

        objects, _ = serve(500)
        serve(8500)
        tracemalloc.start()
        try:
            _, traced = serve(500)
            later_objects, later_traced = serve(500)
        finally:
            tracemalloc.stop()
        assert engine.report()["cache_tokens_held"] == 0
    assert later_objects - objects < 100
    assert later_traced - traced < 20_000


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("generation_config.json", {"do_sample": True, "temperature": 0.7, "top_k": 5, "repetition_penalty": 1.3}),
        (
            "genai_config.json",
            {"search": {"do_sample": True, "temperature": 0.7, "top_k": 5, "repetition_penalty": 1.3}},
        ),
    ],
)
def test_what_is_not_given_comes_from_the_generation_files(file, fields, exports, tmp_path):
    shutil.copytree(exports(LLAMA)[1].parent, tmp_path, dirs_exist_ok=True)
    with runtime.Engine(tmp_path, "cpu") as plain:
        greedy = plain.submit(PROMPT, 12).result().tokens
        wanted = plain.submit(PROMPT, 12, 0.7, top_k=5, repetition_penalty=1.3, seed=3).result().tokens
    (tmp_path / file).write_text(json.dumps(fields))
    with runtime.Engine(tmp_path, "cpu") as engine:
        assert engine.submit(PROMPT, 12, seed=3).result().tokens == wanted != greedy
        assert engine.submit(PROMPT, 12, 0.0, repetition_penalty=1.0).result().tokens == greedy
    (tmp_path / file).write_text(json.dumps(fields).replace("0.7", '"warm"'))
    with pytest.raises(runtime.ModelError, match=f"{file}, temperature"):
        runtime.Engine(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"do_sample": True, "top_k": -1, "top_p": 0.0, "repetition_penalty": 0}, Sampling(1.0)),
        ({"do_sample": True, "top_k": 50.0, "temperature": None, "min_p": None}, Sampling(1.0, 50)),
        ({"do_sample": True, "temperature": 0}, Sampling()),
        ({"do_sample": True, "top_k": 1}, Sampling(1.0, 1)),
        ({"do_sample": False, "top_k": 1, "temperature": 1.0}, Sampling()),
    ],
)
def test_generation_files_as_people_save_them(fields, wanted, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(fields), "utf-8-sig")
    assert settings.sampling(tmp_path / "model.onnx") == wanted


def test_the_usual_length_of_a_reply_comes_from_the_generation_file(exports, tmp_path):
    shutil.copytree(exports(LLAMA)[1].parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 5.0}))
    with runtime.Engine(tmp_path, "cpu", max_context=12) as engine:
        assert [len(engine.submit([1] * length, end_tokens=()).result().tokens) for length in (4, 9)] == [5, 3]
