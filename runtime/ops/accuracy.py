"""The one measure of error that checks, tests and benchmarks use."""

import numpy as np


def relative_error(actual: np.ndarray, wanted: np.ndarray) -> float:
    """The norm of the difference over the norm of `wanted`. Equal infinities and shared NaNs are no error."""
    if actual.shape != wanted.shape:
        return float("inf")
    actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
    differs = (actual != wanted) & ~(np.isnan(actual) & np.isnan(wanted))
    error = np.linalg.norm(actual[differs] - wanted[differs]) / max(
        float(np.linalg.norm(wanted[np.isfinite(wanted)])), 1e-30
    )
    return float("inf") if np.isnan(error) else float(error)
