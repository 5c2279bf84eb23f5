"""The order of the passes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx_ir as ir

from compiler.result import Result
from passes.branches import DecoderBranches
from passes.context import DEFAULT_MAX_BATCH, DEFAULT_MAX_CONTEXT, Options
from passes.fusions import Attention, Experts, Norms, Recurrence, SparseAttention
from passes.public import FusionPass
from passes.transfer import fingerprint
from runtime.errors import FeedError
from runtime.graph.loading import ModelSource, load, model_path
from runtime.graph.weight_data import weight_files
from runtime.ops.contracts import FUSED_OPS, checked_pins, op_named

_SKIPPABLE = {**FUSED_OPS, "norms": "norms"}
# Each stage, with the name that skips it. Sparse attention comes before dense, which would take its layers too.
_STAGES = (
    ("gqa", DecoderBranches),
    ("norms", Norms),
    ("gdn", Recurrence),
    ("moe", Experts),
    ("dsa", SparseAttention),
    ("gqa", Attention),
)


class Pipeline(FusionPass):
    """All fusions as one `onnx_ir` pass, which changes a model in place. The arguments are those of `optimize`.

    `log` holds the records of the last call.
    """

    def __init__(
        self,
        skip: Collection[str] = (),
        assume_unpadded: bool = False,
        *,
        routes: Mapping[str, str] | None = None,
        roles: Mapping[str, str] | None = None,
        max_batch: int = DEFAULT_MAX_BATCH,
        max_context: int = DEFAULT_MAX_CONTEXT,
        progress: bool = False,
    ) -> None:
        super().__init__()
        if max_batch < 1 or max_context < 1:
            raise FeedError("max_batch and max_context must be at least 1")
        names = skip.split(",") if isinstance(skip, str) else skip
        skipped = frozenset(op_named(name, _SKIPPABLE) for name in names)
        self.stages = tuple(stage for name, stage in _STAGES if _SKIPPABLE[name] not in skipped)
        self.options = Options(
            skipped=skipped,
            assume_unpadded=assume_unpadded,
            pins=checked_pins(routes),
            roles=dict(roles or {}),
            max_batch=max_batch,
            max_context=max_context,
            progress=progress,
        )

    def improves(self, original: ir.Model, rewritten: ir.Model) -> bool:
        """Even with nothing fused, the model gains the description that `Generator` needs."""
        return fingerprint(rewritten) != fingerprint(original)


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
        skip: Fusions to leave out, from `gqa` (all dense attention), `mha`, `dsa`, `gdn`, `moe` and `norms`.
        assume_unpadded: Ignore the padding mask. Padded inputs then give wrong results.
        routes: Routes to pin, such as `{"gqa": "generic"}`.
        roles: The purpose of inputs, where the derived one is wrong, such as `{"ids": "tokens"}`.
        max_batch: The batch for which recipes state their bound.
        max_context: The context for which recipes state their bound.
        progress: Show a progress bar on a terminal when the work is long.
    """
    pipeline = Pipeline(
        skip,
        assume_unpadded,
        routes=routes,
        roles=roles,
        max_batch=max_batch,
        max_context=max_context,
        progress=progress,
    )
    path = model_path(model, optimized=False)
    loaded = load(path or model)
    data_files = weight_files(loaded)
    loaded = pipeline.rewrite(loaded, lambda: load(path or model))
    data_files |= weight_files(loaded)  # the defaults of inputs are among the weights again
    input_files = (path, *data_files) if path else tuple(data_files)
    return Result(loaded, pipeline.log, _inputs=input_files, _external=bool(data_files))
