"""`devices --check`."""

import pytest

from runtime.ops import matmul, matmul_by_head
from runtime.ops.contracts import CONTRACTS
from runtime.ops.indexer import routes as indexer_routes
from runtime.plan.codegen import source
from runtime.tuning import self_test
from runtime.tuning.examples import EXAMPLES
from tests.shaders.saving import UNDEFINED


def rows_of(out):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines() if line.startswith("|")][2:]


def test_every_route_has_an_example():
    tables = [matmul.ROUTES, matmul_by_head.ROUTES, indexer_routes.ROUTES, *(c.routes for c in CONTRACTS.values())]
    assert {route for example in EXAMPLES for route in example.routes} == set().union(*tables)


@pytest.mark.sweep
def test_every_route_passes(gpu, cli):
    status, out, errors = cli(f"runtime devices --check --backend {gpu}")
    assert (status, errors) == (0, ""), out
    assert len(rows_of(out)) == len(self_test.trials(gpu))
    assert {row[2] for row in rows_of(out)} <= ({"ok"} if gpu == "webgpu" else {"ok", "unused"})


@pytest.mark.parametrize(
    ("change", "detail"), [("return f32(1.01f * ", "error 2.0e-02"), (f"return {UNDEFINED}(", "does not compile")]
)
def test_a_wrong_kernel_fails_the_check(change, detail, gpu, cli, monkeypatch):
    chosen = [trial for trial in self_test.trials(gpu) if trial.route.name == "tiled_by_head"]
    monkeypatch.setattr(self_test, "trials", lambda _: chosen)
    original = source.function_source
    monkeypatch.setattr(source, "function_source", lambda *a, **k: original(*a, **k).replace("return f32(", change))
    status, out, _ = cli(f"runtime devices --check --backend {gpu}")
    ((_, route, verdict, said),) = rows_of(out)
    assert (status, route, verdict) == (1, "tiled_by_head", "FAILED")
    assert detail in said
    assert out.endswith("0 ok, 1 failed, 0 unused\n")


def test_the_cpu_is_not_checked(cli):
    status, _, errors = cli("runtime devices --check --backend cpu")
    assert status == 2
    assert "choose cuda or webgpu" in errors
