"""Seeded nodes that make, read and multiply quantized levels. A case gives a model, its feeds and its results."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import helper

from runtime.graph.facts import MICROSOFT
from runtime.graph.levels import pack_fields
from tests.support import Graph

I4, U4, I8, U8 = ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8
F32 = np.float32


def levels(random, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return random.integers(limits.min, limits.max + 1, shape).astype(dtype)


def parameter_shape(shape, axis, block):
    if axis is None:
        return ()
    if not block:
        return (shape[axis],)
    return tuple(-(-size // block) if each == axis % len(shape) else size for each, size in enumerate(shape))


def spread(parameters, shape, axis, block):
    """Scales or zero points, one for each element."""
    parameters = parameters.astype(np.float64)
    if axis is None:
        return parameters
    if block:
        return parameters.take(np.arange(shape[axis]) // block, axis)
    return np.expand_dims(parameters, [each for each in range(len(shape)) if each != axis % len(shape)])


@dataclass(frozen=True)
class Conversion:
    """QuantizeLinear, then DequantizeLinear. Scales are powers of two, so that ties are exact and common."""

    dtype: type
    axis: int | None = None
    block: int = 0
    shape: tuple = (3, 37, 5)

    def build(self):
        random = np.random.default_rng(0)
        size = parameter_shape(self.shape, self.axis, self.block)
        scales = (2.0 ** random.integers(-2, 2, size)).astype(F32)
        zeros = levels(random, self.dtype, *size)
        limits = ml_dtypes.iinfo(self.dtype)
        x = (random.integers(-4 * limits.max, 4 * limits.max, self.shape) / 4).astype(F32)
        g = Graph(21)
        attributes = {"axis": self.axis, "block_size": self.block}
        quantized = g.QuantizeLinear(g.like("x", x, 1), scales, zeros, **attributes)
        model = g.model(g.DequantizeLinear(quantized, scales, zeros, **attributes), quantized)
        scales, zeros = (spread(each, self.shape, self.axis, self.block) for each in (scales, zeros))
        wanted = np.clip(np.rint(x / scales) + zeros, limits.min, limits.max)
        return model, {"x": x}, [((wanted - zeros) * scales).astype(F32), wanted.astype(np.int64).astype(self.dtype)]


@dataclass(frozen=True)
class IntegerMatmul:
    left: tuple
    right: tuple
    left_type: type = U8
    right_type: type = I8
    left_zero: tuple | None = ()
    right_zero: tuple | None = ()
    is_fed: bool = False  # the right operand
    is_extreme: bool = False  # the sums are far beyond what float32 holds exactly

    def build(self):
        random = np.random.default_rng(0)
        a = levels(random, self.left_type, *self.left)
        b = levels(random, self.right_type, *self.right)
        pairs = ((self.left_type, self.left_zero), (self.right_type, self.right_zero))
        zeros = [None if shape is None else levels(random, dtype, *shape) for dtype, shape in pairs]
        if self.is_extreme:
            a |= 0xF0
            b |= 0xF0
        g = Graph()
        result = g.MatMulInteger(g.like("a", a), g.like("b", b, 0) if self.is_fed else b, *zeros)
        a_zero, b_zero = (0 if zero is None else zero.astype(np.int64) for zero in zeros)
        if np.ndim(a_zero) == 1:
            a_zero = a_zero[:, None]
        wanted = (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)
        return g.model(result), {"a": a} | ({"b": b} if self.is_fed else {}), [wanted.astype(np.int32)]


@dataclass(frozen=True)
class DequantizedWeight:
    """A MatMul, or a Gemm with the weight as `[n, k]`, whose weight is a DequantizeLinear."""

    dtype: type
    k: int
    axis: int | None
    block: int = 0
    is_gemm: bool = False
    has_zero_points: bool = True
    is_repacked: bool = True
    n: int = 21

    def build(self):
        random = np.random.default_rng(0)
        shape = (self.n, self.k) if self.is_gemm else (self.k, self.n)
        weight = levels(random, self.dtype, *shape)
        size = parameter_shape(shape, self.axis, self.block)
        scales = np.asarray(random.uniform(0.5, 1, size), F32)
        zeros = levels(random, self.dtype, *size) if self.has_zero_points else np.zeros(size, self.dtype)
        x = random.standard_normal((3, self.k), F32)
        g = Graph(21)
        given = zeros if self.has_zero_points else None
        right = g.DequantizeLinear(weight, scales, given, axis=self.axis, block_size=self.block)
        scales, zeros = (spread(each, shape, self.axis, self.block) for each in (scales, zeros))
        exact = (weight.astype(np.float64) - zeros) * scales
        if not self.is_gemm:
            return g.model(g.MatMul(g.like("x", x), right)), {"x": x}, [x @ exact]
        bias = random.standard_normal(self.n, F32)
        result = g.Gemm(g.like("x", x), right, bias, transB=1, alpha=0.5, beta=2.0)
        return g.model(result), {"x": x}, [0.5 * x @ exact.T + 2 * bias]


@dataclass(frozen=True)
class Lookup:
    dtype: type
    shape: tuple
    gather_axis: int = 0
    quantize_axis: int = 1
    has_zero_points: bool = True

    def build(self):
        random = np.random.default_rng(0)
        table = levels(random, self.dtype, *self.shape)
        size = parameter_shape(self.shape, self.quantize_axis, 16)
        scales = random.uniform(0.5, 1, size).astype(F32)
        zeros = levels(random, self.dtype, *size) if self.has_zero_points else np.zeros(size, self.dtype)
        ids = np.array([[0, -1, 3], [2, 2, self.shape[self.gather_axis] - 1]])
        g = Graph(21)
        axes = {"gather_axis": self.gather_axis, "quantize_axis": self.quantize_axis}
        given = zeros if self.has_zero_points else None
        rows = g.GatherBlockQuantized(table, g.like("ids", ids), scales, given, block_size=16, domain=MICROSOFT, **axes)
        scales, zeros = (spread(each, self.shape, self.quantize_axis, 16) for each in (scales, zeros))
        return g.model(rows), {"ids": ids}, [((table.astype(np.float64) - zeros) * scales).take(ids, self.gather_axis)]


@dataclass(frozen=True)
class GroupIndex:
    """Two MatMulNBits of one input, as GPTQ writes them when it reorders the channels."""

    k: int
    bits: int = 4
    is_shuffled: bool = True

    def build(self):
        random = np.random.default_rng(0)
        n, block = 12, 32
        blocks = -(-self.k // block)
        groups = (np.arange(self.k) // block).astype(np.int32)
        if self.is_shuffled:
            random.shuffle(groups)
        x = random.standard_normal((1, 3, self.k), F32)
        g = Graph()
        source = g.like("x", x)
        results = []
        wanted = []
        for _ in range(2):
            fields = random.integers(0, 1 << self.bits, (n, blocks * block), U8)
            zeros = random.integers(0, 1 << self.bits, (n, blocks), U8)
            scales = random.uniform(0.5, 1, (n, blocks)).astype(F32)
            bias = random.standard_normal(n, F32)
            packed = pack_fields(fields, self.bits).reshape(n, blocks, -1)
            sizes = {"K": self.k, "N": n, "bits": self.bits, "block_size": block}
            inputs = (source, packed, scales, pack_fields(zeros, self.bits), groups, bias)
            results.append(g.MatMulNBits(*inputs, domain=MICROSOFT, **sizes))
            exact = (fields[:, : self.k].astype(np.float64) - zeros[:, groups]) * scales[:, groups]
            wanted.append(x @ exact.T + bias)
        return g.model(*results), {"x": x}, wanted


def dynamic_quantization(shape):
    g = Graph()
    return g.model(*g.DynamicQuantizeLinear(g.input("x", F32, shape), outputs=3))


def operator(op_type, dtype):
    """A node of the QOperator format, and its feeds."""
    random = np.random.default_rng(0)
    feeds = {name: levels(random, dtype, 5, 24) for name in "ab"}
    g = Graph()

    def parameters(scale):
        return F32(scale), np.array(levels(random, dtype).item() // 4 + (96 if dtype == U8 else 0), dtype)

    a, b = ((g.like(name, feeds[name]), *parameters(scale)) for name, scale in (("a", 0.0313), ("b", 0.0171)))
    weight = (levels(random, I8, 7, 24), random.uniform(0.001, 0.002, 7).astype(F32), np.zeros(7, I8))
    output = parameters(0.0437)
    inputs, attributes = {
        "QGemm": ((*a, *weight, random.integers(-999, 999, 7, np.int32), *output), {"transB": 1, "alpha": 0.7}),
        "QLinearAdd": ((*a, *b, *output), {}),
        "QLinearConcat": ((*output, *a, *b), {"axis": 1}),
        "QLinearLeakyRelu": ((*a, *output), {"alpha": 0.3}),
        "QLinearMatMul": ((*a, weight[0].T, *weight[1:], *output), {}),
        "QLinearMul": ((*a, *b, *output), {}),
        "QLinearSigmoid": ((*a, *parameters(1 / 199)), {}),
        "QLinearSoftmax": ((*a, F32(1 / 256), dtype(np.iinfo(dtype).min)), {"axis": -1, "opset": 18}),
        "QLinearWhere": ((random.random((5, 24)) < 0.5, *a, *b, *output), {}),
    }[op_type]
    model = g.model(getattr(g, op_type)(*inputs, domain="" if op_type == "QLinearMatMul" else MICROSOFT, **attributes))
    model.graph.output[0].type.CopyFrom(
        helper.make_tensor_type_proto(model.graph.input[0].type.tensor_type.elem_type, None)
    )
    return model, feeds


_LINEAR = ("Add", "Concat", "LeakyRelu", "MatMul", "Mul", "Sigmoid", "Softmax", "Where")
OPERATORS = ("QGemm", *(f"QLinear{op}" for op in _LINEAR))
EXACT = [
    IntegerMatmul((2, 9, 1301), (1301, 70), right_type=U8, left_zero=None, right_zero=None, is_extreme=True),
    Conversion(I4, 1, 16),
    IntegerMatmul((1, 1, 77), (77, 33), right_zero=(33,)),
    Conversion(U8),
    IntegerMatmul((2, 3, 5, 18), (2, 1, 18, 7), I8, U8, left_zero=(2, 3, 5, 1), right_zero=(2, 1, 1, 7), is_fed=True),
    IntegerMatmul((6, 3), (3, 1), I8, I8, left_zero=(6,), right_zero=None),
    IntegerMatmul((2, 5, 8), (2, 8, 3), left_zero=(1,)),
    Conversion(I8, -1),
    Conversion(U4, 1),
    Conversion(U8, 2, 2),
    Conversion(np.int16, 1),
    Conversion(np.uint16),
]
WEIGHTS = [
    DequantizedWeight(I4, 96, 0, 32),
    DequantizedWeight(U4, 200, 1, 16, is_repacked=False, n=101),  # its blocks run along the columns
    DequantizedWeight(I8, 72, 0, is_gemm=True, has_zero_points=False),
    DequantizedWeight(U4, 75, 0, 64),
    DequantizedWeight(U8, 256, None),
    DequantizedWeight(I8, 64, -1),
    DequantizedWeight(U8, 144, 1, 48, is_gemm=True),
    DequantizedWeight(U4, 32, 1, has_zero_points=False),
    DequantizedWeight(I8, 1001, 0, is_repacked=False),  # a scale for each input channel
    DequantizedWeight(I4, 48, 0, 24, is_repacked=False),
]
ROUNDED = [
    Lookup(I4, (301, 75)),
    GroupIndex(96),
    Lookup(U4, (300, 64)),
    Lookup(I4, (7, 32), has_zero_points=False),
    Lookup(U4, (40, 5, 3), gather_axis=1, quantize_axis=0),
    GroupIndex(72, bits=8),
    GroupIndex(64, is_shuffled=False),
]
