"""Read a model, check that it is intact, and bring it into the form that the analyses expect."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from runtime.errors import ModelError
from runtime.graph import validation
from runtime.graph.defaults import separate_defaults
from runtime.graph.facts import FUSED_OP_TYPES, MICROSOFT
from runtime.graph.norm_functions import restore_norms
from runtime.graph.proto_checks import damage_in
from runtime.graph.rules import RULES
from runtime.graph.weight_data import LFS_POINTER, attach_weights, stand_in_for_absent
from runtime.io.folders import model_file

ORIGINAL_OPS = "original_ops"  # in `model.meta`: the op counts of the file, before anything was inlined or lifted
ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model


def model_path(source: ModelSource, *, optimized: bool = True, takes_original: bool = False) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    return model_file(Path(source), optimized=optimized, takes_original=takes_original)


def load(source: ModelSource, *, need_weights: bool = True, may_be_empty: bool = False) -> ir.Model:
    """A private copy of the model: functions inlined, constants as initializers, nodes sorted, names unique.

    Without `need_weights`, stand-ins take the place of external weights whose file is not there.
    With `may_be_empty`, any input may be declared with no elements. Such a model can be run, but not analysed.
    """
    path = model_path(source)
    label = str(path or "the model")
    model = _read(path or source, label)
    if not len(model.graph.outputs):
        raise ModelError(f"{label} is not an ONNX model, or is cut short: it has no outputs")
    validation.check_size(model, label)
    model.meta[ORIGINAL_OPS] = op_counts(model)
    try:
        _prepare(model)
    except ir.passes.PassError as error:
        raise ModelError(f"{label} is not a valid ONNX model: {_root_cause(error)}") from error
    validation.check_nodes(model, label)
    lift_constants(model.graph)
    validation.check_values(model, label)
    if not may_be_empty:
        validation.check_not_empty(model, label)
    if not need_weights and path:
        stand_in_for_absent(model, path.parent)
    attach_weights(model, path, may_be_here=isinstance(source, ir.Model))
    separate_defaults(model)
    return model


def with_initializers(source: ModelSource, arrays: Mapping[str, np.ndarray]) -> ir.Model:
    """A model to load, in which these arrays take the place of initializers. The data of those need not exist."""
    path = model_path(source)
    model = _read(path or source, str(path or "the model"))
    for name, array in arrays.items():
        value = model.graph.initializers.get(name)
        if value is None or value.const_value is None:
            raise ModelError(f"the model has no initializer {name!r} to replace")
        old = value.const_value
        if old.dtype.numpy() != array.dtype or old.shape.numpy() != array.shape:
            found = f"{array.dtype}{list(array.shape)}"
            raise ModelError(f"initializer {name!r} is {old.dtype.numpy()}{list(old.shape.numpy())}, not {found}")
        value.const_value = ir.Tensor(array, name=name)
    attach_weights(model, path, may_be_here=isinstance(source, ir.Model))
    return model


def op_counts(model: ir.Model) -> dict[str, int]:
    return dict(sorted(Counter(node.op_type for node in model.graph.all_nodes()).items()))


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _read(source: ModelSource, label: str) -> ir.Model:
    if isinstance(source, ir.Model):
        return _copy(source, label)
    proto = source if isinstance(source, onnx.ModelProto) else _parse(source, label)
    if fault := damage_in(proto):
        raise ModelError(f"{label} is damaged: {fault}")
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise ModelError(f"{label} is not a valid ONNX model: {_root_cause(error)}") from error


def _copy(model: ir.Model, label: str) -> ir.Model:
    """Cloning needs sorted nodes, which another pass may not have left. The model's own order is restored."""
    with suppress(RuntimeError):
        return model.clone()
    graphs = (*model.graphs(), *(function.graph for function in model.functions.values()))
    orders = {graph: list(graph) for graph in graphs}
    try:
        common.TopologicalSortPass()(model)
        return model.clone()
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"{label} is not a valid ONNX model: {_root_cause(error)}") from error
    finally:
        for graph, nodes in orders.items():
            graph.extend(nodes)


def _parse(source: object, label: str) -> onnx.ModelProto:
    if isinstance(source, Path):
        if not source.is_file():
            raise ModelError(f"{source} does not exist")
        source = source.read_bytes()
    if not isinstance(source, bytes):
        raise ModelError(f"a model is a path, bytes, a ModelProto or an onnx_ir.Model, not {type(source).__name__}")
    if source.startswith(LFS_POINTER):
        raise ModelError(f"{label} is a Git LFS pointer; fetch the model with `git lfs pull`")
    try:
        return onnx.ModelProto.FromString(source)
    except DecodeError as error:
        raise ModelError(f"{label} is not an ONNX model, or is cut short; export or download it again") from error


def _prepare(model: ir.Model) -> None:
    # Like onnxruntime, prefer a known op to a local function of the same name.
    for domain, name, overload in list(model.functions):
        if domain == MICROSOFT and (name in FUSED_OP_TYPES or f"{domain}.{name}" in RULES):
            del model.functions[domain, name, overload]
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    restore_norms(model)
    if model.ir_version < 4:  # then every initializer had to be an input, and none can be fed
        common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 10)  # the first with metadata on nodes
    passes: list[ir.passes.PassBase] = [common.InlinePass()] if model.functions else []
    passes += [common.NameFixPass(), common.TopologicalSortPass()]
    ir.passes.Sequential(*passes)(model)


def literal(node: ir.Node) -> ir.TensorProtocol | None:
    """What a Constant node holds, if it is a dense tensor of numbers."""
    if not node.attributes.keys().isdisjoint(("sparse_value", "value_string", "value_strings")):
        return None
    return ir.convenience.get_const_tensor(node.outputs[0])


def lift_constants(graph: ir.Graph) -> None:
    """Turn Constant nodes into initializers."""
    constants = [node for node in graph if node.op_type == "Constant" and not node.domain]
    for node in constants:
        old = node.outputs[0]
        tensor = literal(node)
        if tensor is None or old.is_graph_output():
            continue
        shape = ir.Shape(tensor.shape.numpy())
        new = ir.Value(name=old.name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=shape)
        old.replace_all_uses_with(new)
        graph.remove(node, safe=True)
        graph.register_initializer(new)
