"""Some nodes of a model as a model of their own, in an onnxruntime session on the CPU."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from runtime.graph.facts import FOLD_LIMIT, MICROSOFT, op_name
from runtime.graph.walk import operands

HALF_TYPES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
_FATAL_ONLY = 4  # a log severity
_MAX_MESSAGE_LENGTH = 300
_MATMULS = ("MatMul", "Gemm")
_RELEASED_OPSET = 28  # onnxruntime 1.32 refuses a model of opset 29, whatever its ops


@dataclass(frozen=True, kw_only=True)
class Threads:
    """A count of 0 leaves the choice to onnxruntime."""

    within_ops: int = 0
    across_ops: int = 0
    parallel: bool = False  # whether ops may run side by side


class HostError(Exception):
    """onnxruntime refused a graph or its inputs."""

    def __init__(self, cause: Exception) -> None:
        text = " ".join(str(cause).split())
        message = text.rpartition("Status Message: ")[2].removeprefix("[ONNXRuntimeError] : ")
        super().__init__(message[-_MAX_MESSAGE_LENGTH:])


def as_float32(array: Any, types: Collection[ir.DataType]) -> Any:
    """An array of one of `types` as float32. Anything else, such as a sequence, stays as it is."""
    if isinstance(array, np.ndarray) and any(array.dtype == dtype.numpy() for dtype in types):
        return array.astype(np.float32)
    return array


class OrtRegion:
    """See `HostRegion` for `widen` and `threads`. An input without a type is declared as it is in the model."""

    def __init__(
        self,
        model: ir.Model,
        nodes: Sequence[ir.Node],
        *,
        inputs: Mapping[ir.Value, ir.DataType | None],
        weights: Mapping[ir.Value, ir.TensorProtocol],
        outputs: Sequence[ir.Value],
        widen: bool,
        threads: Threads | None,
    ) -> None:
        self._widened_types = HALF_TYPES if widen else frozenset({ir.DataType.BFLOAT16})
        self._output_names = [value.name for value in outputs]
        self._back_to_bfloat16 = [not widen and value.dtype == ir.DataType.BFLOAT16 for value in outputs]

        graph = onnx.GraphProto(name="region", node=[ir.serde.serialize_node(node) for node in nodes])
        graph.input.extend(_declare(value, dtype) for value, dtype in inputs.items())
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(self._output_names))
        matrices = set() if widen else _float16_matrices(nodes, weights, outputs)
        if matrices:
            _multiply_in_float32(graph, {value.name or "" for value in matrices})
        external = self._add_weights(graph, weights, matrices)
        _widen_graph(graph, self._widened_types)
        opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
        proto = onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=opsets)
        try:
            self._session = open_session(proto, external, threads)
        except HostError:
            if model.opset_imports.get("") != _RELEASED_OPSET + 1:
                raise
            _restate_as_released(proto)
            self._session = open_session(proto, external, threads)

    def _add_weights(
        self, graph: onnx.GraphProto, weights: Mapping[ir.Value, ir.TensorProtocol], widened: Collection[ir.Value]
    ) -> dict[str, np.ndarray]:
        """Returns the large ones, to be handed over as arrays, which avoids a copy and protobuf's limit of 2 GB."""
        external = {}
        for value, tensor in weights.items():
            name = value.name or ""
            array = as_float32(tensor.numpy(), HALF_TYPES if value in widened else self._widened_types)
            if array.size <= FOLD_LIMIT or array.dtype.kind not in "fiub" or tensor.dtype.bitwidth < 8:
                graph.initializer.append(ir.serde.serialize_tensor(ir.tensor(array, name=name)))
            else:
                external[name] = np.ascontiguousarray(array)
                graph.initializer.append(_external_tensor(name, array))
        return external

    def run(self, feeds: Mapping[ir.Value, Any]) -> list[Any]:
        named = {value.name: as_float32(array, self._widened_types) for value, array in feeds.items()}
        try:
            results = self._session.run(self._output_names, named)
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise HostError(error) from error
        bfloat16 = ir.DataType.BFLOAT16.numpy()
        return [
            array.astype(bfloat16) if convert else array
            for array, convert in zip(results, self._back_to_bfloat16, strict=True)
        ]


def _float16_matrices(
    nodes: Sequence[ir.Node], weights: Mapping[ir.Value, ir.TensorProtocol], outputs: Sequence[ir.Value]
) -> set[ir.Value]:
    """The large float16 weights that only matmuls read. onnxruntime would convert each to float32 in every run."""
    others = [node for node in nodes if op_name(node) not in _MATMULS]
    read_otherwise = {*outputs, *(value for node in others for value in operands(node))}
    halves = {value for value, tensor in weights.items() if tensor.dtype == ir.DataType.FLOAT16}
    return {value for value in halves - read_otherwise if weights[value].size > FOLD_LIMIT}


def _multiply_in_float32(graph: onnx.GraphProto, matrices: set[str]) -> None:
    """Put casts around the float16 matmuls that read `matrices`, which are float32 by now."""
    nodes = []
    for node in graph.node:
        if matrices.isdisjoint(node.input):
            nodes.append(node)
            continue
        (result,) = node.output
        for slot, name in enumerate(node.input):
            if name and name not in matrices:
                node.input[slot] = f"fusewright.float32.{result}.{slot}"
                nodes.append(onnx.helper.make_node("Cast", [name], [node.input[slot]], to=onnx.TensorProto.FLOAT))
        node.output[0] = f"fusewright.float32.{result}.result"
        nodes += [node, onnx.helper.make_node("Cast", node.output, [result], to=onnx.TensorProto.FLOAT16)]
    del graph.node[:]
    graph.node.extend(nodes)


def _declare(value: ir.Value, dtype: ir.DataType | None) -> onnx.ValueInfoProto:
    """A graph input that fixes the rank, but no dimension."""
    if dtype is None:
        return ir.serde.serialize_value(value)
    shape = None if value.shape is None else [None] * len(value.shape)
    return onnx.helper.make_tensor_value_info(value.name or "", dtype, shape)


def _external_tensor(name: str, array: np.ndarray) -> onnx.TensorProto:
    proto = onnx.TensorProto(name=name, dims=array.shape, data_type=ir.DataType.from_numpy(array.dtype))
    proto.data_location = onnx.TensorProto.EXTERNAL
    proto.external_data.add(key="location", value="memory")
    return proto


def open_session(
    proto: onnx.ModelProto, external: Mapping[str, np.ndarray], threads: Threads | None
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Even the basic level has fusions that match too much: it takes any power in a layer norm for the square.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if threads:
        options.intra_op_num_threads = threads.within_ops
        options.inter_op_num_threads = threads.across_ops
        if threads.parallel:
            options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    elif not external:
        options.intra_op_num_threads = 1
    weights = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in external.values()]
    if external:
        options.add_external_initializers(list(external), weights)
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise HostError(error) from error
    session.external_weights = weights  # onnxruntime may read them for as long as the session lives
    return session


def _restate_as_released(proto: onnx.ModelProto) -> None:
    """Opset 29 only adds ops, attributes and types. onnxruntime refuses those, so what it accepts keeps its meaning."""
    versions = {MICROSOFT: 1} | {each.domain: each.version for each in proto.opset_import} | {"": _RELEASED_OPSET}
    del proto.opset_import[:]
    proto.opset_import.extend(onnx.helper.make_opsetid(*pair) for pair in versions.items())
    _restate_value_heads(proto.graph)


def _restate_value_heads(graph: onnx.GraphProto) -> None:
    """`LinearAttention` in `com.microsoft` says with `kv_num_heads` what opset 29 says with `v_num_heads`."""
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if not node.domain and node.op_type == "LinearAttention" and "v_num_heads" in attributes:
            if attributes["v_num_heads"].i and "kv_num_heads" in attributes:
                node.domain = MICROSOFT
                attributes["kv_num_heads"].i = attributes["v_num_heads"].i
            node.attribute.remove(attributes["v_num_heads"])
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _restate_value_heads(attribute.g)


def _widen_graph(graph: onnx.GraphProto, types: frozenset[ir.DataType]) -> None:
    """Replace `types` with float32 in a graph and its subgraphs."""
    tensors = list(graph.initializer)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in types:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i in types:
                attribute.i = onnx.TensorProto.FLOAT
            elif attribute.HasField("t"):
                tensors.append(attribute.t)
            elif attribute.HasField("g"):
                _widen_graph(attribute.g, types)
    for tensor in tensors:
        if tensor.data_type in types:
            array = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
