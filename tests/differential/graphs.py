"""Seeded graphs over the op table. They keep clear of what ONNX leaves undefined, such as an integer over zero."""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS
from tests.op_list import OPS
from tests.support import BFLOAT16, Graph

FLOATS = (np.float32, np.float16, BFLOAT16)
TYPES = {"f": (np.float32, *FLOATS), "i": (np.int32, np.int64), "b": (np.bool_,)}
_FLOAT_EDGES = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, 3, -3, 0.7, 1e-4, 1e-30, 20, -20, 89, -104, 6e4, 12345678]
_FLOAT_EDGES += [1e30, -1e30, np.inf, -np.inf, np.nan]
_INTEGER_EDGES = [0, 1, -1, 2, -7, 1025, 2**20 + 1, 2**24 + 1, 2**31 - 1, -(2**31)]
_WIDE_EDGES = [2**31, 2**40 + 3, -(2**53) - 1, 2**63 - 1, -(2**63)]
_BINARY = ("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mod")
_BINARY += ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Fmod", "Mul", "Or", "Pow", "Sub", "Xor")
_SPELLINGS = {"Fmod": ("Mod", {"fmod": 1}), "GeluTanh": ("Gelu", {"approximate": "tanh"})}
_ROWS = [row for row in ELEMENTWISE if row in OPS or row in _SPELLINGS]


class Value(NamedTuple):
    name: str
    dtype: type
    shape: tuple


def kind(dtype):
    return next(letter for letter, types in TYPES.items() if dtype in types)


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class RandomGraph:
    """`model` and `feeds` follow from the seed. `values` has the type and the shape of each input and first result."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.graph = Graph(opset=24)
        self.feeds = {}
        self.values = {}
        self._results = []
        self._shape = tuple(self.pick([1, 2, 3, 4, 5, 8]) for _ in range(self.pick([0, 1, 1, 2, 2])))
        self._shape += (self.pick([1, 3, 7, 16, 33, 70, 130]),)
        self._is_dynamic = self.chance(0.5)
        self._is_wide = self.chance(0.4)  # or else WebGPU may compute in 32 bits
        if self._is_wide:
            self.feeds[self.graph.input("unused", np.int64, [])] = np.array(2**40)
        steps = [self._elementwise] * 12 + [self._cast] * 3 + [self._clip, self._sizes, self._sum_of_three]
        steps += [self._reduce, self._reduce, self._along_axis, self._move, self._move, self._index, self._matmul]
        steps += [self._scatter, self._split, self._norm, self._one_hot]
        for _ in range(self.random.integers(2, 9)):
            self._results.append(self.pick(steps)())
        read = {name for node in self.graph.nodes for name in node.input}
        self.outputs = [value for value in self._results if value.name not in read or self.chance(0.2)]
        self.model = self.graph.model(*(value.name for value in self.outputs))

    def describe(self, value, at):
        """The expression of a value. Of each source it shows the element that broadcasts to the index `at`."""
        producers = {output: node for node in self.graph.nodes for output in node.output}
        arrays = self.feeds | {each.name: numpy_helper.to_array(each) for each in self.graph.weights}

        def text(name):
            if name in producers:
                return f"{producers[name].op_type}({', '.join(map(text, producers[name].input))})"
            if not name:
                return "None"
            array = arrays[name]
            index = tuple(np.array((0,) * array.ndim + at)[len(at) :] % array.shape) if array.ndim else ()
            return f"{name}:{array.dtype.name}={array[index]!s}"

        return text(value.name)[:600]

    def has(self, *op_types):
        return any(node.op_type in op_types for node in self.graph.nodes)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def _numbers(self, dtype, shape):
        if dtype is np.bool_:
            return np.asarray(self.random.random(shape) < self.pick([0, 0.5, 0.5, 1]))
        if dtype in FLOATS:
            plain, edges = self.random.standard_normal(shape) * self.pick([1, 5]), _FLOAT_EDGES
        else:
            plain = self.random.integers(-9, 10, shape)
            edges = _INTEGER_EDGES + _WIDE_EDGES if self._is_wide and dtype is np.int64 else _INTEGER_EDGES
            edges = edges if self.chance(0.5) else edges[:6]
        is_edge = self.random.random(shape) < self.pick([0, 0.1, 0.5, 1])
        with np.errstate(over="ignore"):
            return np.where(is_edge, self.random.choice(edges, shape), plain).astype(dtype)

    def _source(self, array):
        """A constant or an input."""
        if self.chance(0.35):
            return self._add("Identity", array.dtype.type, array.shape, array)
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array
        self.graph.input(name, array.dtype, [f"n{n}" if self._is_dynamic and n > 1 else n for n in array.shape])
        self.values[name] = Value(name, array.dtype.type, array.shape)
        return self.values[name]

    def _operand(self, kinds="fib", *, dtype=None, beside=None):
        """An earlier result if one suits. With `beside`, it broadcasts with that shape."""
        types = [dtype] if dtype else [each for letter in kinds for each in TYPES[letter]]
        earlier = [each for each in self._results if each.dtype in types and _broadcasts(each.shape, beside or ())]
        if beside is None:
            earlier = [each for each in earlier if each.shape]
        if earlier and self.chance(0.8 if beside is None else 0.4):
            return self.pick(earlier[-3:])
        shape = self._shape if beside is None else beside[self.random.integers(len(beside) + 1) :]
        shape = tuple(1 if self.chance(0.15) else size for size in shape)
        return self._source(self._numbers(self.pick(types), shape))

    def _add(self, op, dtype, shape, *operands, **attributes):
        inputs = [operand.name if isinstance(operand, Value) else operand for operand in operands]
        getattr(self.graph, op)(*inputs, **attributes)
        value = Value(self.graph.nodes[-1].output[0], dtype, tuple(shape))
        self.values[value.name] = value
        return value

    def _like(self, op, x, *operands, **attributes):
        return self._add(op, x.dtype, x.shape, x, *operands, **attributes)

    def _replaced(self, x, condition, number):
        return self._add("Where", x.dtype, x.shape, condition, x.dtype(number), x)

    def _without_nan(self, x):
        return self._replaced(x, self._add("IsNaN", np.bool_, x.shape, x), 1) if x.dtype in FLOATS else x

    def _within(self, x, limit):
        return self._like("Clip", x, x.dtype(-limit), x.dtype(limit))

    def _divisor(self, x):
        """Neither 0 nor -1, by which the least integer overflows."""
        for number in (0, -1):
            x = self._replaced(x, self._add("Equal", np.bool_, x.shape, x, x.dtype(number)), number - 3)
        return x

    def _elementwise(self):
        row = self.pick([*_ROWS, *_BINARY, "Where", "Where"])
        entry = ELEMENTWISE[row]
        operands = [self._operand("".join(entry.source))]
        dtype = operands[0].dtype
        if row in (*_BINARY, "Where"):
            operands.append(self._operand(dtype=dtype, beside=operands[0].shape))
        if dtype in FLOATS and operands[1:] == operands[:1]:  # a WebGPU driver may take x - x for 0, even of a NaN
            operands[1] = self._source(self._numbers(dtype, operands[0].shape))
        if row in ("Div", "Mod", "Fmod") and dtype not in FLOATS:
            operands[1] = self._divisor(operands[1])
        if row == "Where":
            operands.insert(0, self._operand("b", beside=_broadcast(operands)))
        op, attributes = _SPELLINGS.get(row, (row, {}))
        for name, _ in entry.attributes:
            attributes = attributes | {name: self.pick([0, 1] if row == "IsInf" else [0.25, 1.0, 1.5])}
        return self._add(op, np.bool_ if entry.predicate else dtype, _broadcast(operands), *operands, **attributes)

    def _sum_of_three(self):
        operands = [self._operand("f")]
        for _ in range(2):
            operands.append(self._operand(dtype=operands[0].dtype, beside=_broadcast(operands)))
        return self._add(self.pick(["Sum", "Max", "Min"]), operands[0].dtype, _broadcast(operands), *operands)

    def _cast(self):
        x = self._operand()
        dtype = self.pick(TYPES[self.pick("fiib")])
        if x.dtype in FLOATS and kind(dtype) == "i":
            is_wide = self._is_wide and dtype is np.int64 and x.dtype is not np.float16
            x = self._within(self._without_nan(x), 1e15 if is_wide else 6e4)
        return self._add("Cast", dtype, x.shape, x, to=onnx_type(dtype))

    def _clip(self):
        x = self._operand("fi")
        limits = [self._source(self._numbers(x.dtype, ())) if self.chance(0.8) else None for _ in range(2)]
        return self._like("Clip", x, *(limit and self._without_nan(limit) for limit in limits))

    def _sizes(self):
        """What exporters make from shapes."""
        x = self._operand()
        shape = self._add("Shape", np.int64, [len(x.shape)], x)
        if self.chance(0.4):
            fill = self._numbers(self.pick(TYPES[self.pick("fib")]), (1,))
            return self._add("ConstantOfShape", fill.dtype.type, x.shape, shape, value=numpy_helper.from_array(fill))
        size = self._add("Gather", np.int64, (), shape, -1)
        if self.chance(0.3):
            return size
        return self._add("Range", np.int64, x.shape[-1:], *self.pick([(0, size, 1), (size, 0, -1)]))

    def _axis(self, x):
        return int(self.random.integers(-len(x.shape), len(x.shape)))

    def _reduce(self):
        op = self.pick([*REDUCTIONS, "ArgMax", "ArgMin"])
        x = self._operand("f" if op in ("ReduceL2", "ReduceProd") else "fi")
        # onnxruntime's extremes keep a NaN only in some places, and its integer sums go through floats.
        if op.endswith(("Max", "Min")):
            x = self._without_nan(x)
        elif op == "ReduceProd" or x.dtype not in FLOATS:
            x = self._within(x, 1.5 if op == "ReduceProd" else 1000)
        is_arg = op.startswith("Arg")
        axes = [self._axis(x)]
        if not is_arg and op != "ReduceProd" and self.chance(0.3):
            axes = sorted({self._axis(x) % len(x.shape) for _ in range(3)})
        keeps = self.chance(0.5)
        shape = np.zeros(x.shape).sum(tuple(axes), keepdims=keeps).shape
        if is_arg:
            return self._add(op, np.int64, shape, x, axis=axes[0], keepdims=keeps, select_last_index=self.chance(0.5))
        return self._add(op, x.dtype, shape, x, axes, keepdims=keeps)

    def _along_axis(self):
        op = self.pick(["CumSum", "TopK", "Softmax", "LogSoftmax"])
        x = self._operand("f" if "Softmax" in op else "fi")
        axis = self._axis(x)
        if op == "CumSum":
            return self._like(op, x, axis, exclusive=self.chance(0.5), reverse=self.chance(0.5))
        if op != "TopK":
            return self._like(op, self._within(self._without_nan(x), 6e4), axis=axis)
        k = int(self.random.integers(1, x.shape[axis] + 1))
        shape = _resized(x.shape, axis, k)
        values = self._add(
            op, x.dtype, shape, self._without_nan(x), [k], axis=axis, largest=self.chance(0.5), outputs=2
        )
        return values if self.chance(0.5) else self._add("Identity", np.int64, shape, self.graph.nodes[-1].output[1])

    def _move(self):
        x = self._operand()
        axis = self._axis(x)
        size = x.shape[axis]
        match self.pick(["Transpose", "Slice", "Concat", "Pad", "Tile", "Reshape", "Expand", "Trilu"]):
            case "Transpose":
                order = self.random.permutation(len(x.shape)).tolist()
                return self._add("Transpose", x.dtype, [x.shape[each] for each in order], x, perm=order)
            case "Slice":
                start = int(self.random.integers(-size, size))
                end, step = self.pick([(2**63 - 1, 1), (size + 3, 2), (-(2**63), -1), (-size - 1, -3)])
                shape = _resized(x.shape, axis, len(range(size)[start:end:step]))
                return self._add("Slice", x.dtype, shape, x, [start], [end], [axis], [step])
            case "Concat":
                other = self._source(self._numbers(x.dtype, _resized(x.shape, axis, 2)))
                return self._add("Concat", x.dtype, _resized(x.shape, axis, size + 2), x, other, axis=axis)
            case "Pad":
                operands = [[1, 2], self._source(self._numbers(x.dtype, ())), [axis]]
                mode = self.pick(["constant", "edge"])
                return self._add("Pad", x.dtype, _resized(x.shape, axis, size + 3), x, *operands, mode=mode)
            case "Tile":
                repeats = _resized([1] * len(x.shape), axis, 2)
                return self._add("Tile", x.dtype, _resized(x.shape, axis, 2 * size), x, list(repeats))
            case "Expand" if len(x.shape) < 4:
                return self._add("Expand", x.dtype, (2, *x.shape), x, [2] + [1] * len(x.shape))
            case "Trilu" if len(x.shape) > 1 and x.dtype is not np.int32:
                return self._like("Trilu", x, self.pick([-1, 0, 2]), upper=self.chance(0.5))
        return self._add("Reshape", x.dtype, [int(np.prod(x.shape))], x, [-1])

    def _index(self):
        x = self._operand()
        axis = self._axis(x)
        shape = _resized(x.shape, axis, 3)
        op = self.pick(["Gather", "GatherElements"])
        indices = self.random.integers(-x.shape[axis], x.shape[axis], 3 if op == "Gather" else shape)
        return self._add(op, x.dtype, shape, x, self._source(indices.astype(self.pick(TYPES["i"]))), axis=axis)

    def _scatter(self):
        x = self._operand()
        axis = self._axis(x)
        places = self.random.random(x.shape).argsort(axis).take(range(min(2, x.shape[axis])), axis)  # none twice
        indices = self._source(places - x.shape[axis] * self.random.integers(0, 2, places.shape))
        updates = self._source(self._numbers(x.dtype, places.shape))
        reduction = self.pick(["none", "add", "mul", "max"]) if x.dtype is np.int64 else "none"
        return self._like("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)

    def _split(self):
        x = self._operand()
        axis = self._axis(x)
        first = (x.shape[axis] + 1) // 2  # the other part may be empty
        sizes = [first, x.shape[axis] - first]
        head = self._add("Split", x.dtype, _resized(x.shape, axis, first), x, sizes, axis=axis, outputs=2)
        return self._add("Concat", x.dtype, x.shape, self.graph.nodes[-1].output[1], head, axis=axis)

    def _norm(self):
        x = self._within(self._without_nan(self._operand("f")), 100)
        gain = self._source(self.random.standard_normal(x.shape[-1]).astype(x.dtype))
        return self._like(self.pick(["LayerNormalization", "RMSNormalization"]), x, gain, epsilon=0.01)

    def _one_hot(self):
        x = self._within(self._operand(dtype=np.int64), 5)
        if np.prod(x.shape) > 2000:
            return x
        return self._add("OneHot", np.float32, (*x.shape, 3), x, 3, np.float32([-1, 2]))

    def _matmul(self):
        x = self._within(self._operand("f"), 100)
        columns = self.pick([1, 4, 9])
        weight = self._source(self.random.standard_normal((x.shape[-1], columns)).astype(x.dtype))
        return self._add("MatMul", x.dtype, (*x.shape[:-1], columns), x, weight)


def _broadcast(values):
    return np.broadcast_shapes(*(value.shape for value in values))


def _broadcasts(shape, other):
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(shape), reversed(other), strict=False))


def _resized(shape, axis, size):
    return tuple(size if each == axis % len(shape) else old for each, old in enumerate(shape))
