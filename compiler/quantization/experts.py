"""The MoE nodes whose weights can be quantized."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from compiler.quantization.blocks import BLOCKS, Format
from compiler.quantization.matrices import tensor_of
from passes.axes import input_of
from passes.experts.weights import StackedTensor
from runtime.graph.facts import Op
from runtime.ops import moe


@dataclass(frozen=True, eq=False)
class Experts:
    node: ir.Node
    geometry: moe.Geometry
    slots: tuple[moe.LayerSlots, ...]  # of fc1 and fc2

    @classmethod
    def of(cls, op: Op) -> Experts:
        return cls(op.node, moe.geometry_of(op), moe.layer_slots(op)[:2])

    @property
    def depth(self) -> int:
        return self.geometry.hidden_size

    @property
    def depths(self) -> tuple[int, int]:
        return self.geometry.hidden_size, self.geometry.width

    def weight(self, layer: int) -> ir.Value:
        return input_of(self.node, self.slots[layer].weight)

    def bias(self, layer: int) -> ir.Value | None:
        slot = self.slots[layer].bias
        return self.node.inputs[slot] if slot < len(self.node.inputs) else None

    def matrices(self, layer: int) -> Iterator[np.ndarray]:
        """Each expert's `[rows, depth]`."""
        tensor = tensor_of(self.weight(layer))
        numbers = range(self.geometry.experts)
        pieces = tensor.pieces(numbers) if isinstance(tensor, StackedTensor) else tensor.numpy()
        return (piece.reshape(-1, self.depths[layer]) for piece in pieces)

    def reason_to_keep(self, form: Format) -> str | None:
        geometry = self.geometry
        if geometry.unsupported:
            return f"no QMoE kernel takes {geometry.unsupported}"
        if geometry.gating not in (None, "interleaved"):
            return "its gate rows and up rows are not interleaved"
        if not all(self.weight(layer).is_initializer() for layer in range(2)):
            return "its weights are not constant"
        if self.format(form) is None:
            return f"no block divides both {geometry.hidden_size} and {geometry.width}"
        return None

    def block(self, form: Format) -> int:
        """The op's `block_size`, which is 0 if a row has one scale."""
        return 0 if any(depth % form.block for depth in self.depths) else form.block

    def format(self, wanted: Format) -> Format | None:
        """QMoE's blocks must divide both depths. Where none does, a short row is one block."""
        smaller = [replace(wanted, block=block) for block in reversed(BLOCKS) if block <= wanted.block]
        if dividing := next(filter(self.block, smaller), None):
            return dividing
        fills_bytes = not any(depth * wanted.bits % 8 for depth in self.depths)
        return replace(wanted, block=BLOCKS[-1]) if fills_bytes and max(self.depths) <= BLOCKS[-1] else None
