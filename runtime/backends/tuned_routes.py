"""The routes that `runtime tune` found fastest on each adapter, by the key of a matmul's geometry."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping

from runtime.io.cache_folder import recall, remember

_updating = threading.Lock()


def tuned_routes(adapter: str) -> dict[str, str]:
    return dict(json.loads(recall("routes", adapter) or "{}"))


def remember_tuned_routes(adapter: str, found: Mapping[str, str]) -> None:
    with _updating:
        remember("routes", adapter, json.dumps(tuned_routes(adapter) | dict(found)).encode())
