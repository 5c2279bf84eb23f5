"""What running the original shows: the inputs of each matmul and of the experts, and the results to compare with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from compiler.quantization import figures
from compiler.quantization.experts import Experts
from compiler.quantization.matrices import Matrix, tensor_of
from compiler.quantization.moments import Moments, group_size
from compiler.quantization.progress import Progress
from compiler.quantization.running import Runner
from compiler.quantization.samples import Samples
from compiler.quantization.selection import Selection
from passes.axes import input_of
from runtime.errors import ModelError
from runtime.graph.interface import Interface
from runtime.ops import moe
from runtime.ops.moe import reference

_EXPERT_TOKENS = 4096  # that are kept of each layer


@dataclass
class _Routed:
    """The inputs of a layer of experts."""

    tokens: list[np.ndarray] = field(default_factory=list)
    scores: list[np.ndarray] = field(default_factory=list)


class Calibration:
    """`model` is optimized, so that it runs fast. Its nodes are matched by name with those of `selection`."""

    def __init__(
        self, model: ir.Model, selection: Selection, samples: Samples, backend: str, progress: Progress
    ) -> None:
        self._interface = Interface.read(model)
        self._backend = backend
        self._samples = samples
        tapped = model.clone()
        nodes = {node.name: node for node in tapped.graph}
        self._taps = _taps(selection, nodes)
        depths = {tap: owner.depth for owner, taps in self._taps.items() for tap in taps[:1]}
        group = group_size(depths.values())
        self._moments = {tap: Moments(depth, group) for tap, depth in depths.items()}
        self._routed = {owner: _Routed() for owner in self._taps if isinstance(owner, Experts)}
        names = _expose(tapped, {tap for taps in self._taps.values() for tap in taps})
        runner = Runner(tapped, self._interface, backend)
        for sequence in progress(samples.for_calibration if names else [], "calibrating", "text"):
            for arrays in runner.calls(sequence, names):
                self._observe(dict(zip(names, arrays, strict=True)))
        self.tokens = max((moments.tokens for moments in self._moments.values()), default=0)
        if not all(np.isfinite(total).all() for moments in self._moments.values() for total in moments.sums):
            raise ModelError(
                "the original's activations are not finite; if it is in float16, export it in bfloat16 or float32, "
                "or pass --calibration none"
            )
        self._expected = [runner.results(each) for each in samples.held_out] if self._interface.logits else []

    def _observe(self, arrays: dict[str, np.ndarray]) -> None:
        with np.errstate(all="ignore"):
            for tap, moments in self._moments.items():
                moments.add(arrays[tap])
        for experts, routed in self._routed.items():
            if sum(map(len, routed.scores)) < _EXPERT_TOKENS:
                tokens, scores = (arrays[tap] for tap in self._taps[experts])
                routed.tokens.append(tokens.reshape(-1, experts.depth))
                routed.scores.append(scores)

    def moments(self, owner: Matrix | Experts) -> Moments | None:
        """Of the input of a matmul, or of the first layer of all the experts. None if it was not seen."""
        return self._moments[self._taps[owner][0]] if owner in self._taps else None

    def inner_moments(self, experts: Experts) -> Iterator[Moments]:
        """Of each expert's activations, on the tokens that were routed to it."""
        geometry = experts.geometry
        routed = self._routed[experts]
        tokens = np.concatenate(routed.tokens)
        picks = reference.route(geometry, np.concatenate(routed.scores)).experts
        bias = experts.bias(0)
        biases = tensor_of(bias).numpy() if bias is not None and bias.is_initializer() else None
        for number, matrix in enumerate(experts.matrices(0)):
            sums = tokens[(picks == number).any(axis=1)].astype(np.float32) @ matrix.astype(np.float32).T
            if biases is not None:
                sums += biases[number].astype(np.float32)
            parts = (sums[:, 0::2], sums[:, 1::2]) if geometry.gating else (sums, None)
            moments = Moments(geometry.width)
            moments.add(reference.activate(geometry, *parts))
            yield moments

    def measure(self, quantized: ir.Model, progress: Progress) -> dict[str, float]:
        """On the sequences that calibration did not see. Empty if the model has no output to compare."""
        if not self._expected:
            return {}
        self._moments.clear()
        self._routed.clear()
        runner = Runner(quantized, self._interface, self._backend)
        actual = map(runner.results, progress(self._samples.held_out, "measuring", "text"))
        is_vocabulary = self._expected[0].shape[-1] == self._interface.vocabulary and bool(self._interface.state)
        are_logits = is_vocabulary or "logit" in (self._interface.logits or "")
        compare = figures.of_logits if are_logits and self._expected[0].shape[-1] > 1 else figures.of_vectors
        return compare(zip(self._expected, actual, strict=True))


def _taps(selection: Selection, nodes: dict[str | None, ir.Node]) -> dict[Matrix | Experts, list[str]]:
    """The names of the values that each reads: a matmul's input, or the experts' input and their scores."""
    taps: dict[Matrix | Experts, list[str]] = {}
    for matrix in selection.matrices:
        for node in (nodes[each.name] for each in matrix.matmuls if each.name in nodes):
            if node.op_type in ("Gemm", "MatMul") and not node.attributes.get_int("transA", 0):
                taps.setdefault(matrix, [input_of(node, 0).name or ""])
    for experts in selection.experts:
        if experts.node.name in nodes:
            taps[experts] = [input_of(nodes[experts.node.name], slot).name or "" for slot in (0, moe.SCORES)]
    made = {value.name for node in nodes.values() for value in node.outputs}
    return {owner: names for owner, names in taps.items() if made.issuperset(names)}


def _expose(model: ir.Model, names: set[str]) -> list[str]:
    """Make these values outputs of the graph."""
    values = [value for node in model.graph for value in node.outputs if value.name in names]
    model.graph.outputs.extend([value for value in values if not value.is_graph_output()])
    return [value.name or "" for value in values]
