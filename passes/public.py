"""The passes that take a user's model: each runs some fusing stages, and then those that finish a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import onnx_ir as ir

from passes import defaults
from passes.branches import DecoderBranches
from passes.builder import MIN_OPSET
from passes.context import Context, Options
from passes.finish import CleanUp, DeclareShapes, StandardNorms, Summarise
from passes.fusions import Attention, Experts, Norms, Recurrence, SparseAttention
from passes.log import Record
from passes.metadata import Annotate
from passes.padding.rows import Demand
from passes.padding.stage import ContainPadding
from passes.stage import Stage
from passes.store_interface import StoreInterface
from passes.transfer import transfer
from runtime.errors import ModelError
from runtime.graph.defaults import for_any_feed, with_weights_as_constants
from runtime.graph.loading import load

_DEFAULT_OPSET = 18  # for a model that has no standard op yet
_FINISHING_STAGES: tuple[type[Stage], ...] = (
    CleanUp,
    StoreInterface,
    Annotate,
    DeclareShapes,
    StandardNorms,
    Summarise,
)


class FusionPass(ir.passes.InPlacePass):
    """Works on a copy that shares the weights, so a model stays as it was after an error, or if nothing is gained.

    `log` holds the records of the last call. With `assume_unpadded`, the padding mask is ignored.
    """

    stages: tuple[type[Stage], ...] = ()

    def __init__(self, assume_unpadded: bool = False) -> None:
        self.options = Options(assume_unpadded=assume_unpadded)
        self.log: list[Record] = []

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not isinstance(model, ir.Model):
            raise ModelError(f"a pass takes an onnx_ir.Model, not {type(model).__name__}; load it with onnx_ir.load")
        self.log = []
        copy = self.rewrite(load(model), partial(load, model))
        modified = self.improves(model, copy)
        if modified:
            transfer(copy, model)
        return ir.passes.PassResult(model, modified)

    def rewrite(self, model: ir.Model, reload: Callable[[], ir.Model]) -> ir.Model:
        """Run the stages on a model that `load` gave, and which is used up. `reload` gives another like it.

        Defaults of inputs are taken as constants only if more layers fuse that way.
        """
        opset = model.opset_imports.setdefault("", _DEFAULT_OPSET)
        if opset < MIN_OPSET:
            raise ModelError(f"the model has opset {opset}; export or convert it to opset {MIN_OPSET} or later")
        candidates = defaults.candidates(model)
        if candidates:
            reload = partial(with_weights_as_constants, model, ())
        best, best_log = self._run_stages(reload() if candidates else model, reload)
        for names in candidates:
            if not defaults.may_fuse_more(best_log):
                break
            copy = partial(with_weights_as_constants, model, names)
            try:
                trial, log = self._run_stages(copy(), copy)
            except ModelError:  # the defaults are placeholders, with which the model cannot run
                break
            if defaults.layers_fused(log) > defaults.layers_fused(best_log):
                best = trial
                best_log = [defaults.note(names), *log]
        self.log = best_log
        return best

    def _run_stages(self, model: ir.Model, reload: Callable[[], ir.Model]) -> tuple[ir.Model, list[Record]]:
        """Start again on a fresh model for as long as further attentions are found to leak padding."""
        leaks: dict[str, Demand] = {}
        while True:
            with for_any_feed(model):
                context = Context(model, self.options, leaks)
                _run(context, (*self.stages, ContainPadding))
                if context.leaks == leaks:
                    _run(context, _FINISHING_STAGES)
                    return model, context.log
            leaks = context.leaks
            model = reload()

    def improves(self, original: ir.Model, rewritten: ir.Model) -> bool:
        """Whether `rewritten` is to take the place of `original`."""
        return any(entry["status"] == "fused" for entry in self.log)


def _run(context: Context, stages: Iterable[type[Stage]]) -> None:
    for stage in stages:  # `Sequential` would hide a ValueError in a PassError
        stage(context)(context.model)


class FuseNorms(FusionPass):
    """Fuses RMS and layer norms over the last axis."""

    stages = (Norms,)


class FuseRecurrence(FusionPass):
    """Fuses delta rules into GatedDeltaNet, with the convolution before each.

    The gated norm after it is fused too, if `FuseNorms` has run.
    """

    stages = (Recurrence,)


class FuseExperts(FusionPass):
    """Fuses mixtures of experts into MoE. The new weights are made from the old ones when they are read or saved."""

    stages = (Experts,)


class FuseSparseAttention(FusionPass):
    """Fuses attention over keys that a TopK selects into DynamicSparseAttention. Run it before `FuseAttention`."""

    stages = (SparseAttention,)


class FuseAttention(FusionPass):
    """Fuses attention into GroupQueryAttention or MultiHeadAttention, also in the branches of a merged decoder."""

    stages = (DecoderBranches, Attention)
