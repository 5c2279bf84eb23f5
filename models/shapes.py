"""Real layer shapes with seeded weights, built offline.

Two blocks of layers go through PyTorch's exporter and the second is then repeated, so the graph is spelled as a full
export is and takes seconds instead of minutes. A block is one layer or, in a hybrid, all up to an attention layer.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from models.folder import MODEL_FILE, save_model, staged

_POOL_SIZE = 4_000_037  # prime, so that no two rows of a matrix are equal


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    rope_theta: float
    tied: bool
    recurrent_layers: int = 0  # before each attention layer
    recurrent_heads: int = 0


SHAPES = {
    "tiny": DecoderShape(3, 64, 96, 4, 2, 16, 256, 1e4, tied=True),
    "smollm2-135m": DecoderShape(30, 576, 1536, 9, 3, 64, 49152, 1e5, tied=True),
    "llama-3.2-1b": DecoderShape(16, 2048, 8192, 32, 8, 64, 128256, 5e5, tied=True),
    "llama-3.1-8b": DecoderShape(32, 4096, 14336, 32, 8, 128, 128256, 5e5, tied=False),
    "qwen3.5-0.8b": DecoderShape(24, 1024, 3584, 8, 2, 256, 248320, 1e7, True, recurrent_layers=3, recurrent_heads=16),
}


def build(shape: DecoderShape, folder: Path, *, dtype: str = "float16") -> Path:
    """Write `folder/model.onnx`, an unfused decoder of this shape, and return its path."""
    with staged(folder) as scratch:
        model = _export_two_blocks(shape, dtype)
        _repeat_last_block(model.graph, shape.recurrent_layers + 1, shape.layers)
        for name, value in model.graph.initializers.items():
            if _is_weight(value, shape):
                assert value.const_value is not None
                old = value.const_value
                make = partial(_seeded, name, tuple(old.shape.numpy()), old.dtype, shape.hidden)
                value.const_value = ir.LazyTensor(make, old.dtype, ir.Shape(old.shape.numpy()), name=name)
        save_model(model, scratch)
    return folder / MODEL_FILE


def _is_weight(value: ir.Value, shape: DecoderShape) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype.is_floating_point() and tensor.size >= shape.hidden


@cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_POOL_SIZE, dtype=np.float32)


def _seeded(name: str, dims: tuple[int, ...], dtype: ir.DataType, hidden: int) -> ir.Tensor:
    """Norm weights near 1, and matrices that keep activations near unit size."""
    noise = np.roll(_pool(), zlib.crc32(name.encode()) % _POOL_SIZE)[: int(np.prod(dims))]
    values = 1 + 0.1 * noise if len(dims) == 1 else noise * (dims[-1] if len(dims) == 3 else hidden) ** -0.5
    return ir.Tensor(np.resize(values.astype(dtype.numpy()), dims), dtype, name=name)


def config_of(shape: DecoderShape, layers: int) -> Any:
    """The transformers configuration of a Llama or, for a hybrid, of a Qwen3.5."""
    import transformers

    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.tied,
    }
    if not shape.recurrent_layers:
        return transformers.LlamaConfig(**sizes, rope_theta=shape.rope_theta, rms_norm_eps=1e-5)
    block = ["linear_attention"] * shape.recurrent_layers + ["full_attention"]
    return transformers.Qwen3_5TextConfig(
        **sizes,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta, "partial_rotary_factor": 0.25},
        layer_types=block * (layers // len(block)),
        linear_num_key_heads=shape.recurrent_heads,
        linear_num_value_heads=shape.recurrent_heads,
    )


def _export_two_blocks(shape: DecoderShape, dtype: str) -> ir.Model:
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    from models.tracing import trace

    period, random = shape.recurrent_layers + 1, torch.Generator().manual_seed(0)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config_of(shape, 2 * period), dtype=getattr(torch, dtype))
    model.eval().tie_weights()
    with torch.no_grad():
        for index, (name, parameter) in enumerate(model.named_parameters()):
            if parameter.numel() >= shape.hidden:
                parameter.fill_((index + 1) / 1024)  # all different, or the exporter would merge them
            else:  # too small to be told from the graph's other constants later
                parameter.normal_(-3 if name.endswith("A_log") else 0.5, 0.1, generator=random)
    return trace(model, decoder=True, taps=list(model.model.layers)[period - 1 :: period])


def _repeat_last_block(graph: ir.Graph, period: int, layers: int) -> None:
    exit_value, entry = graph.outputs.pop(), graph.outputs.pop()
    pasts, presents = list(graph.inputs[-2 * period :]), list(graph.outputs[-2 * period :])
    block = _block_nodes(graph, [entry, *pasts], [exit_value, *presents])
    tail_uses = list(exit_value.uses())
    hidden, last = exit_value, block[-1]
    for index in range(2, layers // period):
        twin, shift = {entry: hidden}, (index - 1) * period
        for past in pasts:
            twin[past] = ir.Value(name=_of_later_layer(past, shift), type=past.type, shape=past.shape)
            graph.inputs.append(twin[past])
        for node in block:
            for value in node.inputs:
                if (
                    value is not None
                    and value not in twin
                    and value.const_value is not None
                    and _is_matrix_or_gain(value)
                ):
                    twin[value] = ir.Value(name=f"{value.name}.{index}", type=value.type, shape=value.shape)
                    twin[value].const_value = value.const_value
                    graph.register_initializer(twin[value])
            outputs = [ir.Value(name=f"{v.name}.{index}", type=v.type, shape=v.shape) for v in node.outputs]
            inputs = [twin.get(value, value) if value is not None else None for value in node.inputs]
            attributes = [
                ir.AttrGraph(each.name, each.value.clone(True)) if each.type == ir.AttributeType.GRAPH else each
                for each in node.attributes.values()
            ]
            copy = ir.Node("", node.op_type, inputs, attributes, outputs=outputs, name=f"{node.name}.{index}")
            graph.insert_after(last, copy)
            twin.update(zip(node.outputs, outputs, strict=True))
            last = copy
        for present in presents:
            twin[present].name = _of_later_layer(present, shift)
            graph.outputs.append(twin[present])
        hidden = twin[exit_value]
    for node, slot in tail_uses:
        node.replace_input_with(slot, hidden)
    graph.sort()


def _of_later_layer(state: ir.Value, shift: int) -> str:
    prefix, layer, kind = (state.name or "").split(".")
    return f"{prefix}.{int(layer) + shift}.{kind}"


def _is_matrix_or_gain(value: ir.Value) -> bool:
    assert value.const_value is not None
    return value.const_value.dtype.is_floating_point() and value.const_value.size > 1


def _block_nodes(graph: ir.Graph, entries: list[ir.Value], exits: list[ir.Value]) -> list[ir.Node]:
    """The nodes on the way from a hidden state and its pasts to `exits`, with those that only prepare their weights."""
    inside, needed, nodes = set(entries), {value.producer() for value in exits}, []
    for node in reversed(graph):
        needed.update(node.predecessors() if node in needed else ())
    for node in graph:
        is_past_length = node.op_type == "Shape" and node.inputs[0] in entries[1:]  # which all layers share
        if node in needed and inside.intersection(node.inputs) and not is_past_length:
            nodes += [p for p in node.predecessors() if p.inputs and all(v and v.is_initializer() for v in p.inputs)]
            nodes.append(node)
            inside.update(node.outputs)
    return list(dict.fromkeys(nodes))
