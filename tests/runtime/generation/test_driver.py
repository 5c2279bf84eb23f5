"""What a `Generator` asks of the device or of onnxruntime, pass by pass. Its speed depends on that."""

import pytest

import runtime
from runtime.generation.engine.host_model import HostModel
from runtime.generation.engine.limits import CHUNKS
from runtime.generation.engine.table import MAX_REQUESTS
from runtime.plan.codegen.launch import Launch
from tests.null_device import NullRunner
from tests.support import LLAMA


@pytest.fixture
def events(described, monkeypatch):
    """A letter for each thing that the card is asked: to write, to prefill, to decode, or to give a pass's tokens."""
    letters = []
    run = NullRunner.run

    def noted(runner, sizes, readback=None):
        letters.append("p" if sizes else "d")
        fetch = run(runner, sizes, readback)
        return lambda: letters.append("t") or fetch()

    described(90).write = lambda *_: letters.append("w")
    monkeypatch.setattr(NullRunner, "run", noted)
    return letters


def test_a_stream_is_one_step_ahead_and_writes_nothing_as_it_decodes(events, exports):
    stream = runtime.Generator(exports(LLAMA)[1], max_context=600).generate([1, 2, 3], 500, end_tokens=())
    assert not events
    next(stream)
    assert "".join(events).lstrip("w") == "pwdt"
    events.clear()
    assert len(list(stream)) == 499
    assert "".join(events) == "dt" * 498 + "t"


def test_a_batch_decodes_together_once_all_prompts_are_done(events, exports, monkeypatch):
    monkeypatch.setitem(CHUNKS, "cuda", 32)
    generator = runtime.Generator(exports(LLAMA)[1], max_context=64)
    for _ in range(2):  # the second time, nothing of the prompts is left over
        events.clear()
        generator.generate_batch([[1] * length for length in (50, 6, 40)], 10, end_tokens=())
        assert [letter for letter in events if letter in "pd"] == list("ppp" + "d" * 9)
        assert "".join(events).endswith("dt" * 8 + "t")


def test_one_request_has_its_cache_to_itself(described, exports):
    card = described(90)
    list(runtime.Generator(exports(LLAMA)[1]).generate([1, 2, 3], 2))
    launches = [launch for plan in card.plans for launch in plan if isinstance(launch, Launch)]
    attentions = [launch for launch in launches if "split_decode" in launch.label]
    assert len(card.plans) == len(attentions) == 2
    assert all(launch.kernel.options.loads_cache_early for launch in attentions)
    assert not any("own_slot" in launch.source or "own_page_tables" in launch.source for launch in launches)


def test_a_ragged_batch_shares_its_calls_on_the_cpu(exports, monkeypatch):
    sizes = []
    run = HostModel._run
    monkeypatch.setattr(HostModel, "_run", lambda model, work: sizes.append(len(work)) or run(model, work))
    runtime.Generator(exports(LLAMA)[1], "cpu", 16).generate_batch([[1, 2, 3], [4], [5, 6]], 5, end_tokens=())
    assert sizes == [3] * 5


@pytest.mark.parametrize("name", [LLAMA, "gdn-qwen35-scan"])
@pytest.mark.sweep(every=3)
def test_prompts_beyond_the_slots_wait_for_one(name, backend, exports):
    """Rows end at different steps, so a slot passes on while its neighbours are in use."""
    prompts = [[3 + row] * (1 + row % 3) for row in range(7)]
    cpu = runtime.Generator(exports(name)[1], "cpu", 8)
    ends = {list(cpu.generate(prompts[row], 3, end_tokens=()))[row] for row in range(2)}
    alone = [list(cpu.generate(prompt, 3, end_tokens=ends)) for prompt in prompts]
    times = MAX_REQUESTS // len(prompts) + 2
    batch = runtime.Generator(exports(name)[1], backend, 8).generate_batch(prompts * times, 3, end_tokens=ends)
    assert batch == alone * times


def test_nothing_is_asked_for(backend, exports):
    generator = runtime.Generator(exports(LLAMA)[1], backend, 8)
    assert generator.generate_batch([]) == []
    assert generator.generate_batch([[1], [2, 3]], 0) == [[], []]
    assert list(generator.generate([1], 0)) == []
