"""`optimize` as a whole process, with its checks on, against onnxscript's `optimize_for_ort`."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.row import Measurement
from compiler.verify import compare
from models.shapes import SHAPES, build

_REPEATS = 3
_PEER = """
import sys, onnx_ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort
model, _ = optimize_for_ort(onnx_ir.load(sys.argv[1]))
onnx_ir.save(model, sys.argv[2], external_data="peer.onnx.data")
"""


def _microseconds(*arguments: str | Path) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return 1e6 * (time.perf_counter() - started)


def measure(shape_name: str, folder: Path) -> Measurement:
    original, optimized = build(SHAPES[shape_name], folder, dtype="float32"), folder / "model.opt.onnx"
    ours, theirs = [], []
    for _ in range(_REPEATS):
        ours.append(_microseconds("-m", "compiler", "optimize", original, "--require-fused"))
        theirs.append(_microseconds("-c", _PEER, original, folder / "peer.onnx"))
    error = compare(original, optimized, backend="cpu", inputs=None, tolerance=None).worst
    return Measurement(float(np.median(ours)), float(np.median(theirs)), error)
