"""The scheduler and its pools alone, on seeded random histories. A model of the memory stands in for the device."""

import cProfile
import pstats
import random
from array import array
from collections import Counter, deque
from dataclasses import replace
from itertools import product

import pytest

from runtime.errors import TooLargeError
from runtime.generation.engine.capacity import Capacity, PageGroup
from runtime.generation.engine.request import DRAWN, Request
from runtime.generation.engine.scheduler import Scheduler
from runtime.graph.interface import Independence, Verdict

PAGE = 4
HOLDS = Verdict(True)
PROVED = Independence(HOLDS, HOLDS, HOLDS)


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def alone(prompt, count, end):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and (len(tokens) == len(prompt) or tokens[-1] != end):
        tokens.append(next_token(tokens))
    return tokens


class Memory:
    """Each row of a page, each slot and each snapshot remembers the tokens that it was computed from."""

    def __init__(self, capacity, independence):
        self.capacity = capacity
        self.independence = independence
        self.rows = {}
        self.tables = {}
        self.slots = {}
        self.snapshots = {}
        self.drawn = {}

    def prepare(self, step):
        for run in step.page_runs:
            self.tables.update({(run.slot, run.group, run.first + i): page for i, page in enumerate(run.pages)})
        for start in step.starts:
            self.slots[start.slot] = () if start.snapshot is None else self.snapshots[start.snapshot]
            self.drawn.pop(start.slot, None)

    def row(self, slot, group, position):
        return group, self.tables[slot, group, position // PAGE], position % PAGE

    def run(self, work, truth):
        """`truth` is all tokens that the request gives alone. Past its end, the work is wasted."""
        slot = work.tenancy.slot
        fed = [self.drawn[slot] if token == DRAWN else token for token in work.tokens]
        tokens = (*truth[: work.past], *fed)
        assert tokens[: len(truth)] == tuple(truth[: work.end])
        side = sum(switch < work.end for switch in self.independence.switches)
        if not self.independence.chunks.holds:
            assert (work.past, work.end) == (0, work.request.prompt_length) or len(fed) == 1
        for index, group in enumerate(self.capacity.groups):
            for position in range(work.past, work.end):
                self.rows[self.row(slot, index, position)] = (side, tokens[: position + 1])
            for position in range(max(work.past + 1 - (group.window or work.end), 0), work.end):
                assert self.rows[self.row(slot, index, position)] == (side, tokens[: position + 1])
        if self.capacity.snapshots:
            assert self.slots[slot] == tokens[: work.past]
        self.slots[slot] = tokens
        if work.snapshot is not None:
            self.snapshots[work.snapshot] = tokens
        if work.samples:
            self.drawn[slot] = next_token(tokens)
            return self.drawn[slot]
        return None

    def verify(self, work, truth):
        """Returns the tokens that are drawn, up to the request's end. Refused drafts leave their rows behind."""
        kept = 1
        while kept < len(work.tokens) and work.tokens[kept] == next_token(truth[: work.past] + work.tokens[:kept]):
            kept += 1
        self.run(replace(work, tokens=work.tokens[:kept]), truth)
        for group, position in product(range(len(self.capacity.groups)), range(work.past + kept, work.end)):
            self.rows[self.row(work.tenancy.slot, group, position)] = "refused"
        assert not any(work.past < switch < work.end for switch in self.independence.switches)
        return truth[work.past + 1 :][:kept]


class Driver:
    """Does what the engine's thread does, with `ahead` steps queued beyond the one that it waits for."""

    def __init__(self, capacity, independence=PROVED, ahead=1):
        self.capacity = capacity
        self.scheduler = Scheduler(capacity, independence)
        self.memory = Memory(capacity, independence)
        self.ahead = ahead
        self.truths = {}
        self.in_flight = deque()

    def submit(self, prompt, count, end=None, **settings):
        self.scheduler.check_room(len(prompt), count)
        request = Request(tokens=array("i", prompt), max_new_tokens=count, **settings)
        self.truths[request] = alone(prompt, count, end)
        self.scheduler.add(request)
        return request

    def step(self):
        step = self.scheduler.schedule()
        self.memory.prepare(step)
        assert len({work.request for work in step.work}) == len(step.work)
        assert all(len(work.tokens) <= self.capacity.chunk for work in step.work)
        assert all(work.request.runs_ahead or DRAWN not in work.tokens for work in step.work)
        if step.work:
            self.in_flight.append([(work, self.memory.run(work, self.truths[work.request])) for work in step.work])
        if len(self.in_flight) > (self.ahead if step.work else 0):
            self.collect()
        self.check_holdings()
        return step

    def collect(self):
        for work, drawn in self.in_flight.popleft():
            request = work.request
            if work.drafted:
                self.scheduler.verified(work, drawn)
            else:
                self.scheduler.completed(work, None if request.ended else drawn)
            if not request.ended and len(request.tokens) == len(self.truths[request]):
                self.scheduler.end(request)

    def step_with_drafts(self, rng):
        while self.in_flight:
            self.collect()
        step = self.scheduler.schedule()
        for work in step.work:
            if work.request.prompt_length < work.past + 1 == work.end == len(work.request.tokens):
                right = self.truths[work.request][work.end :][: rng.randint(0, 7)]
                self.scheduler.add_drafts(step, work, right + rng.choices(range(3), k=rng.randint(0, 7 - len(right))))
        self.memory.prepare(step)
        runs = [self.memory.verify if work.drafted else self.memory.run for work in step.work]
        self.in_flight.append([(w, run(w, self.truths[w.request])) for w, run in zip(step.work, runs, strict=True)])
        self.collect()
        self.check_holdings()

    def check_holdings(self):
        ledger = self.scheduler.ledger
        tenancies = [request.tenancy for request in self.scheduler.running]
        assert sorted([*ledger.free_slots, *(each.slot for each in tenancies)]) == list(range(self.capacity.slots))
        for index, pool in enumerate(ledger.pools):
            holders = Counter(page for each in tenancies for page in each.pages[index][each.dropped[index] :])
            assert pool.held == len(holders)
            unfinished = [page for each in tenancies for page in each.pages[index][each.published :]]
            assert (
                all(holders[page] == 1 for page in unfinished if page in holders) or self.capacity.groups[index].window
            )
        assert ledger.snapshots.held == sum(work.snapshot is not None for step in self.in_flight for work, _ in step)

    def drain(self):
        for _ in range(20_000):
            if not (self.scheduler.running or self.scheduler.waiting or self.in_flight):
                return
            self.step()
        raise AssertionError("the requests do not end")


def capacity(*groups, slots=4, snapshots=0, chunk=16):
    return Capacity(page_tokens=PAGE, groups=groups, slots=slots, snapshots=snapshots, chunk=chunk)


@pytest.mark.parametrize("seed", range(12))
def test_random_histories_leak_no_page_and_share_none_wrongly(seed):
    preemptions = cached = 0
    for rng in map(random.Random, range(25 * seed, 25 * seed + 25)):
        windows = rng.choice([[None], [None], [None, 5], [9], [1], [12, 3]])
        independence = rng.choice(
            [PROVED, PROVED, Independence(HOLDS, HOLDS, HOLDS, (12,)), Independence(Verdict(False), HOLDS, HOLDS)]
        )
        room = capacity(
            *(PageGroup(window, rng.randint(3, 24)) for window in windows),
            slots=rng.randint(1, 6),
            snapshots=rng.choice([0, 0, 1, 8]),
            chunk=rng.choice([1, 5, 16, 40]),
        )
        driver = Driver(room, independence, ahead=rng.randint(0, 2))
        histories = [[]]
        cancelled = set()
        for _ in range(120):
            if rng.random() < 0.3:
                start = rng.choice(histories)
                prompt = start[: rng.randint(0, 30)] + rng.choices(range(3), k=rng.randint(1, 8))
                try:
                    request = driver.submit(
                        prompt, rng.randint(1, 14), rng.choice([None, 2]), runs_ahead=rng.random() < 0.8
                    )
                    histories.append(driver.truths[request])
                except TooLargeError:
                    pass
            if rng.random() < 0.05 and (unfinished := [each for each in driver.truths if not each.ended]):
                cancelled.add(victim := rng.choice(unfinished))
                driver.scheduler.end(victim)
            if seed % 2 and independence.chunks.holds and rng.random() < 0.5:
                driver.step_with_drafts(rng)
            else:
                driver.step()
        driver.drain()
        assert all(
            request.tokens.tolist() == truth for request, truth in driver.truths.items() if request not in cancelled
        )
        assert [pool.held for pool in driver.scheduler.ledger.pools] == [0] * len(windows)
        preemptions += driver.scheduler.preemptions
        cached += sum(request.cached_tokens or 0 for request in driver.truths)
    assert preemptions and cached


def test_a_long_prompt_is_cut_to_what_the_replies_leave_of_the_budget():
    driver = Driver(capacity(PageGroup(None, 64)))
    for token in range(3):
        driver.submit([token], 20)
    driver.step()
    driver.submit([1] * 30, 2)
    assert [[len(work.tokens) for work in driver.step().work] for _ in range(4)] == [
        [1, 1, 1, 13],
        [1, 1, 1, 13],
        [1, 1, 1, 4],
        [1, 1, 1, 1],
    ]


def test_a_decode_step_costs_the_host_few_calls_for_each_request():
    """A GPU would wait for the host if this took longer than a pass."""
    scheduler = Scheduler(capacity(PageGroup(None, 256), slots=256), PROVED)
    for _ in range(256):
        scheduler.add(Request(tokens=array("i", [1]), max_new_tokens=3))

    def step():
        for work in scheduler.schedule().work:
            scheduler.completed(work, 0)

    step()
    profile = cProfile.Profile()
    profile.runcall(step)
    assert [len(request.tokens) for request in scheduler.running] == [3] * 256
    assert pstats.Stats(profile).total_calls < 12 * 256


def test_the_newest_request_is_the_one_that_is_preempted():
    driver = Driver(capacity(PageGroup(None, 6)))
    oldest, middle, newest = (driver.submit([token] * 6, 10) for token in range(3))
    while not driver.scheduler.preemptions:
        driver.step()
    assert driver.scheduler.running[0] is oldest
    assert list(driver.scheduler.waiting) in ([newest], [middle, newest])
    driver.drain()
    assert newest.tokens.tolist() == driver.truths[newest]


@pytest.mark.parametrize("snapshots", [0, 4])
@pytest.mark.parametrize("windows", [[None], [None, 6], [6]])
@pytest.mark.parametrize("count", range(1, 10))
def test_a_second_turn_finds_its_history_to_within_a_page(snapshots, windows, count):
    driver = Driver(capacity(*(PageGroup(window, 32) for window in windows), snapshots=snapshots))
    first = driver.submit([0, 1, 2] * 6, count)
    driver.drain()
    second = driver.submit([*first.tokens, 1, 1], 3)
    again = driver.submit([0, 1, 2] * 6, 3)
    driver.drain()
    assert second.cached_tokens >= len(first.tokens) - PAGE
    assert again.cached_tokens == 16


def test_a_hybrid_learns_where_prompts_part():
    driver = Driver(capacity(PageGroup(None, 64), snapshots=8))
    cached = []
    for token in range(3):
        request = driver.submit([1, 0] * 6 + [token, 2] * 6, 2)
        driver.drain()
        cached.append(request.cached_tokens)
    assert cached == [0, 0, 12]


def test_a_windowed_layer_holds_only_its_window():
    driver = Driver(capacity(PageGroup(6, 3)))
    request = driver.submit([0, 1] * 50, 100)
    driver.drain()
    assert request.tokens.tolist() == driver.truths[request]
    assert driver.scheduler.preemptions == 0


def test_a_request_that_can_never_fit_is_refused():
    scheduler = Scheduler(capacity(PageGroup(None, 3)), PROVED)
    scheduler.check_room(10, 3)
    with pytest.raises(TooLargeError, match="need a cache of 16 tokens, and it has 12"):
        scheduler.check_room(10, 4)
    scheduler = Scheduler(capacity(PageGroup(None, 30)), Independence(Verdict(False), HOLDS, HOLDS))
    with pytest.raises(TooLargeError, match="17 tokens in one call"):
        scheduler.check_room(17, 1)
