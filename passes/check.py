"""The numeric check of a rewrite: run the old region and the new one on seeded inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passes.builder import Builder, attribute_key
from passes.log import Record, record
from passes.probing import SCENARIOS, Lengths, Probe, Prober, Scenario, TooLarge
from runtime.graph import expr
from runtime.graph.facts import Unknown
from runtime.graph.walk import cone
from runtime.ops.accuracy import relative_error
from runtime.ops.host import HostError

# Both sides run in float32. The wider limit covers constants that a 16-bit model holds rounded.
TOLERANCE = 2e-5
TOLERANCE_16_BIT = 2e-3
_MAX_ERROR = 1e30  # JSON has no infinity

Selector = Callable[[Probe, int, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Verdict:
    error: float | None = None
    failure: str | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # scenarios that the original rejects or that are too large


class Checker:
    """Checks each distinct structure once, so that thirty equal layers cost what one does."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._verdicts: dict[Hashable, Verdict] = {}

    def compare(
        self,
        old: Sequence[ir.Value],
        new: Sequence[ir.Value],
        boundary: Collection[ir.Value],
        lengths: Lengths,
        scenarios: Sequence[Scenario],
        select: Selector = lambda _probe, _slot, result: result,
    ) -> Verdict:
        """`boundary` is fed random numbers. `select` picks the part of a result that is specified."""
        key = self.structure([*old, *new], boundary)
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._run(old, new, boundary, lengths, scenarios, select)
            except HostError as error:
                self._verdicts[key] = Verdict(failure=f"onnxruntime cannot run the comparison: {error}")
            except Unknown:
                self._verdicts[key] = Verdict(failure="an input's shape is not known, so nothing can be compared")
        return self._verdicts[key]

    def structure(self, outputs: Sequence[ir.Value], boundary: Collection[ir.Value]) -> Hashable:
        """Equal for regions that differ only in their weights and in the values at their boundary."""
        facts = self._prober.analysis.facts
        nodes, sources = cone(outputs, boundary)
        results = [value for node in nodes for value in node.outputs]
        numbers = {value: number for number, value in enumerate([*sources, *results])}

        def source_key(value: ir.Value) -> Hashable:
            fact = facts[value]
            weight = value.is_initializer() and fact.dtype is not None and fact.dtype.is_floating_point()
            anonymous = value in boundary or (weight and (fact.constant is None or fact.constant.size > 1))
            return fact.dtype, fact.shape, anonymous or value.name

        def node_key(node: ir.Node) -> Hashable:
            inputs = tuple(numbers.get(value) if value else None for value in node.inputs)
            return node.op_type, attribute_key(node.attributes.values()), inputs

        return tuple(map(source_key, sources)), tuple(map(node_key, nodes))

    def _run(
        self,
        old: Sequence[ir.Value],
        new: Sequence[ir.Value],
        boundary: Collection[ir.Value],
        lengths: Lengths,
        scenarios: Sequence[Scenario],
        select: Selector,
    ) -> Verdict:
        prober = self._prober
        facts = prober.analysis.facts
        before = prober.region(old, boundary)
        both = prober.region([*old, *new], boundary)
        is_16_bit = any((dtype := facts[value].dtype) and dtype.bitwidth == 16 for value in (*boundary, *old))
        skipped = {}
        errors: dict[str, float] = {}
        for scenario in scenarios:
            try:
                accepted, _ = prober.run_accepted(before, lengths, scenario)
            except (HostError, TooLarge) as error:
                skipped[scenario.name] = str(error) or "too large"
                continue
            try:
                probe = prober.run(both, lengths, accepted)
            except TooLarge:
                skipped[scenario.name] = "too large"
                continue
            originals = probe.results[: len(old)]
            replacements = probe.results[len(old) :]
            shape = [expr.evaluate(dim, probe.sizes) for dim in facts[new[0]].shape or ()]
            if errors and list(originals[0].shape) != shape and list(replacements[0].shape) == shape:
                skipped[scenario.name] = f"the original gives shape {list(originals[0].shape)}, not {shape}"
                continue
            errors[scenario.name] = max(
                relative_error(select(probe, slot, replacement), select(probe, slot, original))
                for slot, (replacement, original) in enumerate(zip(replacements, originals, strict=False))
            )
            if (verdict := judged(errors, skipped, is_16_bit=is_16_bit)).failure:
                return verdict
        if not errors:
            return Verdict(failure="the original rejects every probe, so nothing can be compared", skipped=skipped)
        return judged(errors, skipped, is_16_bit=is_16_bit)


def judged(errors: Mapping[str, float], skipped: dict[str, str], *, is_16_bit: bool) -> Verdict:
    """The verdict on the errors of some probes, by their names."""
    tolerance = TOLERANCE_16_BIT if is_16_bit else TOLERANCE
    for name, error in errors.items():
        if error > tolerance:
            failure = f"results differ by {error:.1e} in the {name} probe (limit {tolerance:.0e})"
            return Verdict(min(error, _MAX_ERROR), failure, skipped)
    return Verdict(max(errors.values(), default=None), None, skipped)


def replace_if_equal(
    build: Builder,
    checker: Checker,
    stage: str,
    anchor: ir.Node,
    fused: ir.Node,
    swaps: Mapping[ir.Value, ir.Value],
    sources: Sequence[ir.Value],
    facts: Record,
    proved: Sequence[str] = (),
) -> Record:
    """Check a rewrite that needs no special inputs, and make it if it holds. `swaps` maps old values to new."""
    verdict = checker.compare(list(swaps), list(swaps.values()), sources, Lengths(), SCENARIOS[:3])
    about: Record = {"op": fused.op_type, "anchor": anchor.name, "error": verdict.error, "facts": facts}
    if verdict.failure:
        return record(stage, "rejected", verdict.failure, **about, hint="none needed: these nodes stay as they are")
    replaced = [node.name for node in cone(swaps, sources)[0]]
    for old, new in swaps.items():
        build.replace(old, new)
    return record(
        stage,
        "fused",
        f"{len(replaced)} nodes compute one {fused.op_type}",
        **about,
        node=fused.name,
        replaced=replaced,
        proved=list(proved),
    )
