"""onnxruntime reports to its maker unless it is told not to before it starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import os, sys

def stop_at_onnxruntime(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(stop_at_onnxruntime)
"""


@pytest.mark.parametrize("use", ["import runtime; runtime.Engine", "import compiler; compiler.optimize"])
def test_telemetry_is_off_before_onnxruntime_is_imported(use):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", PROGRAM + use]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True) == "1\n"
