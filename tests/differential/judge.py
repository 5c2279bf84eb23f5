"""What onnxruntime gives for a random graph, and how far from that a right answer may lie.

A kernel rounds in other places than onnxruntime does, and a comparison or a cancellation can make that difference as
large as it likes. So onnxruntime runs the graph in float32 several more times, with an error of a few roundings added
to each node. An element must lie within the spread of those runs, and one that they disagree on wholly is not judged.
"""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import runtime
from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS
from tests.differential.graphs import FLOATS, RandomGraph, onnx_type
from tests.support import BFLOAT16, Graph

_TRIALS = 6  # each with its errors as drawn, and with their signs changed
_FACTORS = (-2, -1.4, -1, 1, 1.4, 2)  # on an error's size, so that two errors seldom cancel
_FLAG = 1  # the size of a fed number whose sign says whether a 16-bit result is rounded
_MARGIN = 4  # times the spread
_ROUNDING = {np.float32: 2.0**-22, np.float16: 2.0**-10, BFLOAT16: 2.0**-7}
_LEAST = {np.float32: 2.0**-125, np.float16: 2.0**-24, BFLOAT16: 2.0**-125}  # WebGPU may flush a subnormal to zero
_APPROXIMATED = {"Exp", "Pow", "RMSNormalization", "Softmax"}  # to a relative error of 1e-5
_NEAR_ZERO = {"Cos", "Elu", "Erf", "Gelu", "HardSigmoid", "Log", "LogSoftmax", "Sigmoid", "Sin", "Softplus", "Swish"}
_NEAR_ZERO |= {"LayerNormalization", "Tanh"}  # these also to an absolute error of 1e-6
_SUMS = {"CumSum", "MatMul", "Sum", "ReduceSum", "ReduceMean", "ReduceProd"}  # whose order is free
_SUMS |= {"LayerNormalization", "RMSNormalization"}
_INEXACT = {*ELEMENTWISE, *REDUCTIONS, *_APPROXIMATED, *_NEAR_ZERO, *_SUMS, "Clip"} - {"Where"}


def _widened(array):
    return array.astype(np.float32) if array.dtype in FLOATS else array


class Reference:
    """The graph in float32, in which each float result `y` becomes `y * (1 + a) + b`, for fed `a` and `b`."""

    def __init__(self, case):
        self._case = case
        self._graph = Graph(case.graph.opset)
        self._errors = {}  # the size of each fed error
        for name, array in case.feeds.items():
            self._graph.like(name, _widened(array), 0)
        self._graph.weights += [self._tensor(each) for each in case.graph.weights]
        for node in case.graph.nodes:
            self._copy(node)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        model = self._graph.model(*(value.name for value in case.outputs))
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    @staticmethod
    def _tensor(tensor):
        return numpy_helper.from_array(_widened(numpy_helper.to_array(tensor)), tensor.name)

    def _node(self, op, *inputs, output=None, **attributes):
        output = output or f"r{len(self._graph.nodes)}"
        self._graph.nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def _error(self, size, shape):
        name = self._graph.input(f"error{len(self._errors)}", np.float32, shape)
        self._errors[name] = (size, shape)
        return name

    def _disturbed(self, name, relative, absolute, shape):
        factor = self._node("Add", self._error(relative, shape), self._node("Constant", value_float=1.0))
        scaled = self._node("Mul", name, factor)
        error = self._error(absolute, shape)
        is_exact = self._node("Equal", error, self._node("Constant", value_float=0.0))  # then -0 stays as it is
        return self._node("Where", is_exact, name, self._node("Add", scaled, error))

    def _rounded(self, name, dtype):
        return self._node("Cast", self._node("Cast", name, to=onnx_type(dtype)), to=TensorProto.FLOAT)

    def _copy(self, original):
        node = onnx.NodeProto.FromString(original.SerializeToString())
        value = self._case.values.get(node.output[0])
        if node.op_type == "ConstantOfShape":
            node.attribute[0].t.CopyFrom(self._tensor(node.attribute[0].t))
        if node.op_type == "Where" and value.dtype is np.bool_:  # which onnxruntime lacks
            condition, chosen, other = node.input
            sides = self._node("And", condition, chosen), self._node("And", self._node("Not", condition), other)
            self._node("Or", *sides, output=value.name)
        elif node.op_type == "Relu" and value.dtype is np.int64:  # likewise
            self._node("Max", node.input[0], self._node("Constant", value_int=0), output=value.name)
        elif value is not None and value.dtype in FLOATS:
            self._copy_float(node, value)
        elif node.op_type == "Cast":  # onnxruntime would merge it with a cast before it
            self._node("Cast", self._node("Identity", node.input[0]), output=value.name, to=onnx_type(value.dtype))
        else:
            self._graph.nodes.append(node)

    def _copy_float(self, node, value):
        op = node.op_type
        if op in _SUMS:
            for slot in range(len(node.input) if op == "Sum" else 1):
                shape = value.shape if op == "Sum" else self._case.values[node.input[slot]].shape
                node.input[slot] = self._disturbed(node.input[slot], 2.0**-21, _LEAST[np.float32], shape)
        result = node.output[0] = f"{value.name}_exact"
        self._graph.nodes.append(node)
        if op == "Cast":
            node.attribute[0].i = TensorProto.FLOAT
            result = self._rounded(result, value.dtype)
        elif op in _INEXACT:
            relative = max(_ROUNDING[value.dtype], 1e-5 if op in _APPROXIMATED | _NEAR_ZERO else 0)
            result = self._disturbed(result, relative, 1e-6 if op in _NEAR_ZERO else _LEAST[value.dtype], value.shape)
            if value.dtype is not np.float32:  # it is rounded, and may overflow, only if it goes to memory
                is_stored = self._node("Less", self._error(_FLAG, ()), self._node("Constant", value_float=0.0))
                result = self._node("Where", is_stored, self._rounded(result, value.dtype), result)
        self._node("Identity", result, output=value.name)

    def runs(self):
        """For each output, its value in each run. The first has no errors, and the second only rounds."""
        random = np.random.default_rng(0)
        trials = [{name: np.zeros(shape) for name, (_, shape) in self._errors.items()}]
        trials.append({name: np.full(shape, -float(size == _FLAG)) for name, (size, shape) in self._errors.items()})
        for _ in range(_TRIALS):
            errors = {name: size * random.choice(_FACTORS, shape) for name, (size, shape) in self._errors.items()}
            trials += [errors, {name: -error for name, error in errors.items()}]
        feeds = {name: _widened(array) for name, array in self._case.feeds.items()}
        results = [
            self._session.run(None, feeds | {name: np.asarray(error, np.float32) for name, error in errors.items()})
            for errors in trials
        ]
        return [np.stack(each) for each in zip(*results, strict=True)]


def _wrong_elements(actual, runs):
    """Which elements are wrong, and which were judged."""
    if actual.dtype not in FLOATS:
        is_judged = (runs == runs[0]).all(axis=0)
        return is_judged & (actual != runs[0]), is_judged
    with np.errstate(all="ignore"):
        runs = runs.astype(actual.dtype).astype(np.float64)
        actual = actual.astype(np.float64)
        is_same = (runs == runs[0]) | (np.isnan(runs) & np.isnan(runs[0]))
        is_judged = is_same.all(axis=0) | np.isfinite(runs).all(axis=0)
        is_close = np.abs(actual - runs[0]) <= _MARGIN * np.abs(runs - runs[0]).max(axis=0)
    return is_judged & ~(is_close | (actual == runs[0]) | (np.isnan(actual) & np.isnan(runs[0]))), is_judged


def judge(seed, backend, **options):
    """Raises if the backend is wrong on the graph of this seed. Returns the counts of judged and of all elements."""
    case = RandomGraph(seed)
    results = runtime.InferenceSession(case.model, backend, strict=True, **options).run(None, case.feeds)
    counts = np.zeros(2, int)
    for value, actual, runs in zip(case.outputs, results, Reference(case).runs(), strict=True):
        assert (actual.dtype, actual.shape) == (value.dtype, runs.shape[1:]), value
        is_wrong, is_judged = _wrong_elements(actual, runs)
        if backend.startswith("webgpu") and actual.dtype in FLOATS and case.has("Sqrt", "Log"):
            is_wrong &= ~np.isnan(runs[0])  # a driver may take sqrt(x) squared for x
        if is_wrong.any():
            at = tuple(np.argwhere(is_wrong)[0].tolist())
            raise AssertionError(f"at {at}, {actual[at]!s} for {runs[0][at]!s} from {case.describe(value, at)}")
        counts += is_judged.sum(), is_judged.size
    return counts
