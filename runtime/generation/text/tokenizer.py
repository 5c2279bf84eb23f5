"""A `tokenizer.json`, with either major version of the tokenizers library."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from runtime.errors import FeedError, ModelError
from runtime.io.text_files import decoded

INCOMPLETE = "\ufffd"  # what decoding gives for bytes that are not a whole character
SURROGATE = re.compile("[\ud800-\udfff]")  # half of a pair, which JSON can spell and UTF-8 cannot

# A byte-level vocabulary spells these bytes as themselves, and the others as the characters from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)) - set(_VISIBLE_BYTES))
_TO_LATIN_1 = dict(enumerate(_OTHER_BYTES, 0x100))


class Tokenizer:
    """It neither truncates nor pads, whatever its file says. Any thread may call it.

    Attributes:
        source: The text of the file.
        added: The id of each token that is matched whole, such as `<think>`.
        special: The spelling of those that decoding leaves out.
        fallback_bytes: The byte of each token like `<0xE4>`, which spells what the vocabulary lacks.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ModelError(f"{path} is missing; copy the model's tokenizer files beside it")
        try:
            self.source = decoded(path.read_bytes(), path)
            loaded: Any = tokenizers.Tokenizer.from_str(self.source)
            self._is_compiled = hasattr(loaded, "compile")  # from tokenizers 1.0, only a compiled one encodes
            if self._is_compiled:
                loaded.truncation = None
                loaded.padding = None
                loaded = loaded.compile()
            else:
                loaded.no_truncation()
                loaded.no_padding()
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{path} is not a tokenizer: {error}") from error
        self._library = loaded
        added = loaded.added_tokens if self._is_compiled else loaded.get_added_tokens_decoder()
        self.added: dict[str, int] = {each.content: token for token, each in added.items()}
        self.special: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self.fallback_bytes = self._find_fallback_bytes()
        self._bytes: dict[int, bytes] = {}

    def _find_fallback_bytes(self) -> dict[int, bytes]:
        found = {}
        for byte in range(256):
            spelling = f"<0x{byte:02X}>"
            token = self.token_of(spelling)
            if token is not None and spelling not in self.decode([token]):
                found[token] = bytes([byte])
        return found

    @property
    def size(self) -> int:
        return int(self._library.get_vocab_size())

    def token_of(self, spelling: str) -> int | None:
        return self._library.token_to_id(spelling)

    def spelling_of(self, token: int) -> str | None:
        return self._library.id_to_token(token)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = json.dumps(text[error.start])
            raise FeedError(f"the prompt is not valid Unicode: it has {half}, half of a surrogate pair") from None
        try:
            # Unlike `encode`, this lets other threads run meanwhile.
            [encoding] = self._library.encode_batch([text], add_special_tokens=add_special_tokens)
        except Exception as error:  # the library raises nothing narrower
            raise FeedError(f"the tokenizer cannot encode the prompt: {error}") from error
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        return str(self._library.decode(tokens, skip_special_tokens=not keep_special))

    def decode_after(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        return self.decode([*context, *tokens])[len(self.decode(context)) :]

    def stream_step(self, context: Sequence[int], tokens: Sequence[int]) -> str | None:
        """As `decode_after`, but None if that is empty or ends in part of a character."""
        if self._is_compiled:
            return self._library.decode_stream(list(context), skip_special_tokens=True).step(list(tokens))
        stream: Any = tokenizers.decoders.DecodeStream(list(context), skip_special_tokens=True)
        return stream.step(self._library, list(tokens))

    def token_bytes(self, token: int) -> bytes:
        """What it adds in the middle of a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self.fallback_bytes.get(token) or self._spelled_bytes(token)
        return self._bytes[token]

    def _spelled_bytes(self, token: int) -> bytes:
        if token in self.special:
            return self.special[token].encode()
        spelling = self._library.id_to_token(token)
        if INCOMPLETE in self.decode([token]) and INCOMPLETE not in spelling:
            return spelling.translate(_TO_LATIN_1).encode("latin-1")
        return self.decode_after([token], [token]).encode()  # the first loses its leading space
