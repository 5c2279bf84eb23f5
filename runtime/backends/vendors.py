"""How much parallel work each vendor's WebGPU adapters are taken to need, since WebGPU does not say.

The figure is a count of multiprocessors. It sets tile shapes, split counts, and where Split-K takes over: below about
4096 results for each, or 16384 above 64 rows. Intel's figures put the first near where onnxruntime has measured it.
"""

from __future__ import annotations

from typing import NamedTuple


class _Multiprocessors(NamedTuple):
    discrete: int
    integrated: int


_APPLE = 0x106B
_BY_PCI_VENDOR_ID = {
    0x10DE: _Multiprocessors(discrete=128, integrated=16),  # NVIDIA
    0x1002: _Multiprocessors(discrete=64, integrated=12),  # AMD
    0x8086: _Multiprocessors(discrete=16, integrated=8),  # Intel
    _APPLE: _Multiprocessors(discrete=16, integrated=16),
}
_UNKNOWN_VENDOR = _Multiprocessors(discrete=32, integrated=8)
_SOFTWARE = 4


def multiprocessors(vendor_id: int, adapter_type: str, name: str) -> int:
    if adapter_type == "CPU":
        return _SOFTWARE
    if name.startswith("Apple"):  # Metal gives no vendor id
        vendor_id = _APPLE
    counts = _BY_PCI_VENDOR_ID.get(vendor_id, _UNKNOWN_VENDOR)
    return counts.integrated if adapter_type == "IntegratedGPU" else counts.discrete
