"""What the passes share while they work on one model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import onnx_ir as ir
from tqdm import tqdm

from passes.builder import Builder, tidy
from passes.check import Checker
from passes.interface import describe
from passes.log import Record
from passes.normalise import normalise
from passes.padding.rows import Demand, FusedRows
from passes.probing import Prober
from runtime.errors import ModelError
from runtime.graph.assumptions import Assumptions, assumptions_of
from runtime.graph.inference import Analysis
from runtime.graph.interface import Interface

DEFAULT_MAX_BATCH = 1
DEFAULT_MAX_CONTEXT = 4096

Item = TypeVar("Item")


@dataclass(frozen=True)
class Options:
    """The arguments of `compiler.optimize`, checked."""

    skipped: frozenset[str] = frozenset()  # op types, and "norms"
    assume_unpadded: bool = False
    pins: Mapping[str, str] = field(default_factory=dict)  # routes by op type
    roles: Mapping[str, str] = field(default_factory=dict)
    max_batch: int = DEFAULT_MAX_BATCH
    max_context: int = DEFAULT_MAX_CONTEXT
    progress: bool = False


class Context:
    """A model in normal form, the tools that know its values, and the log so far.

    Edits through `build` keep the facts true. After any other edit, call `invalidate`: the next use of a tool then
    normalises and analyses the graph again.
    """

    def __init__(self, model: ir.Model, options: Options, leaks: Mapping[str, Demand] | None = None) -> None:
        self.model = model
        self.options = options
        self.log: list[Record] = []
        self.answered: set[ir.Node] = set()  # the attentions that already have a record
        self.fused_rows: list[FusedRows] = []
        self.leaks = dict(leaks or {})  # the anchors that must keep the rows of padding tokens
        self.assumptions: list[Assumptions] = []  # of each analysis on which a rewrite may rest
        self.stored_interface: Interface | None = None  # from an earlier run on this model
        with suppress(ModelError):
            self.stored_interface = Interface.read(model)
        self._build: Builder | None = None
        self._prober: Prober | None = None
        self._checker: Checker | None = None
        self._interface: Interface | None = None

    def invalidate(self) -> None:
        tidy(self.model.graph)
        self._build = None
        self._prober = None
        self._checker = None

    @property
    def build(self) -> Builder:
        if self._build is None:
            self._build = normalise(self.model, lambda analysis: self.assumptions.append(assumptions_of(analysis)))
        return self._build

    @property
    def analysis(self) -> Analysis:
        return self.build.analysis

    @property
    def interface(self) -> Interface:
        """What the inputs and outputs are for. No rewrite changes that, so it is derived once."""
        if self._interface is None:
            self._interface = describe(self.analysis, self._stored_roles() | dict(self.options.roles))
        return self._interface

    @property
    def prober(self) -> Prober:
        if self._prober is None:
            self._prober = Prober(self.analysis, self.interface)
        return self._prober

    @property
    def checker(self) -> Checker:
        if self._checker is None:
            self._checker = Checker(self.prober)
        return self._checker

    def progress(self, layers: list[Item]) -> Iterable[Item]:
        """`layers`, with a progress bar if one is wanted and the work is long."""
        disable = None if self.options.progress else True  # None leaves it to whether there is a terminal
        return tqdm(layers, "fusing", unit="layer", delay=1, leave=False, disable=disable)

    def _stored_roles(self) -> dict[str, str]:
        ports = self.stored_interface.inputs if self.stored_interface else {}
        return {name: f"state:{port.output}" if port.output else port.role for name, port in ports.items()}
