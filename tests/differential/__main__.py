"""`python -m tests.differential BACKEND FIRST COUNT` judges COUNT seeds, and prints those that fail."""

import sys

import numpy as np

from tests.differential.judge import judge

backend = sys.argv[1]
first, count = map(int, sys.argv[2:])
elements = np.zeros(2, int)
failures = 0
for done, seed in enumerate(range(first, first + count), 1):
    try:
        elements += judge(seed, backend)
    except Exception as error:
        failures += 1
        print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    if done % 50 == 0 or done == count:
        print(f"{done} graphs, {failures} failed; {elements[0]} of {elements[1]} elements judged", flush=True)
sys.exit(bool(failures))
