"""A user's own decode loop over `run_with_iobinding`, beside `Generator` on the same model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import compiler
import runtime
from benchmarks.decode import NEW_TOKENS, PROMPT, REPEATS, least_work, microseconds_per_token, unfused_logits
from benchmarks.row import Measurement
from models.shapes import SHAPES, build
from runtime.graph.interface import Interface, step_feeds
from runtime.graph.loading import load
from runtime.ops.accuracy import relative_error


class BoundLoop:
    """Greedy decoding as one writes it for onnxruntime: each present is bound as the next past."""

    def __init__(self, path: Path) -> None:
        self.session = runtime.InferenceSession(path, providers=["CUDAExecutionProvider"], strict=True)
        self._model = load(path)
        self._interface = Interface.read(self._model)
        self.logits: runtime.OrtValue | None = None

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """Each step binds every input and output anew, all but the token before it waits for that.

        PyTorch picks the token from the logits on the card.
        """
        import torch

        state = self._interface.state
        names = [self._interface.logits or "", *state.values()]
        binding = self.session.io_binding()
        ids = np.array([prompt])
        for name, array in step_feeds(self._model, self._interface, ids, np.ones(ids.shape, bool), {}).items():
            binding.bind_cpu_input(name, array)
        for name in names:
            binding.bind_output(name, "cuda")
        for length in range(len(prompt), len(prompt) + count):
            self.session.run_with_iobinding(binding)
            self.logits, *presents = binding.get_outputs()
            for name, present in zip(state, presents, strict=True):
                binding.bind_ortvalue_input(name, present)
            for name in names:
                binding.bind_output(name, "cuda")
            binding.bind_cpu_input("attention_mask", np.ones((1, length + 1), np.int64))
            binding.bind_cpu_input("position_ids", np.array([[length]]))
            token = int(torch.from_dlpack(self.logits)[0, -1].argmax())
            yield token
            binding.bind_cpu_input("input_ids", np.array([[token]]))


def median_times(loop: BoundLoop, generator: runtime.Generator, prompt: list[int]) -> tuple[float, float]:
    """The two sides alternate, so that both see the same clocks."""
    sides = (loop, generator)
    times = [[microseconds_per_token(side.generate(prompt, NEW_TOKENS)) for side in sides] for _ in range(REPEATS)]
    ours, theirs = np.median(times, axis=0)
    return float(ours), float(theirs)


def measure(work: str, folder: Path) -> Measurement:
    shape = SHAPES[work]
    original = build(shape, folder)
    optimized = folder / "model.opt.onnx"
    compiler.optimize(original).save(optimized)
    loop = BoundLoop(optimized)
    generator = runtime.Generator(optimized, "cuda", max_context=PROMPT + NEW_TOKENS, strict=True)
    prompt = np.random.default_rng(0).integers(0, shape.vocabulary, PROMPT).tolist()
    tokens = list(loop.generate(prompt, NEW_TOKENS))
    assert loop.logits is not None
    error = relative_error(loop.logits.numpy()[0, -1], unfused_logits(original, optimized, prompt + tokens[:-1])[-1])
    return Measurement(
        *median_times(loop, generator, prompt), error, *least_work(shape, 1, PROMPT + NEW_TOKENS // 2, 2)
    )
