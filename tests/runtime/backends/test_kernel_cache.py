"""Compiled kernels on disk: they are used again, and a cache that is damaged or cannot be written only costs time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from runtime.io import cache_folder as caching

SOURCE = "__global__ void cached() {}"


@pytest.fixture
def compiled(nvrtc, tmp_path, monkeypatch):
    """Compiles as a new process would, and returns the machine code and whether NVRTC was called."""
    from runtime.backends import nvrtc as module

    calls, real = [], module._compile
    monkeypatch.setenv(caching.VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(module, "_compile", lambda *args: calls.append(args) or real(*args))

    def run(architecture=80):
        calls.clear()
        return module.compile_source.__wrapped__(SOURCE, architecture), bool(calls)

    return run


def test_a_kernel_is_compiled_once_for_each_card(compiled):
    binary, fresh = compiled()
    assert fresh and compiled() == (binary, False)
    assert compiled(90)[1]


def test_a_damaged_file_is_replaced(compiled, tmp_path):
    binary, _ = compiled()
    (path,) = (tmp_path / "cache" / "kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert [compiled(), compiled()] == [(binary, True), (binary, False)]


def test_a_folder_that_cannot_be_written(compiled, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert compiled()[0].startswith(b"\x7fELF") and compiled()[1]


def test_writers_may_race(tmp_path, monkeypatch):
    monkeypatch.setenv(caching.VARIABLE, str(tmp_path))
    versions = [bytes([n]) * 300_000 for n in range(32)]
    with ThreadPoolExecutor(8) as pool:
        seen = list(
            pool.map(lambda data: caching.remember("kind", "key", data) or caching.recall("kind", "key"), versions)
        )
    assert all(data in versions for data in seen)
    assert len(list((tmp_path / "kind").iterdir())) == 1
