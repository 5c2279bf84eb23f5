"""Write `fusewright.io`: what the inputs and outputs are for, what the runtime may rely on, and what it must check."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from passes.axes import input_of
from passes.builder import tidy
from passes.log import Record, record
from passes.padding.honoured import hides_padding
from passes.stage import Stage
from runtime.graph.assumptions import Sizes, requirements_of
from runtime.graph.interface import Independence
from runtime.graph.requirements import Requirement, max_length
from runtime.graph.walk import cone
from runtime.ops.gqa import OP_TYPE, Slot
from runtime.ops.independence import derive_independence


class StoreInterface(Stage):
    """Runs after the last fusion, on the normalised graph. The context's log holds the records of all fusions."""

    def run(self) -> Iterator[Record]:
        context = self.context
        interface = context.interface
        earlier = context.stored_interface
        requires = self._requirements()
        independence = derive_independence(context.model, interface)
        limits = [interface.max_context, earlier.max_context if earlier else None, max_length(requires)]
        replace(
            interface,
            max_context=min(filter(None, limits), default=None),
            honours_padding=self._honours_padding(independence, requires),
            assumes_unpadded=context.options.assume_unpadded or bool(earlier and earlier.assumes_unpadded),
            independence=independence,
            requires=requires,
        ).store(context.model)
        tidy(context.model.graph)
        if obstacle := interface.obstacle():
            yield record("interface", "note", f"inputs cannot be built for generation: {obstacle}")

    def _honours_padding(self, independence: Independence, requires: tuple[Requirement, ...]) -> bool:
        if not independence.row_lengths.holds:
            return False
        if any(each.kind in ("consecutive", "unpadded") for each in requires):  # a padded row breaks either
            return False
        return hides_padding(self.context.build, self.context.prober)

    def _requirements(self) -> tuple[Requirement, ...]:
        """Those of an earlier run stay. If this one has fused nothing, it adds none."""
        context = self.context
        graph = context.build.graph
        fused = [entry for entry in context.log if entry["status"] == "fused"]
        earlier = context.stored_interface
        if earlier is not None and earlier.requires is not None and not fused:
            return earlier.requires
        found = list(earlier.requires or ()) if earlier else []
        found += requirements_of(context.assumptions, context.interface)
        found += [Requirement.from_json(each) for entry in fused for each in entry.get("requires", ())]
        new_nodes = {entry.get("node") for entry in fused}
        found += self._mask_lengths([node for node in graph if node.name in new_nodes and node.op_type == OP_TYPE])
        return tuple(dict.fromkeys(found))

    def _mask_lengths(self, attentions: list[ir.Node]) -> Iterator[Requirement]:
        """A padding mask must be at least as long as the keys, unless the graph extends it."""
        interface = self.context.interface
        sizes = Sizes(self.context.analysis)
        ops = [op for op in map(self.context.analysis.op, attentions) if op.has(Slot.BIAS)]
        biases = [input_of(op.node, Slot.BIAS) for op in ops]
        extended = {node.outputs[0] for node in cone(biases).nodes if node.op_type in ("Concat", "Pad", "ScatterND")}
        sources = {value.name for value in cone(biases, extended).sources}
        for name in interface.named("mask"):
            if name in sources and len(interface.inputs[name].shape) == 2:
                for keys in dict.fromkeys(op.shape(Slot.BIAS)[-1] for op in ops):
                    yield from sizes.at_least(sizes.dims[name, 1], keys)
