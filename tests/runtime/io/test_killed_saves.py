"""A process is really killed before each step that a save takes in the file system."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import onnx
import pytest

import compiler
import runtime
from compiler.result import log_path
from models.folder import MODEL_FILE, staged
from runtime.io.files import replacing
from runtime.io.scratch import clear_leftovers
from tests.support import Graph, on_onnxruntime

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")

STEPS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock")  # audit events
SAVED = ["out.onnx", "out.onnx.data", "out.rewrites.jsonl"]
EXPORTED = ["config.json", MODEL_FILE, f"{MODEL_FILE}.data"]
FEEDS = {"x": np.ones(999, np.float32)}


def signalled_at(step, number, work):
    """Do `work` in a child that sends itself a signal before that step. Its process id, or None if it finished."""
    child = os.fork()
    if child == 0:
        steps = itertools.count()

        def hook(event, _arguments):
            if event in STEPS and next(steps) == step:
                os.kill(os.getpid(), number)

        sys.addaudithook(hook)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    _, status = os.waitpid(child, os.WUNTRACED)
    if os.WIFEXITED(status):
        assert os.WEXITSTATUS(status) == 0
        return None
    return child


def result(op_type, weight):
    """The two results have weights of the same size, so either model would load on the other's."""
    g = Graph()
    proto = g.model(getattr(g, op_type)(g.input("x", np.float32, [999]), np.full(999, weight, np.float32)))
    onnx.save(proto, f"{op_type}.onnx", save_as_external_data=True, location=f"{op_type}.data")
    return compiler.optimize(f"{op_type}.onnx")


def loaded(path):
    """Which result the files hold, or None if they do not load."""
    if not path.exists():
        with pytest.raises(ValueError, match="does not exist"):
            runtime.InferenceSession(path, "cpu")
        return None
    name = {3: "Add", 5: "Mul"}[on_onnxruntime(path, FEEDS)[0][0]]
    assert f'"{name}"' in log_path(path).read_text()
    return name


def kill_saves():
    old = result("Add", 2)
    new = result("Mul", 5)
    path = Path("out/out.onnx")
    for number in (signal.SIGTERM, signal.SIGKILL):
        old.save(path)
        seen = []
        for step in itertools.count():
            if not signalled_at(step, number, lambda: new.save(path)):
                break
            seen.append(loaded(path))
            old.save(path)
            assert sorted(os.listdir("out")) == SAVED
        assert [name for name, _ in itertools.groupby(seen)] == ["Add", None, "Mul"]


def export(folder):
    with staged(folder) as scratch:
        for name in EXPORTED:
            (scratch / name).write_text(name)


def kill_exports():
    folder = Path("out")
    for step in itertools.count():
        folder.mkdir()
        (folder / "notes.txt").touch()
        if not signalled_at(step, signal.SIGKILL, lambda: export(folder)):
            break
        if (folder / MODEL_FILE).exists():
            clear_leftovers(folder)
        else:
            export(folder)
        assert sorted(os.listdir(folder)) == [*EXPORTED, "notes.txt"]
        shutil.rmtree(folder)
    assert step > 10


def write_pair(name, text):
    with replacing(Path(f"{name}.data"), Path(name)) as files:
        for file in files:
            file.write_text(text)


def pause_saves():
    """While one save stands still, another runs in the same folder: for another name, and then for the same."""
    for step in itertools.count():
        write_pair("a", "old")
        paused = signalled_at(step, signal.SIGSTOP, lambda: write_pair("a", "first"))
        if not paused:
            break
        try:
            write_pair("b", "other")
            rival = signalled_at(0, signal.SIGSTOP, lambda: write_pair("a", "second"))
            os.kill(rival, signal.SIGCONT)
            time.sleep(0.02)
        finally:
            os.kill(paused, signal.SIGCONT)
        assert [os.waitpid(child, 0)[1] for child in (paused, rival)] == [0, 0]
        assert Path("a").read_text() == Path("a.data").read_text() != "old"
        assert sorted(os.listdir()) == ["a", "a.data", "b", "b.data"]
    assert step > 10


@pytest.mark.parametrize("scenario", [kill_saves, kill_exports, pause_saves])
def test_no_step_leaves_a_mixture_or_a_leftover(scenario, tmp_path):
    """In a process of its own, because one that has opened a GPU must not fork."""
    program = f"from {__name__} import *; {scenario.__name__}()"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


def test_without_locks_only_old_leftovers_are_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.io.scratch._lock", lambda *_, **__: False)
    identifier = "0" * 32
    (tmp_path / f".fusewright-{identifier}.partial").mkdir()
    for name in (f".fusewright-{identifier}.lock", f".{identifier}.earlier", ".mine.partial"):
        (tmp_path / name).touch()
    clear_leftovers(tmp_path)
    assert len(os.listdir(tmp_path)) == 4
    later = time.time() + 2 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    clear_leftovers(tmp_path)
    assert os.listdir(tmp_path) == [".mine.partial"]
