"""Small tokenizers of each kind, written as JSON since the library's two versions build them differently."""

import json

from runtime.generation.text import Text

SHOWN_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
HIDDEN_BYTES = [byte for byte in range(256) if byte not in SHOWN_BYTES]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
END = "<|eot|>"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "unit": {"$ref": "#/$defs/unit"}},
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"unit": {"enum": ["C", "F"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def spelled(raw):
    """As a byte-level vocabulary spells these bytes."""
    return "".join(chr(byte if byte in SHOWN_BYTES else 256 + HIDDEN_BYTES.index(byte)) for byte in raw)


def save(folder, words, *, special=(), added=(), template=PLAIN_TEMPLATE, byte_fallback=False, merges=(), **parts):
    vocabulary = {word: token for token, word in enumerate([*words, END, *special, *added])}
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    whole = [{"id": vocabulary[w], "content": w, "special": w not in added, **plain} for w in (END, *special, *added)]
    model = {"type": "BPE", "vocab": vocabulary, "merges": list(merges), "byte_fallback": byte_fallback}
    fields = {"version": "1.0", "added_tokens": whole, "model": model, **parts}
    (folder / "tokenizer.json").write_text(json.dumps(fields))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": template}))
    return Text(folder / "model.onnx")


def byte_level(folder, alphabet=range(256), **options):
    return save(folder, spelled(alphabet), pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL, **options)


def byte_fallback(folder, **options):
    """As Llama 2 has."""
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    return save(
        folder,
        [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127)), "▁a"],
        merges=["▁ a"],
        byte_fallback=True,
        normalizer={"type": "Sequence", "normalizers": spaces},
        decoder={"type": "Sequence", "decoders": steps},
        **options,
    )


def metaspace(folder, **options):
    """As T5 has."""
    return save(folder, ["▁", "a", "b", "▁a"], merges=["▁ a"], pre_tokenizer=METASPACE, decoder=METASPACE, **options)


def word_suffix(folder, **options):
    """A token marks the end of a word, as in CLIP. Here that is ` `, and the space shows only before another token."""
    return save(folder, ["a", " "], decoder={"type": "BPEDecoder", "suffix": " "}, **options)


def tokens_of(text, string):
    return text.tokenizer.encode(string, add_special_tokens=False)


def read(text, reply, prompt="", **options):
    """The pieces of the answer, all the reasoning, and the calls."""
    reader = text.reader(tokens_of(text, prompt), **options)
    pieces = list(reader.read_all(tokens_of(text, reply)))
    calls = [(call.name, json.loads(call.arguments)) for call in reader.tool_calls]
    return [answer for answer, _ in pieces], "".join(reasoning for _, reasoning in pieces), calls
