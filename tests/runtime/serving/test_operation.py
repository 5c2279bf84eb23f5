"""The server over time: clients that misbehave, a full queue, a failure, the start and the end."""

import json
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("fastapi", reason="the serve extra is not installed")
pytest.importorskip("openai", reason="the test-serve extra is not installed")

import openai

from tests.runtime.serving.rig import ENDLESS, HELLO, LONG_CONTEXT, eventually, serving

TEXT = "/v1/completions"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


@pytest.fixture(scope="module")
def server(chat_folder):
    impatient = "import runtime.serving.settings as settings; settings.PATIENCE_SECONDS = 3"
    with serving(chat_folder, *LONG_CONTEXT, "--max-waiting", "96", before=impatient) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(stream, server):
    cancelled = server.metric("replies_total", finish_reason="cancelled")
    with server.send(ENDLESS | {"stream": stream, "n": 2}):
        eventually(lambda: server.metric("requests_running") == 2 and server.metric("cache_tokens_held"))
    server.wait_until_idle()
    assert server.metric("replies_total", finish_reason="cancelled") == cancelled + 2


@on_linux
def test_a_client_that_stops_reading_delays_nobody_and_is_dropped(server):
    cancelled = server.metric("replies_total", finish_reason="cancelled")
    with server.send(ENDLESS | {"stream": True, "logprobs": 20}):
        eventually(lambda: server.metric("cache_tokens_held"))
        assert server.call(TEXT, {"prompt": "a"})[0] == 200
        server.wait_until_idle(30)
    assert server.metric("replies_total", finish_reason="cancelled") == cancelled + 1


def test_a_body_that_never_ends(server):
    with server.send({}, length=99) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_a_full_queue_refuses_at_once(server):
    with server.send(ENDLESS | {"n": 128}):
        eventually(lambda: server.metric("requests_waiting") == 96)
        with pytest.raises(openai.RateLimitError) as caught:
            server.client.completions.create(model="any", prompt="a", stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        assert server.call("/health")[0] == 200
    server.wait_until_idle()
    assert server.call(TEXT, {"prompt": "a"})[0] == 200


def test_a_busy_server_gathers_tokens_and_loses_none(server):
    fields = {"model": "any", "prompt": "a", "n": 48, "max_tokens": 12, "seed": 3}
    texts = [""] * 48
    for chunk in server.client.completions.create(stream=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in server.client.completions.create(**fields).choices]


def _act(server, seed):
    """One request of some kind. Returns the status that it has got and the one that it should, if it waits for one."""
    choose = random.Random(seed)
    body = {"messages": [{"role": "user", "content": f"{seed} " * choose.randrange(1, 9)}], "max_tokens": 6}
    long = ENDLESS | {"max_tokens": 2000}
    match choose.randrange(6):
        case 0:
            server.send(long | {"stream": choose.random() < 0.5}).close()
        case 1:
            with server.send(long | {"stream": True}) as connection:
                return int(connection.recv(99).split()[1]), 200
        case 2:
            server.send(body, length=9999).close()
        case 3:
            bad = choose.choice([json.dumps(body)[: choose.randrange(40)], body | {"top_p": 7}, body | {"tools": [{}]}])
            return server.call("/v1/chat/completions", bad)[0], 400
        case kind:
            return server.call("/v1/chat/completions", body | {"stream": kind == 4})[0], 200
    return None


@on_linux
def test_a_soak_of_64_clients(chat_folder):
    # The prefix cache grows until the pool is full, so that is small.
    small_pool = "import runtime.generation.engine.host_model as host; host._USUAL_POOL_BYTES = 1"
    with serving(chat_folder, "--max-context", "2048", before=small_pool) as server, ThreadPoolExecutor(64) as clients:
        assert server.metric("cache_tokens") == 2048
        resident = []
        for first in range(0, 2000, 400):
            outcomes = [
                each for each in clients.map(lambda seed: _act(server, seed), range(first, first + 400)) if each
            ]
            assert len(outcomes) > 200 and all(found == wanted for found, wanted in outcomes)
            server.wait_until_idle()
            resident.append(server.samples("process_resident_memory_bytes")[0].value)
        assert {sample.labels["status"] for sample in server.samples("fusewright_errors_total")} <= {"400", "408"}
        assert server.metric("replies_total", finish_reason="cancelled") > 200
        assert resident[-1] - resident[1] < 3 << 20, resident
        assert "Traceback" not in server.log


def test_drafts_are_counted(chat_folder):
    with serving(chat_folder, "--draft", "ngram") as server:
        reply = server.client.completions.create(model="m", prompt="a", max_tokens=20, logit_bias={"97": 100})
        assert reply.choices[0].text == "a" * 20
        assert server.metric("drafted_total") == server.metric("accepted_total") > 10


def test_a_key_is_needed_and_sigterm_lets_open_requests_finish(chat_folder):
    with serving(chat_folder, "--api-key", "secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client_with("secreT").models.list()
        assert [server.call(path)[0] for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert server.call("/v1/models", None, {"Authorization": "Bearer sécret"})[0] == 401
        fields = {"max_tokens": 600, "extra_body": {"ignore_eos": True}, "stream_options": {"include_usage": True}}
        stream = server.client_with("secret").chat.completions.create(model="m", messages=HELLO, stream=True, **fields)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 600
        assert server.process.wait(30) == 0
        assert "secret" not in server.log and "Traceback" not in server.log


def test_a_lost_device_ends_the_stream_and_shows_in_the_health(chat_folder):
    breaks = """
from runtime.generation.engine.host_model import HostModel
steps = iter(range(20))
prepare = HostModel.prepare
HostModel.prepare = lambda *arguments: (next(steps), prepare(*arguments))
"""
    with serving(chat_folder, *LONG_CONTEXT, before=breaks) as server:
        with pytest.raises(openai.APIError, match="the engine has stopped"):
            list(server.client.completions.create(model="m", prompt="a", stream=True, extra_body=ENDLESS))
        assert server.call("/health")[0] == server.call(TEXT, {"prompt": "a"})[0] == 503


@pytest.fixture
def start(cli, monkeypatch):
    """Runs the command as far as its look for a model that is not there, so it never listens."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda flags: cli(f"runtime serve absent.onnx {flags}")


@pytest.mark.parametrize(
    ("flags", "warns"), [("--host 0.0.0.0", True), ("--host 0.0.0.0 --api-key k", False), ("--host localhost", False)]
)
def test_a_wider_address_without_a_key_is_warned_of(flags, warns, start):
    status, _, errors = start(f"--port 0 {flags}")
    assert status == 2 and "absent.onnx" in errors
    assert ("set --api-key" in errors) == warns


@pytest.mark.parametrize("flags", ["--port 70000", "--replicas 0", "--max-waiting -1", "--max-context 0", "--api-key="])
def test_a_bad_flag(flags, start):
    status, _, errors = start(flags)
    (line,) = errors.splitlines()
    assert status == 2 and line.startswith(f"error: {flags.split()[0].rstrip('=')} must")


def test_an_empty_key_in_the_environment_is_named(start, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_API_KEY", "")
    status, _, errors = start("")
    assert status == 2 and errors.startswith("error: $FUSEWRIGHT_API_KEY must")


def test_a_port_that_is_taken(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = start(f"--port {taken.getsockname()[1]}")
    assert status == 2 and "choose another --host or --port" in errors
