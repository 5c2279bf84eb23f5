"""How much parallel work each vendor's WebGPU adapters are taken to need, since WebGPU does not say.

The figure is a count of multiprocessors. It sets tile shapes, split counts, and where Split-K takes over: below about
4096 results for each. Intel's put that point near where onnxruntime has measured it.
"""

from __future__ import annotations

# By PCI vendor id: for a discrete adapter, and for an integrated one.
_MULTIPROCESSORS = {
    0x10DE: (128, 16),  # NVIDIA
    0x1002: (64, 12),  # AMD
    0x8086: (16, 8),  # Intel
    0x106B: (16, 16),  # Apple
}
_UNKNOWN, _SOFTWARE = (32, 8), 4


def multiprocessors(vendor_id: int, adapter_type: str, name: str) -> int:
    if adapter_type == "CPU":
        return _SOFTWARE
    vendor_id = 0x106B if name.startswith("Apple") else vendor_id  # Metal gives no vendor id
    return _MULTIPROCESSORS.get(vendor_id, _UNKNOWN)[adapter_type == "IntegratedGPU"]
