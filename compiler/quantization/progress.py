"""Progress bars, on a terminal and if they are wanted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


@dataclass(frozen=True)
class Progress:
    is_wanted: bool

    def __call__(self, items: Sequence[Item], label: str, unit: str) -> Iterable[Item]:
        return tqdm(items, label, unit=unit, leave=False, disable=None if self.is_wanted else True)
