"""What the executors of all backends offer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runtime.execution.profiling import Profile, Timing
from runtime.execution.run_stats import RunStats
from runtime.graph.assumptions import requirements_at_load
from runtime.graph.requirements import conform
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.program import RouteChoice
from runtime.session.feeds import check_feeds
from runtime.session.workspace import Values


class Executor(ABC):
    def __init__(self, graph: Graph) -> None:
        self.onnx_graph = graph.model.graph
        self._requirements = requirements_at_load(graph.analysis)
        self._stats = RunStats()

    @property
    def route_choices(self) -> Mapping[str, RouteChoice]:
        """The route that each node took in the last run, by the node's name."""
        return self._stats.choices

    @abstractmethod
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        on_device: Collection[str] | None = None,
        donated: Collection[str] = (),
    ) -> list[Any]:
        """As `InferenceSession.run`, and a feed may be a `DeviceArray` in the device's address space.

        The outputs that `on_device` names may come as `DeviceArray`s, whose work may still be queued. The caller will
        never again look at the feeds that `donated` names.
        """

    def _checked(self, input_feed: Mapping[str, Any]) -> Values:
        feeds = check_feeds(self.onnx_graph, input_feed)
        if not self._requirements:
            return feeds
        conformed = conform(self._requirements, {value.name or "": feed for value, feed in feeds.items()})
        return {value: conformed[value.name or ""] for value in feeds}

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """As `InferenceSession.report`."""

    @abstractmethod
    def time_launches(self, input_feed: Mapping[str, Any]) -> list[Timing]:
        """Time one more run. It gives no results, as later launches may read what the timed repeats overwrote."""

    @abstractmethod
    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Time one more run, and compare each launch with the limit of the hardware."""
