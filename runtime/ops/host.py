"""Run a model, or a region of one, on the CPU: on onnxruntime, and on NumPy for DynamicSparseAttention."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.graph.dims import Dims, Mismatch
from runtime.graph.facts import MICROSOFT, Fact, Op
from runtime.graph.walk import cone, operands
from runtime.ops import dsa
from runtime.ops.dsa.reference import Call
from runtime.ops.ort_region import HALF_TYPES, HostError, OrtRegion, Threads, as_float32

__all__ = ["HostError", "HostRegion", "host_type"]


class HostRegion:
    """The nodes between some values of a model and others.

    onnxruntime has no bfloat16 CPU kernels, so that type runs as float32; with `widen`, float16 does too. Inputs and
    outputs keep their own types unless `widen` is set.
    Without `threads` a region gets one, unless its weights are large.
    onnxruntime rewrites nothing, so work on weights alone is repeated in each run, unless its result is in `folded`.
    """

    def __init__(
        self,
        model: ir.Model,
        inputs: Mapping[ir.Value, ir.DataType | None],
        outputs: Sequence[ir.Value],
        *,
        widen: bool = False,
        threads: Threads | None = None,
        folded: Mapping[ir.Value, np.ndarray] | None = None,
    ) -> None:
        folded = folded or {}
        self.nodes, sources = cone(outputs, {*inputs, *folded})
        self.inputs = [value for value in sources if value in inputs]
        self._engine: OrtRegion | _SegmentedRegion
        if any(_is_sparse_attention(node) for node in self.nodes):
            self._engine = _SegmentedRegion(model, self.nodes, outputs, widen=widen, threads=threads, folded=folded)
        else:
            self._engine = OrtRegion(
                model,
                self.nodes,
                inputs={value: inputs[value] for value in self.inputs},
                weights={value: _weight(value, folded) for value in sources if value not in inputs},
                outputs=outputs,
                widen=widen,
                threads=threads,
            )

    def run(self, feeds: Mapping[ir.Value, Any]) -> list[Any]:
        return self._engine.run({value: feeds[value] for value in self.inputs})


def host_type(result: object) -> ir.DataType | None:
    """The type of an array; None for a sequence."""
    return ir.DataType.from_numpy(result.dtype) if isinstance(result, np.ndarray) else None


def _weight(value: ir.Value, folded: Mapping[ir.Value, np.ndarray]) -> ir.TensorProtocol:
    if value in folded:
        return ir.Tensor(folded[value])
    assert value.const_value is not None
    return value.const_value


def _is_sparse_attention(node: ir.Node) -> bool:
    return node.domain == MICROSOFT and node.op_type == dsa.OP_TYPE


def _segments(nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    """Each DynamicSparseAttention node alone, and the runs of other nodes between them."""
    segments: list[list[ir.Node]] = []
    for is_sparse, run in groupby(nodes, _is_sparse_attention):
        if is_sparse:
            segments += [[node] for node in run]
        else:
            segments.append(list(run))
    return segments


class _SegmentedRegion:
    """Nodes that include DynamicSparseAttention, for which onnxruntime has no CPU kernel.

    That op runs on its reference. Each run of other nodes is a region of its own, opened at its first use.
    """

    def __init__(
        self,
        model: ir.Model,
        nodes: Sequence[ir.Node],
        outputs: Sequence[ir.Value],
        *,
        widen: bool,
        threads: Threads | None,
        folded: Mapping[ir.Value, np.ndarray],
    ) -> None:
        self._model = model
        self._outputs = outputs
        self._widen = widen
        self._threads = threads
        self._folded = folded
        self._segments = _segments(nodes)
        self._regions: dict[int, HostRegion] = {}  # by the index of their segment
        self._last_use: dict[ir.Value, int] = {}  # the index of the last segment that reads a value
        for index, segment in enumerate(self._segments):
            for node in segment:
                self._last_use |= dict.fromkeys(operands(node), index)
        self._last_use |= dict.fromkeys(outputs, len(self._segments))

    def run(self, feeds: Mapping[ir.Value, Any]) -> list[Any]:
        values = dict(feeds)
        for index, segment in enumerate(self._segments):
            if _is_sparse_attention(segment[0]):
                values |= self._run_attention(segment[0], values)
            else:
                values |= self._run_segment(index, values)
            values = {value: array for value, array in values.items() if self._is_needed_after(index, value)}
        return [self._array(value, values) for value in self._outputs]

    def _is_needed_after(self, index: int, value: ir.Value) -> bool:
        return self._last_use.get(value, -1) > index

    def _array(self, value: ir.Value, values: Mapping[ir.Value, Any]) -> Any:
        array = values[value] if value in values else _weight(value, self._folded).numpy()
        return as_float32(array, HALF_TYPES) if self._widen else array

    def _run_segment(self, index: int, values: Mapping[ir.Value, Any]) -> dict[ir.Value, Any]:
        results = [value for node in self._segments[index] for value in node.outputs]
        wanted = [value for value in results if self._is_needed_after(index, value)]
        if index not in self._regions:
            types = {value: host_type(array) for value, array in values.items()}
            self._regions[index] = HostRegion(
                self._model, types, wanted, widen=self._widen, threads=self._threads, folded=self._folded
            )
        return dict(zip(wanted, self._regions[index].run(values), strict=True))

    def _run_attention(self, node: ir.Node, values: Mapping[ir.Value, Any]) -> dict[ir.Value, np.ndarray]:
        arrays = {value: self._array(value, values) for value in operands(node)}
        facts = {value: Fact(host_type(array), array.shape) for value, array in arrays.items()}
        op = Op(node, facts, Dims(), opset=1)
        try:
            dsa.output_facts(op)
        except (Mismatch, IndexError) as error:
            raise HostError(ValueError(f"{node.op_type} node {node.name!r}: {error}")) from error
        geometry = dsa.geometry_of(op)
        by_slot = {slot: arrays[value] for slot, value in enumerate(node.inputs) if value in arrays}
        output, *rest = Call(geometry, by_slot).run()
        output = output.astype(np.float32 if self._widen else geometry.output_dtype.numpy())
        return dict(zip(node.outputs, [output, *rest], strict=False))
