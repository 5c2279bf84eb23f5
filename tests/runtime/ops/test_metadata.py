"""Metadata that one release wrote, as a later one with other routes and recipes reads it."""

import json
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.graph.loading import load
from runtime.ops import gqa
from runtime.ops.contracts import CONTRACTS
from runtime.ops.metadata import complaints, fused_nodes, pin_of
from runtime.ops.routing import RECIPE_KEY, ROUTE_KEY, Region
from runtime.ops.shape_rules import analyse

ROOT = Path(__file__).parents[3]
PLAIN = ROOT / "tests/released/version1.opt.onnx"
# The first release wrote it with --route gqa=tiled_prefill --route matmul=tiled --max-batch 2 --max-context 64.
PINNED = ROOT / "tests/released/version1-pinned.opt.onnx"

pytestmark = pytest.mark.filterwarnings("error:the route and recipe metadata")


@pytest.fixture(scope="module")
def pinned_today(tmp_path_factory):
    path = tmp_path_factory.mktemp("today") / "model.opt.onnx"
    routes = {"gqa": "tiled_prefill", "matmul": "tiled"}
    compiler.optimize(ROOT / "models/demo", routes=routes, max_batch=2, max_context=64).save(path)
    return path


@pytest.fixture(params=["first release", "this release"])
def pinned(request, pinned_today):
    return PINNED if request.param == "first release" else pinned_today


def upgrade(monkeypatch):
    """Gives each op a new first route on WebGPU, and each recipe one more region."""
    for op_type, contract in CONTRACTS.items():
        last = [route for route in contract.routes if route.backend == "webgpu"][-1]

        def recipe(*arguments, released=contract.recipe, **symbols):
            return [*released(*arguments, **symbols), Region("added_region", ir.DataType.FLOAT, 1024)]

        routes = (replace(last, name="added_route"), *contract.routes)
        monkeypatch.setitem(CONTRACTS, op_type, replace(contract, routes=routes, recipe=recipe))


def attention_node(model):
    return next(node for node in fused_nodes(model) if node.op_type == gqa.OP_TYPE)


def test_new_routes_and_recipes_are_derived_without_a_warning(monkeypatch, cli):
    upgrade(monkeypatch)
    runtime.InferenceSession(PLAIN, "cpu")
    status, out, errors = cli("compiler inspect --json", str(PLAIN))
    assert (status, errors) == (0, "")
    for layer in json.loads(out)["layers"]:
        assert layer["route"]["backends"]["webgpu"]["candidates"][0]["name"] == "added_route"
        assert "added_region" in json.dumps(layer["recipe"])


def test_pins_and_limits_are_kept(pinned, monkeypatch, cli):
    upgrade(monkeypatch)
    status, out, errors = cli("compiler inspect --json", str(pinned))
    (layer,) = [layer for layer in json.loads(out)["layers"] if layer["op"] == gqa.OP_TYPE]
    assert (status, errors) == (0, "")
    assert layer["route"]["pinned"] == "tiled_prefill"
    assert layer["recipe"]["backends"]["webgpu"]["reachable"] == ["tiled_prefill"]
    assert (layer["recipe"]["limits"]["batch"], layer["recipe"]["limits"]["sequence"]) == (2, 64)


def test_the_planner_takes_the_pins(pinned, monkeypatch, webgpu):
    upgrade(monkeypatch)
    routes = runtime.Generator(pinned, webgpu, 32).report()["routes"]
    assert routes[attention_node(load(pinned)).name] == "tiled_prefill"
    assert "tiled" in routes.values() and "matvec" not in routes.values()


def test_a_pin_of_a_route_that_is_gone_warns(pinned, monkeypatch):
    contract = CONTRACTS[gqa.OP_TYPE]
    routes = [route for route in contract.routes if route.name != "tiled_prefill"]
    monkeypatch.setitem(CONTRACTS, gqa.OP_TYPE, replace(contract, routes=routes))
    (complaint,) = complaints(analyse(load(pinned)))
    assert "1 fused node is stale" in complaint


@pytest.mark.parametrize(
    ("fault", "key", "text", "pin"),
    [
        ("missing", RECIPE_KEY, None, "tiled_prefill"),
        ("missing", ROUTE_KEY, None, None),
        ("damaged", RECIPE_KEY, '{"version": 1', "tiled_prefill"),
        ("newer", ROUTE_KEY, '{"version": 2, "pinned": "tiled_prefill"}', None),
        ("stale", ROUTE_KEY, '{"version": 1, "pinned": "tiled_prefill"}', "tiled_prefill"),
        ("stale", RECIPE_KEY, '{"version": 1, "backends": {}, "limits": {"batch": 0, "sequence": 9}}', "tiled_prefill"),
    ],
)
def test_unusable_metadata_still_warns(fault, key, text, pin, pinned, monkeypatch):
    upgrade(monkeypatch)
    model = load(pinned)
    node = attention_node(model)
    del node.metadata_props[key]
    if text is not None:
        node.metadata_props[key] = text
    (complaint,) = complaints(analyse(model))
    assert f"1 fused node is {fault}" in complaint
    assert pin_of(node) == pin
