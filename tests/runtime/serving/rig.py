"""The real `serve` command on loopback, and tiny models for it."""

import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import tokenizers
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[3]
END = 0
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Answer in <tool_call></tool_call>.\n{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ message.tool_calls or '' }}<|end|>"
    "{% endfor %}assistant: "
)
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "on", "max_tokens": 30_000, "ignore_eos": True}  # for far longer than any test waits
LONG_CONTEXT = ("--max-context", "32768")


def chat_model(optimized, folder):
    """A folder with an export whose tokens are the ASCII characters, but for the first, which ends a turn."""
    folder.mkdir(exist_ok=True)
    shutil.copy(optimized, folder)
    spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {"<|end|>": END} | {spelling.pre_tokenize_str(chr(code))[0][0]: code for code in range(1, 128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = spelling
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "chat_template": TEMPLATE}))
    return folder


def eventually(find, seconds=60):
    """The first true result."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it has not happened in time"
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        eventually(lambda: "/v1\n" in self.log or process.poll() is not None, 180)
        assert process.poll() is None, self.log
        self.port = int(re.search(r":(\d+)/v1\n", self.log)[1])
        self.client = self.client_with("unused")

    @property
    def log(self):
        return self._log.read_text("utf-8")

    def client_with(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120, http_client=direct)

    def call(self, path, body=None, headers=()):
        """The status, and the body as JSON if it is that."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            raw = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, raw, dict(headers))
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.getheader("content-type") else text

    def send(self, body, path="/v1/completions", *, length=None):
        """A connection on which a request has gone out, and from which nothing has been read."""
        raw = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(raw)}\r\n\r\n"
        connection.sendall(head.encode() + raw)
        return connection

    def samples(self, name):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name, **labels):
        found = self.samples(f"fusewright_{name}")
        return sum(sample.value for sample in found if labels.items() <= sample.labels.items())

    def wait_until_idle(self, seconds=10):
        names = ("requests_running", "requests_waiting", "cache_tokens_held")
        eventually(lambda: not any(map(self.metric, names)), seconds)


@contextmanager
def serving(model, *flags, before="", launcher=(), environment=None):
    """`before` is Python that the server's process runs first."""
    program = f"{before}\nimport sys, runtime.__main__\nsys.exit(runtime.__main__.main())"
    command = [*launcher, sys.executable, "-c", program, "serve", model, "--backend", "cpu", "--port", "0", *flags]
    log = model.parent / f"server-{time.monotonic_ns()}.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, env=environment)
    try:
        yield Server(process, log)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
