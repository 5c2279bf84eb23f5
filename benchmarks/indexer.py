"""DeepSeek-V3.2's indexer alone, against `matmul` and `topk`.

Ours is the nodes of an export, from the queries, keys and head weights to an attention's indices and counts. Every call
has keys of its own, so that they do not stay in the card's cache.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

import runtime
from benchmarks.row import Measurement
from benchmarks.timing import Arrays, model_of, peer_replayed, replayed
from passes.builder import Builder
from passes.probing import Lengths
from passes.sparse.listing import Lister
from runtime.ops.shape_rules import analyse

HEADS = 64
SIZE = 128
SELECTED = 2048
SCALE = SIZE**-0.5
# The queries, the keys, and the calls in one timed run.
WORK = {"decode": (1, 32768, 16), "decode-128k": (1, 131072, 4), "prefill": (512, 32768, 2)}


def _operands(tokens: int, context: int, calls: int) -> Arrays:
    random = np.random.default_rng(0)
    shapes = {"query": (1, tokens, HEADS, SIZE), "weights": (1, tokens, 1, HEADS)}
    shapes |= {f"keys{call}": (1, 1, context, SIZE) for call in range(calls)}
    return {name: random.standard_normal(shape, np.float32).astype(np.float16) for name, shape in shapes.items()}


def _visible(given: Arrays) -> np.ndarray:
    """The keys that each query sees."""
    tokens = given["query"].shape[1]
    return given["keys0"].shape[2] - tokens + 1 + np.arange(tokens)


def _nodes(call: int) -> list[onnx.NodeProto]:
    """`sorted=0` says what the planner proves of a model: that the order of the picks is immaterial."""
    steps: list[tuple[str, str, str, dict[str, Any]]] = [
        ("Cast", "query", "q#", {"to": onnx.TensorProto.FLOAT}),
        ("Cast", "weights", "w#", {"to": onnx.TensorProto.FLOAT}),
        ("Transpose", "keys#", "transposed#", {"perm": [0, 1, 3, 2]}),
        ("Cast", "transposed#", "k#", {"to": onnx.TensorProto.FLOAT}),
        ("MatMul", "q# k#", "products#", {}),
        ("Mul", "products# scale", "scaled#", {}),
        ("Relu", "scaled#", "rectified#", {}),
        ("MatMul", "w# rectified#", "summed#", {}),
        ("Squeeze", "summed# axis", "scores#", {}),
        ("Range", "zero context one", "key#", {}),
        ("Range", "past context one", "own#", {}),
        ("Unsqueeze", "own# last", "column#", {}),
        ("LessOrEqual", "key# column#", "seen#", {}),
        ("Where", "seen# scores# hidden", "masked#", {}),
        ("TopK", "masked# k", "best# picks#", {"sorted": 0}),
        ("Equal", "best# hidden", "unseen#", {}),
        ("Where", "unseen# none picks#", "shown#", {}),
        ("Cast", "shown#", "list#", {"to": onnx.TensorProto.INT32}),
    ]

    def numbered(names: str) -> list[str]:
        return names.replace("#", str(call)).split()

    return [
        helper.make_node(op, numbered(inputs), numbered(outputs), **attributes)
        for op, inputs, outputs, attributes in steps
    ]


def model(given: Arrays, calls: int) -> bytes:
    """Its outputs are each call's indices and counts."""
    visible = _visible(given)
    numbers = {"zero": 0, "one": 1, "none": -1, "axis": [2], "last": [-1], "k": [SELECTED]}
    numbers |= {"past": visible[0] - 1, "context": visible[-1]}
    constants = {name: np.array(number) for name, number in numbers.items()}
    constants |= {"scale": np.array(SCALE, np.float32), "hidden": np.array(-np.inf, np.float32)}
    nodes = [node for call in range(calls) for node in _nodes(call)]
    lists = [f"list{call}" for call in range(calls)]
    listing = ir.from_proto(onnx.load_from_string(model_of(nodes, constants, lists, given)))
    lister = Lister(Builder(analyse(listing)), Lengths(sequence=len(visible)))
    results = [value for keys in listing.graph.outputs for value in lister.compacted(keys)]
    listing.graph.outputs.clear()
    listing.graph.outputs.extend(results)
    return bytes(ir.to_proto(listing).SerializeToString())


def error_of(given: Arrays, indices: np.ndarray, counts: np.ndarray) -> float:
    """How far the worst pick scores below the 2048th best in float64, over the scores' spread, for the first call.

    It is 0 if the picks are the best, and infinite if they are too few or repeat a key.
    """
    keys = given["keys0"][0, 0].astype(np.float64)
    errors = []
    for token in np.unique(np.linspace(0, len(indices) - 1, 8).astype(int)):
        products = given["query"][0, token].astype(np.float64) @ keys[: _visible(given)[token]].T
        scores = given["weights"][0, token, 0].astype(np.float64) @ np.maximum(SCALE * products, 0)
        picks = np.intersect1d(indices[token], np.arange(len(scores)))
        if not counts[token] == len(picks) == SELECTED:
            return np.inf
        errors.append((np.sort(scores)[-SELECTED] - scores[picks].min()) / scores.std())
    return float(max(errors))


def _peer(given: Arrays, calls: int) -> float:
    """It keeps its scores in 16 bits and has no mask, both of which favour it."""
    import torch

    held = {name: torch.from_numpy(array).cuda() for name, array in given.items()}
    weights = held["weights"] * SCALE

    def select(call: int) -> Any:
        products = held["query"] @ held[f"keys{call}"][0, 0].T
        return torch.topk(weights @ products.relu_(), SELECTED, sorted=False).indices

    return peer_replayed([partial(select, call) for call in range(calls)])


def measure(work: str, _folder: Path) -> Measurement:
    tokens, context, calls = WORK[work]
    given = _operands(tokens, context, calls)
    session = runtime.InferenceSession(model(given, calls), "cuda", strict=True)
    indices, counts, *_ = session.run(None, given)
    moved = given["keys0"].nbytes + given["query"].nbytes + given["weights"].nbytes + indices.nbytes
    operations = 2 * HEADS * SIZE * int(_visible(given).sum())
    error = error_of(given, indices, counts)
    return Measurement(replayed(session, calls), _peer(given, calls), error, moved, operations)
