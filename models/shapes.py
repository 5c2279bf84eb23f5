"""Real layer shapes with seeded weights, built offline.

Two layers go through PyTorch's exporter and the second is then repeated, so the graph is spelled as a full export is
and takes seconds instead of minutes.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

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


SHAPES = {
    "tiny": DecoderShape(3, 64, 96, 4, 2, 16, 256, 1e4, tied=True),
    "smollm2-135m": DecoderShape(30, 576, 1536, 9, 3, 64, 49152, 1e5, tied=True),
    "llama-3.2-1b": DecoderShape(16, 2048, 8192, 32, 8, 64, 128256, 5e5, tied=True),
    "llama-3.1-8b": DecoderShape(32, 4096, 14336, 32, 8, 128, 128256, 5e5, tied=False),
}


def build(shape: DecoderShape, folder: Path, *, dtype: str = "float16") -> Path:
    """Write `folder/model.onnx`, an unfused decoder of this shape, and return its path."""
    with staged(folder) as scratch:
        model = _export_two_layers(shape, dtype)
        _repeat_last_layer(model.graph, shape.layers)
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
    values = 1 + 0.1 * noise if len(dims) == 1 else noise * hidden**-0.5
    return ir.Tensor(np.resize(values.astype(dtype.numpy()), dims), dtype, name=name)


def _export_two_layers(shape: DecoderShape, dtype: str) -> ir.Model:
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    from models.tracing import trace

    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        vocab_size=shape.vocabulary,
        rope_theta=shape.rope_theta,
        tie_word_embeddings=shape.tied,
        rms_norm_eps=1e-5,
    )
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    model.tie_weights()
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.fill_((index + 1) / 1024)  # all different, or the exporter would merge them
    return trace(model, decoder=True, taps=list(model.model.layers))


def _repeat_last_layer(graph: ir.Graph, layers: int) -> None:
    exit_value, entry = graph.outputs.pop(), graph.outputs.pop()
    pasts, presents = list(graph.inputs[-2:]), list(graph.outputs[-2:])
    layer = _layer_nodes(graph, entry, exit_value)
    tail_uses = list(exit_value.uses())
    hidden, last = exit_value, layer[-1]
    for index in range(2, layers):
        twin = {entry: hidden}
        for past, kind in zip(pasts, ("key", "value"), strict=True):
            twin[past] = ir.Value(name=f"past_key_values.{index}.{kind}", type=past.type, shape=past.shape)
            graph.inputs.append(twin[past])
        for node in layer:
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
            copy = ir.Node(
                "", node.op_type, inputs, node.attributes.values(), outputs=outputs, name=f"{node.name}.{index}"
            )
            graph.insert_after(last, copy)
            twin.update(zip(node.outputs, outputs, strict=True))
            last = copy
        for present, kind in zip(presents, ("key", "value"), strict=True):
            twin[present].name = f"present.{index}.{kind}"
            graph.outputs.append(twin[present])
        hidden = twin[exit_value]
    for node, slot in tail_uses:
        node.replace_input_with(slot, hidden)


def _is_matrix_or_gain(value: ir.Value) -> bool:
    assert value.const_value is not None
    return value.const_value.dtype.is_floating_point() and value.const_value.size > 1


def _layer_nodes(graph: ir.Graph, entry: ir.Value, exit_value: ir.Value) -> list[ir.Node]:
    """The nodes between two hidden states, with those that only prepare their weights."""
    inside, nodes = {entry}, []
    for node in graph:
        if inside.intersection(node.inputs):
            nodes += [p for p in node.predecessors() if p.inputs and all(v and v.is_initializer() for v in p.inputs)]
            nodes.append(node)
            inside.update(node.outputs)
        if exit_value in inside:
            break
    return list(dict.fromkeys(nodes))
