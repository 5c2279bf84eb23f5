"""The order of the steps of `quantize`."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from tqdm import tqdm

from compiler.log_file import read_log
from compiler.pipeline import Pipeline
from compiler.quantization.blocks import Format, round_to_nearest
from compiler.quantization.experts import Experts
from compiler.quantization.matrices import Matrix, find_matrices, row_pieces, tensor_of
from compiler.quantization.refusals import refuse_not_finite, refuse_quantized
from compiler.quantization.rewriting import Rewriter
from compiler.quantization.sensitive import Sensitivity
from compiler.quantization.spill import Spill
from compiler.result import Result, log_path
from passes.context import Context, Options
from passes.experts.weights import release
from passes.finish import StandardNorms
from passes.interface import describe
from passes.log import Record, record
from runtime.errors import ModelError
from runtime.graph.defaults import feedable_weights, for_any_feed, with_weights_as_constants
from runtime.graph.facts import Unknown
from runtime.graph.interface import KEY, Interface
from runtime.graph.loading import ModelSource, load, model_path
from runtime.graph.weight_data import weight_files, weights
from runtime.ops import metadata, moe
from runtime.ops.shape_rules import analyse

PASS = "quantize"


def quantize(
    model: ModelSource,
    *,
    weights: str = "int4",
    block: int = 32,
    calibration: str | os.PathLike[str] | None = "auto",
    progress: bool = False,
) -> Result:
    """Store a model's matmuls, experts and embeddings in few bits. The model that is passed in stays as it is."""
    form = Format.checked(weights, block)
    path = model_path(model)
    loaded = load(path or model)
    data_files = weight_files(loaded)
    refuse_quantized(loaded)
    refuse_not_finite(loaded)
    log = read_log(log_path(path)) if path and KEY in loaded.metadata_props else []
    before = _size(loaded)
    loaded = _with_experts_fused(_with_constant_weights(loaded), log, progress)
    choice = _choose(loaded, form, log)
    _convert(loaded, choice, form, log, progress)
    after = _size(loaded)
    log.append(record(PASS, "note", f"weights of {before} bytes became {after}"))
    input_files = (path, *data_files) if path else tuple(data_files)
    return Result(loaded, log, _inputs=input_files, _external=bool(data_files))


def _size(model: ir.Model) -> int:
    return sum(tensor_of(value).nbytes for value in weights(model))


def _with_constant_weights(model: ir.Model) -> ir.Model:
    """A matrix that is also an input cannot be fed once it is quantized."""
    names = [value.name or "" for value in feedable_weights(model) if len(tensor_of(value).shape) > 1]
    return with_weights_as_constants(model, names) if names else model


def _with_experts_fused(model: ir.Model, log: list[Record], progress: bool) -> ir.Model:
    """Quantized experts are not recognised, so they are fused first. Attention is left to `optimize`."""
    may_have_experts = any(node.op_type in ("ArgMax", "TopK", moe.OP_TYPE) for node in model.graph)
    if KEY in model.metadata_props or not may_have_experts:
        return model
    fused = model.clone()
    pipeline = Pipeline(skip=("gqa", "dsa"), progress=progress)
    pipeline(fused)
    if not any(entry["op"] == moe.OP_TYPE and entry["status"] == "fused" for entry in pipeline.log):
        return model
    log += [entry for entry in pipeline.log if entry["status"] == "fused"]
    del fused.metadata_props[KEY]
    return load(fused)


@dataclass
class _Choice:
    matrices: list[Matrix] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)


def _choose(model: ir.Model, form: Format, log: list[Record]) -> _Choice:
    analysis = analyse(model)
    interface = Interface.read_if_stored(model) or describe(analysis, {})
    sensitivity = Sensitivity(model)
    choice = _Choice()
    for matrix in find_matrices(model, interface):
        if not sensitivity.reason_to_keep(matrix, form):
            choice.matrices.append(matrix)
    for node in model.graph:
        if node.op_type == moe.OP_TYPE:
            with suppress(Unknown):
                experts = Experts.of(analysis.op(node))
                if not experts.reason_to_keep(form):
                    choice.experts.append(experts)
    if not choice.matrices and not choice.experts:
        raise ModelError("the model has no weight that can be quantized")
    return choice


def _convert(model: ir.Model, choice: _Choice, form: Format, log: list[Record], progress: bool) -> None:
    new_nodes = []
    with Spill() as spill:
        rewriter = Rewriter(model, spill)
        for matrix in tqdm(choice.matrices, "quantizing", disable=None if progress else True, leave=False):
            dtype = matrix.stored.dtype.numpy()
            rewriter.matrix(matrix, form, (round_to_nearest(rows, form, dtype) for rows in row_pieces(matrix.array())))
            release(matrix.stored.value.const_value)
        for experts in choice.experts:
            own = experts.format(form)
            assert own is not None
            dtype = experts.geometry.dtype.numpy()
            layers = [[round_to_nearest(rows, own, dtype) for rows in experts.matrices(layer)] for layer in range(2)]
            new_nodes.append(rewriter.experts(experts, own, layers))
    rewriter.register_weights()
    RemoveUnusedNodesPass()(model)
    if new_nodes:
        analysis = analyse(model)
        for node in new_nodes:
            metadata.write(node, metadata.current(analysis, node))
    with for_any_feed(model):
        StandardNorms(Context(model, Options()))(model)
