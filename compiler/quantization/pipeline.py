"""The order of the steps of `quantize`."""

from __future__ import annotations

import os
from pathlib import Path

import onnx_ir as ir

from compiler.log_file import read_log
from compiler.pipeline import Pipeline, optimize
from compiler.quantization import figures
from compiler.quantization.blocks import Format
from compiler.quantization.calibration import Calibration
from compiler.quantization.conversion import Converter
from compiler.quantization.matrices import is_matrix_or_stack, tensor_of
from compiler.quantization.progress import Progress
from compiler.quantization.refusals import refuse_not_finite, refuse_quantized
from compiler.quantization.samples import Samples, all_samples, read_text
from compiler.quantization.selection import Selection, note, remaining, select
from compiler.result import Result, log_path
from passes.context import Context, Options
from passes.finish import StandardNorms
from passes.log import Record
from runtime.backends.names import backend_named
from runtime.errors import FeedError, ModelError, TooLargeError
from runtime.graph import weight_data
from runtime.graph.defaults import feedable_weights, for_any_feed, with_weights_as_constants
from runtime.graph.interface import KEY, Interface
from runtime.graph.loading import ModelSource, load, model_path
from runtime.io.sizes import shown_size
from runtime.ops import moe


def quantize(
    model: ModelSource,
    *,
    weights: str = "int4",
    block: int = 32,
    calibration: str | os.PathLike[str] | None = "auto",
    backend: str = "auto",
    progress: bool = False,
) -> Result:
    """Store a model's matmuls, experts and embeddings in few bits. The model that is passed in stays as it is.

    The last record of the result's log has the sizes and, after calibration, the distance from the original.

    Args:
        model: A path, the file's bytes, an `onnx.ModelProto` or an `onnx_ir.Model`. It may be optimized.
        weights: `int4` or `int8`.
        block: How many weights share a scale: 16, 32, 64, 128 or 256.
        calibration: A text file; `"auto"` for text that the model samples itself; `"none"` or None to only round.
        backend: Where calibration runs the model.
        progress: Show progress bars on a terminal.
    """
    form = Format.checked(weights, block)
    backend_named(backend)
    bars = Progress(progress)
    path = model_path(model, takes_original=True)
    only_rounds = calibration in (None, "none")
    text = None if calibration is None or calibration in ("auto", "none") else Path(calibration)
    loaded = load(path or model)
    data_files = weight_data.weight_files(loaded)
    samples = read_text(text, path) if text else None
    refuse_quantized(loaded)
    refuse_not_finite(loaded)
    log = read_log(log_path(path)) if path and KEY in loaded.metadata_props else []
    bytes_before = _size(loaded)

    loaded = _with_experts_fused(_with_constant_weights(loaded, log), log, progress)
    selection = select(loaded, form)
    if not selection.matrices and not selection.experts:
        cause = f"; its first is {selection.log[0]['reason']}" if selection.log else ""
        raise ModelError(f"the model has no weight that can be quantized{cause}")
    try:
        calibrated = None if only_rounds else _calibrate(loaded, selection, samples, path, backend, bars, log)
    except TooLargeError as error:
        raise TooLargeError(f"{error}; calibrate with --backend cpu, or pass --calibration none") from error
    with for_any_feed(loaded):
        log += Converter(form, calibrated, only_rounds=only_rounds).convert(loaded, selection, bars)
        log += [*selection.log, *remaining(loaded, selection.log)]
        StandardNorms(Context(loaded, Options()))(loaded)
    log.append(_conclusion(bytes_before, _size(loaded), calibrated.measure(loaded, bars) if calibrated else {}))
    inputs = (*filter(None, (path, text)), *data_files)
    return Result(loaded, log, _inputs=inputs, _external=bool(data_files))


def _size(model: ir.Model) -> int:
    return sum(tensor_of(value).nbytes for value in weight_data.weights(model))


def _with_constant_weights(model: ir.Model, log: list[Record]) -> ir.Model:
    """A matrix that is also an input cannot be fed once it is quantized."""
    names = [value.name or "" for value in feedable_weights(model) if is_matrix_or_stack(value)]
    if not names:
        return model
    log.append(note(f"{len(names)} weights that were also inputs can no longer be fed", fixed_defaults=names))
    return with_weights_as_constants(model, names)


def _with_experts_fused(model: ir.Model, log: list[Record], progress: bool) -> ir.Model:
    """Quantized experts are not recognised, so they are fused first. Attention is left to `optimize`."""
    may_have_experts = any(node.op_type in ("ArgMax", "TopK", moe.OP_TYPE) for node in model.graph)
    if KEY in model.metadata_props or not may_have_experts:
        return model
    fused = _with_all_inputs(model)
    pipeline = Pipeline(skip=("gqa", "dsa"), progress=progress)
    pipeline(fused)
    if not any(entry["op"] == moe.OP_TYPE and entry["status"] == "fused" for entry in pipeline.log):
        return model
    log += [entry for entry in pipeline.log if entry["status"] == "fused"]
    del fused.metadata_props[KEY]  # so that the commands still optimize it on first use
    return load(fused)


def _with_all_inputs(model: ir.Model) -> ir.Model:
    """A copy of a loaded model that declares its inputs as the file did, so that it can be loaded again."""
    copy = with_weights_as_constants(model, ())
    with for_any_feed(copy):
        return copy


def _calibrate(
    model: ir.Model,
    selection: Selection,
    samples: Samples | None,
    path: Path | None,
    backend: str,
    progress: Progress,
    log: list[Record],
) -> Calibration | None:
    """None if the model cannot be fed tokens."""
    if KEY not in model.metadata_props:
        model = optimize(model, progress=progress.is_wanted).model
    interface = Interface.read(model)
    if obstacle := interface.obstacle():
        if samples is not None:
            raise FeedError(f"the model cannot be calibrated on a text: {obstacle}")
        log.append(note(f"not calibrated, because {obstacle}"))
        return None
    samples = all_samples(samples, model, interface, path, backend, progress)
    calibration = Calibration(model, selection, samples, backend, progress)
    log.append(note(f"calibrated on {calibration.tokens} tokens: {samples.origin}"))
    return calibration


def _conclusion(bytes_before: int, bytes_after: int, measured: dict[str, float]) -> Record:
    sizes = f"weights of {shown_size(bytes_before)} became {shown_size(bytes_after)}"
    distance = "KL divergence and top-1 agreement are not measured, as the model was not run"
    if measured:
        distance = figures.sentence(measured)
    return note(f"{sizes}; {distance}", None, bytes_before=bytes_before, bytes_after=bytes_after, **measured)
