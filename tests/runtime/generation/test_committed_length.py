"""A decoder whose DynamicSparseAttention keeps its own cache of fixed capacity, and checks `committed_length`."""

import numpy as np
import pytest

import compiler
import runtime
from passes.builder import by_slot
from runtime.generation.engine.limits import CHUNKS
from runtime.graph.interface import Interface
from runtime.ops.dsa import Slot
from tests.support import Graph

VOCABULARY, HEADS, SIZE, CAPACITY = 50, 2, 16, 48
DISTANCES = np.array([0, 1, 3, 8, 20])  # from a query to the keys that it selects
RANDOM = np.random.default_rng(0)
QUERIES, KEYS, VALUES = (RANDOM.standard_normal((VOCABULARY, heads * SIZE), np.float32) for heads in (HEADS, 1, 1))
HEAD = RANDOM.standard_normal((HEADS * SIZE, VOCABULARY), np.float32)
PROMPTS = [RANDOM.integers(0, VOCABULARY, length).tolist() for length in (2, 9, 21, 35)]


def decoder(cursor, *, capacity=CAPACITY, fed_total=False):
    """The cursor is an input "for each" request or "for all", or is counted "from the mask"."""
    g = Graph()
    ids = g.input("ids", np.int64, ["batch", "sequence"])
    tokens = g.Cast(g.Shape(ids, start=1), to=6)
    if cursor == "from the mask":
        committed = g.Sub(g.ReduceSum(g.input("mask", np.int32, ["batch", "total"]), [1], keepdims=0), tokens)
    else:
        committed = g.input("cursor", np.int32, ["batch" if cursor == "for each" else 1])
    totals = g.Expand(g.Add(committed, tokens), g.Shape(ids, end=1))
    starts = g.Unsqueeze(g.Cast(g.Sub(totals, tokens), to=7), [1])
    rows = g.Sub(g.Reshape(g.Add(starts, g.Range(0, g.Squeeze(g.Shape(ids, start=1)), 1)), [-1, 1]), DISTANCES)
    inputs = {
        Slot.QUERY: g.Gather(QUERIES, ids),
        Slot.KEY: g.Gather(KEYS, ids),
        Slot.VALUE: g.Gather(VALUES, ids),
        Slot.PAST_KEY: g.input("past_key", np.float32, ["batch", 1, capacity, SIZE]),
        Slot.PAST_VALUE: g.input("past_value", np.float32, ["batch", 1, capacity, SIZE]),
        Slot.INDICES: g.Cast(g.Max(rows, -1), to=6),
        Slot.COUNTS: g.ReduceSum(g.Cast(g.GreaterOrEqual(rows, 0), to=6), [1], keepdims=0),
        Slot.SEQLENS_K: g.Sub(totals, np.int32(1)),
        Slot.TOTAL: g.input("length", np.int32, []) if fed_total else g.ReduceMax(totals, keepdims=0),
        Slot.COMMITTED: committed,
    }
    mixed, *present = g.DynamicSparseAttention(
        *by_slot(inputs), outputs=3, domain="com.microsoft", num_heads=HEADS, kv_num_heads=1
    )
    return compiler.optimize(g.model(g.MatMul(mixed, HEAD), *present)).model


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        seen = [tokens[-1 - distance] for distance in DISTANCES if distance < len(tokens)]
        weights = np.exp(QUERIES[tokens[-1]].reshape(HEADS, SIZE).astype(np.float64) @ KEYS[seen].T / np.sqrt(SIZE))
        tokens.append(int(((weights / weights.sum(1, keepdims=True) @ VALUES[seen]).ravel() @ HEAD).argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("cursor", ["for each", "for all", "from the mask"])
@pytest.mark.sweep(only="for each")
def test_each_request_of_an_engine_has_its_own_cursor(cursor, backend, monkeypatch):
    """A cursor that disagrees with a request's length would make its attention give zeros."""
    monkeypatch.setitem(CHUNKS, backend, 16)
    with runtime.Engine(decoder(cursor), backend, max_context=CAPACITY, max_requests=4, strict=True) as engine:
        replies = [engine.submit(prompt, max_new_tokens=6) for prompt in PROMPTS]
        assert [list(reply.result().tokens) for reply in replies] == [greedy(prompt, 6) for prompt in PROMPTS]
        turn = PROMPTS[-1] + greedy(PROMPTS[-1], 6)
        second = engine.submit(turn, max_new_tokens=6).result()
        report = engine.report()
    assert list(second.tokens) == greedy(turn, 6)
    assert second.cached_tokens == 40 // report["page_tokens"] * report["page_tokens"]
    assert report["not_chunked"] is None and (backend == "cpu" or report["not_batched"] is None)


def test_a_generator_batches_by_the_cursor():
    generator = runtime.Generator(decoder("for each"), "cpu", max_context=CAPACITY)
    prompts = [*PROMPTS, PROMPTS[2][::-1]]
    assert generator.generate_batch(prompts, 6) == [greedy(prompt, 6) for prompt in prompts]


def test_the_capacity_limits_the_context():
    assert Interface.read(decoder("for each")).max_context == CAPACITY


@pytest.mark.parametrize(("options", "name"), [({"capacity": "room"}, "past_key"), ({"fed_total": True}, "length")])
def test_lengths_that_an_engine_cannot_supply_are_refused(options, name):
    with pytest.raises(ValueError, match=f"input '{name}'"):
        runtime.Engine(decoder("for each", **options), "cpu", max_context=CAPACITY)
