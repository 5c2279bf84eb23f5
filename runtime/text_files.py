"""Reading text as editors and shells save it."""

from __future__ import annotations

import codecs
import warnings

from runtime.errors import FeedError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)


def _encoding(raw: bytes) -> str:
    if marked := next((name for marks, name in _MARKS if raw.startswith(marks)), None):
        return marked
    if 0 in raw:  # no text has a null, but UTF-16 has one beside each ASCII character
        return "utf-16-le" if raw[1::2].count(0) >= raw[::2].count(0) else "utf-16-be"
    return "utf-8"


def decoded(raw: bytes, label: object) -> str:
    """UTF-8, UTF-16, UTF-32 with its mark, or else Windows-1252. Every line ends with a line feed alone."""
    encoding = _encoding(raw)
    for attempt in (encoding, *["cp1252"] * (encoding == "utf-8")):
        try:
            text = raw.decode(attempt)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            if attempt != encoding:
                warnings.warn(f"{label} is not UTF-8, so it is read as Windows-1252", stacklevel=2)
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise FeedError(f"{label} is not text in a known encoding; save it as UTF-8")
