"""The project as a stranger gets it: installed outside the checkout, beside their own code, as the README says."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from dataclasses import dataclass
from functools import cache
from importlib.metadata import Distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PACKAGES = ("compiler", "passes", "runtime", "models", "benchmarks")
README = (ROOT / "README.md").read_text("utf-8")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
MUST_NOT_RUN = "raise SystemExit('a module of the user ran')"


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(import_path=""):
    return os.environ | {"PYTHONPATH": str(import_path)}


@dataclass(frozen=True)
class Install:
    """A virtual environment that has Fusewright, and borrows its dependencies from the one that runs the tests."""

    python: Path
    command: Path
    site_packages: Path


def copy_source(folder):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("fusewright.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)


def new_environment(folder):
    venv.create(folder, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
    scripts = Path(paths["scripts"])
    install = Install(python=scripts / "python", command=scripts / "fusewright", site_packages=Path(paths["purelib"]))
    (install.site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return install


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """From `wheel`, `git` or `editable` to an install of that kind, which is made once."""

    @cache
    def install(kind):
        source = tmp_path_factory.mktemp("source")
        copy_source(source)
        made = new_environment(tmp_path_factory.mktemp(kind))
        if kind == "git":
            for words in ("init", "add .", "-c user.name=test -c user.email= -c commit.gpgsign=false commit -m test"):
                run("git", *words.split(), cwd=source)
        what = {"wheel": [source], "git": [f"git+{source.as_uri()}"], "editable": ["--editable", source]}[kind]
        pip = [made.python, "-m", "pip", "--quiet"]
        run(*pip, "install", *OFFLINE, "--ignore-installed", *what, cwd=made.site_packages, env=environment())
        return made

    return install


@pytest.fixture(params=["wheel", "editable"])
def installed(request, installs):
    return installs(request.param)


@pytest.fixture
def project(tmp_path):
    """Writes a user's files, and gives the options that run a command in their folder."""

    def write(files, import_path=""):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return {"cwd": tmp_path, "env": environment(import_path)}

    return write


def refusal(*words, **options):
    """The one line with which a command refuses."""
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 2, done.stdout + done.stderr
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_it_works_outside_the_checkout(kind, installs, webgpu, project):
    install = installs(kind)
    folder = install.site_packages
    how = project({})
    assert str(folder) in run(install.python, "-c", "import runtime; print(runtime.__file__)", **how)
    run(install.command, "optimize", folder / "models/demo", "-o", "demo.opt.onnx", "--require-fused", **how)
    assert "logits" in run(install.command, "run", ".", "--backend", webgpu, "--strict", **how)
    for pattern in ("runtime/kernels/*/*", "compiler/*.html", "runtime/py.typed", "compiler/py.typed"):
        assert len(list(folder.glob(pattern))) == len(list(ROOT.glob(pattern)))


def test_the_base_install_needs_neither_torch_nor_cuda(installs):
    requires = Distribution.at(next(installs("wheel").site_packages.glob("*.dist-info"))).requires
    base = [each for each in requires if "extra" not in each]
    assert base and not re.search("torch|transformers|cuda|cupy|nvidia", " ".join(base))


def test_a_users_models_and_benchmarks_share_their_names_with_ours(installed, project):
    theirs = ("models.net", "models.export", "benchmarks.speed", "benchmarks.report")
    how = project({f"{name.replace('.', '/')}.py": "OWNER = 'user'" for name in theirs})
    program = f"import fusewright, models.errors, benchmarks.row, {', '.join(theirs)}\n"
    program += "".join(f"print({name}.OWNER)\n" for name in theirs)
    assert run(installed.python, "-c", program, **how).split() == ["user"] * len(theirs)


@pytest.mark.parametrize("file", ["models.py", "models/__init__.py"])
def test_a_program_keeps_its_own_models_module(file, installed, project):
    program = """
import models, fusewright, contextlib, sys
with contextlib.suppress(SystemExit):
    fusewright.main(["shape", "--help"])
print(sys.modules["models"].OWNER, fusewright.ModelError.__name__)
"""
    printed = run(installed.python, "-c", program, **project({file: "OWNER = 'user'"}))
    assert "fusewright shape" in printed and printed.endswith("user ModelError\n")


@pytest.mark.parametrize(
    "files",
    [
        [f"{name}.py" for name in PACKAGES],
        [f"{name}/__init__.py" for name in PACKAGES],
        [f"models/{name}.py" for name in ("__main__", "commands", "errors", "export", "shapes")],
    ],
    ids=["modules", "packages", "namespace package"],
)
def test_the_command_works_among_modules_that_have_our_names(files, installed, project):
    # Without torch, `export` ends early, but only once our own module is found.
    no_torch = {"torch.py": "raise ModuleNotFoundError(name='torch')"}
    how = project(dict.fromkeys(files, MUST_NOT_RUN) | no_torch, import_path=".")
    assert "no shape is named 'cube'" in refusal(installed.command, "shape", "cube", "-o", "out", **how)
    assert "exporting needs torch" in refusal(installed.python, "-m", "fusewright", "export", ".", "-o", "out", **how)


def test_a_model_is_optimized_among_modules_that_have_our_names(installed, project):
    how = project({f"{name}.py": MUST_NOT_RUN for name in PACKAGES}, import_path=".")
    run(installed.command, "optimize", ROOT / "models/demo", "-o", "demo.opt.onnx", "--require-fused", **how)


@pytest.mark.parametrize("file", ["runtime.py", "passes.py", "compiler.py", "runtime/__init__.py"])
def test_the_import_names_a_file_that_hides_a_package(file, installed, project, tmp_path):
    program = "try:\n import fusewright\nexcept ImportError as error:\n print(error)"
    message = run(installed.python, "-c", program, **project({file: MUST_NOT_RUN}))
    assert f"{tmp_path / file} hides Fusewright's own package" in message and "rename it" in message


def test_the_command_names_a_module_that_was_imported_before_it(installed, project, tmp_path):
    how = project({"runtime.py": "", "sitecustomize.py": "import runtime"}, import_path=tmp_path)
    assert refusal(installed.command, "devices", **how).startswith(f"error: {tmp_path / 'runtime.py'} hides")


def test_data_folders_that_have_our_names_hide_nothing(installed, project):
    how = project({f"{name}/notes.txt": "" for name in PACKAGES})
    program = "import fusewright, passes.log, compiler.__main__; print(fusewright.FeedError.__name__)"
    assert run(installed.python, "-c", program, **how) == "FeedError\n"


def test_the_entry_point_of_earlier_installs_works(installed, project):
    program = "import sys; from compiler.console import main; sys.exit(main())"
    assert "fusewright export" in run(installed.python, "-c", program, "export", "--help", **project({}))


def bounds(requirement):
    return {specifier.operator: Version(specifier.version) for specifier in requirement.specifier}


def test_each_dependency_has_a_range_that_starts_at_its_oldest_pin():
    extras = PROJECT["optional-dependencies"]
    everything = [Requirement(text) for group in (PROJECT["dependencies"], *extras.values()) for text in group]
    lines = (ROOT / ".ci/oldest.txt").read_text("utf-8").splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    oldest = {pin.name: bounds(pin)["=="] for pin in pins}
    assert all(bounds(requirement).keys() == {">=", "<"} for requirement in everything)
    assert {each.name: bounds(each)[">="] for each in everything if each.name in oldest} == oldest
    assert {Requirement(text).name for text in PROJECT["dependencies"] + extras["test"]} <= oldest.keys()


@pytest.mark.parametrize(
    "module",
    [
        "fusewright",
        "compiler.console",
        "compiler.__main__",
        "runtime.__main__",
        "models.__main__",
        "benchmarks.__main__",
    ],
)
def test_help_imports_nothing_slow(module):
    listing = "import atexit, sys, time; atexit.register(lambda: print(time.process_time(), *sys.modules));"
    call = f"import {module}; {module}.main()"
    seconds, *modules = run(sys.executable, "-c", listing + call, "--help", cwd=ROOT).splitlines()[-1].split()
    assert float(seconds) < 0.5 and not {"numpy", "onnx", "wgpu"} & set(modules)


def test_the_readme_shows_what_its_commands_print(tmp_path):
    shutil.copytree(ROOT / "models/demo", tmp_path / "models/demo")
    (block,) = re.findall(r"```console\n\$ (.*?)```", README, re.DOTALL)
    for step in block.split("\n$ "):
        command, *shown = step.strip().splitlines()
        printed = run(sys.executable, *command.split()[1:], cwd=tmp_path, env=environment(ROOT))
        assert [re.sub(r"\de[-+]\d\d", "", line) for line in shown] == re.sub(r"\de[-+]\d\d", "", printed).splitlines()


def test_the_readme_program(exports, tmp_path):
    (tmp_path / "smol").mkdir()
    shutil.copy(exports("llama-dynamo-sdpa-op18")[0], tmp_path / "smol")
    (program,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    assert len(run(sys.executable, "-c", program, cwd=tmp_path, env=environment(ROOT)).split()) == 32
