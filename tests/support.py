"""Building small models, and running them on onnxruntime."""

import gzip
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import tokenizers
from onnx import helper, numpy_helper

EXPORTS = Path(__file__).with_name("exports")
EXPORT_NAMES = sorted(path.name.removesuffix(".onnx.gz") for path in EXPORTS.glob("*.onnx.gz"))
ATTENTION_NAMES = [name for name in EXPORT_NAMES if not name.startswith(("gdn-", "dsa-"))]
LLAMA = "llama-dynamo-sdpa-op18"
BFLOAT16 = ml_dtypes.bfloat16
# Relative error of one op against float64: a few roundings of the storage type.
TOLERANCES = {np.float32: 3e-6, np.float16: 1e-3, BFLOAT16: 8e-3}


def export(name):
    model = onnx.ModelProto.FromString(gzip.decompress((EXPORTS / f"{name}.onnx.gz").read_bytes()))
    random = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.doc_string:
            values = float(tensor.doc_string) * random.standard_normal(tuple(tensor.dims))
            tensor.raw_data = values.astype(helper.tensor_dtype_to_np_dtype(tensor.data_type)).tobytes()
    return model


class Graph:
    """`g.Add(x, 1.0)` appends a node and returns its output's name. Arrays and numbers become initializers."""

    def __init__(self, opset=18):
        self.opset, self.nodes, self.inputs, self.weights = opset, [], [], []

    def input(self, name, dtype, shape):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def like(self, name, array, dynamic=None):
        """An input for `array`, whose first `dynamic` axes (by default all but the last) are symbolic."""
        count = array.ndim - 1 if dynamic is None else dynamic
        return self.input(
            name, array.dtype, [f"n{size}" if axis < count else size for axis, size in enumerate(array.shape)]
        )

    def _name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op_type):
        def add(*operands, outputs=1, **attributes):
            names = [f"t{len(self.nodes)}_{slot}" for slot in range(outputs)]
            inputs = [self._name(operand) for operand in operands]
            self.nodes.append(helper.make_node(op_type, inputs, names, f"{op_type}{len(self.nodes)}", **attributes))
            return names[0] if outputs == 1 else names

        return add

    def model(self, *outputs):
        graph = helper.make_graph(
            self.nodes, "test", self.inputs, list(map(helper.make_empty_tensor_value_info, outputs)), self.weights
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def on_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def save_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(128)}, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")


def run_twice(session, feeds):
    """The results, which must have the same bits on a second run."""
    first, second = session.run(None, feeds), session.run(None, feeds)
    assert all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))
    return first


def run_apart(module, *arguments):
    """Run a module in a process of its own, which must end in time, succeed, and have nothing to complain of."""
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr
