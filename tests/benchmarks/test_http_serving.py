"""The row of `serve`, on the tiny shape and the `cpu` backend."""

import pytest

pytest.importorskip("fastapi", reason="the serve extra is not installed")
pytest.importorskip("aiohttp", reason="the bench extra is not installed")
pytest.importorskip("transformers", reason="the export extra is not installed")

from benchmarks import http_serving


def test_the_row_is_timed_and_checked(tmp_path, monkeypatch):
    sizes = {"REQUESTS": 8, "CLIENTS": 4, "PROMPT": 20, "NEW_TOKENS": 9, "CLIENT_PROCESSES": 2, "RUNS": 1}
    for name, size in sizes.items():
        monkeypatch.setattr(http_serving, name, size)
    found = http_serving.measure("cpu tiny", tmp_path)
    assert found.ours_us > 0
    assert found.peer_us == pytest.approx(8 * 9 / 15_567 * 1e6)
    assert 0 < found.error < 2e-2
