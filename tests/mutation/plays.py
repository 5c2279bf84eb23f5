"""Sequences of calls at the sizes and values that an edit asks for, and running a model through them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import onnxruntime

from runtime.graph.interface import Interface, lengths, port_shape, step_feeds

LONGEST_PREFILL = 800  # a longer context starts from a cache of noise


@dataclass
class Reach:
    """What the inputs must cover for an edit to show."""

    lengths: set[int] = field(default_factory=set)  # each is tried on both sides
    rows: int = 0
    token: int | None = None
    # The contents of extra inputs, from the number of the play, the batch and the total length.
    inputs: dict[str, Callable[[int, int, int], np.ndarray]] = field(default_factory=dict)


@dataclass(frozen=True)
class Play:
    batch: int
    calls: tuple[int, ...]  # the tokens of each
    past: int = 0  # tokens of noise in the state at the start
    padded: bool = False
    first_position: int = 0


@dataclass(frozen=True)
class Call:
    outputs: dict[str, np.ndarray]
    real: np.ndarray  # [batch, sequence]: the tokens that are not padding


@dataclass(frozen=True)
class Signature:
    """How to feed an export."""

    model: ir.Model
    interface: Interface
    longest_call: int
    longest_context: int

    def fixed(self, axis):
        """The batch (axis 0) or the sequence (axis 1), if the export has only one."""
        size = self.interface.inputs[self.interface.named("tokens")[0]].shape[axis]
        return size if isinstance(size, int) else None

    def fit(self, play):
        calls = tuple(self.fixed(1) or min(length, self.longest_call) for length in play.calls)
        if not self.interface.state:
            calls = calls[:1]
        return Play(self.fixed(0) or play.batch, calls, play.past, play.padded, play.first_position)


def plays_for(signature, reach):
    start = 9 if signature.fixed(1) == 1 else 0
    plays = [
        Play(max(2, reach.rows), (19, 5, 1, 1), start),
        Play(max(3, reach.rows), (14, 4, 1), start, padded=True),
    ]
    batch = max(1, reach.rows)
    for length in sorted(reach.lengths):
        if not 4 <= length < signature.longest_context:
            continue
        if length <= signature.longest_call:
            plays.append(Play(batch, (length, 1)))
            plays.append(Play(batch, (min(length + 9, signature.longest_context), 2), padded=True))
        if signature.interface.state:
            plays.append(Play(batch, (2, 1, 1, 1, 6), past=length - 3))
        if signature.interface.named("positions") and not signature.interface.max_context:
            plays.append(Play(batch, (9, 1), first_position=length - 3))
    return [signature.fit(play) for play in plays]


def open_on_onnxruntime(serialized):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])


def perform(session, signature, play, reach, number=0):
    """Yields each call of a play. The model goes on from its own state."""
    interface = signature.interface
    random = np.random.default_rng(number)
    input_names = {value.name for value in session.get_inputs()}
    output_names = [value.name for value in session.get_outputs()]
    mask = _mask(play)
    state = _noise_state(signature, play, random) if play.past else {}
    total = play.past
    for length in play.calls:
        total += length
        tokens = random.integers(0, interface.vocabulary, (play.batch, length))
        if reach.token is not None:
            tokens[random.random(tokens.shape) < 0.15] = reach.token
        feeds = step_feeds(signature.model, interface, tokens, mask[:, :total], state)
        for name in interface.named("positions"):
            feeds[name] = feeds[name] + play.first_position
        feeds |= {name: fill(number, play.batch, total) for name, fill in reach.inputs.items() if name in input_names}
        outputs = dict(zip(output_names, session.run(None, feeds), strict=True))
        yield Call(outputs, mask[:, total - length : total])
        state = {past: outputs[present] for past, present in interface.state.items()}


def _mask(play):
    """From the last row: padded on the left, padded after the prompt, and padded further on the left."""
    mask = np.ones((play.batch, play.past + sum(play.calls)), bool)
    prompt = play.past + play.calls[0]
    if play.padded:
        mask[-1, :3] = False
        mask[-2:-1, prompt - 2 : prompt] = False
        mask[-3:-2, : prompt // 2] = False
    return mask


def _noise_state(signature, play, random):
    state = {}
    for value in signature.model.graph.inputs:
        port = signature.interface.inputs[value.name]
        if port.output is not None:
            shape = port_shape(port, lengths(play.batch, 1, play.past))
            contents = random.standard_normal(shape, np.float32) if value.dtype.is_floating_point() else play.past
            state[value.name] = np.full(shape, contents, value.dtype.numpy())
    return state
