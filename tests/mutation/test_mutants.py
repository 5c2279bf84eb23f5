"""A few mutants of the quickest exports, and that the judge sees what it is there to see."""

import pytest

import compiler
from passes.padding.stage import ContainPadding
from tests.mutation.judge import FAILURES, judge
from tests.mutation.mutants import draw_ids, make_mutant

_COUNTS = {
    "granite": 6,
    "llama-dynamo-sdpa-op18/": 6,
    "llama-dynamo-sdpa-op18-static": 4,
    "qwen3-dynamo": 4,
    "gdn-kimi": 3,
    "gdn-qwen35-scan": 2,
    "dsa-deepseek-v32-mask/selection": 1,
}
_CHANGING = "llama-dynamo-sdpa-op18/mask/change/45"  # hides one key from one query
_KEEPING = "llama-dynamo-sdpa-op18/rotary/keep/34"
_SHOWING_PADDING = ("gemma2-dynamo-eager-op18/mask/change/3000094", "llama-dynamo-sdpa-op18/scores/change/52")


@pytest.mark.parametrize("mutant_id", [each for only, count in _COUNTS.items() for each in draw_ids(count, 0, only)])
def test_a_mutant_keeps_its_results(mutant_id):
    outcome = judge(mutant_id)
    assert outcome.verdict not in FAILURES, str(outcome)


@pytest.mark.parametrize("mutant_id", _SHOWING_PADDING)
def test_a_layer_that_shows_padding_gets_the_rows_of_the_original(mutant_id):
    outcome = judge(mutant_id)
    assert (outcome.verdict, outcome.changed, outcome.refused) == ("missed", True, False), str(outcome)
    assert "rows of padding tokens" in outcome.detail


def test_a_loop_that_subtracts_zero_from_its_collected_results_stays_fused():
    outcome = judge("gdn-olmo-loop/recurrence/keep/2001443")
    assert outcome.verdict == "plain", str(outcome)


def test_a_compiler_that_lets_padding_through_is_wrong(monkeypatch):
    monkeypatch.setattr(ContainPadding, "run", lambda self: ())
    assert judge(_SHOWING_PADDING[1]).verdict == "wrong"


def test_an_id_always_makes_the_same_mutant():
    assert make_mutant(_CHANGING).model == make_mutant(_CHANGING).model


def test_a_compiler_that_overlooks_the_edit_is_wrong(monkeypatch):
    unedited = compiler.optimize(make_mutant(_CHANGING).unedited)
    monkeypatch.setattr(compiler, "optimize", lambda model: unedited)
    outcome = judge(_CHANGING)
    assert (outcome.verdict, outcome.changed) == ("wrong", True)


def test_a_compiler_that_fuses_less_of_the_same_has_lost_a_route(monkeypatch):
    unfused = compiler.optimize(make_mutant(_KEEPING).model, skip=["gqa"])
    monkeypatch.setattr(compiler, "optimize", lambda model: unfused)
    assert judge(_KEEPING).verdict == "lost"


def test_an_error_that_is_no_value_error_is_a_crash(monkeypatch):
    make_mutant(_KEEPING)
    monkeypatch.setattr(compiler, "optimize", lambda model: {}["node"])
    assert judge(_KEEPING).verdict == "crashed"
