"""The benchmarks' command lines, and the figures that the manual takes from their results."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.__main__ import ROWS

ROOT = Path(__file__).parents[2]
RESULTS = json.loads((ROOT / "docs/performance.json").read_bytes())


def test_the_manual_shows_the_recorded_results():
    assert set(RESULTS["rows"]) <= set(ROWS)
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    assert "\n".join(report.table(RESULTS)) in page, "paste in `python -m benchmarks.report docs/performance.json`"
    drawn = set(re.findall(r">([^<>]+)</text>", (ROOT / "docs/performance.svg").read_text("utf-8")))
    assert all({name, f"{row['peer_us'] / row['ours_us']:.2f}"} <= drawn for name, row in RESULTS["rows"].items())


def test_the_readme_repeats_the_manual():
    headlines = re.findall(r"\| \d+ µs \| \d+ µs \| [\d.]+ \|", (ROOT / "README.md").read_text("utf-8"))
    assert headlines and all(figures in "\n".join(report.table(RESULTS)) for figures in headlines)


def test_a_lost_row_says_so_and_a_share_names_its_limit():
    rows = {
        "cuda-a": {"ours_us": 4.0, "peer_us": 2.0, "error": 1e-3, "moved": 3_020_000, "operations": 1},
        "webgpu-b": {"ours_us": 2.0, "peer_us": 4.0, "error": None, "moved": 1, "operations": 67_000_000},
    }
    assert list(report.table({"device": RESULTS["device"], "rows": rows}))[2:] == [
        "| `cuda-a` | 4.0 µs | 2.0 µs | 0.50, **slower** | 1.0e-03 | 25% (memory) |",
        "| `webgpu-b` | 2.0 µs | 4.0 µs | 2.00 |  | 50% (products) |",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["benchmarks", "abacus"], "no row matches"), (["benchmarks.report", "other.json"], "is not a file that")],
)
def test_bad_input(arguments, message, tmp_path):
    (tmp_path / "other.json").write_text("[1]")
    command = [sys.executable, "-m", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr and not done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["other.json"]
