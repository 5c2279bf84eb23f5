"""The stages that follow the fusions: the final form of the graph, and the notes that end the log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from passes.axes import input_of
from passes.builder import PREFIX
from passes.log import Record, record
from passes.stage import Stage
from runtime.graph.dims import UNRESOLVED
from runtime.graph.expr import Dim
from runtime.graph.loading import ORIGINAL_OPS, op_counts
from runtime.graph.norm_functions import make_call, needs_function


class CleanUp(Stage):
    """Drops the nodes that were replaced. The next stage sees what is left in normal form."""

    def run(self) -> Iterable[Record]:
        _ = self.context.interface  # derived before the graph is normalised again, whichever stages ran
        self.context.invalidate()
        return ()


class DeclareShapes(Stage):
    """Replaces the exporter's shapes of inner values, which rewrites may have outdated, by the inferred ones."""

    def run(self) -> Iterator[Record]:
        analysis = self.context.analysis
        results = [value for node in analysis.model.graph for value in node.outputs]
        for value in results:
            fact = analysis.facts[value]
            is_inner_tensor = not value.is_graph_output() and isinstance(value.type, ir.TensorType | None)
            if is_inner_tensor and fact.dtype is not None and fact.shape is not None:
                value.type = ir.TensorType(fact.dtype)
                value.shape = ir.Shape([_declared(dim) for dim in fact.shape])
        if unresolved := analysis.unresolved():
            first = unresolved[0].producer()
            assert first is not None
            reason = f"the shapes of {len(unresolved)} values are not resolved, first at a {first.op_type} node"
            yield record("shapes", "note", reason, anchor=first.name, unresolved=len(unresolved))


def _declared(dim: Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim
    return None if UNRESOLVED in str(dim) else str(dim)


class StandardNorms(Stage):
    """Makes each new norm that the model's opset does not define a call of a local function. No analysis follows."""

    def run(self) -> Iterable[Record]:
        model = self.context.model
        for node in model.graph.all_nodes():
            is_new = not node.domain and (node.name or "").startswith(PREFIX)
            if is_new and needs_function(node.op_type, model.opset_imports[""]):
                gain = input_of(node, 1).const_value
                has_all_operands = len(node.inputs) == 3 or node.op_type != "LayerNormalization"
                if gain is not None and has_all_operands:
                    make_call(model, node, gain.dtype)
        return ()


class Summarise(Stage):
    def run(self) -> Iterator[Record]:
        options = self.context.options
        self._keep_only_removed()
        for op_type in sorted(options.skipped):
            yield record("options", "note", "skipped on request", op=op_type)
        if options.assume_unpadded:
            yield record("options", "note", "the padding mask is ignored on request; do not pad the inputs")
        before = self.context.model.meta[ORIGINAL_OPS]
        after = op_counts(self.context.model)
        reason = f"{sum(before.values())} nodes became {sum(after.values())}"
        yield record("summary", "note", reason, before=before, after=after)

    def _keep_only_removed(self) -> None:
        """List each replaced node once, and only if it is gone: layers share their mask."""
        excluded = {node.name for node in self.context.model.graph.all_nodes()}
        for entry in self.context.log:
            if "replaced" in entry:
                names = entry["replaced"]
                entry["replaced"] = [name for name in names if name not in excluded and not name.startswith(PREFIX)]
                excluded.update(entry["replaced"])
