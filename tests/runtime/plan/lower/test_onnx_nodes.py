"""ONNX's own node tests, for every op that has a kernel. No node may fall to the host."""

import warnings
from functools import cache

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import runtime
from tests.op_list import OPS

WITHOUT_CASES = ("ConcatFromSequence", "SimplifiedLayerNormalization")
EXCUSED = {
    "test_scan_sum": "the Scan of opset 8, which has a batch axis, runs on the host",
    "test_scatter_elements_mean": "no kernel, and onnxruntime refuses its opset",
    "test_scatter_elements_mean_integer": "the same",
    "test_scatternd_mean": "the same",
    "test_scatternd_mean_integer": "the same",
}
TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
LEVELS = (
    TensorProto.INT4,
    TensorProto.UINT4,
    TensorProto.INT8,
    TensorProto.UINT8,
    TensorProto.INT16,
    TensorProto.UINT16,
)
LEVEL_OPS = ("DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QLinearMatMul", "QuantizeLinear")


@cache
def _cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose while they compute what to expect
        found = load_model_tests(kind="node")
    return [
        case
        for case in found
        if len(case.model.graph.node) == 1
        and "expanded" not in case.name
        and case.name not in EXCUSED
        and _has_known_types(case.model.graph)
    ]


def _has_known_types(graph):
    known = (*TYPES, *LEVELS) if graph.node[0].op_type in LEVEL_OPS else TYPES
    return all(value.type.tensor_type.elem_type in known for value in (*graph.input, *graph.output))


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


@pytest.mark.parametrize("op", [op for op in (*OPS, "Constant") if "." not in op and op not in WITHOUT_CASES])
def test_node(op, gpu):
    cases = [case for case in _cases() if case.model.graph.node[0].op_type == op]
    assert cases
    for case in cases:
        session = runtime.InferenceSession(case.model, gpu, strict=True)
        for inputs, outputs in case.data_sets:
            feeds = {value.name: _array(given) for value, given in zip(case.model.graph.input, inputs, strict=True)}
            for actual, wanted in zip(session.run(None, feeds), map(_array, outputs), strict=True):
                assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), case.name
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(actual, wanted, case.rtol, case.atol, err_msg=case.name)
                else:
                    np.testing.assert_array_equal(actual, wanted, case.name)
