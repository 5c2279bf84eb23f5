"""Each family of docs/models.md, from a checkpoint to generated tokens. `--all-families` runs them all."""

from functools import cache

import numpy as np
import onnx
import pytest

import compiler
import runtime

torch = pytest.importorskip("torch", reason="the export extra is not installed")
transformers = pytest.importorskip("transformers", reason="the export extra is not installed")

OPS = ("GroupQueryAttention", "GatedDeltaNet", "MoE", "DynamicSparseAttention")
# How many layers of the tiny model become each of those.
FUSED = {
    "mixtral": (2, 0, 2, 0),
    "qwen3_moe": (2, 0, 2, 0),
    "gpt_oss": (2, 0, 2, 0),
    "glm4_moe": (3, 0, 2, 0),
    "llama4_text": (4, 0, 4, 0),
    "deepseek_v2": (2, 0, 1, 0),
    "deepseek_v3": (2, 0, 1, 0),
    "deepseek_v32": (0, 0, 1, 2),
    "deepseek_v4": (0, 0, 4, 4),
    "glm_moe_dsa": (0, 0, 1, 5),
    "qwen4_text": (0, 0, 0, 2),
    "qwen4_moe_text": (0, 2, 3, 1),
    "qwen4_exp_text": (0, 2, 3, 1),
    "qwen3_next": (1, 2, 3, 0),
    "qwen3_5_moe_text": (1, 2, 3, 0),
    "olmo_hybrid": (1, 2, 0, 0),
    "kimi_linear": (1, 2, 2, 0),
    "lfm2": (1, 0, 0, 0),
    "granitemoehybrid": (1, 2, 3, 0),
    "nemotron_h": (1, 2, 1, 0),
    "falcon_h1": (2, 2, 0, 0),
}
INDEXERS = {
    "deepseek_v32": 2,
    "deepseek_v4": 2,
    "glm_moe_dsa": 2,
    "qwen4_text": 2,
    "qwen4_moe_text": 1,
    "qwen4_exp_text": 1,
}
ALWAYS = ("gpt_oss", "granitemoehybrid")
# A sparse family selects 8 to 12 tokens.
PROMPTS = [np.random.default_rng(length).integers(3, 96, length).tolist() for length in (3, 11, 21)]
NEW_TOKENS = 10


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[] if name in ALWAYS else pytest.mark.all_families) for name in FUSED],
)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """By family: the optimized model, its ops, and the tokens that transformers gives."""
    from models.export import export
    from tests.models.families import tiny

    @cache
    def prepare(family):
        folder, model = tmp_path_factory.mktemp(family), tiny(family)
        model.save_pretrained(folder / "source")
        result = compiler.optimize(export(str(folder / "source"), folder))
        assert not any(node.domain for node in onnx.load(folder / "model.onnx").graph.node)
        result.save(folder / "model.opt.onnx")
        model.generation_config.eos_token_id = None
        greedy = [model.generate(torch.tensor([each]), max_new_tokens=NEW_TOKENS, do_sample=False) for each in PROMPTS]
        return folder / "model.opt.onnx", result.log[-1]["after"], [each[0, -NEW_TOKENS:].tolist() for each in greedy]

    return prepare


@pytest.mark.all_families
@pytest.mark.parametrize(
    ("name", "dtype"), [("glm_moe_dsa", "bfloat16"), ("qwen4_text", "float16"), ("deepseek_v4", "bfloat16")]
)
def test_a_sparse_family_in_16_bits_is_valid_and_fuses(name, dtype, tmp_path):
    from models.export import export
    from tests.models.families import tiny

    tiny(name).save_pretrained(tmp_path / "source")
    path = export(str(tmp_path / "source"), tmp_path, dtype=dtype)
    onnx.checker.check_model(path, full_check=True)
    result = compiler.optimize(path)
    assert tuple(result.log[-1]["after"].get(op, 0) for op in OPS) == FUSED[name]
    assert len(list(runtime.Generator(result.model, "cpu", max_context=32).generate(PROMPTS[-1], 2))) == 2


@pytest.mark.all_families
def test_compressed_attention_fuses_in_a_model_without_an_indexer(tmp_path):
    from models.export import export
    from tests.models.families import tiny

    layers = {"layer_types": ["sliding_attention", "heavily_compressed_attention"], "mlp_layer_types": ["moe"] * 2}
    model = tiny("deepseek_v4", num_hidden_layers=2, **layers)
    model.save_pretrained(tmp_path / "source")
    result = compiler.optimize(export(str(tmp_path / "source"), tmp_path))
    assert result.log[-1]["after"]["DynamicSparseAttention"] == 2
    wanted = model.generate(torch.tensor(PROMPTS[-1:]), max_new_tokens=NEW_TOKENS, do_sample=False)[0, -NEW_TOKENS:]
    assert list(runtime.Generator(result.model, "cpu").generate(PROMPTS[-1], NEW_TOKENS)) == wanted.tolist()


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("webgpu", marks=pytest.mark.all_families), "cuda"], indirect=True
)
def test_a_family_fuses_and_generates_what_transformers_does(family, backend, prepared):
    path, ops, wanted = prepared(family)
    assert tuple(ops.get(op, 0) for op in OPS) == FUSED[family]
    generator = runtime.Generator(path, backend, max_context=32)
    assert [list(generator.generate(prompt, NEW_TOKENS, end_tokens=())) for prompt in PROMPTS] == wanted
    with runtime.Engine(path, backend, max_context=32, max_requests=4) as engine:
        replies = [engine.submit(prompt, max_new_tokens=NEW_TOKENS, end_tokens=()) for prompt in PROMPTS]
        assert [list(reply.result().tokens) for reply in replies] == wanted
        turn = PROMPTS[-1] + wanted[-1][:5]
        second = engine.submit(turn, max_new_tokens=NEW_TOKENS - 5, end_tokens=()).result()
        report = engine.report()
    assert list(second.tokens) == wanted[-1][5:]
    if family != "llama4_text":  # whose prompts are not proved to work in chunks
        assert second.cached_tokens == len(turn) // report["page_tokens"] * report["page_tokens"]
    if backend != "cpu":
        assert not report["not_batched"]
        routes = report["routes"].values()
        assert sum(route.endswith("_indexer") for route in routes) == INDEXERS.get(family, 0)
