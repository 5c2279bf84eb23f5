"""What a mixture of experts computes, apart from how the graph spells it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from passes.axes import Place
from passes.experts.choice import Choice
from runtime.graph import expr
from runtime.graph.expr import Dim

SHARP = 2.0**40  # `g * sigmoid(SHARP * g)` is within 3e-13 of `relu(g)`


class Strided(NamedTuple):
    """Elements of a tensor: that of an expert, a row and a column is at `start` plus each number times its stride."""

    value: ir.Value
    start: int
    expert_stride: int
    row_stride: int
    column_stride: int

    def of(self, expert: int) -> Strided:
        return self._replace(start=self.start + expert * self.expert_stride, expert_stride=0)


@dataclass(frozen=True)
class Matrix:
    """A layer's weight or bias."""

    rows: int
    columns: int  # 1 for a bias
    stored: Strided  # in an initializer
    read: Strided  # in the last value that is made of weights alone

    def of(self, expert: int) -> Matrix:
        return replace(self, stored=self.stored.of(expert), read=self.read.of(expert))


class Linear(NamedTuple):
    weight: Matrix
    bias: Matrix | None

    def of(self, expert: int) -> Linear:
        return Linear(self.weight.of(expert), self.bias and self.bias.of(expert))


class Network(NamedTuple):
    """The weights of one expert, or of all that are stored at even steps. Only a gated one has `up`."""

    gate: Linear
    up: Linear | None
    down: Linear

    def of(self, expert: int) -> Network:
        return Network(self.gate.of(expert), self.up and self.up.of(expert), self.down.of(expert))

    def first_layers(self) -> list[Linear]:
        return [self.gate] if self.up is None else [self.gate, self.up]


class Activation(NamedTuple):
    """As the op's attributes have it."""

    name: str
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None


class Scaling(NamedTuple):
    """A number for each pick: a constant times elements at the variables of the `Choice`."""

    constant: float = 1.0
    factors: tuple[Place, ...] = ()


@dataclass(frozen=True)
class Shared:
    """What all experts have in common."""

    tokens: Place  # at the choice's `token`, and at `channel(hidden_size)`
    dtype: ir.DataType
    hidden_size: int
    width: int
    activation: Activation
    weighting: Scaling  # of an expert's result
    input_scaling: Scaling  # of the token that it is given


@dataclass(frozen=True)
class Mixture:
    """`output` is the weighted sum of each token's experts, plus the `addends`."""

    choice: Choice
    output: Place
    shared: Shared
    networks: tuple[Network, ...]  # one for each expert
    addends: tuple[Place, ...]
    form: str
    hit_experts: int | None = None  # how many the picks of a call must name, where the original takes only one number


def channel(hidden_size: Dim) -> Dim:
    return expr.index("channel", hidden_size)
