"""The table through which the host tells a pass of the model about its requests. Kernels read all lengths from it.

In words of 32 bits: the numbers of requests and of tokens; a column for each of `_COLUMNS`, with an entry for each
request; each token's request; the tokens. The page tables of all slots come last, and stay from one pass to the next.
A decode pass moves its requests on by a token, so the host writes nothing while the same ones go on together.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from runtime.generation.engine.layout import StateLayout
from runtime.generation.engine.request import Work
from runtime.graph import expr
from runtime.graph.interface import PAST, SEQUENCE
from runtime.ops.gqa.tiling import VERIFY_TOKENS
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Store
from runtime.plan.ir.scalar import Buffer, Scalar
from runtime.plan.ir.stacking import FIRST_TOKEN, REQUEST, REQUESTS, TOKENS, Stacking
from runtime.plan.plan import LENGTHS

MAX_REQUESTS = 256  # of one pass
PASSES_IN_FLIGHT = 2  # the host reads the results of one while the next is queued
MAX_SCORED = VERIFY_TOKENS  # of one request in a pass that verifies drafts: its last token, and the drafted ones
# Symbols of one request.
SLOT = "slot"
SAMPLES = "samples"  # 1 if a token is drawn for it
RESULT = "result"  # the number of the record to which that token goes. Passes take turns at a request's records
TOKEN_IDS = "token_ids"  # where its new tokens are in the table
PAGE_TABLES = "page_tables"  # where its page tables are, one group after another
KEPT = "kept"  # of its new tokens. A pass that verifies drafts writes it, and then commits the state of so many

_TOTALS = {REQUESTS: 0, TOKENS: 1}
_COLUMNS = (PAST, SEQUENCE, FIRST_TOKEN, SLOT, SAMPLES, RESULT, TOKEN_IDS, PAGE_TABLES, KEPT)
_STARTS = {name: len(_TOTALS) + index * MAX_REQUESTS for index, name in enumerate(_COLUMNS)}
_OWNERS = len(_TOTALS) + len(_COLUMNS) * MAX_REQUESTS
KEPT_COLUMN = _STARTS[KEPT]


def stacking(*, requests: int, tokens: int, sequence: int, context: int) -> Stacking:
    """For a plan that takes up to so many requests, with so many new `tokens` together, and `sequence` of each."""
    limits = {PAST: context - 1, SEQUENCE: min(sequence, context), SAMPLES: 1, REQUESTS: requests, TOKENS: tokens}
    return Stacking(
        table=Buffer(ir.DataType.INT32, _OWNERS, "external", LENGTHS),
        totals=_TOTALS,
        columns=_STARTS,
        owners=_OWNERS,
        limits=limits | {KEPT: MAX_SCORED},
    )


def _request(stacking: Stacking) -> expr.Dim:
    return 0 if stacking.is_single else expr.symbol(REQUEST)


def decode_token(stacking: Stacking) -> expr.Dim:
    """`TOKEN_IDS` in a decode pass, which a kernel need not load before it loads the token."""
    return _OWNERS + stacking.requests + _request(stacking)


def next_decode(stacking: Stacking) -> tuple[Store, ...]:
    """What turns a request's entries for a decode pass into those for the next."""
    request = _request(stacking)
    result = expr.symbol(RESULT)
    entries = {
        PAST: expr.symbol(PAST) + 1,
        RESULT: result - result % PASSES_IN_FLIGHT + (result + 1) % PASSES_IN_FLIGHT,
    }
    return tuple(Store(stacking.table, _STARTS[name] + request, scalar.dim(value)) for name, value in entries.items())


def store_kept(stacking: Stacking, count: Scalar) -> Store:
    return Store(stacking.table, KEPT_COLUMN + _request(stacking), count)


@dataclass(frozen=True, kw_only=True)
class Table:
    layout: StateLayout
    slots: int
    tokens: int  # the most of one pass

    @property
    def words(self) -> int:
        return self.page_table(self.slots, 0)

    def page_table(self, slot: int, group: int) -> int:
        """Where one starts."""
        first = _OWNERS + 2 * self.tokens
        return first + slot * self._words_per_slot + group * self.layout.pages_per_request

    @property
    def _words_per_slot(self) -> int:
        return len(self.layout.windows) * self.layout.pages_per_request

    def encode(self, work: Sequence[Work], turn: int) -> np.ndarray:
        """The words before the page tables, as far as a pass reads them."""
        columns: dict[str, Sequence[int]] = {
            PAST: [each.past for each in work],
            SEQUENCE: [len(each.tokens) for each in work],
            SLOT: [each.tenancy.slot for each in work],
            SAMPLES: [each.samples for each in work],
            RESULT: range(turn, len(work) * PASSES_IN_FLIGHT, PASSES_IN_FLIGHT),
        }
        return self._words(columns, [each.tokens for each in work])

    def rehearsal(self, past: int, sequence: int, *, samples: bool = False) -> np.ndarray:
        """Those of a pass that only spoils the first slot, and the pages in its table."""
        return self._words({PAST: [past], SEQUENCE: [sequence], SLOT: [0], SAMPLES: [samples]}, [[0] * sequence])

    def _words(self, given: Mapping[str, Sequence[int]], tokens: Sequence[Sequence[int]]) -> np.ndarray:
        """Without NumPy, whose calls cost more than the work of a few requests."""
        counts = given[SEQUENCE]
        firsts = list(accumulate(counts[:-1], initial=0))
        first_id = _OWNERS + sum(counts)
        first_table = self.page_table(0, 0)
        words_per_slot = self._words_per_slot
        derived = {
            FIRST_TOKEN: firsts,
            TOKEN_IDS: [first_id + first for first in firsts],
            PAGE_TABLES: [first_table + slot * words_per_slot for slot in given[SLOT]],
        }
        words = array("i", [0]) * _OWNERS
        words[_TOTALS[REQUESTS]] = len(counts)
        words[_TOTALS[TOKENS]] = sum(counts)
        for name, column in (*given.items(), *derived.items()):
            words[_STARTS[name] : _STARTS[name] + len(counts)] = array("i", column)
        for request, count in enumerate(counts):
            words += array("i", [request]) * count
        for own in tokens:
            words.extend(own)
        return np.frombuffer(words, np.int32)
