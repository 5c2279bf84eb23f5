"""The routes that `runtime tune` found fastest on each adapter, by the key of a product's geometry."""

from __future__ import annotations

import json
from collections.abc import Mapping

from runtime.caching import recall, remember


def winners(adapter: str) -> dict[str, str]:
    return dict(json.loads(recall("routes", adapter) or "{}"))


def remember_winners(adapter: str, found: Mapping[str, str]) -> None:
    remember("routes", adapter, json.dumps(winners(adapter) | dict(found)).encode())
