"""Finding strings in a text that comes in pieces."""

from __future__ import annotations

import re
from collections.abc import Iterable

_NOTHING = "(?!)"


class Markers:
    """A set of strings.

    Attributes:
        find: Gives the match of the first one in a text, or None.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = tuple(strings)
        self.find = re.compile("|".join(map(re.escape, self.strings)) or _NOTHING).search
        initials = sorted({re.escape(string[0]) for string in self.strings})
        self._find_initial = re.compile("|".join(initials) or _NOTHING).search

    def undecided_from(self, text: str) -> int:
        """Where the end of the text may be the beginning of a marker; or else the text's length."""
        initial = self._find_initial(text)
        while initial:
            tail = text[initial.start() :]
            if any(string.startswith(tail) for string in self.strings):
                return initial.start()
            initial = self._find_initial(text, initial.end())
        return len(text)
