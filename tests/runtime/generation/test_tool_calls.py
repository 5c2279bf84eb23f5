"""Each family's tool calls: they are read, and a grammar admits them and nothing else."""

import json
from typing import NamedTuple

import numpy as np
import pytest

from runtime.errors import FeedError
from runtime.generation.text.tools import checked_tools
from tests.runtime.generation.text_support import CLOCK, END, WEATHER, byte_fallback, byte_level, read, tokens_of

ARGUMENTS = {"city": "42", "days": 3, "unit": "C"}
JSON = json.dumps(ARGUMENTS)
XML = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in ARGUMENTS.items())
HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TOOLS = checked_tools([WEATHER, CLOCK], "auto")


class Model(NamedTuple):
    files: dict
    call: str
    thought: str = ""
    answer_header: str = ""


QWEN_TOKENS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
MODELS = {
    "qwen": Model(
        {"added": QWEN_TOKENS},
        f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>',
        "<think>\nHm.\n</think>\n\n",
    ),
    "qwen, spelled out": Model(
        {"template": "<tool_call></think>"},
        f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>',
        "<think>\nHm.\n</think>\n\n",
    ),
    "qwen xml": Model(
        {"added": QWEN_TOKENS, "template": "<tool_call><function=<parameter="},
        f"<tool_call>\n<function=weather>\n{XML}</function>\n</tool_call>",
        "<think>\nHm.\n</think>\n\n",
    ),
    "llama": Model({"special": ["<|python_tag|>"]}, f'{{"name": "weather", "parameters": {JSON}}}'),
    "mistral list": Model({"special": ["[TOOL_CALLS]"]}, f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}}}]'),
    "mistral": Model(
        {"special": ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]},
        f"[TOOL_CALLS]weather[ARGS]{JSON}",
        "[THINK]Hm.[/THINK]",
    ),
    "gpt-oss": Model(
        {"special": HARMONY},
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        ANALYSIS,
        "<|channel|>final<|message|>",
    ),
}


def admits(text, reply, *, schema=None, tools=None, prompt="?"):
    grammar = text.grammar(tokens_of(text, prompt), schema, tools, text.end_tokens)
    for token in tokens_of(text, reply + END):
        if not grammar.mask()[token // 32] >> token % 32 & 1:
            return False
        if token not in text.end_tokens:
            grammar.advance(token)
    return True


@pytest.mark.parametrize("name", MODELS)
def test_a_call_is_read_and_admitted(name, tmp_path):
    files, call, thought, _ = MODELS[name]
    text = byte_level(tmp_path, **files)
    pieces, reasoning, calls = read(text, thought + call + END, tools=TOOLS)
    assert ("".join(pieces), reasoning, calls) == ("", "Hm." if thought else "", [("weather", ARGUMENTS)])
    required = checked_tools([WEATHER, CLOCK], "required")
    assert admits(text, call, tools=required) and admits(text, thought + call, tools=required)
    for wrong in (thought, thought + "Rain.", call.replace("3", "x"), call.replace("weather", "whether"), call + "!"):
        assert not admits(text, wrong, tools=required), wrong
    assert not admits(text, call, tools=checked_tools([WEATHER, CLOCK], CLOCK))


@pytest.mark.parametrize("name", MODELS)
def test_a_schema_holds_once_reasoning_has_ended(name, tmp_path):
    files, call, thought, header = MODELS[name]
    text = byte_level(tmp_path, **files)
    schema = {"type": "array", "items": {"type": "string"}}
    assert admits(text, f'{thought}{header}["a"]', schema=schema) and admits(text, f"{header}[]", schema=schema)
    assert not admits(text, f"{thought}{header}[1]", schema=schema)
    assert not admits(text, call, schema=schema)
    assert admits(text, call, schema=schema, tools=TOOLS)
    answer = '["<function=clock></function>"]'
    pieces, _, calls = read(text, thought + header + answer, tools=TOOLS, has_schema=True)
    assert ("".join(pieces), calls) == (answer, [])


def test_a_prompt_may_open_or_close_the_reasoning(tmp_path):
    text = byte_level(tmp_path, added=QWEN_TOKENS)
    schema = {"const": 1}
    assert admits(text, "Hm.</think>\n\n1", schema=schema, prompt="<think>\n")
    assert not admits(text, "1", schema=schema, prompt="<think>\n")
    assert not admits(text, "<think></think>1", schema=schema, prompt="<think>\n\n</think>\n\n")


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
@pytest.mark.parametrize("name", MODELS)
def test_whatever_the_grammar_admits_is_read_as_a_call(name, kind, tmp_path):
    text = kind(tmp_path, **MODELS[name].files)
    properties = {"on": {"type": "boolean"}, "unit": {"enum": ["1", "C"]}, "at": {"enum": [[1], None, 2.5]}}
    parameters = {"properties": properties, "required": ["on", "unit"], "additionalProperties": False}
    tools = checked_tools([{"function": {"name": "set", "parameters": parameters}}, CLOCK], "required")
    prompt = tokens_of(text, {"mistral": "[/THINK]", "gpt-oss": "<|end|>"}.get(name, "</think>"))  # no more reasoning
    random = np.random.default_rng(0)
    for _ in range(10):
        grammar = text.grammar(prompt, None, tools, frozenset(text.end_tokens))
        tokens = []
        while len(tokens) < 2000:
            token = int(random.choice(np.flatnonzero(np.unpackbits(grammar.mask().view(np.uint8), bitorder="little"))))
            if token in text.end_tokens:
                break
            grammar.advance(token)
            tokens.append(token)
        reader = text.reader(prompt, continues=False, tools=tools)
        assert not any(answer for answer, _ in reader.read_all(tokens)) and reader.tool_calls
        for call in reader.tool_calls:
            given = json.loads(call.arguments)
            assert given == {} if call.name == "clock" else {"on", "unit"} <= set(given)
            assert all(value in properties[key].get("enum", (True, False)) for key, value in given.items())


@pytest.mark.parametrize(
    ("name", "said", "answer", "called"),
    [
        ("qwen", "Wait.\n\n@\n@", "Wait.", ["weather", "weather"]),
        ("qwen", '@\n<tool_call>\n{"name": "clo', '<tool_call>\n{"name": "clo', ["weather"]),
        ("qwen", "<tool_call>oops</tool_call>@", "<tool_call>oops</tool_call>", ["weather"]),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"x": "</tool_call>"}}</tool_call>', "", ["f"]),
        ("qwen", '<tool_call>{"name": "f", "arguments": "{}"}', "", ["f"]),
        ("qwen", "1 <tool \n", "1 <tool \n", []),
        ("qwen xml", "Wait.\n<function=clock>\n</function>\n</tool_call>", "Wait.", ["clock"]),
        ("llama", "<|python_tag|>@; @", "", ["weather", "weather"]),
        ("llama", '{"type": "function", "name": "clock", "parameters": {}}', "", ["clock"]),
        ("llama", f"<function=weather>{JSON}</function>", "", ["weather"]),
        ("llama", '{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}', []),
        ("mistral list", '[TOOL_CALLS] [{"name": "clock", "arguments": {}}, {"name": "f"}]', "", ["clock", "f"]),
        ("mistral", "Wait.@[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}", "Wait.", ["weather", "clock"]),
        ("gpt-oss", " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>", "", ["clock"]),
        ("gpt-oss", "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant@", "Wait.", ["weather"]),
        ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>Set to=5.<|return|>", "Set to=5.", []),
    ],
)
def test_other_forms_of_a_reply(name, said, answer, called, tmp_path):
    """`@` stands for the model's usual call."""
    text = byte_level(tmp_path, **MODELS[name].files)
    pieces, _, calls = read(text, said.replace("@", MODELS[name].call), tools=TOOLS)
    assert ("".join(pieces), [each for each, _ in calls]) == (answer, called)


@pytest.mark.parametrize(
    ("tools", "choice", "named"),
    [
        (WEATHER, "auto", "tools must be a list"),
        ([{"type": "web_search"}], "auto", r"tools\[0\] must"),
        ([{"function": {"name": 'a"b'}}], "auto", r"tools\[0\].function.name"),
        ([CLOCK, CLOCK], "auto", r"tools\[1\].function.name"),
        ([{"function": {"name": "f", "parameters": []}}], "auto", "parameters"),
        ([{"function": {"name": "f", "parameters": {"properties": []}}}], "auto", "properties"),
        ([{"function": {"name": "f", "parameters": {"enum": {1}}}}], "auto", "not valid JSON"),
        (None, "required", "tool_choice"),
        ([CLOCK], "always", "tool_choice"),
        ([CLOCK], WEATHER, "tool_choice"),
    ],
)
def test_bad_tools_are_named(tools, choice, named):
    with pytest.raises(FeedError, match=named):
        checked_tools(tools, choice)


@pytest.mark.parametrize("is_single", [False, True])
def test_a_second_call_can_be_forbidden(is_single, tmp_path):
    text = byte_level(tmp_path, **MODELS["qwen"].files)
    twice = "\n".join([MODELS["qwen"].call] * 2)
    required = checked_tools([WEATHER], "required", is_single=is_single)
    assert admits(text, twice, tools=required, prompt="") != is_single
    calls = read(text, twice, tools=checked_tools([WEATHER], "auto", is_single=is_single))[2]
    assert len(calls) == (1 if is_single else 2)


@pytest.mark.parametrize(("code", "is_taken"), [("a", True), ("b", False)])
def test_arguments_are_held_to_as_much_as_can_be_enforced(code, is_taken, tmp_path):
    properties = {
        "mail": {"anyOf": [{"type": "string", "pattern": r"^(?!\.).+@.+$"}]},
        "maximum": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "pattern": {"type": "string", "pattern": "^a$"},
    }
    tools = checked_tools([{"function": {"name": "f", "parameters": {"properties": properties}}}], "required")
    text = byte_level(tmp_path)
    said = json.dumps({"name": "f", "parameters": {"mail": "a@b", "maximum": -5, "pattern": code}})
    assert admits(text, said, tools=tools, prompt="") == is_taken


@pytest.mark.parametrize(
    ("schema", "reason"),
    [({"pattern": "(?!a)"}, "regex parse error: look-around"), ({"oneOf": [{}, {}]}, "oneOf .* not supported$")],
)
def test_a_schema_that_cannot_be_enforced_says_why(schema, reason, tmp_path):
    with pytest.raises(FeedError, match=f"^json_schema cannot be enforced: {reason}"):
        byte_level(tmp_path).grammar([], schema, None, frozenset())


def test_a_grammar_ends_the_reasoning_that_a_prompt_has_begun(tmp_path):
    text = byte_level(tmp_path)  # whose files say nothing of reasoning
    for said, is_taken in (("Hm.</think>1", True), ("1", False)):
        assert admits(text, said, schema={"const": 1}, prompt="<think>") == is_taken


def test_a_call_with_half_a_surrogate_pair_can_be_sent_back(tmp_path):
    text = byte_level(tmp_path, template="{{ messages | tojson }}")
    said = r'{"name": "weather", "parameters": {"city": "\ud83d\ude00\ud83d"}}'
    [(name, arguments)] = read(text, said, tools=TOOLS)[2]
    assert arguments == {"city": "😀\ufffd"}
    call = {"function": {"name": name, "arguments": json.dumps(arguments)}}
    assert "😀" in text.tokenizer.decode(text.encode_messages([{"role": "assistant", "tool_calls": [call]}]))
