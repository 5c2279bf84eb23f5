"""Write `fusewright.io`: what the inputs and outputs are for, and what the runtime may rely on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from passes.builder import tidy
from passes.log import Record, record
from passes.padding import hides_padding
from passes.stage import Stage
from runtime.ops.independence import derive_independence


class StoreInterface(Stage):
    """Runs after the last fusion, on the normalised graph. The context's log holds the records of all fusions."""

    def run(self) -> Iterator[Record]:
        context = self.context
        interface = context.interface
        earlier = context.stored_interface
        limits = [known.max_context for known in (interface, earlier) if known and known.max_context]
        independence = derive_independence(context.model, interface)
        replace(
            interface,
            max_context=min(limits, default=None),
            independence=independence,
            honours_padding=independence.row_lengths.holds and hides_padding(context.build, context.prober),
            assumes_unpadded=context.options.assume_unpadded or bool(earlier and earlier.assumes_unpadded),
        ).store(context.model)
        tidy(context.model.graph)
        if obstacle := interface.obstacle():
            yield record("interface", "note", f"inputs cannot be built for generation: {obstacle}")
