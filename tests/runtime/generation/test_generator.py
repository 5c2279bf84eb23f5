"""Generation on every backend, against the unfused graph."""

import json
import shutil

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.decode import unfused_logits
from runtime.generation.engine.limits import CHUNKS
from runtime.generation.sampling import Sampling, draw
from runtime.ops.accuracy import relative_error
from tests import support
from tests.support import LLAMA

PROMPTS = [[5, 17, 99, 3, 64, 21, 8, 110, 42], [7], [90, 4, 33, 12]]


def is_greedy(paths, prompt, tokens):
    logits = unfused_logits(*paths, prompt + tokens[:-1])[len(prompt) - 1 :]
    return bool((logits.max(-1) - logits[np.arange(len(tokens)), tokens] < 1e-4).all())


@pytest.mark.parametrize(
    "name",
    [LLAMA, "llama-dynamo-sdpa-op18-static", "qwen2-genai-fp32", "gpt2-optimum-eager", "trap-bloom-dynamo-eager-op18"],
)
@pytest.mark.sweep(every=5)
def test_a_ragged_batch_equals_each_prompt_alone(name, backend, exports):
    generator = runtime.Generator(exports(name)[1], backend, max_context=24)
    alone = [list(generator.generate(prompt, 8)) for prompt in PROMPTS]
    assert all(is_greedy(exports(name), prompt, tokens) for prompt, tokens in zip(PROMPTS, alone, strict=True))
    assert generator.generate_batch(PROMPTS, 8) == alone
    report = generator.report()
    assert (report["replay"], report["fallback"], report["host_nodes"]) == (backend != "cpu", None, [])


def test_a_long_decode_then_a_shorter_prompt(backend, exports, monkeypatch):
    monkeypatch.setitem(CHUNKS, backend, 16)
    paths = exports("mistral-dynamo-sdpa-op18")
    generator = runtime.Generator(paths[1], backend, max_context=150)
    for prompt, count in ((list(range(3, 36)), 117), ([9, 8], 5)):
        tokens = list(generator.generate(prompt, count))
        assert len(tokens) == count
        assert is_greedy(paths, prompt, tokens)
        assert (
            relative_error(generator.driver.last_logits()[0], unfused_logits(*paths, prompt + tokens[:-1])[-1]) < 2e-5
        )


@pytest.mark.parametrize(
    ("name", "products", "tolerance"),
    [
        (LLAMA, 5, 2e-5),
        ("phi3-hf-sdpa", 4, 2e-5),
        ("gemma2-dynamo-eager-op18", 5, 2e-5),
        ("gptneox-torchscript-eager-op17", 4, 2e-5),
        ("cohere-dynamo-sdpa-op18-fp16", 5, 5e-3),  # whose last MLP reads the same norm as the attention beside it
    ],
)
@pytest.mark.sweep(every=5)
def test_what_follows_the_last_attention_runs_on_one_position(name, products, tolerance, gpu, exports):
    generator, prompt = runtime.Generator(exports(name)[1], gpu, max_context=40), list(range(3, 36))
    list(generator.generate(prompt, 1))
    assert relative_error(generator.driver.last_logits()[0], unfused_logits(*exports(name), prompt)[-1]) < tolerance
    assert list(generator.report()["routes"].values()).count("matvec") == products


def test_another_output_does_not_keep_the_head_on_every_position(gpu, tmp_path):
    model, paths = support.export(LLAMA), (tmp_path / "model.onnx", tmp_path / "model.opt.onnx")
    head = next(node for node in model.graph.node if node.output[0] == "logits")
    model.graph.output.add(name=head.input[0])
    paths[0].write_bytes(model.SerializeToString())
    compiler.optimize(paths[0]).save(paths[1])
    generator, prompt = runtime.Generator(paths[1], gpu, max_context=40), list(range(3, 36))
    assert is_greedy(paths, prompt, list(generator.generate(prompt, 1)))
    assert generator.report()["routes"][head.name] == "matvec"


def test_a_large_batch(gpu, exports):
    prompts = [[3 + row] * (1 + row % 4) for row in range(11)]
    batch = runtime.Generator(exports(LLAMA)[1], gpu, max_context=16).generate_batch(prompts, 5)
    assert all(is_greedy(exports(LLAMA), prompt, tokens) for prompt, tokens in zip(prompts, batch, strict=True))


@pytest.mark.parametrize("name", [LLAMA, "llama-dynamo-sdpa-op18-static"])
@pytest.mark.sweep(every=2)
def test_unfused_attention_keeps_its_state_on_the_device(name, gpu, exports, tmp_path):
    original, _ = exports(name)
    compiler.optimize(original, skip=["gqa"]).save(tmp_path / "plain.onnx")
    generator = runtime.Generator(tmp_path / "plain.onnx", gpu, max_context=20)
    assert is_greedy(exports(name), PROMPTS[0], list(generator.generate(PROMPTS[0], 6)))
    assert generator.report()["replay"]


def test_a_node_without_a_kernel_is_reported(webgpu, tmp_path):
    model = support.export(LLAMA)
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Atan"
    paths = tmp_path / "model.onnx", tmp_path / "model.opt.onnx"
    paths[0].write_bytes(model.SerializeToString())
    compiler.optimize(paths[0]).save(paths[1])
    generator = runtime.Generator(paths[1], webgpu, max_context=16)
    assert is_greedy(paths, PROMPTS[2], list(generator.generate(PROMPTS[2], 4)))
    report = generator.report()
    assert "Atan" in report["fallback"]
    assert [node["op"] for node in report["host_nodes"]] == ["Atan"]
    with pytest.raises(ValueError, match="Atan"):
        list(runtime.Generator(paths[1], webgpu, max_context=16, strict=True).generate([1], 1))


def test_a_model_without_a_cache(exports):
    paths = exports("granite-dynamo-sdpa-op18-nocache")
    tokens = list(runtime.Generator(paths[1], "cpu").generate(PROMPTS[2], 4))
    assert len(tokens) == 4
    assert is_greedy(paths, PROMPTS[2], tokens)


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 20, "top_p": 0.8}], ids=str)
@pytest.mark.sweep(every=2)
def test_sampling_on_a_device_draws_what_the_cpu_draws(options, gpu, exports):
    ours, cpu = (runtime.Generator(exports(LLAMA)[1], name, max_context=32) for name in (gpu, "cpu"))
    drawn = ours.generate_batch(PROMPTS, 12, 1.3, seed=7, **options)
    assert drawn == [list(cpu.generate(prompt, 12, 1.3, seed=7, **options)) for prompt in PROMPTS]
    assert drawn != ours.generate_batch(PROMPTS, 12, 1.3, seed=8, **options)


@pytest.mark.parametrize(
    ("sampling", "wanted"),
    [
        (Sampling(1.0), [0.5, 0.25, 0.15, 0.1]),
        (Sampling(0.5), np.array([0.25, 0.0625, 0.0225, 0.01]) / 0.345),
        (Sampling(1.0, top_k=2), [2 / 3, 1 / 3, 0, 0]),
        (Sampling(1.0, top_p=0.8), [5 / 9, 2.5 / 9, 1.5 / 9, 0]),
    ],
)
def test_draws_follow_the_distribution(sampling, wanted):
    logits = np.log([0.5, 0.25, 0.15, 0.1])
    draws = [
        draw(logits, sampling, seed=seed, prompt=[0] * length, generated=[]).token
        for seed in range(100)
        for length in range(50)
    ]
    assert np.abs(np.bincount(draws, minlength=4) / len(draws) - wanted).max() < 0.02


def test_end_tokens_come_from_the_generation_file(backend, exports, tmp_path):
    path = shutil.copy(exports(LLAMA)[1], tmp_path)
    whole = runtime.Generator(path, backend, 24).generate_batch(PROMPTS, 8)
    end = whole[0][2]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    generator = runtime.Generator(path, backend, 24)
    assert generator.generate_batch(PROMPTS, 8) == [row[: row.index(end) + 1] if end in row else row for row in whole]
    assert list(generator.generate(PROMPTS[0], 8, end_tokens=())) == whole[0]


def test_a_stream_that_was_taken_over_does_not_go_on(backend, exports):
    generator = runtime.Generator(exports(LLAMA)[1], backend, 24)
    stream = generator.generate(PROMPTS[0], 8)
    next(stream)
    assert is_greedy(exports(LLAMA), PROMPTS[2], list(generator.generate(PROMPTS[2], 3)))
    with pytest.raises(ValueError, match="taken over"):
        next(stream)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": [1, 128]}, "token id 128 is out of range"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": [1, 2**70]}, f"token id {2**70} is out of range"),
        ({"prompt": [1.0]}, "integer token ids"),
        ({"prompt": []}, "empty"),
        ({"prompt": "text"}, "integer token ids"),
        ({"prompt": [1] * 12, "max_new_tokens": 5}, "max_context = 16"),
        ({"prompt": [1], "max_new_tokens": -1}, "max_new_tokens"),
        ({"prompt": [1], "temperature": -1.0}, "temperature"),
        ({"prompt": [1], "top_p": 0}, "top_p"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(arguments, message, exports):
    with pytest.raises(ValueError, match=message):
        runtime.Generator(exports(LLAMA)[1], "cpu", 16).generate(**arguments)


def test_a_model_that_was_not_optimized_is_refused(exports):
    with pytest.raises(ValueError, match="compiler optimize"):
        runtime.Generator(exports(LLAMA)[0], "cpu")
