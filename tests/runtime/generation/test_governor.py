"""Drafting goes on where it pays and stops where it loses, by a clock that the test controls."""

import numpy as np
import pytest

import compiler
import runtime
from runtime.generation.engine import speculation
from runtime.generation.engine.governor import Governor, Record
from runtime.generation.engine.host_model import HostModel
from tests.runtime.generation import test_independence as small
from tests.runtime.generation.test_engine import random_requests

TOKEN = 7
COUNT = 300


class Run:
    """A reply of one token over and over. A step takes 1, and `row_cost` for each draft."""

    def __init__(self, monkeypatch, row_cost, is_right, *, is_free=True):
        self.time = 0.0
        self.widths = []
        self.drafter_calls = 0
        passes = HostModel.passes

        def timed_passes(model, work):
            self.widths += [each.drafted for each in work]
            self.time += sum(1 + row_cost * each.drafted for each in work)
            return passes(model, work)

        def draft(tokens, count):
            self.drafter_calls += 1
            return [TOKEN + (not is_right(len(tokens) + number)) for number in range(count)]

        monkeypatch.setattr(HostModel, "passes", timed_passes)
        monkeypatch.setattr(speculation, "perf_counter", lambda: self.time)
        generator = runtime.Generator(small.decoder(), "cpu", COUNT + 1, draft=draft)
        generator.driver.speculation.drafter.is_free = is_free
        assert list(generator.generate([1], COUNT, logit_bias={TOKEN: 1e3})) == [TOKEN] * COUNT


@pytest.mark.parametrize("is_free", [True, False])
def test_right_drafts_are_taken_in_full(is_free, monkeypatch):
    assert Run(monkeypatch, 0.03, lambda _: True, is_free=is_free).time < COUNT / 5.5


@pytest.mark.parametrize("is_free", [True, False])
def test_wrong_drafts_stop(is_free, monkeypatch):
    run = Run(monkeypatch, 0.05, lambda _: False, is_free=is_free)
    assert run.time < 1.01 * COUNT and not any(run.widths[20:])
    assert is_free or run.drafter_calls < 25


def test_right_drafts_stop_if_scoring_them_costs_more_than_it_gains(monkeypatch):
    run = Run(monkeypatch, 1.5, lambda _: True)
    assert not any(run.widths[30:]) and run.time < 1.15 * COUNT


def test_drafts_get_shorter_where_the_later_ones_do_not_pay(monkeypatch):
    is_right = np.random.default_rng(0).random(2 * COUNT) < 0.6
    run = Run(monkeypatch, 0.25, is_right.__getitem__)
    assert np.mean(run.widths[40:]) < 2.5 and run.time < 0.9 * COUNT


@pytest.mark.parametrize("is_free", [True, False])
def test_drafting_starts_again_when_the_drafter_turns_right(is_free, monkeypatch):
    run = Run(monkeypatch, 0.03, lambda position: position > 100, is_free=is_free)
    assert run.time < 100 + (50 if is_free else 80)


def test_steps_are_compared_under_their_own_load():
    governor = Governor()
    for _ in range(3):
        for requests, drafts, seconds in (
            (1, 0, 1.0),
            (1, 7, 1.2),
            (30, 0, 2.0),
            (30, 1, 4.0),
            (30, 3, 8),
            (30, 7, 16),
        ):
            governor.timed(requests, drafts, seconds)
    assert (governor.width(1, [(Record(), 7)]), governor.width(30, [(Record(), 7)] * 30)) == (7, 0)


@pytest.mark.parametrize("draft", ["ngram", "itself"])
def test_requests_come_and_go_while_drafting_starts_and_stops(draft, tmp_path, monkeypatch):
    """The clock jumps about, and some requests end in the middle of their drafts or are cancelled."""
    random = np.random.default_rng(0)
    monkeypatch.setattr(speculation, "perf_counter", iter(random.exponential(1, 10_000).cumsum()).__next__)
    path = tmp_path / "model.onnx"
    compiler.optimize(small.decoder()).save(path)
    requests = [each | {"end_tokens": [index]} for index, each in enumerate(random_requests(24, small.VOCABULARY))]
    alone = runtime.Generator(path, "cpu", 80)
    with runtime.Engine(path, "cpu", 80, 192, draft=path if draft == "itself" else draft, max_requests=12) as engine:
        for group in (requests[:1], requests[1:2], requests[2:4], requests[4:]):
            replies = [engine.submit(**request) for request in group]
            cancelled = engine.submit([1, 2] * 4, 60)
            next(iter(cancelled))
            cancelled.cancel()
            assert [reply.result().tokens for reply in replies] == [list(alone.generate(**each)) for each in group]
            cancelled.result()
        assert engine.report()["accepted"] > 0 and engine.report()["cache_tokens_held"] == 0
