"""Export one layer of each group of twins, and copy its nodes for the others.

In the trace, the first layer of a group lies between an `Enter` and a `Leave` node, which pass their inputs on. Each
of its twins is one `Repeat` node. `stamp` removes all three.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from models.repetition import Twin, cache_among, intercepted, tensors_among
from runtime.graph.walk import subgraphs

_DOMAIN = "fusewright.export"


@contextmanager
def marked(twins: Sequence[Twin]) -> Iterator[None]:
    """A marker's attribute `twin` is its layer's place in `twins`."""
    places = {twin.layer: place for place, twin in enumerate(twins)}
    results: dict[Any, tuple[list[Any], Any, list[Any]]] = {}

    def call(layer: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        place = places[layer]
        twin = twins[place]
        leaves, structure = pytree.tree_flatten((args, kwargs))
        state = cache_among(leaves)

        def store(leaves: list[Any], tensors: Sequence[Any]) -> list[Any]:
            """Put `tensors` in place of those among `leaves`, and the rest of them in the layer's slots."""
            remaining = iter(tensors)
            leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            for slot, tensor in zip(twin.slots, remaining, strict=True):
                slot.write(state, tensor)
            return leaves

        inputs = tensors_among(leaves) + [slot.read(state) for slot in twin.slots]
        if layer is twin.first:
            args, kwargs = pytree.tree_unflatten(store(leaves, _marker("Enter", place, inputs, inputs)), structure)
            leaves, structure = pytree.tree_flatten(forward(*args, **kwargs))
            outputs = tensors_among(leaves) + [slot.read(state) for slot in twin.slots]
            results[layer] = (leaves, structure, outputs)
            outputs = _marker("Leave", place, outputs, outputs)
        else:
            leaves, structure, outputs = results[twin.first]
            outputs = _marker("Repeat", place, inputs, outputs)
        return pytree.tree_unflatten(store(leaves, outputs), structure)

    with intercepted(list(places), call):
        yield


def _marker(op_type: str, place: int, inputs: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::{op_type}",
        [_real(tensor) for tensor in inputs],
        {"twin": place},
        dtypes=[_real(tensor).dtype for tensor in like],
        shapes=[_real(tensor).shape for tensor in like],
        version=1,
    )
    return [torch.view_as_complex(new) if old.is_complex() else new for new, old in zip(outputs, like, strict=True)]


def _real(tensor: Any) -> Any:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def stamp(graph: ir.Graph, twins: Sequence[Twin], weights: dict[Any, list[ir.Value]]) -> None:
    """Write out the repeated layers. `weights` has the values of each layer's weights, in the same order for twins."""
    markers = {
        (node.op_type, twins[node.attributes["twin"].as_int()].layer): node for node in graph if node.domain == _DOMAIN
    }
    bodies = {
        layer: _body(graph, [*node.outputs, *weights[layer]], markers["Leave", layer])
        for (op_type, layer), node in markers.items()
        if op_type == "Enter"
    }
    for place, twin in enumerate(twins):
        if repeat := markers.get(("Repeat", twin.layer)):
            enter, leave = markers["Enter", twin.first], markers["Leave", twin.first]
            copies = dict(zip(weights[twin.first], weights[twin.layer], strict=True))
            # What is computed from the same mask or rotary table as in the first layer needs no copy.
            for inner, first, own in zip(enter.outputs, enter.inputs, repeat.inputs, strict=True):
                if own is not None and own is not first:
                    copies[inner] = own
            for node in bodies[twin.first]:
                if any(value in copies for value in _reads(node)):
                    graph.insert_before(repeat, _copy(node, copies, f".{place}"))
            repeat.resize_inputs(len(leave.inputs))
            for index, value in enumerate(leave.inputs):
                assert value is not None
                repeat.replace_input_with(index, copies.get(value, value))
    for node in markers.values():
        _bypass(graph, node)
    graph.opset_imports.pop(_DOMAIN, None)


def _body(graph: ir.Graph, entries: Sequence[ir.Value], leave: ir.Node) -> list[ir.Node]:
    """The nodes on the way from `entries` to `leave`."""
    reached, nodes = set(entries), []
    for node in graph:
        if node is leave:
            break
        if reached.intersection(_reads(node)):
            nodes.append(node)
            reached.update(node.outputs)
    return nodes


def _with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]


def _reads(node: ir.Node) -> list[ir.Value | None]:
    return [value for each in _with_inner_nodes(node) for value in each.inputs]


def _copy(node: ir.Node, copies: dict[ir.Value, ir.Value], suffix: str) -> ir.Node:
    outputs = [ir.Value(name=f"{value.name}{suffix}", type=value.type, shape=value.shape) for value in node.outputs]
    copies.update(zip(node.outputs, outputs, strict=True))
    attributes = [
        ir.AttrGraph(each.name, each.value.clone(True)) if each.type == ir.AttributeType.GRAPH else each
        for each in node.attributes.values()
    ]
    copy = ir.Node(node.domain, node.op_type, node.inputs, attributes, outputs=outputs, name=f"{node.name}{suffix}")
    for each in _with_inner_nodes(copy):
        for index, value in enumerate(each.inputs):
            if value in copies:
                each.replace_input_with(index, copies[value])
    return copy


def _bypass(graph: ir.Graph, marker: ir.Node) -> None:
    for source, output in zip(marker.inputs, marker.outputs, strict=True):
        assert source is not None
        name = output.name
        is_port = output.is_graph_output()
        output.replace_all_uses_with(source, replace_graph_outputs=True)
        if is_port:
            source.name = name
    graph.remove(marker, safe=True)
