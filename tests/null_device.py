"""A device that computes nothing and keeps what it is asked to launch, so that planning is tested without a GPU."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

from runtime.backends.base import Device, Runner, Span
from runtime.plan.codegen.launch import Launch


class NullRunner(Runner):
    def run(self, sizes, readback=None):
        return lambda: np.zeros(readback.size if readback else 0, np.uint8)

    def replay(self, readback):
        return self.run({}, readback)

    def time_launches(self, sizes):
        raise NotImplementedError


class NullDevice(Device):
    name = "described"

    def __init__(self, target):
        self.target = target
        self.plans = []
        self.spans = []  # for each of `plans`, where its buffers lie

    def allocate(self, size):
        return Span(None, 0, size)

    def allocate_arena(self, size):
        return self.allocate(size)

    def clear(self, span):
        pass

    def write(self, span, array):
        pass

    def copy(self, span, source, size):
        pass

    def read(self, span, dtype, shape, *, to_host=True):
        return np.zeros(shape, dtype)

    def upload(self, sizes):
        return {buffer: self.allocate(size) for buffer, size in sizes.items()}

    def open_library(self):
        pass

    def load(self, launches, spans, limits):
        self.plans.append(launches)
        self.spans.append(spans)
        return NullRunner()

    def compile(self):
        from runtime.backends.nvrtc import compile_all

        sources = [launch.source for plan in self.plans for launch in plan if isinstance(launch, Launch)]
        assert all(binary.startswith(b"\x7fELF") for binary in compile_all(sources, self.target.architecture).values())
        return sources


@contextmanager
def null_device(target):
    """Sessions and generators that are opened inside get this device, whatever backend they ask for."""
    device = NullDevice(target)
    with ExitStack() as patches:
        for module in (
            "runtime.session.inference_session",
            "runtime.generation.generator",
            "runtime.generation.engine.engine",
        ):
            patches.enter_context(mock.patch(f"{module}.open_device", lambda *_: device))
        yield device
