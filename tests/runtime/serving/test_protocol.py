"""What the official client gets from the real server."""

import json

import pytest

pytest.importorskip("fastapi", reason="the serve extra is not installed")
pytest.importorskip("openai", reason="the test-serve extra is not installed")

import openai

import runtime
from runtime.generation.engine.reply import Completion, Piece
from runtime.serving.formats import ChatFormat
from runtime.serving.settings import MAX_BODY_BYTES, MAX_SCHEMA_BYTES
from tests.runtime.serving.rig import END, HELLO, serving

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
NO_END = {"logit_bias": {str(END): -100}}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def server(chat_folder):
    with serving(chat_folder, "--max-context", "600") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def engine(chat_folder):
    with runtime.Engine(chat_folder, "cpu", 600) as engine:
        yield engine


def chat(server, **fields):
    return server.client.chat.completions.create(**{"model": "any", "messages": HELLO} | fields)


def streamed_chat(server, **fields):
    """As the client itself puts the chunks together."""
    with server.client.chat.completions.stream(**{"model": "any", "messages": HELLO} | fields) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


@pytest.mark.parametrize("ask", [chat, streamed_chat])
def test_each_choice_is_what_the_engine_gives(ask, server, engine):
    usage = {"stream_options": {"include_usage": True}}
    found = ask(server, n=3, seed=5, max_tokens=20, top_p=0.9, logprobs=True, top_logprobs=2, **usage)
    wanted = [engine.submit(HELLO, 20, 1.0, seed=seed, top_p=0.9, logprobs=2).result() for seed in (5, 6, 7)]
    assert len({done.text for done in wanted}) == 3
    for choice, done in zip(found.choices, wanted, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", done.text)
        assert choice.finish_reason == done.finish_reason
        scored = choice.logprobs.content
        assert [bytes(each.bytes) for each in scored] == list(map(engine.token_bytes, done.tokens))
        assert [each.logprob for each in scored] == pytest.approx([each.logprob for each in done.logprobs], abs=1e-4)
        assert {len(each.top_logprobs) for each in scored} == {2}
    assert found.usage.prompt_tokens == len(engine.tokenize(HELLO))
    assert found.usage.completion_tokens == sum(len(done.tokens) for done in wanted)


def test_the_events_of_a_stream(server):
    body = {"messages": HELLO, "max_tokens": 9, "stream": True, "stream_options": {"include_usage": True}} | NO_END
    *events, done, nothing = server.call(CHAT, body)[1].split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert {(each["id"], each["object"], each["usage"]) for each in chunks} == {
        (last["id"], "chat.completion.chunk", None)
    }
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert [each["choices"][0]["finish_reason"] for each in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 9)


def test_reasoning_goes_by_both_names_and_text_stays_text():
    form = ChatFormat("\0", bytes, n=1, streams_usage=False)
    text = '"\n\ndata: [DONE]\n\n\0\u2028中'
    for pieces, delta in (
        ([Piece(1, reasoning="a"), Piece(2, text="b")], {"content": "b", "reasoning": "a", "reasoning_content": "a"}),
        ([Piece(1, text=text)], {"content": text}),
    ):
        event, _ = form.pieces(0, pieces).splitlines()
        assert json.loads(event.removeprefix("data: "))["choices"][0]["delta"] == delta
    done = Completion(tokens=[1], finish_reason="stop", cached_tokens=0, logprobs=None, text="b", reasoning="a")
    message = form.whole([done])["choices"][0]["message"]
    assert (message["reasoning"], message["reasoning_content"]) == ("a", "a")


@pytest.mark.parametrize("prompt", ["ab", [97, 98], ["ab", "cde"], [[97, 98], [99, 100, 101]]])
def test_text_completions(prompt, server, engine):
    prompts = ["ab"] if prompt in ("ab", [97, 98]) else ["ab", "cde"]
    wanted = [engine.submit(each, 16, 0, logit_bias={END: -100}).result().text for each in prompts for _ in range(2)]
    fields = {"model": "any", "prompt": prompt, "temperature": 0, "n": 2, "logprobs": 1} | NO_END
    whole = server.client.completions.create(**fields)
    assert [choice.text for choice in whole.choices] == wanted
    assert (whole.object, whole.usage.prompt_tokens) == ("text_completion", len("".join(prompts)))
    scored = whole.choices[0].logprobs
    assert (scored.tokens, scored.text_offset) == (list(wanted[0]), list(range(16)))
    assert scored.top_logprobs == [dict([pair]) for pair in zip(scored.tokens, scored.token_logprobs, strict=True)]
    texts = [""] * len(wanted)
    for chunk in server.client.completions.create(stream=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == wanted


@pytest.mark.parametrize("ask", [chat, streamed_chat])
def test_a_stop_string_is_never_sent(ask, server):
    fields = {"seed": 1, "max_completion_tokens": 30} | NO_END
    text = ask(server, **fields).choices[0].message.content
    (choice,) = ask(server, stop=text[10:14], **fields).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(text[10:14])[0], "stop")


def test_a_chat_may_fill_the_context_and_its_next_turn_is_cached(server):
    assert chat(server, **NO_END).usage.total_tokens == 600
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief. " * 10}]}, *HELLO]
    first = chat(server, messages=messages, max_tokens=5)
    second = chat(server, messages=[*messages, first.choices[0].message, *HELLO], max_tokens=5)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16


def test_a_reply_meets_its_schema(server):
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA, "strict": True}}
    for choice in chat(server, response_format=form, n=8, seed=0).choices:
        found = json.loads(choice.message.content)
        assert choice.finish_reason == "stop" and found["city"] in ("Oslo", "Lima") and 1 <= found["days"] <= 9
    assert chat(server, response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0] == "{"


@pytest.mark.parametrize("ask", [chat, streamed_chat])
def test_a_tool_is_called_and_its_result_comes_back(ask, server):
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = ask(server, tools=TOOLS, tool_choice=named, seed=0).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.type, call.function.name) == ("tool_calls", "function", "weather")
    assert json.loads(call.function.arguments).keys() == {"city", "days"} and not choice.message.content
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert ask(server, messages=messages, max_tokens=2, **NO_END).choices[0].finish_reason == "length"


def test_parallel_calls_can_be_forbidden(server):
    def endings(**fields):
        choices = chat(server, tools=TOOLS, tool_choice="required", n=3, seed=0, max_tokens=250, **fields).choices
        return {(len(choice.message.tool_calls or ()), choice.finish_reason) for choice in choices}

    assert max(endings(**NO_END))[0] > 1
    assert endings(parallel_tool_calls=False, **NO_END) == {(1, "tool_calls")}


def schema_of(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


LARGE_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 50_000}}
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/cat.png"}}
BAD = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["Hello"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
    (CHAT, {"messages": [{"role": "user", "content": "x" * 600}]}, "messages"),
    (CHAT, {"temperature": "hot"}, "temperature"),
    (CHAT, {"temperature": float("nan")}, "temperature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"n": 129}, "n"),
    (CHAT, {"n": True}, "n"),
    (CHAT, {"messages": [{"role": "user", "content": [LARGE_IMAGE]}]}, "messages[0].content[0]"),
    (CHAT, {"messages": [{"role": "user", "content": "cut \ud83d"}]}, "messages"),
    (CHAT, {"stop": ["\ude00"]}, "stop"),
    (CHAT, {"tools": [{"function": {"name": "\ud83d\ud83d"}}]}, "tools"),
    (TEXT, {"prompt": "\ud83d!"}, "prompt"),
    (CHAT, {"max_tokens": -1}, "max_tokens"),
    (CHAT, {"stop": list("abcde")}, "stop"),
    (CHAT, {"stop": "x" * 2000}, "stop"),
    (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"128": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"1": "a"}}, "logit_bias"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    (CHAT, {"tools": [{"description": "x" * MAX_SCHEMA_BYTES}]}, "tools"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (CHAT, schema_of({"type": "colour"}), "response_format"),
    (CHAT, schema_of({"$ref": "http://127.0.0.1:1/schema.json"}), "response_format"),
    (CHAT, schema_of({"title": "x" * MAX_SCHEMA_BYTES}), "response_format.json_schema.schema"),
    (TEXT, {"prompt": ""}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [1, "a"]}, "prompt"),
    (TEXT, {"prompt": [[1], [10**30]]}, "prompt"),
    (TEXT, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
    (TEXT, {"max_tokens": 600}, "prompt"),
    (TEXT, {"echo": True}, "echo"),
    ("/v1/embeddings", {"input": "a"}, "model"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_names_its_field(stream, server):
    for path, fields, param in BAD:
        status, body = server.call(path, {"messages": HELLO, "prompt": "a", "stream": stream} | fields)
        assert (status, body["error"]["param"], body["error"]["type"]) == (400, param, "invalid_request_error"), body
        assert param in body["error"]["message"]
    server.wait_until_idle()
    with pytest.raises(openai.BadRequestError) as caught:
        chat(server, max_tokens=600, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("raw", [b"", b"{", b"[]", b"null", b"\xff\xff\xff", b'["\\ud800"]', b"[" * 9999])
def test_a_body_that_is_no_json_object(raw, server):
    status, body = server.call(TEXT, raw)
    assert status == 400 and body["error"]["message"].startswith("the body")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_an_editor_saves_it(encoding, server):
    fields = {"prompt": "ab", "temperature": 0, "stop": None, "user": "me"}
    saved = json.dumps(fields, indent=1).replace("\n", "\r\n").encode(encoding)
    assert server.call(TEXT, saved)[1]["choices"] == server.call(TEXT, fields)[1]["choices"]


def test_a_large_body_is_refused_before_it_has_come(server):
    with server.send({}, length=MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    assert server.call(TEXT, iter([b" " * MAX_BODY_BYTES, b"{}"]))[0] == 413  # in chunks, with no length stated


def test_a_text_that_is_far_too_long_is_not_tokenized(server):
    text = "a b " * 5000
    for path in (CHAT, TEXT):
        error = server.call(path, {"prompt": text, "messages": [{"role": "user", "content": text}]})[1]["error"]
        assert error["code"] == "context_length_exceeded" and "over 19200 characters" in error["message"]


def test_the_other_routes(server):
    assert [each.id for each in server.client.models.list()] == ["tiny-chat"]
    assert server.client.models.retrieve("tiny-chat").max_model_len == 600
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    assert server.call("/health") == (200, {"status": "ok"})
    for path, status in (("/docs", 404), (CHAT, 405)):
        found, body = server.call(path)
        assert found == status and body["error"].keys() == {"message", "type", "param", "code"}
    status, body = server.call("/chat/completions", {})  # from a client whose base URL lacks /v1
    assert status == 404 and CHAT in body["error"]["message"]


def test_the_metrics_count(server):
    names = ("prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count", "errors_total")
    before = list(map(server.metric, names))
    server.call(TEXT, {"prompt": "abc", "max_tokens": 7} | NO_END)
    server.call(TEXT, {})
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 7, 1, 1]


def test_only_local_pages_may_call_a_server_without_a_key(server):
    assert server.call(TEXT, {"prompt": "a"}, {"Origin": "http://localhost.example"})[0] == 403
    assert server.call(TEXT, {"prompt": "a"}, {"Origin": "http://localhost:3000"})[0] == 200
