"""The rows of `Engine`, on a tiny export and the `cpu` backend."""

from dataclasses import replace

import pytest

from benchmarks import serving
from tests.support import LLAMA

SIZES = {"PROMPT": 200, "NEW_TOKENS": 8, "REPEATS": 1, "MIXED_REQUESTS": 3, "MIXED_LENGTHS": (9, 110), "HISTORY": 300}


@pytest.mark.parametrize("kind", ["sampled", "mixed", "turn"])
def test_a_row_is_timed_and_checked(kind, exports, tmp_path, monkeypatch):
    for name, size in SIZES.items():
        monkeypatch.setattr(serving, name, size)
    monkeypatch.setattr(serving, "build", lambda *_: exports(LLAMA)[0])
    monkeypatch.setitem(serving.SHAPES, "tiny", replace(serving.SHAPES["tiny"], vocabulary=128))
    found = serving.measure(f"cpu {kind} tiny", tmp_path)
    assert found.ours_us > 0 < found.peer_us
    assert 0 < found.error < 2e-5
