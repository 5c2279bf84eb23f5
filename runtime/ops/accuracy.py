"""The one measure of error that checks, tests and benchmarks use."""

import numpy as np


def relative_error(actual: np.ndarray, wanted: np.ndarray) -> float:
    """The norm of the difference over the norm of `wanted`. Equal infinities and shared NaNs are no error."""
    if actual.shape != wanted.shape:
        return float("inf")
    actual = actual.astype(np.float64)
    wanted = wanted.astype(np.float64)
    both_nan = np.isnan(actual) & np.isnan(wanted)
    differs = (actual != wanted) & ~both_nan
    difference_norm = np.linalg.norm(actual[differs] - wanted[differs])
    wanted_norm = float(np.linalg.norm(wanted[np.isfinite(wanted)]))
    error = difference_norm / max(wanted_norm, 1e-30)
    return float("inf") if np.isnan(error) else float(error)
