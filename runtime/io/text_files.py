"""Reading text as editors and shells save it."""

from __future__ import annotations

import json
import warnings

from runtime.errors import FeedError


def decoded(raw: bytes, label: object) -> str:
    """UTF-8, UTF-16 or UTF-32, or else Windows-1252. Every line ends with a line feed alone."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", "replace")
        if "\0" not in text:
            warnings.warn(f"{label} is not Unicode, so it is read as Windows-1252", stacklevel=2)
    if "\0" in text:
        raise FeedError(f"{label} is not text in a known encoding; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
