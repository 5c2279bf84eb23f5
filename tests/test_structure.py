"""The order of imports, the style of the code, and the parts of the manual that follow from the code."""

import ast
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import networkx
import pytest

from tests import op_list, style

ROOT = Path(__file__).parents[1]
PACKAGES = ("benchmarks", "compiler", "models", "passes", "runtime")
# In each folder, a part imports only from the rows below its own. Parts in one row do not import each other.
ORDER = {
    "": ["benchmarks fusewright", "compiler", "models passes", "runtime"],
    "runtime": [
        *("__init__ __main__", "cli", "serving", "generation", "tuning", "session", "execution"),
        *("backends", "plan", "ops", "graph", "io", "errors"),
    ],
    "runtime.plan": ["planner footprint", "plan arena body integers reach", "codegen fuse lower", "ir"],
}
OPTIMIZING_ON_FIRST_USE = ("runtime.session.optimizing", "compiler.pipeline")  # the one import that runs upward
USABLE_BY_PASSES = ("passes", "runtime.graph", "runtime.ops", "runtime.io", "runtime.errors")
HOMES = {"cupy": "runtime.backends", "cuda": "runtime.backends", "wgpu": "runtime.backends", "torch": "models"}
STYLED = [ROOT / "compiler", ROOT / "passes", ROOT / "runtime"]
USE_PRIVATE_NAMES = (ROOT / "runtime/backends/wgpu_native.py",)


@cache
def modules():
    """Each source file, by its dotted name. A package's own is `PACKAGE.__init__`."""
    paths = [ROOT / "fusewright.py", *(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}


def imported_names(path):
    """Also those inside functions, and those that only a type checker sees."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@cache
def imports():
    """Pairs of the project's modules, of which the first imports the second."""
    pairs = set()
    for module, path in modules().items():
        for name in imported_names(path):
            parent = name.rpartition(".")[0]
            homes = [each for each in (name, f"{name}.__init__", parent, f"{parent}.__init__") if each in modules()]
            pairs.update((module, home) for home in homes[:1])
    return sorted(pairs)


def imports_between_parts(folder):
    """For each import between two files or subfolders of a folder: those two, and the import."""
    prefix = f"{folder}." if folder else ""
    for pair in imports():
        if all(module.startswith(prefix) for module in pair):
            importer, imported = (module.removeprefix(prefix).partition(".")[0] for module in pair)
            if importer != imported:
                yield importer, imported, pair


@pytest.mark.parametrize("folder", ORDER)
def test_imports_run_down_the_order(folder):
    rows = {part: number for number, row in enumerate(ORDER[folder]) for part in row.split()}
    upward = [pair for importer, imported, pair in imports_between_parts(folder) if rows[importer] >= rows[imported]]
    assert set(upward) <= {OPTIMIZING_ON_FIRST_USE}


def test_no_modules_import_each_other_in_a_circle():
    assert next(networkx.simple_cycles(networkx.DiGraph(imports())), None) is None


def test_no_folders_import_each_other_in_a_circle():
    """Within each folder, a subfolder counts as one part, and so does each file."""
    for folder in {module.rpartition(".")[0] for module in modules() if module.startswith("runtime")}:
        parts = networkx.DiGraph([(importer, imported) for importer, imported, _ in imports_between_parts(folder)])
        assert next(networkx.simple_cycles(parts), None) is None, folder


def test_passes_know_nothing_of_devices():
    assert not [(a, b) for a, b in imports() if a.startswith("passes") and not b.startswith(USABLE_BY_PASSES)]


def test_heavy_libraries_stay_in_their_homes():
    for module, path in modules().items():
        libraries = {name.partition(".")[0] for name in imported_names(path)}
        if not module.startswith("benchmarks"):
            assert all(module.startswith(HOMES.get(library, "")) for library in libraries), module
        assert "onnxscript" not in libraries or not module.startswith("runtime"), module


@pytest.mark.parametrize(
    ("op", "contract"),
    [*((op, f"{op}.routes") for op in ("gqa", "dsa", "gdn", "moe", "indexer")), ("matmul", "matmul")],
)
def test_each_route_has_a_lowering_under_its_name(op, contract):
    routes = import_module(f"runtime.ops.{contract}").ROUTES
    lowerings = import_module(f"runtime.plan.lower.{op}.registry").ROUTE_LOWERINGS
    assert set(lowerings) == {(route.backend, route.name) for route in routes}


def test_the_code_has_one_thought_to_a_line():
    sources = [source for path in STYLED for source in style.sources(path) if source not in USE_PRIVATE_NAMES]
    assert sources
    assert not [fault for source in sources for fault in style.faults(source)]


def test_the_manual_lists_the_ops_that_have_kernels():
    assert op_list.table() in (ROOT / "docs/ops.md").read_text("utf-8"), "paste in `python -m tests.op_list`"


def test_the_links_of_the_manual_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text("utf-8")):
            headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text("utf-8"), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
