"""Weights of 4 bits on CUDA: the four matmuls of a layer, and a token of a whole model against its bytes' time."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

import compiler
import runtime
from benchmarks import decode
from benchmarks.row import BYTES_PER_US, Measurement
from benchmarks.timing import Arrays, on_card, peer_replayed, replayed
from models.shapes import SHAPES, DecoderShape, build
from runtime.graph.facts import MICROSOFT
from runtime.ops.accuracy import relative_error

_DTYPE = ir.DataType.BFLOAT16  # the only one that PyTorch's int4 kernel takes
_BLOCK = 128
_MIDDLE = 8  # the level that stands for 0
_LAYERS = 8  # in a timed run. They take turns at two sets of weights, each twice the size of the L2 cache
_CHECKED_COLUMNS = slice(None, None, 61)
_QUANTIZED = "model.int4.onnx"
_OPTIMIZED = "model.opt.onnx"


class Weight(NamedTuple):
    levels: np.ndarray  # [n, blocks, bytes of a block]
    scales: np.ndarray  # [n, blocks]

    @property
    def k(self) -> int:
        return self.scales.shape[1] * _BLOCK

    def exact(self, columns: slice) -> np.ndarray:
        """As `[n, k]` in float64."""
        levels = np.stack([self.levels[columns] & 15, self.levels[columns] >> 4], -1).reshape(-1, _BLOCK)
        return ((levels - float(_MIDDLE)) * self.scales[columns].astype(np.float64).reshape(-1, 1)).reshape(-1, self.k)


def seeded_layer(shape: DecoderShape, seed: int) -> list[Weight]:
    """Q, K and V together, the output projection, gate and up together, and down."""
    random = np.random.default_rng(seed)
    queries = shape.heads * shape.head_size
    sizes = [
        (queries + 2 * shape.kv_heads * shape.head_size, shape.hidden),
        (shape.hidden, queries),
        (2 * shape.intermediate, shape.hidden),
        (shape.hidden, shape.intermediate),
    ]
    return [
        Weight(
            levels=random.integers(0, 256, (n, k // _BLOCK, _BLOCK // 2), np.uint8),
            scales=(random.uniform(0.1, 0.3, (n, k // _BLOCK)) * k**-0.5).astype(_DTYPE.numpy()),
        )
        for n, k in sizes
    ]


def model_of(weights: list[Weight], rows: int, layers: int) -> tuple[ir.Model, Arrays]:
    """Each matmul has an input and an output of its own, as the peer's have. They still run one after another."""
    random = np.random.default_rng(0)
    constants = [
        [ir.val(f"{name}{slot}", const_value=ir.tensor(array)) for name, array in weight._asdict().items()]
        for slot, weight in enumerate(weights)
    ]
    feeds = {}
    inputs = []
    nodes = []
    for call in range(4 * layers):
        weight = weights[call % len(weights)]
        feeds[f"x{call}"] = random.standard_normal((rows, weight.k), np.float32).astype(_DTYPE.numpy())
        inputs.append(ir.val(f"x{call}", _DTYPE, (rows, weight.k)))
        sizes = {"K": weight.k, "N": len(weight.scales), "bits": 4, "block_size": _BLOCK}
        nodes.append(ir.node("MatMulNBits", [inputs[-1], *constants[call % len(weights)]], sizes, domain=MICROSOFT))
    graph = ir.Graph(
        inputs,
        [node.outputs[0] for node in nodes],
        nodes=nodes,
        initializers=[value for pair in constants for value in pair],
        opset_imports={"": 21, MICROSOFT: 1},
    )
    return ir.Model(graph, ir_version=10), feeds


def peer_us(weights: list[Weight], feeds: Arrays) -> float:
    """For a layer. PyTorch's int4 kernel is the faster peer for one row, and 16-bit cuBLAS for 16 or more."""
    import torch

    def product(weight: Weight) -> partial[torch.Tensor]:
        levels = torch.from_numpy(weight.levels).cuda()
        scales = on_card(weight.scales)
        if len(feeds["x0"]) > 1:
            centered = torch.stack([levels & 15, levels >> 4], -1).flatten(2).to(scales.dtype) - _MIDDLE
            return partial(torch.nn.functional.linear, weight=(centered * scales[..., None]).flatten(1))
        packed = torch._convert_weight_to_int4pack((levels << 4 | levels >> 4).flatten(1), 8)
        scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
        return partial(torch._weight_int4pack_mm, mat2=packed, qGroupSize=_BLOCK, qScaleAndZeros=scales_and_zeros)

    products = list(map(product, weights))
    return 4 * peer_replayed(
        [partial(products[call % len(weights)], on_card(x)) for call, x in enumerate(feeds.values())]
    )


def layer_error(weights: list[Weight], feeds: Arrays, results: list[np.ndarray]) -> float:
    """The greatest of any matmul."""
    return max(
        relative_error(result[:, _CHECKED_COLUMNS], x.astype(np.float64) @ weight.exact(_CHECKED_COLUMNS).T)
        for weight, x, result in zip(weights, feeds.values(), results, strict=False)
    )


def _layer(shape: DecoderShape, rows: int) -> Measurement:
    weights = seeded_layer(shape, 0) + seeded_layer(shape, 1)
    model, feeds = model_of(weights, rows, _LAYERS)
    session = runtime.InferenceSession(model, "cuda", strict=True)
    error = layer_error(weights, feeds, session.run(None, feeds))
    moved = sum(
        each.levels.nbytes + each.scales.nbytes + 2 * rows * (each.k + len(each.scales)) for each in weights[:4]
    )
    operations = sum(2 * rows * each.k * len(each.scales) for each in weights[:4])
    return Measurement(replayed(session, _LAYERS), peer_us(weights, feeds), error, moved, operations)


def build_quantized(shape: DecoderShape, folder: Path) -> None:
    compiler.quantize(build(shape, folder), calibration="none").save(folder / _QUANTIZED)
    compiler.optimize(folder / _QUANTIZED).save(folder / _OPTIMIZED)


def measure_token(shape: DecoderShape, folder: Path) -> Measurement:
    """Of the model that `build_quantized` wrote."""
    context = decode.PROMPT + decode.NEW_TOKENS
    generator = runtime.Generator(folder / _OPTIMIZED, "cuda", max_context=context, strict=True)
    prompt = np.random.default_rng(0).integers(0, shape.vocabulary, decode.PROMPT).tolist()
    tokens = list(generator.generate(prompt, decode.NEW_TOKENS))
    logits = generator.driver.last_logits()[0]
    runs = (generator.generate(prompt, decode.NEW_TOKENS) for _ in range(decode.REPEATS))
    ours = float(np.median(list(map(decode.microseconds_per_token, runs))))
    exact = decode.unfused_logits(folder / _QUANTIZED, folder / _OPTIMIZED, prompt + tokens[:-1])[-1]
    moved, operations = decode.least_work(shape, 1, context - decode.NEW_TOKENS // 2, decode.INT4_BYTES_PER_WEIGHT)
    return Measurement(ours, moved / BYTES_PER_US, relative_error(logits, exact), moved, operations)


def measure(work: str, folder: Path) -> Measurement:
    shape_name, rows = work.split()
    shape = SHAPES[shape_name]
    if rows != "token":
        return _layer(shape, int(rows))
    build_quantized(shape, folder)
    return measure_token(shape, folder)
