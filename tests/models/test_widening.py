"""An export in 16 bits is valid ONNX, and onnxruntime has kernels for its scatters."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import runtime
from models.widening import widen
from tests.support import Graph


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_ops_that_lack_the_type_compute_in_float32(dtype):
    g = Graph(18)
    x = g.input("x", dtype, [4])
    ones = g.ConstantOfShape(g.Shape(x), value=onnx.numpy_helper.from_array(np.ones(1, dtype)))
    sums = g.ScatterElements(ones, [0, 0, 2, 2], x, reduction="add")
    proto = g.model(*g.TopK(sums, [2], outputs=2), g.Softplus(g.Abs(g.Softplus(x))))
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    for node in model.graph:
        if node.op_type in ("Softplus", "Abs") and not node.outputs[0].is_graph_output():
            node.outputs[0].type = None  # as PyTorch leaves it
    widen(model.graph)
    widened = ir.to_proto(model)
    onnx.checker.check_model(widened, full_check=True)
    assert [value.name for value in widened.graph.output] == [value.name for value in proto.graph.output]

    feeds = {"x": np.array([16, 17, 18, 19], dtype)}
    best, places, softened = runtime.InferenceSession(widened, "cpu").run(None, feeds)
    assert best.dtype == softened.dtype == dtype
    assert (best.tolist(), places.tolist(), softened.tolist()) == ([38, 34], [2, 0], [16, 17, 18, 19])
