"""What is known about a value before the model runs, and a node seen together with those facts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.graph.dims import Dims, Mismatch
from runtime.graph.expr import Dim, Expr, Shape

MICROSOFT = "com.microsoft"
FOLD_LIMIT = 1 << 14  # elements: anything larger is a weight, and stays on disk

Index = tuple[Any, ...]


@dataclass(frozen=True)
class Run:
    """The items of a sequence that have one shape."""

    shape: Shape | None
    count: Dim


@dataclass(frozen=True)
class Fact:
    """What is known about one value. A field is None where nothing is."""

    dtype: ir.DataType | None
    shape: Shape | None
    contents: np.ndarray | None = None  # an array of objects if an element is symbolic
    view: Callable[[Index], Index] | None = None  # of a layout op: maps an index to one into its first input
    items: tuple[Run, ...] | None = None  # of a sequence, which has no shape

    @property
    def constant(self) -> np.ndarray | None:
        """The contents, if they are plain numbers."""
        return None if self.contents is None or self.contents.dtype == object else self.contents


Facts = dict[ir.Value, Fact]


class Unknown(Exception):
    """A rule needs something that is known only when the model runs."""


def tidy(contents: Any, dtype: ir.DataType) -> np.ndarray:
    """An array of `dtype`, or of Python objects if any element is symbolic."""
    array = np.asarray(contents)
    if array.dtype == object and any(isinstance(item, Expr) for item in array.flat):
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype.numpy(), copy=False)


def op_name(node: ir.Node) -> str:
    """The op type, with the domain in front unless it is the standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


class Op:
    """A node with the facts of its inputs, as a shape rule sees it.

    Its methods raise `Unknown` for what only a run can tell, and `Mismatch` for what makes the node invalid.
    """

    def __init__(self, node: ir.Node, facts: Mapping[ir.Value, Fact], dims: Dims, opset: int) -> None:
        self.node = node
        self.dims = dims
        self.opset = opset
        self.inputs = [None if value is None or not value.name else facts[value] for value in node.inputs]

    def has(self, slot: int) -> bool:
        return slot < len(self.inputs) and self.inputs[slot] is not None

    def fact(self, slot: int) -> Fact:
        fact = self.inputs[slot] if slot < len(self.inputs) else None
        if fact is None:
            raise Mismatch(f"input {slot} is missing")
        return fact

    def shape(self, slot: int = 0) -> Shape:
        shape = self.fact(slot).shape
        if shape is None:
            raise Unknown
        return shape

    def dtype(self, slot: int = 0) -> ir.DataType:
        dtype = self.fact(slot).dtype
        if dtype is None:
            raise Unknown
        return dtype

    def require(self, slot: int, *shape: Dim) -> None:
        """An input, if it is given, must have this shape."""
        if not self.has(slot):
            return
        if len(self.shape(slot)) != len(shape):
            raise Mismatch(f"input {int(slot)} must have rank {len(shape)}")
        for actual, wanted in zip(self.shape(slot), shape, strict=True):
            self.dims.equal(actual, wanted)

    def attr(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def required(self, name: str) -> Any:
        """An attribute that has no default."""
        if name not in self.node.attributes:
            raise Mismatch(f"attribute {name} is missing")
        return self.attr(name)

    def values(self, slot: int) -> list[Any]:
        """The contents of an input, flattened."""
        contents = self.fact(slot).contents
        if contents is None:
            raise Unknown
        return list(contents.reshape(-1).tolist())

    def ints(self, slot: int, attribute: str = "") -> list[Any] | None:
        """A list that older opsets give as an attribute and newer ones as an input."""
        if self.has(slot):
            return self.values(slot)
        given = self.attr(attribute)
        return None if given is None else list(given)

    def axis(self, axis: Dim, rank: int | None = None) -> int:
        """`axis` counted from the front. `rank` defaults to that of the first input."""
        rank = len(self.shape()) if rank is None else rank
        if not isinstance(axis, int) or not -rank <= axis < max(rank, 1):
            raise Mismatch(f"axis {axis} does not exist at rank {rank}")
        return axis + rank if axis < 0 else axis

    def reduced_axes(self) -> list[int]:
        axes = self.ints(1, "axes")
        if not axes:
            return [] if self.attr("noop_with_empty_axes", 0) else list(range(len(self.shape())))
        return sorted({self.axis(axis) for axis in axes})


Rules = Mapping[str, Callable[[Op], list[Fact]]]  # shape rules by `op_name`; each gives a fact for each output
# The ops that the compiler writes. Their shape rules are part of their contracts, in `runtime/ops`.
FUSED_OP_TYPES = ("DynamicSparseAttention", "GatedDeltaNet", "GroupQueryAttention")
