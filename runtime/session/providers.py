"""onnxruntime's execution providers, as names for the backends."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from runtime.backends.base import Device
from runtime.backends.devices import open_device
from runtime.errors import BackendError, FeedError

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions = Sequence[Mapping[str, Any]]

CUDA = "CUDAExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
CPU = "CPUExecutionProvider"
BACKENDS = {CUDA: "cuda", WEBGPU: "webgpu", CPU: "cpu"}
_ALWAYS_MET = ("enable_cuda_graph",)


@dataclass(frozen=True)
class Provider:
    name: str
    options: Mapping[str, Any]

    @property
    def cuda_index(self) -> int | None:
        if self.name != CUDA:
            return None
        text = str(self.options.get("device_id", 0))
        if not text.isdecimal():
            raise FeedError(f"device_id is the number of a card, not {text!r}")
        return int(text)

    @property
    def ignored_options(self) -> list[str]:
        met = ("device_id", *_ALWAYS_MET) if self.name == CUDA else ()
        return [f"{key} of {self.name}" for key in self.options if key not in met]


def parse_providers(providers: Providers | None, options: ProviderOptions | None) -> list[Provider]:
    """In order of preference. Either argument may give the options, as in onnxruntime."""
    if providers is None:
        return []
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise FeedError(f"providers is a list, such as [{CUDA!r}, {CPU!r}], not {providers!r}")
    if options is not None:
        if not isinstance(options, Sequence) or len(options) != len(providers):
            raise FeedError("provider_options is a list with a dict for each of the providers")
        providers = list(zip(providers, options, strict=True))  # type: ignore[arg-type]
    return list(_each_provider(providers))


def _each_provider(providers: Providers) -> Iterator[Provider]:
    for provider in providers:
        match provider:
            case str():
                yield Provider(provider, {})
            case (str(name), Mapping() as options):
                yield Provider(name, options)
            case _:
                raise FeedError(f"a provider is a name, or a name with a dict of options, not {provider!r}")


def provider_options_of(device: Device | None) -> dict[str, dict[str, str]]:
    """The providers in use, in order. The last is the CPU, which takes the nodes that have no kernel."""
    if device is None:
        return {CPU: {}}
    if device.target.backend == "cuda":
        return {CUDA: {"device_id": str(device.index)}, CPU: {}}
    return {WEBGPU: {}, CPU: {}}


def get_all_providers() -> list[str]:
    return list(BACKENDS)


def get_available_providers() -> list[str]:
    """Those that this machine has, best first. A WebGPU adapter that is only software comes after the CPU."""
    return list(_available())


def get_device() -> str:
    """`GPU` if the machine has one, and else `CPU`."""
    return "CPU" if _available()[0] == CPU else "GPU"


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Nothing to do: the `cuda` backend finds its libraries when it is opened."""


def set_default_logger_severity(severity: int) -> None:
    """Nothing to do: there is no log, and warnings are Python's."""


@cache
def _available() -> list[str]:
    names = [CPU]
    with suppress(BackendError):
        device = open_device("webgpu")
        assert device is not None
        names.insert(1 if device.is_software else 0, WEBGPU)
    with suppress(BackendError):
        open_device("cuda")
        names.insert(0, CUDA)
    return names
