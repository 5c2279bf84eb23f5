"""Backends as fixtures. One that is absent is skipped, unless FUSEWRIGHT_REQUIRE names it, as CI does."""

import os
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from compiler.__main__ import main as compiler_main
from runtime.__main__ import main as runtime_main
from runtime.backends import devices
from runtime.backends.base import Device
from runtime.backends.described import ARCHITECTURES
from runtime.backends.devices import open_device
from runtime.errors import BackendError
from tests import support, sweeps
from tests.null_device import null_device
from tests.shaders.saving import saving_shaders


def pytest_addoption(parser):
    parser.addoption("--sweeps", choices=("sample", "rest", "all"), default="sample", help="see tests/sweeps.py")
    parser.addoption("--cuda-as", choices=ARCHITECTURES, help="run the CUDA tests on an older card's routes")
    parser.addoption("--all-families", action="store_true", help="test every family that docs/models.md lists")


@pytest.hookimpl(tryfirst=True)  # before `-k` and `-m` select
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "nvrtc" in item.fixturenames or _skips_without_a_library(item.path):
            item.add_marker("extras")
        if item.get_closest_marker("all_families") and not config.getoption("--all-families"):
            item.add_marker(pytest.mark.skip(reason="runs with --all-families"))
    sweeps.choose_cases(config, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that pins a route which the card lacks is skipped."""
    try:
        return (yield)
    except BackendError as error:
        if "needs compute capability" in str(error) and not _absence("cuda") and _architecture() != 90:
            pytest.skip(str(error))
        raise


@cache
def _skips_without_a_library(path):
    return "importorskip" in path.read_text("utf-8")


@cache
def _absence(name):
    try:
        if name == "nvrtc":
            from runtime.backends.nvrtc import compile_source

            compile_source("__global__ void kernel() {}", 80)
        else:
            open_device(name)
    except (BackendError, ImportError, RuntimeError) as error:
        return str(error)
    return None


def need(name):
    if reason := _absence(name):
        required = name in os.environ.get("FUSEWRIGHT_REQUIRE", "").split(",")
        (pytest.fail if required else pytest.skip)(f"{name} is absent: {reason}")
    return name


def _architecture():
    return open_device("cuda").target.architecture


def has_tensor_cores(backend):
    """Whether the routes of compute capability 8.0 run on it."""
    return backend == "cuda" and _architecture() >= 80


@pytest.fixture(params=["webgpu", "cuda"])
def gpu(request):
    return need(request.param)


@pytest.fixture(params=["cpu", "webgpu", "cuda"])
def backend(request):
    return need(request.param)


@pytest.fixture
def webgpu():
    return need("webgpu")


@pytest.fixture
def nvrtc():
    return need("nvrtc")


@pytest.fixture
def described():
    """Puts a CUDA card of some architecture, which computes nothing, in the place of every backend."""
    with ExitStack() as stack:

        def install(architecture):
            return stack.enter_context(null_device(ARCHITECTURES[f"sm{architecture}"]))

        yield install


@pytest.fixture(autouse=True, scope="session")
def older_card(request):
    with pytest.MonkeyPatch.context() as patch:
        if architecture := request.config.getoption("--cuda-as"):
            open_cuda = devices._open_cuda
            patch.setattr(devices, "_open_cuda", lambda index, _="": open_cuda(index, architecture))
        yield


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """The user's compiled kernels and measured routes are neither read nor changed."""
    os.environ["FUSEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def saved_shaders():
    """If FUSEWRIGHT_SHADERS names a folder, each shader that is generated goes there, for tests/shaders/check.mjs."""
    with ExitStack() as stack:
        if folder := os.environ.get("FUSEWRIGHT_SHADERS"):
            stack.enter_context(saving_shaders(Path(folder).absolute()))
        yield


@pytest.fixture(autouse=True)
def poisoned_arenas(monkeypatch):
    """Every output and scratch buffer starts as NaN, so that an element that no kernel wrote shows."""

    def allocate_arena(device, size):
        span = device.allocate(size)
        device.write(span, np.full(size, 0xFF, np.uint8))
        return span

    monkeypatch.setattr(Device, "allocate_arena", allocate_arena)


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """From an export's name to the paths of the original and of the optimized model."""
    import compiler

    @cache
    def paths(name):
        folder = tmp_path_factory.mktemp(name)
        (folder / "model.onnx").write_bytes(support.export(name).SerializeToString())
        compiler.optimize(folder / "model.onnx").save(folder / "model.opt.onnx")
        return folder / "model.onnx", folder / "model.opt.onnx"

    return paths


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder of its own, and returns the exit status, the output and the errors."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        package, *words = line.split()
        status = {"compiler": compiler_main, "runtime": runtime_main}[package]([*words, *more])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def model(exports, tmp_path):
    for path in exports(support.LLAMA)[0].parent.iterdir():
        shutil.copy(path, tmp_path)
    return tmp_path / "model.onnx"
