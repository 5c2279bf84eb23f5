"""`python -m benchmarks.report FILE.json`: the rows as a Markdown table, and as a chart in `FILE.svg`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime.cli.terminal import guarded
from runtime.io.files import refuse_overwrite, replacing

# For a microsecond: the bytes of a copy, and the rated operations of 16-bit tensor cores (CUDA) and float32 (WebGPU).
_LIMITS = {"NVIDIA H100 80GB HBM3": (3.02e6, {"cuda": 989e6, "webgpu": 67e6})}
_LEVEL = 0.995  # the least ratio that is shown as 1.00


def _time(microseconds: float) -> str:
    return f"{microseconds / 1e6:.2f} s" if microseconds >= 1e6 else f"{microseconds:.{int(microseconds < 100)}f} µs"


def _share(device: str, name: str, row: dict[str, float]) -> str:
    if device not in _LIMITS or not row.get("moved"):
        return ""
    bandwidth, rates = _LIMITS[device]
    least = {"memory": row["moved"] / bandwidth, "products": row["operations"] / rates[name.partition("-")[0]]}
    limit = max(least, key=least.__getitem__)
    return f"{least[limit] / row['ours_us']:.0%} ({limit})"


def table(results: dict[str, Any]) -> Iterator[str]:
    yield "| Row | Fusewright | Peer | Ratio | Error | Share of the limit |"
    yield "|---|---|---|---|---|---|"
    for name, row in results["rows"].items():
        ratio = row["peer_us"] / row["ours_us"]
        cells = [
            f"`{name}`",
            _time(row["ours_us"]),
            _time(row["peer_us"]),
            f"{ratio:.2f}" + ", **slower**" * (ratio < _LEVEL),
            "" if row["error"] is None else f"{row['error']:.1e}",
            _share(results["device"], name, row),
        ]
        yield f"| {' | '.join(cells)} |"


def draw(results: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    ratios = {name: row["peer_us"] / row["ours_us"] for name, row in reversed(results["rows"].items())}
    axes = (figure := Figure(figsize=(7.5, 0.8 + 0.23 * len(ratios)), layout="constrained")).subplots()
    colours = ["tab:red" if ratio < _LEVEL else "tab:blue" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=f"the peer's time over Fusewright's, on {results['device']}", ymargin=0.01)
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16], map(str, ticks))
    axes.minorticks_off()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), replacing(path) as (scratch,):
        figure.savefig(scratch, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def _report(path: Path) -> int:
    refuse_overwrite([chart := path.with_suffix(".svg")], [path])
    try:
        print(*table(results := json.loads(path.read_bytes())), sep="\n")
        draw(results, chart)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a file that `python -m benchmarks --json` wrote") from error
    except ModuleNotFoundError as error:
        raise ValueError(f"the chart needs {error.name}; install the extra: pip install '.[bench]'") from error
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description="Tabulate and draw results.")
    parser.add_argument("results", type=Path, metavar="FILE.json")
    sys.exit(guarded(lambda: _report(parser.parse_args().results)))
