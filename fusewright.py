"""Fusewright fuses the attention in ONNX language models, and runs them on CUDA, WebGPU or the CPU.

This module offers every public name of `compiler` and `runtime`, and holds the `fusewright` command.

Our packages have common names, which a user's project may have too. `models` and `benchmarks` are namespace packages,
with no `__init__.py`, so they never hide the user's. The other three cannot be shared, so importing this module checks
that nothing hides them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compiler import (
        FuseAttention,
        FuseExperts,
        FuseNorms,
        FuseRecurrence,
        FuseSparseAttention,
        Pipeline,
        Result,
        optimize,
        quantize,
    )
    from runtime import (
        BackendError,
        Completion,
        Engine,
        ExecutionMode,
        ExecutionOrder,
        FeedError,
        Generator,
        GraphOptimizationLevel,
        InferenceSession,
        IOBinding,
        KernelError,
        Logprobs,
        ModelError,
        ModelMetadata,
        NodeArg,
        OrtValue,
        Piece,
        Reply,
        RunOptions,
        SessionOptions,
        TooLargeError,
        ToolCall,
        get_all_providers,
        get_available_providers,
        get_device,
        preload_dlls,
        set_default_logger_severity,
    )

__all__ = [
    "BackendError",
    "Completion",
    "Engine",
    "ExecutionMode",
    "ExecutionOrder",
    "FeedError",
    "FuseAttention",
    "FuseExperts",
    "FuseNorms",
    "FuseRecurrence",
    "FuseSparseAttention",
    "Generator",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "KernelError",
    "Logprobs",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "Piece",
    "Pipeline",
    "Reply",
    "Result",
    "RunOptions",
    "SessionOptions",
    "TooLargeError",
    "ToolCall",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "optimize",
    "preload_dlls",
    "quantize",
    "set_default_logger_severity",
]

_INSTALL_FOLDER = Path(__file__).parent
_PACKAGES = ("runtime", "passes", "compiler")  # each after those that it imports
_own_models: dict[str, ModuleType] = {}  # our `models` and its submodules, kept here between commands


def __dir__() -> list[str]:
    return [*__all__, "main"]


if not TYPE_CHECKING:  # a checker that saw this function would accept any misspelled name

    def __getattr__(name: str) -> object:
        """Import on first use, so that `--help` does not wait for onnx."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        compiler = import_module("compiler")
        return getattr(compiler if name in compiler.__all__ else import_module("runtime"), name)


def main(argv: list[str] | None = None) -> int:
    """The `fusewright` command, which has the subcommands of `models`, `compiler` and `runtime`."""
    try:
        for name in _PACKAGES:
            _import_own(name)
    except ImportError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    with _using_own_models():
        from compiler.__main__ import add_commands as compiler_commands
        from models.__main__ import add_commands as model_commands
        from runtime.cli.arguments import add_commands as runtime_commands
        from runtime.cli.terminal import run_command_line

        about = "Fuse the attention in ONNX language models, and run them on CUDA, WebGPU or the CPU."
        return run_command_line("fusewright", about, argv, model_commands, compiler_commands, runtime_commands)


def _refuse_if_foreign(name: str, location: str) -> None:
    """`location` is the file or the folder that provides the module `name`."""
    if os.path.realpath(location) != os.path.realpath(_INSTALL_FOLDER / name / "__init__.py"):
        remedy = "rename it, or keep its folder off Python's import path"
        raise ImportError(f"{location} hides Fusewright's own package {name!r}; {remedy}", name=name, path=location)


def _import_own(name: str) -> None:
    """Import the package that lies beside this file, whatever comes before it on the import path.

    A plain import would not do even for a mere data folder of that name: it takes precedence over an editable install.
    """
    if module := sys.modules.get(name):
        folders = getattr(module, "__path__", ())
        _refuse_if_foreign(name, getattr(module, "__file__", None) or next(iter(folders), repr(module)))
        return
    spec = PathFinder.find_spec(name, [str(_INSTALL_FOLDER)])
    if spec is None or spec.loader is None:
        raise ImportError(f"Fusewright's package {name!r} is not in {_INSTALL_FOLDER}; install Fusewright again")
    module = module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)


def _import_unless_hidden(name: str) -> None:
    """In a user's program, taking the name of one of their modules would silently change what they import."""
    spec = None if name in sys.modules else find_spec(name)
    if spec and spec.origin:  # a folder without `__init__.py` has no origin
        _refuse_if_foreign(name, spec.origin)
    _import_own(name)


def _take_imported_models() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == "models"]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def _using_own_models() -> Iterator[None]:
    """While a command runs, `models` is our folder alone. Afterwards it is again whatever it was."""
    if not _own_models:
        spec = ModuleSpec("models", loader=None, is_package=True)
        spec.submodule_search_locations = [str(_INSTALL_FOLDER / "models")]
        _own_models["models"] = module_from_spec(spec)
    previous = _take_imported_models()
    sys.modules.update(_own_models)
    try:
        yield
    finally:
        _own_models.update(_take_imported_models())
        sys.modules.update(previous)


def _check_packages() -> None:
    """The command's launcher imports this module too. It runs no code of the user's, so `main` may take the names."""
    is_command = bool(sys.argv) and Path(sys.argv[0]).stem == "fusewright"
    if not is_command:
        for name in _PACKAGES:
            _import_unless_hidden(name)


if __name__ == "__main__":
    sys.exit(main())
else:
    _check_packages()
