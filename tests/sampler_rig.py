"""The sampler's kernels alone on a device, for one request."""

import numpy as np
import onnx_ir as ir

from runtime.execution.constants import Constants
from runtime.execution.executable import Executable
from runtime.generation.device_sampling import initial_contents, mask_contents, read_draw
from runtime.graph import expr
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Buffer
from runtime.plan.lower.sampler import RESULT_WORDS, SamplerCall, add_sampler, request_buffers
from runtime.plan.plan import LENGTHS
from runtime.plan.planner import Planner

POISON = 0xFF
_LOGITS_PADDING = 8  # poisoned, so that a read past the vocabulary shows


def plan_sampler(target, vocabulary, dtype):
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 23}), ir_version=10)
    planner = Planner(Graph(model), target, {"position": 1 << 30, "active": 1}, {"position": 1, "active": 1})
    buffers = {name: Buffer(*form, "external", name) for name, form in request_buffers(vocabulary).items()}
    call = SamplerCall(
        logits=Buffer(target.storage(dtype), vocabulary + _LOGITS_PADDING, "external", "logits"),
        vocabulary=vocabulary,
        position=expr.symbol("position"),
        active=expr.symbol("active"),
        buffers=buffers,
        next_token=Buffer(ir.DataType.INT32, 1, "external", "next_token"),
        result=Buffer(ir.DataType.INT32, RESULT_WORDS, "external", "result"),
    )
    add_sampler(planner.program, call)
    return planner.finish([], [])


class SamplerRig:
    def __init__(self, device, vocabulary, dtype=ir.DataType.FLOAT):
        self.device = device
        self.vocabulary = vocabulary
        self.dtype = dtype
        plan = plan_sampler(device.target, vocabulary, dtype)
        externals = {buffer.key: device.allocate(size) for buffer, size in plan.sizes.items() if buffer.key}
        self._executable = Executable(plan, Constants(device), externals)
        self.spans = {name: span for name, span in externals.items() if name != LENGTHS}
        (self.spans["scratch"],) = self._executable.scratch.arena

    def rounded(self, logits):
        """The logits as the device will see them."""
        return np.asarray(logits).astype(self.dtype.numpy()).astype(np.float32)

    def start(self, logits, sampling, *, seed, prompt=(), generated=(), allowed=None):
        """Poison all memory, and give it to a new request."""
        for span in self.spans.values():
            self.device.write(span, np.full(span.size, POISON, np.uint8))
        stored = self.rounded(logits).astype(self.device.target.storage(self.dtype).numpy())
        self.write({"logits": np.append(stored, np.full(_LOGITS_PADDING, np.nan, stored.dtype))})
        masked = allowed is not None
        history = {"prompt": prompt, "generated": generated}
        self.write(initial_contents(sampling, seed=seed, vocabulary=self.vocabulary, masked=masked, **history))
        if masked:
            self.write(mask_contents(allowed))

    def write(self, contents):
        for name, array in contents.items():
            self.device.write(self.spans[name], array)

    def words(self, name):
        span = self.spans[name]
        return self.device.read(span, np.dtype(np.int32), (span.size // 4,))

    def run(self, position, *, active=1):
        sizes = {"position": position, "active": active}
        self._executable.set_lengths(sizes)
        self._executable.runner.run(sizes)

    def step(self, sampling, position):
        self.run(position)
        return read_draw(self.words("result"), sampling)

    def draw(self, logits, sampling, *, seed, prompt=(), generated=(), allowed=None):
        self.start(logits, sampling, seed=seed, prompt=prompt, generated=generated, allowed=allowed)
        return self.step(sampling, len(prompt) + len(generated))
