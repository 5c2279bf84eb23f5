"""The project as a stranger gets it: installed outside the checkout, and as the README describes it."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("compiler", "passes", "runtime", "models", "benchmarks")
README = (ROOT / "README.md").read_text("utf-8")
PIP, OFFLINE = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The folder that it is installed in."""
    source, site = (tmp_path_factory.mktemp(name) for name in ("source", "site"))
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if request.param == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source, source)
        (what,) = source.glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email= -c commit.gpgsign=false commit -m test"):
            run("git", *words.split(), cwd=source)
        what = f"git+{source.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--target", site, what)
    return site


def environment(site):
    return os.environ | {"PYTHONPATH": str(site), "PATH": os.pathsep.join([str(site / "bin"), os.environ["PATH"]])}


def test_it_works_outside_the_checkout(installed, webgpu, tmp_path):
    how = {"cwd": tmp_path, "env": environment(installed)}
    assert str(installed) in run(sys.executable, "-c", "import runtime; print(runtime.__file__)", **how)
    run("fusewright", "optimize", installed / "models/demo", "-o", "demo.opt.onnx", "--require-fused", **how)
    assert "logits" in run("fusewright", "run", ".", "--backend", webgpu, "--strict", **how)
    for pattern in ("runtime/kernels/*/*", "compiler/*.html"):
        assert len(list(installed.glob(pattern))) == len(list(ROOT.glob(pattern)))


def test_the_base_install_needs_neither_torch_nor_cuda(installed):
    base = [each for each in Distribution.at(next(installed.glob("*.dist-info"))).requires if "extra" not in each]
    assert base and not re.search("torch|transformers|cuda|cupy|nvidia", " ".join(base))


@pytest.mark.parametrize("package", ["compiler", "runtime", "models", "benchmarks", "compiler.console"])
def test_help_imports_nothing_slow(package):
    call = f"import {package}; {package}.main()" if "." in package else f"import {package}.__main__ as m; m.main()"
    listing = "import atexit, sys, time; atexit.register(lambda: print(time.process_time(), *sys.modules));"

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
