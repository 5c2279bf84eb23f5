"""`IOBinding`, after onnxruntime's: where each input of a run lies, and where each output goes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from runtime.backends.base import Device
from runtime.errors import BackendError, FeedError
from runtime.execution.memory import Pool
from runtime.session.description import NodeArg
from runtime.session.feeds import listed
from runtime.session.ort_value import HOST, OrtValue, Place, as_feeds, as_ort_value, place_named, place_of

_IS_EXPOSED = attrgetter("is_exposed")


class _Session(Protocol):
    device: Device | None

    def get_inputs(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...
    def accepts(self, name: str) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class _Outputs:
    """What a run needs to know of the bound outputs. It holds until one is bound to something else."""

    device: Device | None
    names: tuple[str, ...]
    on_device: tuple[str, ...]
    given: list[OrtValue]  # those that the caller made


class IOBinding:
    """A bound input is read when the session runs. One thread at a time may use a binding."""

    def __init__(self, session: _Session) -> None:
        self.session = session
        self._output_names = dict.fromkeys(each.name for each in session.get_outputs())
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | Place] = {}  # a place stands for memory that each run allocates there
        self._results: dict[str, OrtValue] = {}
        self._summary: _Outputs | None = None
        self._borrower: Pool | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """The memory at `buffer_ptr` must live for as long as it is bound."""
        self.bind_ortvalue_input(name, self._at_address(name, device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in self._inputs and not self.session.accepts(name):
            names = [each.name for each in self.session.get_inputs()]
            raise FeedError(f"the model has no input {name!r}; it has {listed(names)}")
        self._inputs[name] = ortvalue if type(ortvalue) is OrtValue else as_ort_value(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run gives a new value, and those of earlier runs stay as they are."""
        if buffer_ptr is None:
            place = place_named(device_type, device_id)
            if self._outputs.get(name) is place:  # as a loop binds them at each step
                self._results.pop(name, None)
            else:
                self._bind_output(name, self._usable(name, place))
        elif element_type is None or shape is None:
            raise FeedError(f"output {name!r} is bound to an address, so it needs an element_type and a shape")
        else:
            self._bind_output(name, self._at_address(name, device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run overwrites it. It may also be bound as an input."""
        value = as_ort_value(ortvalue)
        self._usable(name, value.place)
        self._bind_output(name, value)

    def _bind_output(self, name: str, target: OrtValue | Place) -> None:
        if name not in self._output_names:
            raise FeedError(f"the model has no output {name!r}; it has {listed(list(self._output_names))}")
        self._summary = None
        self._outputs[name] = target
        self._results.pop(name, None)

    def _usable(self, name: str, place: Place) -> Place:
        device = self.session.device
        if place != HOST and (device is None or place != (device.target.backend, device.index)):
            own = place_of(device)
            raise BackendError(
                f"{name!r} is bound to {place.kind}:{place.number}, and the session runs on {own.kind}:{own.number}"
            )
        return place

    def _at_address(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], address: int
    ) -> OrtValue:
        device = self.session.device
        if self._usable(name, place_named(device_type, device_id)) == HOST or device is None:
            return OrtValue.at_address(address, shape, element_type, None)
        if self._borrower is None or self._borrower.device is not device:
            self._borrower = Pool(device)
        return OrtValue.at_address(address, shape, element_type, self._borrower)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._summary = None
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Nothing is left to do: a run that reads another library's device memory waits for that library itself."""

    def synchronize_outputs(self) -> None:
        """Wait until the last run has ended."""
        if device := self.session.device:
            with device.lock:
                device.fence()()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound. One that no run has made yet has no value."""
        results = self._results
        return [results.get(name) or _before_a_run(target) for name, target in self._outputs.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return list(map(_copied_to_host, self.get_outputs()))

    def run_by(
        self, run: Callable[[Sequence[str], dict[str, Any], Collection[str], Collection[str]], list[Any]]
    ) -> None:
        """For the session. `run` takes the outputs' names, the feeds, and `on_device` and `donated` of an executor."""
        device = self.session.device
        if self._summary is None or self._summary.device is not device:
            self._summary = self._summarise(device)
        given = self._summary.given
        feeds = dict(zip(self._inputs, as_feeds(self._inputs.values(), device), strict=True))
        donated = []
        if given:
            replaced = {id(target) for target in given if not target.is_exposed}
            donated = [name for name, value in self._inputs.items() if id(value) in replaced]
        if device and any(map(_IS_EXPOSED, (*self._inputs.values(), *given))):
            device.synchronize()
        results = run(self._summary.names, feeds, self._summary.on_device, donated)
        if given:
            self._fill(results, device)
        self._results = {
            name: target if isinstance(target, OrtValue) else OrtValue(result, target)
            for (name, target), result in zip(self._outputs.items(), results, strict=True)
        }

    def _summarise(self, device: Device | None) -> _Outputs:
        if not self._outputs:
            raise FeedError("no output is bound; call bind_output for at least one")
        on_device = []
        for name, target in self._outputs.items():
            if self._usable(name, target.place if isinstance(target, OrtValue) else target) != HOST:
                on_device.append(name)
        given = [target for target in self._outputs.values() if isinstance(target, OrtValue)]
        return _Outputs(device=device, names=tuple(self._outputs), on_device=tuple(on_device), given=given)

    def _fill(self, results: list[Any], device: Device | None) -> None:
        """Bring results into the values that the caller made. What others can see is complete on return."""
        pairs = zip(self._outputs.items(), results, strict=True)
        targets = [(name, target, result) for (name, target), result in pairs if isinstance(target, OrtValue)]
        with device.lock if device else nullcontext():
            for name, target, result in targets:
                target.receive(result, device, name)
            if device and any(target.is_exposed for _, target, _ in targets):
                device.fence()()


def _copied_to_host(value: OrtValue) -> Any:
    result = value.as_feed(None)
    return result.copy() if isinstance(value.contents, np.ndarray) else result


def _before_a_run(target: OrtValue | Place) -> OrtValue:
    return target if isinstance(target, OrtValue) else OrtValue(None, target)
