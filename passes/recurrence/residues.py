"""Exact arithmetic on arrays of integers modulo a prime.

Every float is a fraction, and so has a residue. Two polynomials that differ, by however small a term, differ at almost
every point of this field: one evaluation compares them with no tolerance.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

PRIME = 2_147_483_579  # twice a prime plus one, so that powers do not repeat early; two products fit in an int64
_BASE = 1_234_567_891  # stands for e
_MANTISSA_BITS = 53
_HALF_BITS = 16


def power(base: np.ndarray | int, exponent: np.ndarray | int) -> np.ndarray:
    """The exponents are integers of either sign."""
    square = np.asarray(base, np.int64)
    bits = np.asarray(exponent, np.int64) % (PRIME - 1)
    result = np.ones(np.broadcast_shapes(square.shape, bits.shape), np.int64)
    while bits.any():
        result = np.where(bits & 1, result * square % PRIME, result)
        square = square * square % PRIME
        bits = bits >> 1
    return result


def inverse(residues: np.ndarray) -> np.ndarray:
    return power(residues, -1)


def _powers(base: int, exponents: np.ndarray) -> np.ndarray:
    distinct, positions = np.unique(exponents, return_inverse=True)
    return power(base, distinct)[positions].reshape(exponents.shape)


def exp(integers: np.ndarray) -> np.ndarray:
    """Turns sums into products, which is all that a delta rule asks of the exponential."""
    return _powers(_BASE, integers.astype(np.int64))


def of_floats(numbers: np.ndarray) -> np.ndarray:
    """The numbers must be finite."""
    fraction, exponent = np.frexp(numbers.astype(np.float64))
    mantissa = np.ldexp(fraction, _MANTISSA_BITS).astype(np.int64)
    return mantissa % PRIME * _powers(2, np.asarray(exponent - _MANTISSA_BITS)) % PRIME


def contract(bilinear: Callable[[np.ndarray, np.ndarray], np.ndarray], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A sum of products, such as a matmul. It runs on halves of the bits, for which float64 is exact."""
    total = np.zeros((), np.int64)
    for a_shift, a_half in _halves(a):
        for b_shift, b_half in _halves(b):
            part = np.asarray(bilinear(a_half, b_half)).astype(np.int64) % PRIME
            total = (total + part * pow(2, a_shift + b_shift, PRIME)) % PRIME
    return total


def _halves(residues: np.ndarray) -> list[tuple[int, np.ndarray]]:
    low = residues & ((1 << _HALF_BITS) - 1)
    high = residues >> _HALF_BITS
    return [(0, low.astype(np.float64)), (_HALF_BITS, high.astype(np.float64))]
