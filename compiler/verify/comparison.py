"""What `verify` does with two files."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from compiler.verify.feeds import Arrays, FeedMaker
from compiler.verify.generation import check_generation
from compiler.verify.outcome import Outcome
from compiler.verify.pair import Pair
from compiler.verify.playing import Player
from compiler.verify.trials import Trials
from passes.builder import Builder, tidy
from passes.experts import from_operator
from passes.interface import describe
from passes.log import Miss
from runtime.cli.terminal import host_lines
from runtime.errors import FeedError, ModelError
from runtime.graph.facts import Unknown
from runtime.graph.interface import Interface
from runtime.graph.loading import load
from runtime.graph.weight_data import weights
from runtime.ops.host import HostError
from runtime.ops.shape_rules import analyse
from runtime.session.feeds import check_feeds
from runtime.session.file_feeds import read_feeds

_TOLERANCES = {ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 1e-1, ir.DataType.UINT8: 2e-2, ir.DataType.INT8: 2e-2}
_TOLERANCE_FLOAT32 = 2e-4


def compare(
    original: Path, optimized: Path, *, backend: str, inputs: Path | None, tolerance: float | None, quick: bool = False
) -> Outcome:
    """Run both on the feeds in the file `inputs`, or else on the trials and through `Generator`.

    `quick` keeps to the basic trials, for a software GPU, which takes seconds to compile each size.
    """
    before = load(original)
    after = load(optimized)
    if tolerance is not None and not tolerance >= 0:
        raise FeedError(f"--rtol must be 0 or more, not {tolerance}")
    if _signature(before) != _signature(after):
        raise ModelError(
            f"{original} and {optimized} have different inputs or outputs, so one is not made from the other"
        )
    outcome = Outcome(_default_tolerance(before) if tolerance is None else tolerance)
    stored = Interface.read_if_stored(after)
    interface = stored or describe(analyse(before), {})
    outcome.notes += _interleave_experts(before)
    pair = Pair(before, after, backend, rounding=_default_tolerance(before), is_causal=bool(interface.state))
    if inputs is not None:
        feeds = read_feeds(inputs, before, interface)
        check_feeds(before.graph, feeds)
        _compare_given(pair, feeds, _real_tokens(interface, feeds), outcome)
        _note_placement(pair, outcome)
        return outcome

    maker = FeedMaker(before, interface)
    trials = Trials(before, after, maker)
    player = Player(pair, maker, outcome)
    for trial in trials.quick() if quick else (*trials.quick(), *trials.further()):
        player.play(trial)
    if not outcome.errors:
        reason = next(iter(outcome.notes), "no output can be compared")
        raise FeedError(f"the original model rejects every input that was tried ({reason}); pass --inputs")
    outcome.notes += trials.notes
    _note_placement(pair, outcome)
    if not quick and stored is not None and stored.obstacle() is None:
        pair.close_optimized()
        check_generation(optimized, backend, pair, maker, trials.longest_call, outcome)
    return outcome


def _interleave_experts(model: ir.Model) -> list[str]:
    """Put MoE nodes that onnxruntime refuses into the form that it runs, and give a note if there were any."""
    nodes = list(filter(from_operator.needs_interleaving, model.graph))
    if not nodes:
        return []
    build = Builder(analyse(model))
    for node in nodes:
        with suppress(Miss, Unknown):  # onnxruntime then says what it lacks
            operator = from_operator.read_operator(build.analysis.op(node))
            build.replace(node.outputs[0], from_operator.interleaved(build, node, operator).outputs[0])
    tidy(model.graph)
    return ["onnxruntime refuses the original's MoE nodes, so it runs them interleaved, as the optimized model does"]


def _signature(model: ir.Model) -> list[list[tuple[str | None, ir.DataType | None]]]:
    """Without the inputs that have a default, which the first release dropped."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return [[(value.name, value.dtype) for value in side] for side in (inputs, model.graph.outputs)]


def _default_tolerance(model: ir.Model) -> float:
    dtypes = {value.dtype for value in (*weights(model), *model.graph.inputs)}
    return max((limit for dtype, limit in _TOLERANCES.items() if dtype in dtypes), default=_TOLERANCE_FLOAT32)


def _compare_given(pair: Pair, feeds: Arrays, real: np.ndarray | None, outcome: Outcome) -> None:
    try:
        wanted = pair.run_original(feeds)
    except HostError as error:
        raise FeedError(f"the original model rejects the inputs: {error}; pass valid ones with --inputs") from error
    errors, left_out = pair.errors(pair.run_optimized(feeds), wanted, real, outcome.tolerance, padded=real is not None)
    outcome.add("given", errors)
    outcome.count_tokens(max(pair.close_calls, default=0), left_out)


def _real_tokens(interface: Interface, feeds: Arrays) -> np.ndarray | None:
    """Which of the new tokens are not padding. None if nothing is padded."""
    if not interface.named("mask") or not interface.named("tokens"):
        return None
    mask = feeds[interface.named("mask")[0]] != 0
    length = feeds[interface.named("tokens")[0]].shape[-1]
    end = mask.shape[1]
    if interface.named("past_length"):  # a static cache's mask is longer than the tokens so far
        end = int(np.flatnonzero(mask.any(0)).max(initial=0)) + 1
    return None if mask[:, :end].all() else mask[:, max(end - length, 0) :][:, :length]


def _note_placement(pair: Pair, outcome: Outcome) -> None:
    report = pair.report()
    outcome.notes.insert(0, f"the optimized model runs on {report['backend']} ({report['device']})")
    outcome.notes += host_lines(report)
