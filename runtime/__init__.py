"""Fusewright's runtime: `InferenceSession` runs a model, and `Generator` and `Engine` make tokens."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING

from runtime.errors import BackendError, FeedError, KernelError, ModelError, TooLargeError

# Or onnxruntime would report to its maker from every process. It reads this once, as it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from runtime.generation.engine.engine import Engine
    from runtime.generation.engine.reply import Completion, Piece, Reply
    from runtime.generation.generator import Generator
    from runtime.generation.sampling import Logprobs
    from runtime.generation.text.tool_calls import ToolCall
    from runtime.session.description import ModelMetadata, NodeArg
    from runtime.session.inference_session import InferenceSession
    from runtime.session.io_binding import IOBinding
    from runtime.session.ort_value import OrtValue
    from runtime.session.providers import (
        get_all_providers,
        get_available_providers,
        get_device,
        preload_dlls,
        set_default_logger_severity,
    )
    from runtime.session.session_options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )

__all__ = [
    "BackendError",
    "Completion",
    "Engine",
    "ExecutionMode",
    "ExecutionOrder",
    "FeedError",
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
    "Reply",
    "RunOptions",
    "SessionOptions",
    "TooLargeError",
    "ToolCall",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
]
_MODULES = {
    "Completion": "runtime.generation.engine.reply",
    "Engine": "runtime.generation.engine.engine",
    "Generator": "runtime.generation.generator",
    "InferenceSession": "runtime.session.inference_session",
    "Logprobs": "runtime.generation.sampling",
    "Piece": "runtime.generation.engine.reply",
    "Reply": "runtime.generation.engine.reply",
    "ToolCall": "runtime.generation.text.tool_calls",
    "ExecutionMode": "runtime.session.session_options",
    "ExecutionOrder": "runtime.session.session_options",
    "GraphOptimizationLevel": "runtime.session.session_options",
    "IOBinding": "runtime.session.io_binding",
    "ModelMetadata": "runtime.session.description",
    "NodeArg": "runtime.session.description",
    "OrtValue": "runtime.session.ort_value",
    "RunOptions": "runtime.session.session_options",
    "SessionOptions": "runtime.session.session_options",
    "get_all_providers": "runtime.session.providers",
    "get_available_providers": "runtime.session.providers",
    "get_device": "runtime.session.providers",
    "preload_dlls": "runtime.session.providers",
    "set_default_logger_severity": "runtime.session.providers",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a checker that saw this function would accept any misspelled name

    def __getattr__(name: str) -> object:
        """Import on first use, so that `--help` does not wait for onnx."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)
