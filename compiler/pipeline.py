"""The order of the passes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from tqdm import tqdm

from compiler.result import Result
from passes.attention.fuse import AttentionFusion
from passes.branches import decoder_branches, fuse_branch
from passes.builder import MIN_OPSET, tidy
from passes.check import Checker
from passes.interface import describe
from passes.log import Record, record
from passes.metadata import annotate
from passes.normalise import normalise
from passes.norms import fuse_norms
from passes.padding import honours_padding
from passes.probing import Prober
from passes.recurrence.fuse import RecurrenceFusion
from passes.recurrence.surroundings import fuse_convolutions, fuse_gated_norms
from passes.sparse.fuse import SparseFusion
from runtime.errors import FeedError, ModelError
from runtime.graph.inference import Analysis
from runtime.graph.interface import Interface
from runtime.graph.loading import ORIGINAL_OPS, ModelSource, load, model_path, op_counts
from runtime.graph.weight_data import weight_files
from runtime.ops.contracts import FUSED_OPS, checked_pins, op_named

DEFAULT_MAX_BATCH, DEFAULT_MAX_CONTEXT = 1, 4096


def optimize(
    model: ModelSource,
    *,
    skip: Collection[str] = (),
    assume_unpadded: bool = False,
    routes: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
    max_context: int = DEFAULT_MAX_CONTEXT,
    progress: bool = False,
) -> Result:
    """Fuse what can be fused without changing the results. The model that is passed in stays as it is.

    Args:
        model: A path, the file's bytes, an `onnx.ModelProto` or an `onnx_ir.Model`.
        skip: Fusions to leave out, from `gqa`, `dsa` and `gdn`.
        assume_unpadded: Ignore the padding mask. Padded inputs then give wrong results.
        routes: Routes to pin, such as `{"gqa": "generic"}`.
        roles: The purpose of inputs, where the derived one is wrong, such as `{"ids": "tokens"}`.
        max_batch: The batch for which recipes state their bound.
        max_context: The context for which recipes state their bound.
        progress: Show a progress bar on a terminal when the work is long.
    """
    skipped = {op_named(name) for name in (skip.split(",") if isinstance(skip, str) else skip)}
    pins = checked_pins(routes)
    if max_batch < 1 or max_context < 1:
        raise FeedError("max_batch and max_context must be at least 1")
    path = model_path(model, optimized=False)
    loaded = load(path or model)
    if (opset := loaded.opset_imports.get("", MIN_OPSET)) < MIN_OPSET:
        raise ModelError(f"the model has opset {opset}; export or convert it to opset {MIN_OPSET} or later")
    loaded.opset_imports.setdefault("", 18)
    data_files, before = weight_files(loaded), loaded.meta[ORIGINAL_OPS]
    earlier = None
    with suppress(ModelError):
        earlier = Interface.read(loaded)

    build, log = normalise(loaded), list[Record]()
    branches = [] if FUSED_OPS["gqa"] in skipped else decoder_branches(loaded)
    for place, branch in enumerate(branches):
        log += fuse_branch(loaded, branch, f"branch{place}", assume_unpadded=assume_unpadded)
    build = normalise(loaded) if branches else build
    interface = describe(build.analysis, _known_roles(earlier) | dict(roles or {}))
    prober = Prober(build.analysis, interface)
    checker = Checker(prober)
    log += fuse_norms(build, checker)

    def bar(layers: list[Any]) -> Iterable[Any]:
        return tqdm(layers, "fusing", unit="layer", delay=1, leave=False, disable=None if progress else True)

    if FUSED_OPS["gdn"] not in skipped:
        tidy(loaded.graph)
        log += RecurrenceFusion(build, prober, checker).run(bar)
        if any(node.op_type == FUSED_OPS["gdn"] for node in loaded.graph):
            tidy(loaded.graph)
            build = normalise(loaded)  # which resolves the shapes that an unrolled rule obscured
            prober = Prober(build.analysis, interface)
            checker = Checker(prober)
            log += [*fuse_convolutions(build, checker), *fuse_gated_norms(build, checker)]
    sparse: dict[ir.Node, Record] = {}
    if FUSED_OPS["dsa"] not in skipped:
        sparse = SparseFusion(build, prober, checker, assume_unpadded=assume_unpadded).run(bar)
        log += sparse.values()
    if FUSED_OPS["gqa"] not in skipped:
        taken = {*sparse, *(node for branch in branches for node in branch.all_nodes())}
        log += AttentionFusion(build, prober, checker, assume_unpadded=assume_unpadded).run(bar, taken)
    tidy(loaded.graph)

    build = normalise(loaded)
    limits = [known.max_context for known in (interface, earlier) if known and known.max_context]
    replace(
        interface,
        max_context=min(limits, default=None),
        honours_padding=honours_padding(build, Prober(build.analysis, interface)),
        assumes_unpadded=assume_unpadded or bool(earlier and earlier.assumes_unpadded),
    ).store(loaded)
    tidy(loaded.graph)
    log += annotate(build.analysis, pins=pins, max_batch=max_batch, max_context=max_context)
    _declare_shapes(build.analysis)
    _keep_only_removed(log, loaded)
    log += _notes(build.analysis, interface, skipped, assume_unpadded)
    after = op_counts(loaded)
    reason = f"{sum(before.values())} nodes became {sum(after.values())}"
    log.append(record("summary", "note", reason, before=before, after=after))
    return Result(loaded, log, _inputs=(*([path] if path else []), *data_files), _external=bool(data_files))


def _known_roles(interface: Interface | None) -> dict[str, str]:
    ports = interface.inputs if interface else {}
    return {name: f"state:{port.output}" if port.output else port.role for name, port in ports.items()}


def _declare_shapes(analysis: Analysis) -> None:
    """Replace the exporter's shapes of inner values, which rewrites may have outdated, by the inferred ones."""
    for value in (value for node in analysis.model.graph for value in node.outputs if not value.is_graph_output()):
        fact = analysis.facts[value]
        if fact.dtype is not None and fact.shape is not None and isinstance(value.type, ir.TensorType | None):
            value.type = ir.TensorType(fact.dtype)
            names = [dim if isinstance(dim, int) else str(dim) for dim in fact.shape]
            value.shape = ir.Shape([None if "?" in str(name) else name for name in names])


def _keep_only_removed(log: list[Record], model: ir.Model) -> None:
    """List each replaced node once, and only if it is gone: layers share their mask."""
    spoken_for = {node.name for node in model.graph.all_nodes()}
    for entry in log:
        if "replaced" in entry:
            entry["replaced"] = [
                n for n in entry["replaced"] if n not in spoken_for and not n.startswith("fusewright.")
            ]
            spoken_for.update(entry["replaced"])


def _notes(analysis: Analysis, interface: Interface, skipped: set[str], assume_unpadded: bool) -> list[Record]:
    notes = [record("options", "note", "skipped on request", op=op_type) for op_type in sorted(skipped)]
    if assume_unpadded:
        notes.append(record("options", "note", "the padding mask is ignored on request; do not pad the inputs"))
    if unresolved := analysis.unresolved():
        first = unresolved[0].producer()
        assert first is not None
        reason = f"the shapes of {len(unresolved)} values are not resolved, first at a {first.op_type} node"
        notes.append(record("shapes", "note", reason, anchor=first.name, unresolved=len(unresolved)))
    if obstacle := interface.obstacle():
        notes.append(record("interface", "note", f"inputs cannot be built for generation: {obstacle}"))
    return notes
