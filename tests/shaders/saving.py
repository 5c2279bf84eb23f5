"""Keeps the shaders that tests generate, for check.mjs."""

import hashlib
from contextlib import contextmanager
from importlib.resources import files
from unittest import mock

from runtime.plan.codegen.launch import Launch
from runtime.plan.planner import Planner

UNDEFINED = "undefined_on_purpose"  # a function that tests call to have a shader refused


@contextmanager
def saving_shaders(folder):
    """Each shader of each plan for WebGPU is written once, whether or not the plan is run."""
    finish = Planner.finish

    def save(source):
        (folder / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.wgsl").write_text(source)

    def finish_and_save(planner, *arguments):
        plan = finish(planner, *arguments)
        if planner.program.target.backend == "webgpu":
            for source in {launch.source for launch in plan.launches if isinstance(launch, Launch)}:
                if UNDEFINED not in source:
                    save(source)
        return plan

    folder.mkdir(parents=True, exist_ok=True)
    save(files("runtime").joinpath("kernels/webgpu/copy.wgsl").read_text())
    with mock.patch.object(Planner, "finish", finish_and_save):
        yield
