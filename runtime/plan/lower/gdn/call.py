"""What the lowering of a GatedDeltaNet route is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gdn import Geometry
from runtime.plan.ir.kernel import Function, Kernel, Store, writer
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.lower.gdn.operands import Operands
from runtime.plan.lower.gdn.state import StateBuffers


@dataclass(frozen=True, kw_only=True)
class DeltaCall:
    """A node with its route chosen and its buffers made. The route appends its kernels to `program`."""

    program: Program
    geometry: Geometry
    label: str  # of its kernels
    operands: Operands
    output: Buffer  # [token, head, value channel]
    state: StateBuffers
    state_update: Buffer  # empty unless the node captures tokens
    regions: Mapping[str, Buffer]  # the scratch memory of the route's recipe

    @property
    def total_heads(self) -> Dim:
        """Over all requests. Each has a state of its own."""
        return self.operands.requests * self.geometry.heads

    def add_kernel(self, kernel: Kernel) -> None:
        """Packs operands together until the adapter can bind the kernel. WebGPU promises only 8 bindings."""
        packs = (
            (("decay", "beta"), ir.DataType.FLOAT),
            (("query", "key", "value"), self.geometry.dtype),
            (("cu_seqlens", "capture_count"), ir.DataType.INT32),
        )
        for names, dtype in packs:
            if self.program.can_bind(kernel):
                break
            self.operands.pack(names, dtype)
            kernel = replace(kernel, functions={**kernel.functions, **self.operands.readers(*kernel.functions)})
        self.program.steps.append(kernel)

    def output_writer(self) -> Function:
        """A template's `put(token, head, channel, value)`."""
        shape = (self.operands.tokens, self.geometry.heads, self.geometry.value_size)

        def stores(token: Dim, head: Dim, channel: Dim, value: Scalar) -> list[Store]:
            return [Store(self.output, expr.ravel((token, head, channel), shape), value)]

        return writer(dict(zip("nhd", shape, strict=True)), stores)
