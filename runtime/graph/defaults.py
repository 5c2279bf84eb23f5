"""Inputs that have a default: an initializer of the same name, which a feed overrides.

In a loaded model, one whose shape is fixed is a weight until it is fed. Any other is an input that keeps its default in
`const_value`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import onnx_ir as ir

from runtime.graph import fixed_defaults

_DECLARED_INPUTS = "declared_inputs"  # in `model.meta`: the names of the file's inputs, in order
_MAY_BE_FED = "may_be_fed"  # in `value.meta`


def separate_defaults(model: ir.Model) -> None:
    """Make each input that has a default either a weight or an input."""
    graph = model.graph
    model.meta[_DECLARED_INPUTS] = tuple(value.name for value in graph.inputs)
    kept = []
    for value in graph.inputs:
        default = value.const_value if value.is_initializer() else None
        if default is None:
            value.const_value = None  # without an initializer, it is only another pass's note
            kept.append(value)
        elif value.shape != default.shape:
            del graph.initializers[value.name or ""]
            kept.append(value)
    graph.inputs.clear()
    graph.inputs.extend(kept)


def feedable_weights(model: ir.Model) -> list[ir.Value]:
    weights = model.graph.initializers
    return [weights[name] for name in model.meta.get(_DECLARED_INPUTS, ()) if name in weights]


def with_weights_as_inputs(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy in which these feedable weights are inputs."""
    copy = model.clone()
    copy.meta.update(model.meta)
    for name in names:
        copy.graph.inputs.append(copy.graph.initializers.pop(name))
    return copy


def with_weights_as_constants(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy in which these feedable weights are no longer inputs. Its metadata says what they hold."""
    copy = model.clone()
    copy.meta.update(model.meta)
    copy.meta[_DECLARED_INPUTS] = tuple(name for name in model.meta[_DECLARED_INPUTS] if name not in names)
    if names:
        fixed_defaults.store(copy, (copy.graph.initializers[name] for name in names))
    return copy


def constant_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """What a weight holds, unless a feed may take its place."""
    return None if value.meta.get(_MAY_BE_FED) or value.is_graph_input() else value.const_value


@contextmanager
def for_any_feed(model: ir.Model) -> Iterator[None]:
    """Inside, nothing is known of what a feedable weight holds. Afterwards the inputs are declared as in the file."""
    graph = model.graph
    weights = feedable_weights(model)
    by_name = {value.name: value for value in (*graph.inputs, *weights)}
    for value in weights:
        value.meta[_MAY_BE_FED] = True
    yield
    for value in weights:
        del value.meta[_MAY_BE_FED]
    graph.inputs.clear()
    graph.inputs.extend(by_name[name] for name in model.meta[_DECLARED_INPUTS])
    for value in graph.inputs:
        if value.const_value is not None and not value.is_initializer():
            graph.register_initializer(value)
