"""What must hold with every version of the tokenizers library."""

import json
import random
from unittest import mock

import pytest

from runtime.errors import FeedError
from runtime.generation.text import Text
from runtime.generation.text.reader import checked_stops
from runtime.generation.text.tools import checked_tools
from tests.runtime.generation.text_support import (
    END,
    WEATHER,
    byte_fallback,
    byte_level,
    metaspace,
    read,
    tokens_of,
    word_suffix,
)
from tests.support import save_tokenizer


def test_tokens_past_the_vocabulary_have_no_text(tmp_path, monkeypatch):
    """A model whose embedding is padded can sample them."""
    monkeypatch.chdir(tmp_path)
    save_tokenizer()
    text = Text(tmp_path / "model.onnx")
    prompt = text.encode("w1 w2", chat=False)
    assert prompt == [1, 2]
    assert "".join(text.stream(prompt, [3, 128, 2**31 - 1, 4])) == " w3 w4"


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_characters_of_several_tokens_stay_whole(kind, tmp_path):
    text = kind(tmp_path)
    said = "a 鑫淼焱垚犇 🫨\u200c\ufffd\nb"
    pieces = read(text, said)[0]
    assert "".join(pieces) == said
    assert pieces[-1] == "", "all has come by the last token"
    assert b"".join(map(text.tokenizer.token_bytes, tokens_of(text, said))).lstrip() == said.encode()


@pytest.mark.parametrize("kind", [byte_level, byte_fallback, metaspace, word_suffix])
def test_the_pieces_of_any_tokens_join_to_their_decoding(kind, tmp_path):
    text = kind(tmp_path)
    draws = random.Random(0)
    stretches = [tokens_of(text, each) for each in ("a", " a", " ", "中", "🫨", "\n", END)]
    stretches += [each[:-1] for each in stretches] + [each[1:] for each in stretches]
    stretches.append([text.tokenizer.size + 5])
    for _ in range(500):
        tokens = [token for each in draws.choices(stretches, k=draws.randrange(9)) for token in each]
        assert "".join(text.stream([], tokens)) == text.tokenizer.decode(tokens), tokens


@pytest.mark.parametrize("kind", [byte_fallback, metaspace])
def test_a_space_survives_special_tokens(kind, tmp_path):
    text = kind(tmp_path)
    [word] = tokens_of(text, "a")
    padding = [*text.end_tokens] * 12
    assert "".join(text.stream([word, *padding], [word, *padding, word])) == " a a"


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
@pytest.mark.parametrize(
    ("stop", "said", "answer", "unread"),
    [
        ("END", "one EN two END, three", "one EN two ", ", three"),
        (["bcd", "abce"], "abcd!", "a", "!"),
        ("aab", "aaab!", "a", "!"),
        ("\n\n", "one\ntwo\n\n\n\n", "one\ntwo", "\n\n"),
        ("\n", "\none", "", "one"),
        ("文", "中文字", "中", "字"),
        ("END", "one EN", "one EN", ""),
        ("\n", "<think>\nso\n</think>\n\none\ntwo", "one", "two"),
        ("so", "<think>so</think>it is so!", "it is ", "!"),
    ],
)
def test_an_answer_ends_before_a_stop_string(kind, stop, said, answer, unread, tmp_path):
    text = kind(tmp_path)
    tokens = iter(tokens_of(text, said))
    assert "".join(text.stream([], tokens, stops=checked_stops(stop))) == answer
    assert text.tokenizer.decode(list(tokens)) == unread


@pytest.mark.parametrize("how", ["special", "added", "spelled out"])
@pytest.mark.parametrize(
    ("opener", "closer"), [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]
)
def test_reasoning_is_kept_from_the_answer(how, opener, closer, tmp_path):
    tags = [opener.removesuffix("thought"), closer]
    text = byte_level(tmp_path, **({"template": opener + closer} if how == "spelled out" else {how: tags}))
    for prompt, start in (("Why?", f"\n{opener}\n"), (f"Why?{opener}\n", "")):
        pieces, reasoning, _ = read(text, f"{start}1 < 2\n\nso\n{closer}\n\nYes.\n{END}", prompt)
        assert (reasoning, "".join(pieces)) == ("1 < 2\n\nso", "Yes.\n")
    assert read(text, f"{opener}cut short {closer[:3]}")[1] == f"cut short {closer[:3]}"
    assert "".join(read(text, " No.", f"{opener}\n\n{closer}")[0]) == " No."


def test_a_tag_that_an_answer_mentions_stays_in_it(tmp_path):
    text = byte_level(tmp_path, added=["<think>", "</think>", "<tool_call>"])
    said = "Write <think>x</think> or <tool_call>{}"
    pieces, reasoning, calls = read(text, said)
    assert ("".join(pieces), reasoning, calls) == (said, "", [])


def test_a_template_sees_what_transformers_gives_it(tmp_path):
    template = "{{ tools is none }} {{ documents is none }} {{ eos_token }} {{ {'b': '<é>', 'a': 1} | tojson }}"
    text = byte_level(tmp_path, template=template)
    assert text.render([{"role": "user", "content": ""}]) == f'True True {END} {{"b": "<é>", "a": 1}}'


def test_tools_choose_the_template_that_is_meant_for_them(tmp_path):
    listed = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
    ]
    text = byte_level(tmp_path, template=listed)
    question = [{"role": "user", "content": ""}]
    assert text.render(question) == "plain"
    assert text.render(question, checked_tools([WEATHER], "auto")) == "weather"


@pytest.mark.parametrize("content", ["ab", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]])
def test_a_template_that_reads_only_parts_is_given_parts(content, tmp_path):
    template = "{% for m in messages %}<{% for part in m.content %}{{ part.text }}{% endfor %}>{% endfor %}"
    assert byte_level(tmp_path, template=template).render([{"role": "user", "content": content}]) == "<ab>"


@pytest.mark.parametrize(
    ("config", "eos"),
    [({"eos_token": None}, END), ({"eos_token": "a"}, END), ({"eos_token": "a", "added_tokens_decoder": {}}, "a")],
)
def test_the_map_of_special_tokens_wins_over_a_config_in_the_old_form(config, eos, tmp_path):
    byte_level(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "{{ eos_token }}"}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": END}}))
    text = Text(tmp_path / "model.onnx")
    assert text.render([{"role": "user", "content": ""}]) == eos
    assert text.end_tokens == set(tokens_of(text, eos))


@pytest.mark.parametrize(
    ("template", "cause"), [([{"name": "rag", "template": "x"}], '"default".* only rag'), ("a\n\n{% if %}", "line 3")]
)
def test_a_template_that_cannot_be_used_says_why(template, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        byte_level(tmp_path, template=template).render([{"role": "user", "content": ""}])


def test_messages_are_adapted_for_the_template(tmp_path):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
    ]
    before = json.dumps(messages)
    system, assistant, _ = json.loads(byte_level(tmp_path, template="{{ messages | tojson }}").render(messages))
    assert system == {"role": "system", "content": "Be brief."}
    assert "content" not in assistant and assistant["reasoning_content"] == assistant["thinking"] == "Hm."
    assert assistant["tool_calls"] == [call | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    older = byte_level(tmp_path, template="{% for m in messages %}{{ m.content + '|' }}{% endfor %}")
    assert older.render(messages) == "Be brief.||Rain|"

    mistral = "{# [TOOL_CALLS] role == 'developer' #}{{ messages | tojson }}"
    developer, assistant, result = json.loads(byte_level(tmp_path, template=mistral).render(messages))
    assert developer["role"] == "developer"
    assert assistant["tool_calls"][0]["id"] == result["tool_call_id"] and len(result["tool_call_id"]) == 9
    assert json.dumps(messages) == before


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ("hello", r"messages\[0\] must"),
        ({"content": "x"}, r"\.role"),
        ({"role": "king", "content": "x"}, r"\.role"),
        ({"role": "", "content": "x"}, r"\.role"),
        ({"role": "user"}, r"\.content is missing"),
        ({"role": "user", "content": 5}, r"\.content"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}, r"\.content\[0\]"),
        ({"role": "user", "content": "\ud83d"}, "surrogate"),
        ({"role": "assistant", "tool_calls": "f"}, r"\.tool_calls must"),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}, r"\.arguments"),
    ],
)
def test_a_bad_message_is_named(message, named, tmp_path):
    with pytest.raises(FeedError, match=named):
        byte_level(tmp_path, template="{{ messages[0].role or '' }}{{ messages[0].content }}").encode_messages(
            [message]
        )


def test_runs_that_any_reply_has_had_need_no_call_of_the_library(tmp_path, monkeypatch):
    text = byte_level(tmp_path)
    first, second = tokens_of(text, "aab中"), tokens_of(text, "a中bba" * 50)
    list(text.stream([], first))
    monkeypatch.setattr(text.tokenizer, "_library", mock.Mock(**{"decode.return_value": ""}))
    monkeypatch.setattr("tokenizers.decoders.DecodeStream", None)
    assert "".join(text.stream([], second)) == "a中bba" * 50
