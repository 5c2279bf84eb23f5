"""Devices that need not be present: what the planner has to know of some common ones."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from runtime.errors import FeedError
from runtime.io.sizes import parse_size
from runtime.ops.routing import Target

_WEBGPU = Target("webgpu", multiprocessors=128, shared_bytes=16 << 10, binding_bytes=2 << 30)
# The first of each backend stands in where no device is present.
DEVICES = {
    "h100": Target("cuda", architecture=90, multiprocessors=132, shared_bytes=227 << 10),
    "a100": Target("cuda", architecture=80, multiprocessors=108, shared_bytes=163 << 10),
    "rtx4090": Target("cuda", architecture=89, multiprocessors=128, shared_bytes=99 << 10),
    "rtx3090": Target("cuda", architecture=86, multiprocessors=82, shared_bytes=99 << 10),
    "t4": Target("cuda", architecture=75, multiprocessors=40, shared_bytes=64 << 10),
    "b200": Target("cuda", architecture=100, multiprocessors=148, shared_bytes=227 << 10),
    "rtx5090": Target("cuda", architecture=120, multiprocessors=170, shared_bytes=99 << 10),
    "webgpu": _WEBGPU,
    "webgpu-baseline": replace(
        _WEBGPU,
        float16=False,
        int64=False,
        subgroups=False,
        bindings=8,
        binding_bytes=128 << 20,
        buffer_bytes=256 << 20,
    ),
}
# One card of each compute capability, by the name that `cuda:NAME` takes.
ARCHITECTURES = {f"sm{target.architecture}": target for target in DEVICES.values() if target.backend == "cuda"}
_FIELDS = (
    "architecture",
    "multiprocessors",
    "shared_bytes",
    "binding_bytes",
    "buffer_bytes",
    "bindings",
    "float16",
    "int64",
    "subgroups",
)


def described(backend: str, description: str = "") -> tuple[str, Target]:
    """A label and a target from a device's name, from `field=value` pairs, or from both, separated by commas."""
    names = [name for name, target in DEVICES.items() if backend in ("auto", target.backend)]
    parts = [part.strip().lower() for part in description.split(",") if part.strip()]
    name = parts.pop(0) if parts and parts[0] in names else names[0]
    changes: dict[str, Any] = {}
    for part in parts:
        field, _, value = map(str.strip, part.partition("="))
        if field not in _FIELDS or not value:
            raise FeedError(
                f"a device is one of {', '.join(names)}, or FIELD=VALUE for {', '.join(_FIELDS)}; not {field!r}"
            )
        is_flag = isinstance(getattr(DEVICES[name], field), bool)
        changes[field] = _parse_flag(field, value) if is_flag else parse_size(value)
    return ", ".join([name, *parts]), replace(DEVICES[name], **changes)


def _parse_flag(field: str, value: str) -> bool:
    if value not in ("0", "1", "false", "true"):
        raise FeedError(f"{field} is true or false, not {value!r}")
    return value in ("1", "true")
