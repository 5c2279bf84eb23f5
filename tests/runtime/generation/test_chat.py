"""Text through `Engine`, `generate` and `chat`, on a small model whose tokens are ASCII characters."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import compiler
import runtime
from runtime.cli.optimizing import optimized_path
from runtime.cli.reply_output import ReplyOutput
from runtime.generation.text.grammar import Grammar
from tests import support
from tests.runtime.generation.text_support import CLOCK, END, PLAIN_TEMPLATE, WEATHER, byte_level

VOCABULARY = 128
QUESTION = [{"role": "user", "content": "Why?"}]
GENERATE = "runtime generate . --backend cpu --prompt Why?"
CHAT = "runtime chat . --backend cpu --max-new-tokens 8"
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 9}, "s": {"type": "string", "maxLength": 4}},
    "required": ["n", "s"],
    "additionalProperties": False,
}


def save_files(folder):
    return byte_level(
        folder,
        [10, *range(32, 127)],
        special=["<think>", "</think>"],
        added=["<tool_call>", "</tool_call>"],
        template="{% if tools %}{{ tools | length }} tools\n{% endif %}" + PLAIN_TEMPLATE,
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    compiler.optimize(support.export(support.LLAMA)).save(folder / "model.opt.onnx")
    save_files(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with runtime.Engine(folder, "cpu", 256) as engine:
        yield engine


@pytest.fixture
def here(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return tmp_path


def forcing(engine, said):
    tokens = engine.tokenize(said)
    return lambda so_far: np.arange(VOCABULARY) == tokens[len(so_far)]


def finished(reply):
    pieces = list(reply)
    done = reply.result()
    assert [piece.token for piece in pieces] == done.tokens
    assert "".join(piece.text for piece in pieces) == done.text
    assert "".join(piece.reasoning for piece in pieces) == done.reasoning
    return done


def test_messages_text_and_token_ids_are_the_same_prompt(engine):
    rendered = "user: Why?\nassistant:"
    first, *others = (finished(engine.submit(each, 12)) for each in (QUESTION, rendered, engine.tokenize(rendered)))
    assert first.text and first.prompt_tokens == len(rendered)
    assert all((other.tokens, other.text) == (first.tokens, first.text) for other in others)
    assert engine.has_tokenizer and engine.token_bytes(engine.tokenize("\n")[0]) == b"\n"


CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("said", "options", "wanted"),
    [
        (f"<think>Hm.</think>So.{END}", {}, ("So.", "Hm.", "stop", 0)),
        ("one, two", {"stop": [", two"]}, ("one", "", "stop", 0)),
        ("one, tw", {"stop": ", two"}, ("one, tw", "", "length", 0)),
        (f"Wait.\n{CALL}{END}", {"tools": [CLOCK]}, ("Wait.", "", "tool_calls", 1)),
        (f"{CALL}<tool_call>{{", {"tools": [CLOCK]}, ("<tool_call>{", "", "length", 1)),
        (f"{CALL}{END}", {"tools": [CLOCK], "tool_choice": "none"}, (CALL, "", "stop", 0)),
    ],
)
def test_how_a_reply_ends(said, options, wanted, engine):
    count = len(engine.tokenize(said))
    done = finished(engine.submit(QUESTION, count, allowed_tokens=forcing(engine, said), **options))
    assert (done.text, done.reasoning, done.finish_reason, len(done.tool_calls)) == wanted


def test_replies_keep_to_their_grammars_beside_others(backend, folder):
    with runtime.Engine(folder, backend, 96, cache_tokens=160, max_requests=4) as engine:
        no_reasoning = {engine.tokenize("<think>")[0]: -np.inf}
        options = {"max_new_tokens": 64, "temperature": 1.0, "logit_bias": no_reasoning}
        free = engine.submit(QUESTION, 24)
        replies = [engine.submit(QUESTION, seed=seed, json_schema=SCHEMA, **options) for seed in range(5)]
        call = engine.submit(QUESTION, tools=[WEATHER, CLOCK], tool_choice=CLOCK, **options)
        endless = engine.submit(QUESTION, json_schema={"const": [1]}, end_tokens=(), **options)
        not_four = np.arange(VOCABULARY) != engine.tokenize("4")[0]
        both = engine.submit(QUESTION, json_schema={"enum": [4, 5]}, allowed_tokens=lambda _: not_four, **options)
        for done in map(finished, replies):
            answer = json.loads(done.text)
            assert done.finish_reason == "stop" and list(answer) == ["n", "s"]
            assert 3 <= answer["n"] <= 9 and len(answer["s"]) <= 4
        [made] = finished(call).tool_calls
        assert made == runtime.ToolCall(made.id, "clock", "{}")
        assert (finished(endless).text, endless.result().finish_reason, finished(both).text) == ("[1]", "stop", "5")
        assert free.result().tokens == engine.submit(QUESTION, 24).result().tokens


def test_a_grammar_that_fails_ends_only_its_own_reply(engine, monkeypatch):
    advance = Grammar.advance
    [wrong] = engine.tokenize("x")

    def leave_it_in_error(grammar, token):
        advance(grammar, token)
        if engine.token_bytes(token) == b"[":
            grammar.matcher.consume_token(wrong)

    monkeypatch.setattr(Grammar, "advance", leave_it_in_error)
    broken, sound = (engine.submit("</think>", json_schema={"const": value}) for value in ([1], "yes"))
    with pytest.raises(runtime.FeedError, match="json_schema cannot be enforced"):
        broken.result()
    assert sound.result().text == '"yes"'


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"stop": ""}, "stop"),
        ({"stop": [5]}, "stop"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"json_schema": "{}"}, "json_schema"),
        ({"json_schema": {"type": "thing"}}, "json_schema"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"prompt": QUESTION[0]}, "prompt"),
        ({"prompt": ""}, "prompt is empty"),
    ],
)
def test_a_bad_argument_is_refused_at_once(options, named, engine):
    with pytest.raises(runtime.FeedError, match=named):
        engine.submit(**{"prompt": QUESTION} | options)


def test_token_ids_need_no_tokenizer(here, engine):
    (here / "tokenizer.json").write_text("{")
    with pytest.warns(UserWarning, match="not a tokenizer"), runtime.Engine(here, "cpu", 32) as bare:
        done = finished(bare.submit([1, 2], 4))
        assert (done.tokens, done.text, bare.has_tokenizer) == (engine.submit([1, 2], 4).result().tokens, "", False)
        for options in ({"prompt": "Why?"}, {"stop": "x"}, {"json_schema": {}}, {"tools": [CLOCK]}):
            with pytest.raises(runtime.FeedError, match="needs a tokenizer"):
                bare.submit(**{"prompt": [1]} | options)


def test_generate_samples_as_the_engine_does(backend, cli, here, engine):
    settings = {"temperature": 0.9, "min_p": 0.2, "repetition_penalty": 1.5, "presence_penalty": 0.5}
    settings |= {"frequency_penalty": 0.5, "seed": 3}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
    messages = [{"role": "system", "content": "Brief."}, *QUESTION]
    wanted = engine.submit(messages, 20, logit_bias={40: 3.0}, **settings).result().text
    line = f"{GENERATE} --backend {backend} --max-new-tokens 20 --system Brief. --logit-bias 40=3 {flags}"
    assert cli(line)[:2] == (0, wanted + "\n")
    assert cli(line, f"--stop={wanted[4:6]}")[1] == wanted[: wanted.index(wanted[4:6])] + "\n"


def test_generate_ends_at_the_tokenizers_end_token(cli, here, engine):
    status, out, err = cli(f"{GENERATE} --logit-bias {engine.tokenize(END)[0]}=99")
    assert (status, out) == (0, "\n") and " 1 new" in err


def test_generate_keeps_reasoning_from_its_output(cli, here, engine, monkeypatch):
    monkeypatch.setattr(runtime.Generator, "generate", lambda *_, **__: engine.tokenize("<think>Hm.</think>\nSo."))
    _, out, err = cli(GENERATE)
    assert out == "So.\n" and "Hm." in err


def test_generate_names_the_settings_that_it_does_not_use(cli, here):
    line = f"{GENERATE} --max-new-tokens 6"
    _, greedy, err = cli(line)
    assert "sampling settings" not in err
    Path("generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6, "top_k": 20}))
    _, out, err = cli(line)
    assert out == greedy and "generation_config.json" in err and "--temperature 0.6 --top-k 20" in err
    assert "sampling settings" not in cli(f"{line} --temperature 1 --top-k 5")[2]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminals_control_characters_are_escaped(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    harmless = "\u200c\u3000\u202f\U0001fae9\t\n"
    ReplyOutput().answer(harmless + "\x1b[2J\r\x9b")
    assert capsys.readouterr().out == harmless + (r"\x1b[2J\r\x9b" if is_terminal else "\x1b[2J\r\x9b")


@pytest.fixture
def submitted(monkeypatch):
    """The messages and the reply of each request."""
    calls = []
    submit = runtime.Engine.submit

    def record(engine, messages, *more, **options):
        calls.append((messages, submit(engine, messages, *more, **options)))
        return calls[-1][1]

    monkeypatch.setattr(runtime.Engine, "submit", record)
    return calls


def typing(monkeypatch, raw):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(raw), "utf-8"))


def test_a_chat_computes_only_what_is_new(cli, here, submitted, monkeypatch):
    typing(monkeypatch, b"\xef\xbb\xbfWhy is the sky blue?\r\n\r\nSure?")
    status, out, _ = cli(f"{CHAT} --system Brief.")
    first, second = (reply.result() for _, reply in submitted)
    assert (status, out) == (0, f"{first.text}\n{second.text}\n")
    assert [each["content"] for each in submitted[1][0]] == ["Brief.", "Why is the sky blue?", first.text, "Sure?"]
    assert second.cached_tokens > first.prompt_tokens - 16


def test_piped_turns_are_utf_8_in_any_locale(cli, here, submitted, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Café?\n".encode("utf-8-sig")), "cp1252"))
    assert cli(CHAT)[0] == 0
    assert submitted[0][0] == [{"role": "user", "content": "Café?"}]


def test_ctrl_c_ends_the_reply_and_not_the_chat(cli, here, submitted, monkeypatch):
    def interrupt_the_first(output, text):
        if len(submitted) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(ReplyOutput, "reasoning", interrupt_the_first)
    typing(monkeypatch, b"One\nTwo\n")
    status, _, err = cli(f"{CHAT} --max-new-tokens 150 --logit-bias 40=99")
    assert status == 0 and "interrupted" in err
    assert [reply.result().finish_reason for _, reply in submitted] == ["cancelled", "length"]


def test_a_long_chat_forgets_its_oldest_turns(cli, here, submitted, monkeypatch):
    typing(monkeypatch, b"Why?\n" * 6 + b"x" * 99)
    status, _, err = cli(f"{CHAT} --max-context 96 --system S")
    assert len(submitted) == 6 and all(messages[0]["content"] == "S" for messages, _ in submitted)
    assert status == 2 and "forgotten" in err and "--max-context" in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "named"),
    [(f"{CHAT} --min-p 2", "min_p"), (f"{CHAT} --stop=", "stop"), (f"{GENERATE} --raw --system S", "--raw")],
)
def test_a_bad_flag_is_one_line(line, named, cli, here):
    status, _, err = cli(line)
    assert status == 2 and named in err and err.count("\n") == 1


def test_chat_says_the_same_with_a_draft(cli, here, monkeypatch):
    replies = []
    for flags in ("", "--draft ngram", "--draft ."):
        typing(monkeypatch, b"Why?\nWhy?\n")
        replies.append(cli(f"{CHAT} {flags}")[:2])
    assert replies == [(0, replies[0][1])] * 3


def test_chat_optimizes_a_model_once(cli, model, monkeypatch):
    for path in model.parent.glob("*.opt.*"):
        path.unlink()
    support.save_tokenizer()
    assert "no chat template" in cli(CHAT)[2]
    save_files(model.parent)
    for said in ("optimizing it", "earlier"):
        typing(monkeypatch, b"Why?\n")
        status, out, err = cli("runtime chat model.onnx --backend cpu --max-new-tokens 4")
        assert status == 0 and out.strip() and said in err
    os.utime("model.opt.onnx", (0, 0))
    assert "is older" in cli(CHAT)[2]
    assert optimized_path(model).stat().st_mtime > 0


def test_a_read_only_folder_is_optimized_into_the_cache(tmp_path, monkeypatch, capsys):
    source = tmp_path / "repository/onnx/model.onnx"
    source.parent.mkdir(parents=True)
    source.write_bytes(support.export(support.LLAMA).SerializeToString())
    save_files(tmp_path / "repository")
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "access", lambda path, _: Path(path) != source.parent)  # modes do not bind root
    path = optimized_path(tmp_path / "repository")
    assert path.is_relative_to(tmp_path / "cache") and list(source.parent.iterdir()) == [source]
    assert optimized_path(source) == path and "earlier" in capsys.readouterr().err
    with runtime.Engine(path, "cpu", 64) as engine:
        assert engine.submit(QUESTION, 4).result().text
