"""Running with onnxruntime's own `IOBinding`, which libraries such as optimum make for whatever session they get.

Such a binding needs a session of onnxruntime's, and does not tell what is bound to it. So it is given one for a model
that only echoes its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from runtime.errors import FeedError
from runtime.ops.ort_region import HostError, Threads, open_session
from runtime.session.ort_value import OrtValue

_ECHO = "fusewright.echo/"
_OPSET = 21
_IR_VERSION = 10


class Echo:
    """`native` is the session's part in C++, which `onnxruntime.IOBinding` takes from `session._sess`."""

    def __init__(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> None:
        graph = onnx.GraphProto(name="echo")
        for value in inputs:
            if not isinstance(value.type, ir.TensorType):
                continue
            name = value.name or ""
            graph.input.append(onnx.helper.make_tensor_value_info(name, value.type.dtype, None))
            graph.initializer.add(name=name, data_type=value.type.dtype, dims=[0])  # so that it need not be bound
            graph.node.append(onnx.helper.make_node("Identity", [name], [_ECHO + name]))
            graph.output.add(name=_ECHO + name)
        for value in dict.fromkeys(outputs):  # never computed, but a binding looks up their types
            if isinstance(value.type, ir.TensorType):
                graph.output.append(onnx.helper.make_tensor_value_info(value.name or "", value.type.dtype, None))
                if value not in inputs:
                    graph.initializer.add(name=value.name, data_type=value.type.dtype, dims=[0])
        opsets = [onnx.helper.make_opsetid("", _OPSET)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        self._session = open_session(model, {}, Threads(within_ops=1))
        self.native = vars(self._session)["_sess"]

    def serves(self, binding: object) -> bool:
        return isinstance(binding, onnxruntime.IOBinding) and vars(binding)["_session"] is self.native

    def run(self, binding: onnxruntime.IOBinding, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        """Have `run` compute the bound outputs from the bound inputs."""
        targets = dict(zip(vars(binding)["_bound_outputs"], binding.get_outputs(), strict=True))
        if not targets:
            raise FeedError("no output is bound; call bind_output for at least one")
        try:
            inputs = self._inputs(binding)
            results = run(list(targets), {name: _shared(value).numpy() for name, value in inputs.items()})
            for name, result in zip(list(targets), results, strict=True):
                if not targets[name].has_value():
                    element_type = int(ir.DataType.from_numpy(result.dtype))
                    targets[name] = onnxruntime.OrtValue.ortvalue_from_shape_and_type(result.shape, element_type)
                _shared(targets[name]).receive(np.asarray(result), None, name)
        finally:
            binding.clear_binding_outputs()
            for name, target in targets.items():
                if target.has_value():
                    binding.bind_ortvalue_output(name, target)
                else:
                    binding.bind_output(name)

    def _inputs(self, binding: onnxruntime.IOBinding) -> dict[str, onnxruntime.OrtValue]:
        names = list(vars(binding)["_bound_inputs"])
        if not names:
            return {}
        binding.clear_binding_outputs()
        for name in names:
            binding.bind_output(_ECHO + name)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise FeedError(f"the bound inputs cannot be read: {HostError(error)}") from error
        return dict(zip(names, binding.get_outputs(), strict=True))


def _shared(value: onnxruntime.OrtValue) -> OrtValue:
    """Ours, in the same memory."""
    if value.device_name() != "cpu":
        raise FeedError("onnxruntime's IOBinding serves only for host memory; take the session's io_binding()")
    return OrtValue.at_address(value.data_ptr(), value.shape(), value.element_type(), None)
