"""Run a model, or a region of one, on onnxruntime's CPU kernels, and on NumPy for the op that it has none for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from runtime.graph.dims import Dims, Mismatch
from runtime.graph.facts import FOLD_LIMIT, MICROSOFT, Fact, Op
from runtime.graph.walk import cone, operands
from runtime.ops import dsa
from runtime.ops.dsa.reference import Call

_HALVES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})


class HostError(Exception):
    """onnxruntime refused a graph or its inputs."""

    def __init__(self, cause: Exception) -> None:
        text = " ".join(str(cause).split())
        super().__init__(text.rpartition("Status Message: ")[2].removeprefix("[ONNXRuntimeError] : ")[-300:])


class HostRegion:
    """The nodes between some values of a model and others.

    onnxruntime has no bfloat16 CPU kernels, so that type runs as float32; with `widen`, float16 does too. Inputs and
    outputs keep their own types unless `widen` is set.
    """

    def __init__(
        self,
        model: ir.Model,
        inputs: Mapping[ir.Value, ir.DataType | None],
        outputs: Sequence[ir.Value],
        *,
        widen: bool = False,
        tuned: bool = False,
    ) -> None:
        self._widened = _HALVES if widen else frozenset({ir.DataType.BFLOAT16})
        self._narrow = [not widen and value.dtype == ir.DataType.BFLOAT16 for value in outputs]
        self._outputs = [value.name for value in outputs]
        self.nodes, sources = cone(outputs, inputs)
        self.inputs = [value for value in sources if value in inputs]
        self._relay = _Relay(model, self.nodes, outputs, widen, tuned) if any(map(_is_sparse, self.nodes)) else None
        if self._relay:
            return
        graph = onnx.GraphProto(name="region", node=[ir.serde.serialize_node(node) for node in self.nodes])
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(self._outputs))
        large: dict[str, np.ndarray] = {}
        for value in sources:
            if value in inputs:
                graph.input.append(_declare(value, inputs[value]))
            else:
                graph.initializer.append(self._weight(value, large))
        _widen(graph, self._widened)
        opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
        proto = onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=opsets)
        self._session = _open(proto, large, tuned)

    def _weight(self, value: ir.Value, large: dict[str, np.ndarray]) -> onnx.TensorProto:
        """Large weights are handed over as arrays, which avoids a copy and protobuf's limit of 2 GB."""
        tensor, name = value.const_value, value.name or ""
        assert tensor is not None
        array = self._as_fed(tensor.numpy())
        if array.size <= FOLD_LIMIT or array.dtype.kind not in "fiub" or tensor.dtype.bitwidth < 8:
            return ir.serde.serialize_tensor(ir.tensor(array, name=name))
        large[name] = np.ascontiguousarray(array)
        proto = onnx.TensorProto(name=name, dims=array.shape, data_type=ir.DataType.from_numpy(array.dtype))
        proto.data_location = onnx.TensorProto.EXTERNAL
        proto.external_data.add(key="location", value="memory")
        return proto

    def _as_fed(self, array: Any) -> Any:
        widen = isinstance(array, np.ndarray) and any(array.dtype == dtype.numpy() for dtype in self._widened)
        return array.astype(np.float32) if widen else array

    def run(self, feeds: Mapping[ir.Value, Any]) -> list[Any]:
        if self._relay:
            return self._relay.run({value: feeds[value] for value in self.inputs})
        named = {value.name: self._as_fed(feeds[value]) for value in self.inputs}
        try:
            results = self._session.run(self._outputs, named)
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise HostError(error) from error
        bfloat16 = ir.DataType.BFLOAT16.numpy()
        return [
            array.astype(bfloat16) if narrow else array for array, narrow in zip(results, self._narrow, strict=True)
        ]


def _is_sparse(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (MICROSOFT, dsa.OP_TYPE)


class _Relay:
    """Nodes among which is DynamicSparseAttention. Each run of the others is a region, opened at its first use."""

    def __init__(
        self, model: ir.Model, nodes: list[ir.Node], outputs: Sequence[ir.Value], widen: bool, tuned: bool
    ) -> None:
        self._model, self._outputs, self._widen, self._tuned = model, outputs, widen, tuned
        self._legs = [list(leg) for _, leg in groupby(nodes, lambda node: _is_sparse(node) and node)]
        self._last_use = {v: index for index, leg in enumerate(self._legs) for node in leg for v in operands(node)}
        self._last_use |= dict.fromkeys(outputs, len(self._legs))
        self._regions: dict[int, HostRegion] = {}

    def _get(self, values: Mapping[ir.Value, Any], value: ir.Value) -> Any:
        array = values[value] if value in values else value.const_value.numpy()  # type: ignore[union-attr]
        narrow = self._widen and any(getattr(array, "dtype", None) == dtype.numpy() for dtype in _HALVES)
        return array.astype(np.float32) if narrow else array

    def run(self, values: dict[ir.Value, Any]) -> list[Any]:
        for index, leg in enumerate(self._legs):
            if _is_sparse(leg[0]):
                values.update(zip(leg[0].outputs, self._attend(leg[0], values), strict=False))
            else:
                wanted = [value for node in leg for value in node.outputs if self._last_use.get(value, -1) > index]
                if index not in self._regions:
                    types = {value: host_type(array) for value, array in values.items()}
                    self._regions[index] = HostRegion(self._model, types, wanted, widen=self._widen, tuned=self._tuned)
                values.update(zip(wanted, self._regions[index].run(values), strict=True))
            values = {value: array for value, array in values.items() if self._last_use.get(value, -1) > index}
        return [self._get(values, value) for value in self._outputs]

    def _attend(self, node: ir.Node, values: Mapping[ir.Value, Any]) -> list[np.ndarray]:
        arrays = {value: self._get(values, value) for value in operands(node)}
        op = Op(node, {value: Fact(host_type(array), array.shape) for value, array in arrays.items()}, Dims(), 1)
        try:
            dsa.output_facts(op)
        except (Mismatch, IndexError) as error:
            raise HostError(ValueError(f"{node.op_type} node {node.name!r}: {error}")) from error
        geometry = dsa.geometry_of(op)
        output, *rest = Call(geometry, {slot: arrays[v] for slot, v in enumerate(node.inputs) if v in arrays}).run()
        return [output.astype(np.float32 if self._widen else geometry.output_dtype.numpy()), *rest]


def host_type(result: Any) -> ir.DataType | None:
    """The type of an array; None for a sequence."""
    return ir.DataType.from_numpy(result.dtype) if isinstance(result, np.ndarray) else None


def _declare(value: ir.Value, dtype: ir.DataType | None) -> onnx.ValueInfoProto:
    if dtype is None:
        return ir.serde.serialize_value(value)
    return onnx.helper.make_tensor_value_info(
        value.name or "", dtype, None if value.shape is None else [None] * len(value.shape)
    )


def _open(proto: onnx.ModelProto, large: dict[str, np.ndarray], tuned: bool) -> onnxruntime.InferenceSession:
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.log_severity_level = 4
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if tuned else levels.ORT_DISABLE_ALL
    if not tuned and not large:
        options.intra_op_num_threads = 1
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in large.values()]
    if large:
        options.add_external_initializers(list(large), values)
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise HostError(error) from error
    session.borrowed_weights = values  # onnxruntime may read them for as long as the session lives
    return session


def _widen(graph: onnx.GraphProto, types: frozenset[ir.DataType]) -> None:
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
                _widen(attribute.g, types)
    for tensor in tensors:
        if tensor.data_type in types:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
