"""Long sweeps. A software WebGPU adapter takes seconds to compile each shader, so `make test` runs a sample of them.

`@pytest.mark.sweep(every=N)` keeps each Nth of a test's WebGPU cases in the sample, `sweep(only=REGEX)` those whose id
matches, and `sweep()` none. Other backends keep every case. `--sweeps=all` runs everything, and `--sweeps=rest` what
the sample leaves out.
"""

import re
from collections import Counter


def choose_cases(config, items):
    mode = config.getoption("sweeps")
    if mode == "all":
        return
    seen = Counter()
    chosen = []
    others = []
    for item in items:
        is_wanted = _is_in_sample(item, seen) == (mode == "sample")
        (chosen if is_wanted else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


def _is_in_sample(item, seen):
    marker = item.get_closest_marker("sweep")
    if marker is None or not ("webgpu" in item.fixturenames or "webgpu" in item.name):
        return True
    if "only" in marker.kwargs:
        return bool(re.search(marker.kwargs["only"], item.name))
    seen[item.function] += 1
    return "every" in marker.kwargs and seen[item.function] % marker.kwargs["every"] == 1
