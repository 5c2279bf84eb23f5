"""What the sampler's buffers hold. The host and the kernels both take their offsets from here."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

MAX_LOGPROBS = 20
_WORDS_PER_BLOCK = 4  # buffers hold whole blocks of 16 bytes
_HISTOGRAM_WORDS = 256 + 16  # the bins, and the sums of their runs


class Settings(NamedTuple):
    """The `settings` buffer: a 32-bit word for each field. A greedy request has every filter switched off."""

    temperature: float
    top_k: int  # 0 for no limit
    top_p: float
    max_gap: float  # min-p, as the most that a score may lie below the best
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    logprobs: int  # -1 for none
    penalised: bool  # whether `counts` is in use
    biased: bool  # whether `bias` is
    masked: bool  # whether `allowed` is

    def words(self) -> np.ndarray:
        return np.frombuffer(_SETTINGS_FORMAT.pack(*self._replace(seed=self.seed % 2**32)), np.int32)


SETTING_NAMES = tuple(Settings.__annotations__)
FLOAT_SETTINGS = ("temperature", "top_p", "max_gap", "repetition_penalty", "presence_penalty", "frequency_penalty")
_FORMATS = dict.fromkeys(FLOAT_SETTINGS, "f") | {"seed": "I"}
_SETTINGS_FORMAT = struct.Struct("".join(_FORMATS.get(name, "i") for name in SETTING_NAMES))


class Result:
    """Where each part of the `result` buffer starts. Floats are there as their bits."""

    token = 0  # -1 if there is none. Unless log-probabilities are asked for, nothing else is written
    logprob = 1
    top_tokens = 2  # the likeliest first, and -1 once no finite logit is left
    top_logprobs = top_tokens + MAX_LOGPROBS
    kept = top_logprobs + MAX_LOGPROBS  # in the first of several rows' records: how many of them count
    words = kept + 1


class Summary:
    """Where each part of a split's record in `summaries` starts. Keys and floats are there as their bits."""

    # From `scan`.
    top_key = 0
    top_token = 1
    raw_mass = 2  # the sum of exp(logit - the split's greatest)
    # From `draw`. Its keys are those of scores with their noise.
    drawn_key = 3
    drawn_token = 4
    undecided_key = 5  # the best of the listed tokens
    num_undecided = 6
    kept_count = 7  # of the whole row's tokens above the listed bins
    kept_mass = 8  # of the same
    row_mass = 9  # of all the row's tokens, if there is no top-k
    # From `scan`, for log-probabilities.
    raw_keys = 16
    raw_tokens = raw_keys + MAX_LOGPROBS
    # From `histogram`.
    bin_counts = raw_tokens + MAX_LOGPROBS
    bin_masses = bin_counts + _HISTOGRAM_WORDS
    words = bin_masses + _HISTOGRAM_WORDS


def _in_whole_blocks(words: int) -> int:
    return -(-words // _WORDS_PER_BLOCK) * _WORDS_PER_BLOCK


RESULT_WORDS = _in_whole_blocks(Result.words)


def request_buffers(vocabulary: int, rows: int = 1) -> dict[str, tuple[ir.DataType, int]]:
    """The type and the element count of each buffer that a request keeps from step to step.

    `counts` has twice the times that each token was generated, plus one if it is in the prompt. It is the only one
    that a kernel writes. `bias` has a float for each token, and `allowed` a bit, starting from each word's lowest.
    That has a mask of whole words for each of the `rows` that are sampled at once.
    """
    return {
        "settings": (ir.DataType.INT32, _in_whole_blocks(len(SETTING_NAMES))),
        "counts": (ir.DataType.INT32, _in_whole_blocks(vocabulary)),
        "bias": (ir.DataType.FLOAT, _in_whole_blocks(vocabulary)),
        "allowed": (ir.DataType.INT32, _in_whole_blocks(rows * -(-vocabulary // 32))),
    }
