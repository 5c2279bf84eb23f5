"""Two `cpu` replicas on a local Ray."""

import ipaddress
import os

import pytest

pytest.importorskip("ray.serve", reason="the ray extra is not installed")
pytest.importorskip("openai", reason="the test-serve extra is not installed")
pytest.importorskip("psutil", reason="the test-serve extra is not installed")

import openai
import psutil

import runtime
from tests.runtime.serving.rig import ENDLESS, LONG_CONTEXT, ROOT, eventually, serving

# Every Python process of the cluster runs this first. It stops a call that would leave loopback, and notes it.
WATCH = """
import sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        with open(__file__ + ".refused", "a") as file:
            print(event, host, sys.argv[0], file=file)
        raise OSError("only loopback may be reached")

sys.addaudithook(watch)
"""


def ask(server, messages):
    """The replica that has answered, and its reply."""
    fields = {"model": "any", "messages": messages, "max_tokens": 5, "temperature": 0}
    response = server.client.chat.completions.with_raw_response.create(**fields)
    return response.headers["x-replica"], response.parse()


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def test_two_replicas_keep_conversations_and_outlive_one(chat_folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "HOME": str(tmp_path), "RAY_ADDRESS": ""}
    system = {"role": "system", "content": "The same for all."}
    chats = [[system, {"role": "user", "content": f"Chat number {number}"}] for number in range(24)]
    with runtime.Engine(chat_folder, "cpu") as engine:
        wanted = [engine.submit(chat, 5).result().text for chat in chats]

    with serving(chat_folder, "--replicas", "2", *LONG_CONTEXT, environment=environment) as server:
        homes = set()
        for chat, text in zip(chats, wanted, strict=True):
            home, first = ask(server, chat)
            again, second = ask(server, [*chat, first.choices[0].message, {"role": "user", "content": "And?"}])
            assert (first.choices[0].message.content, again) == (text, home)
            assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16
            homes.add(home)
        assert len(homes) == 2
        assert {sample.labels["replica"] for sample in server.samples("fusewright_steps_total")} == homes
        assert server.call("/v1/completions", {"prompt": [999]})[1]["error"]["param"] == "prompt"

        for stream in (False, True):
            with server.send(ENDLESS | {"stream": stream}):
                eventually(lambda: server.metric("cache_tokens_held"))
            server.wait_until_idle()

        family = psutil.Process(server.process.pid).children(recursive=True)
        connections = [each for process in family for each in process.net_connections()]
        assert connections and all(
            is_loopback(end.ip) for each in connections for end in (each.laddr, each.raddr) if end
        )

        stream = server.client.completions.create(model="any", prompt="on", stream=True, extra_body=ENDLESS)
        next(stream)
        replicas = [process for process in family if "ServeReplica" in " ".join(process.cmdline())]
        max(replicas, key=lambda process: process.cpu_percent(0.5)).kill()  # the one with the stream
        with pytest.raises(openai.APIError, match="the replica has died"):
            list(stream)
        assert [ask(server, chat)[1].choices[0].message.content for chat in chats] == wanted
        assert server.call("/health")[0] == 200

    assert server.process.returncode == 0 and "Traceback" not in server.log
    eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
    assert not (tmp_path / "sitecustomize.py.refused").exists()
