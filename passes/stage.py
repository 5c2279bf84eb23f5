"""The passes that a compilation is made of."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable

import onnx_ir as ir

from passes.context import Context
from passes.log import Record


class Stage(ir.passes.InPlacePass):
    """A pass on the model of a shared context. It adds its records to the context's log."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def run(self) -> Iterable[Record]:
        """Do the work, and give a record for each decision."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        """`modified` tells whether something was fused. Stages also change spelling and metadata."""
        assert model is self.context.model
        records = list(self.run())
        self.context.log += records
        return ir.passes.PassResult(model, modified=any(entry["status"] == "fused" for entry in records))
