"""What a release wrote still opens whole. `released/` has the demo model and its log in each version of the formats."""

import json
import warnings
from pathlib import Path

import pytest

import runtime
from tests.runtime.generation.test_generator import is_greedy

DEMO = Path(__file__).parents[2] / "models/demo/model.onnx"
RELEASED = sorted(Path(__file__).parents[1].joinpath("released").glob("*.opt.onnx"))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_it_generates_without_a_warning(path, backend):
    with warnings.catch_warnings(action="error"):
        tokens = list(runtime.Generator(path, backend, 32, strict=True).generate([3, 1, 4], 8))
    assert is_greedy((DEMO, path), [3, 1, 4], tokens)


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_its_log_and_metadata_are_shown(path, cli):
    status, out, errors = cli("compiler inspect --json", str(path))
    layers = json.loads(out)["layers"]
    assert (status, errors, len(layers)) == (0, "", 3)
    assert all(layer["anchor"] and layer["replaced"] and layer["recipe"]["backends"] for layer in layers)
