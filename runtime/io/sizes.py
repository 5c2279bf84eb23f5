"""Byte counts as people write and read them."""

from __future__ import annotations

import numbers
import re
from decimal import Decimal

from runtime.errors import FeedError

_SIZE = re.compile(r"(\d{1,30}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?(b|bytes?)?", re.IGNORECASE)
_PREFIXES = ("", "k", "m", "g", "t")  # by power


def parse_size(size: int | str) -> int:
    """`8GiB` and `8G` are powers of 1024, and `8GB` is a power of 1000, in any case and with or without a space."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 < size < 2**63:
        return int(size)
    match = _SIZE.fullmatch(size.strip()) if isinstance(size, str) else None
    if match is None or Decimal(match[1]) == 0:
        raise FeedError(f"{size!r} is not a size; write it like 8GiB, 500MB or a number of bytes")
    number, prefix, binary, unit = match.groups()
    base = 1000 if unit and not binary else 1024
    power = _PREFIXES.index((prefix or "").lower())
    return int(Decimal(number) * base**power)


def shown_size(size: int | None) -> str:
    if size is None:
        return "unknown"
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES) - 1)
    if power == 0:
        return f"{size} B"
    decimals = 2 if power > 2 else 1
    return f"{size / 1024**power:.{decimals}f} {_PREFIXES[power].upper()}iB"
