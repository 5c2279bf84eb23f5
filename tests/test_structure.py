"""The direction of imports, and the parts of the manual that follow from the code."""

import ast
import re
from pathlib import Path

import pytest

from tests import op_list

ROOT = Path(__file__).parents[1]
CONTRACTS = ("runtime.graph", "runtime.ops", "runtime.errors", "runtime.io.folders", "runtime.io.json_values")
ALLOWED = {
    "runtime/graph": CONTRACTS,
    "runtime/ops": CONTRACTS,
    "runtime/plan": (*CONTRACTS, "runtime.plan"),
    "runtime": ("runtime",),
    "passes": (*CONTRACTS, "runtime.ops.accuracy", "passes"),
    "models": ("models", "runtime.cli.terminal", "runtime.io.scratch"),
    "compiler": ("compiler", "passes", "runtime", "models.__main__"),
}
HOMES = {"cupy": "runtime/backends", "cuda": "runtime/backends", "wgpu": "runtime/backends", "torch": "models"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_point_one_way(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for name in imports(path):
            top = name.partition(".")[0]
            assert not (ROOT / top / "__init__.py").exists() or name.startswith(ALLOWED[folder]), (path, name)
            assert path.is_relative_to(ROOT / HOMES.get(top, "")), (path, name)


def test_the_manual_lists_the_ops_that_have_kernels():
    assert op_list.table() in (ROOT / "docs/ops.md").read_text("utf-8"), "paste in `python -m tests.op_list`"


def test_the_links_of_the_manual_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text("utf-8")):
            headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text("utf-8"), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
