"""Small inputs that lie side by side on the device, and get there in one copy. The card idles during each call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from runtime.backends.base import Device, Span

_MAX_BYTES = 64 << 10
_UNUSED = 0xFF  # between the inputs. The tests fill an arena with it, and look for kernels that wrote there


class Inbox:
    """It takes as many of `inputs`, from the first on, as follow one another and are small. `keys` names those."""

    def __init__(self, device: Device, inputs: Mapping[Hashable, tuple[Span, np.dtype]]) -> None:
        spans = _side_by_side([span for span, _ in inputs.values()])
        staging = np.full(sum(span.size for span in spans), _UNUSED, np.uint8)
        self._views: dict[Hashable, np.ndarray] = {}
        for (key, (_, dtype)), span in zip(inputs.items(), spans, strict=False):
            start = span.offset - spans[0].offset
            self._views[key] = staging[start : start + span.size].view(dtype)
        self.keys = self._views.keys()
        self._send = device.writer(spans[0]._replace(size=staging.size), staging) if spans else None

    def send(self, values: Mapping[Any, Any]) -> bool:
        """Queue the copy, unless one of the arrays is not on the host. They are not read after the call."""
        for key, view in self._views.items():
            array = values[key]
            if type(array) is not np.ndarray:
                return False
            view[: array.size] = array.ravel()
        if self._send:
            self._send()
        return True


def _side_by_side(spans: list[Span]) -> list[Span]:
    taken: list[Span] = []
    size = 0
    for span in spans:
        follows = span.memory is spans[0].memory and span.offset == spans[0].offset + size
        size += span.size
        if not follows or size > _MAX_BYTES:
            break
        taken.append(span)
    return taken
