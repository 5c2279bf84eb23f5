"""Comparing two runs of a play, token by token, so that one wrong token among hundreds shows."""

from dataclasses import dataclass

import numpy as np

from tests.mutation.mutants import scale_weights

# A token's logits lie within 3e-6 of the original's in an export that is not edited, and within 3e-3 in float16.
_TOLERANCES = {"float32": 5e-5, "float16": 1e-2}
_NUDGES = {"float32": 5e-7, "float16": 1e-3}  # a few roundings
_MARGIN = 4  # how much further than a nudged original the optimized model may stray


@dataclass(frozen=True)
class Difference:
    call: int
    output: str
    place: tuple[int, ...]  # the row and token of the logits, or the row of a state
    error: float

    def __str__(self):
        return f"call {self.call}, {self.output}{list(self.place)} is off by {self.error:.2g}"


def is_finite(call, interface):
    return np.isfinite(call.outputs[interface.logits][call.real]).all()


def nudged(model, dtype, seed):
    """The model with its weights off by a few roundings. What that changes, rounding alone may change."""
    random = np.random.default_rng(seed)
    matrices = [tensor for tensor in model.graph.initializer if tensor.doc_string or np.prod(tensor.dims) >= 256]
    floats = [tensor for tensor in matrices if tensor.data_type in (tensor.FLOAT, tensor.FLOAT16)]
    factors = {tensor.name: 1 + _NUDGES[dtype.name] * random.standard_normal(tensor.dims) for tensor in floats}
    return scale_weights(model, factors)


def worst_difference(actual, wanted, play, interface, nudged_runs=()):
    """The largest error beyond the tolerance that none of the `nudged_runs` of the original explains."""
    found = []
    for number, (ours, theirs) in enumerate(zip(actual, wanted, strict=False)):
        tolerance = _TOLERANCES[theirs.outputs[interface.logits].dtype.name]
        for name in _specified(theirs, play, interface):
            errors = _errors(ours, theirs, name, interface)
            spreads = [_errors(run[number], theirs, name, interface) for run in nudged_runs if number < len(run)]
            allowed = tolerance + _MARGIN * np.max(spreads or [0], axis=0)
            errors = np.where(errors > allowed, errors, 0)
            if errors.any():
                place = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
                found.append(Difference(number, name, place, float(errors.max())))
    return max(found, key=lambda difference: difference.error, default=None)


def _specified(call, play, interface):
    """The state of padding tokens and the unused rows of a static cache are not. Later calls show if they matter."""
    if play.padded or interface.named("past_length"):
        return [interface.logits]
    return list(call.outputs)


def _errors(ours, theirs, name, interface):
    """The relative error of each real token of the logits, or of each row of another output."""
    actual = np.atleast_1d(ours.outputs[name]).astype(np.float64)
    wanted = np.atleast_1d(theirs.outputs[name]).astype(np.float64)
    if actual.shape != wanted.shape:
        return np.array([np.inf])
    axes = tuple(range(2 if name == interface.logits else 1, wanted.ndim))
    finite = np.isfinite(wanted)
    with np.errstate(all="ignore"):
        distance = np.sqrt(np.square(np.where(finite, actual - wanted, 0)).sum(axes))
        errors = distance / np.maximum(np.sqrt(np.square(np.where(finite, wanted, 0)).sum(axes)), 1e-30)
    errors = np.where(np.isnan(errors), np.inf, errors)
    return np.where(theirs.real, errors, 0) if name == interface.logits else errors
