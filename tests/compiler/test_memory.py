"""`estimate` and memory budgets, against what the allocator hands out."""

import json
import re
import shutil

import onnx
import pytest

import compiler
import runtime
from compiler.__main__ import main
from compiler.estimate import PARTS, estimate
from runtime.generation.engine.whole_contexts import longest_context
from runtime.graph.loading import load
from runtime.io.sizes import parse_size
from runtime.session.sample_feeds import sample_feeds
from tests.allocator import Allocator
from tests.support import LLAMA

PROMPT = [5, 17, 99, 3, 64]


def estimated(path, backend, context, batch=1, budget=None, device=None):
    return estimate(path, backend=backend, device=device, batch=batch, context=context, budget=budget, routes={})


@pytest.mark.parametrize(
    ("name", "context", "batch"),
    [(LLAMA, 512, 1), (LLAMA, 8192, 3), ("gdn-qwen35-scan", 700, 2), ("dsa-deepseek-v32-mask", 300, 1)],
)
@pytest.mark.sweep(every=4)
def test_the_estimate_is_what_is_allocated(name, context, batch, gpu, exports, monkeypatch):
    total, allocator = estimated(exports(name)[1], gpu, context, batch).counts["total"], Allocator(gpu, monkeypatch)
    generator = runtime.Generator(exports(name)[1], gpu, context)
    generator.generate_batch([PROMPT[row:] if name == LLAMA else PROMPT for row in range(batch)], 3, 0.7, top_k=5)
    assert allocator.peak <= total <= 1.05 * allocator.peak
    assert generator.report()["device_bytes"] <= allocator.live <= generator.report()["memory"]["total"] <= total


@pytest.mark.parametrize("name", ["mistral-dynamo-sdpa-op18", "gdn-qwen35-scan", "dsa-deepseek-v32-mask"])
@pytest.mark.sweep(every=3)
def test_decoding_allocates_and_compiles_nothing(name, gpu, exports, monkeypatch):
    allocator = Allocator(gpu, monkeypatch)
    tokens = runtime.Generator(exports(name)[1], gpu, 64).generate(PROMPT[:2], 40)
    next(tokens)
    counts = allocator.allocations, allocator.compilations
    assert len(list(tokens)) == 39
    assert (allocator.allocations, allocator.compilations) == counts > (0, 0)


def test_a_budget_takes_a_smaller_chunk_then_a_leaner_route(gpu, exports, monkeypatch):
    path, prompt = exports(LLAMA)[1], list(range(3, 103))
    wanted, found = list(runtime.Generator(path, "cpu").generate(prompt, 4)), estimated(path, gpu, 600)
    parts = found.counts
    for budget in (parts["total"] - 1, parts["weights"] + parts["state"] + 100_000):
        with monkeypatch.context() as patch:
            allocator, generator = Allocator(gpu, patch), runtime.Generator(path, gpu, 600, memory_budget=budget)
            assert list(generator.generate(prompt, 4)) == wanted
            assert allocator.peak <= generator.report()["memory"]["total"] <= budget
            assert generator.report()["prefill_chunk"] < found.prefill_chunk


def test_a_budget_that_is_too_small_is_refused_before_allocating(gpu, exports, monkeypatch):
    path, allocator = exports(LLAMA)[1], Allocator(gpu, monkeypatch)
    with pytest.raises(ValueError, match=r"a context of \d+ would fit") as refusal:
        runtime.Generator(path, gpu, 4096, memory_budget="1MiB")
    with pytest.raises(ValueError, match="the weights alone take"):
        runtime.Generator(path, gpu, 4096, memory_budget=1000)
    with pytest.raises(ValueError, match=r"need at least \d+ bytes") as need:
        runtime.InferenceSession(path, gpu, memory_budget=1000).run(None, feeds := sample_feeds(load(path)))
    assert allocator.allocations == 0
    context = int(re.search(r"context of (\d+)", str(refusal.value))[1])
    assert len(list(runtime.Generator(path, gpu, context, memory_budget="1MiB").generate(PROMPT, 2))) == 2
    assert allocator.peak <= 1 << 20
    session = runtime.InferenceSession(path, gpu, memory_budget=(least := int(re.search(r"\d+", str(need.value))[0])))
    session.run(None, feeds)
    assert 0.9 * least < session.report()["device_bytes"] <= least


def test_the_command_line(exports, capsys):
    command = ["estimate", str(exports(LLAMA)[1]), "--backend", "cuda", "--device", "a100", "--budget", "40MiB"]
    assert main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["total"] == sum(found[part] for part in PARTS[:-1]) and min(found[part] for part in PARTS) > 0
    assert found["state"] == 2 * 2 * 2 * 16 * 4 * 4096
    assert main([*command, "--context", str(found["longest_context"])]) == 0
    assert main([*command, "--context", str(found["longest_context"] + 1)]) == 1
    assert "does not fit in 40.0 MiB; the longest context that fits is" in capsys.readouterr().out
    for option, text, message in (
        ("--budget", "lots", "not a size"),
        ("--device", "gpu9", "one of h100"),
        ("--batch", "0", "at least 1"),
    ):
        assert main([*command, option, text]) == 2
        assert message in capsys.readouterr().err


def test_the_weights_need_not_be_there(exports, tmp_path):
    onnx.save(onnx.load(exports("llama-genai-int4")[0]), tmp_path / "in.onnx", save_as_external_data=True)
    compiler.optimize(tmp_path / "in.onnx").save(tmp_path / "whole.onnx")
    (tmp_path / "apart").mkdir()
    paths = tmp_path / "whole.onnx", shutil.copy(tmp_path / "whole.onnx", tmp_path / "apart")
    whole, apart = (estimated(path, "webgpu", 100, device="webgpu-baseline").counts for path in paths)
    assert whole == apart and whole["weights"] > 0


@pytest.mark.parametrize(("name", "backend"), [(LLAMA, "cpu"), ("gdn-trap-value-decay", "cuda")])
def test_what_is_not_known_is_not_zero(name, backend, exports):
    found = estimated(exports(name)[1], backend, 100, budget=1 << 40)
    assert [found.counts[part] is None for part in PARTS] == [False, False, True, True, True]
    assert found.fits is None and found.unknown in "\n".join(found.lines())


@pytest.mark.parametrize("budget", [10, 1005, 5000, 123_456, 10**9, 10**15])
def test_the_search_for_the_longest_context(budget):
    asked = []

    def total(context):
        asked.append(context)
        return 1000 + 256 * (3 * context // 256) + min(context, 2048) * 50

    found = longest_context(total, budget, 1 << 22, {4096: total(4096)})
    assert len(asked) < 30
    assert (
        total(2) > budget if not found else total(found) <= budget and (found == 1 << 22 or total(found + 1) > budget)
    )


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 << 30), ("8G", 8 << 30), (" 8 gb", 8 * 10**9), ("1.5 MiB", 3 << 19), ("77", 77), (77, 77)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_an_engine_fills_its_budget_with_pages_and_gives_up_speed_for_a_small_one(described, exports):
    described(80)
    path = exports(LLAMA)[1]
    reports = []
    for budget in (60 << 20, 50 << 20, 3 << 20):
        with runtime.Engine(path, max_context=2048, memory_budget=budget, max_requests=64) as engine:
            reports.append(engine.report())
        assert budget - (128 << 10) < reports[-1]["memory"]["total"] <= budget
    large, medium, small = reports
    assert large["cache_tokens"] - medium["cache_tokens"] == (10 << 20) // (2 * 2 * 2 * 16 * 4)
    assert small["prefill_chunk"] < medium["prefill_chunk"]
    with pytest.raises(runtime.TooLargeError, match="the weights alone take"):
        runtime.Engine(path, memory_budget=1000)
    with pytest.raises(runtime.TooLargeError, match=r"a cache of 100096 tokens needs at least \d+ bytes"):
        runtime.Engine(path, max_context=4, cache_tokens=100_000, memory_budget="1MiB")


def test_an_engine_takes_its_pool_from_the_free_memory(described, exports):
    described(80).free_bytes = lambda: 50 << 20
    with runtime.Engine(exports(LLAMA)[1], max_context=2048, max_requests=64) as engine:
        assert 44 << 20 < engine.report()["memory"]["total"] <= 45 << 20


def test_an_engines_windowed_layers_hold_only_their_window(exports, capsys):
    """One layer of two has a window of 8, which takes two pages: twice for each request, and 2048 tokens of a chunk."""
    command = ["estimate", str(exports("gemma2-dynamo-eager-op18")[1]), "--backend", "cuda", "--device", "a100"]
    assert main([*command, "--cache-tokens", "65536", "--requests", "4", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["state"] == 2 * 2 * 16 * 4 * (65536 + 4 * 2 * 256 + 2048)
    assert main([*command, "--cache-tokens", "65536", "--requests", "1", "--budget", "1MiB"]) == 1
    assert "a cache of 65536 tokens for 1 requests" in capsys.readouterr().out
    for flags in ("--requests 4", "--cache-tokens 0", "--cache-tokens 9 --batch 2", "--cache-tokens 9 --requests 257"):
        assert main([*command, *flags.split()]) == 2
