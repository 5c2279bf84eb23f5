"""The CUDA path without a GPU: plan every case for a described card, and compile what comes out."""

from importlib.resources import files

import numpy as np
import onnx_ir as ir
import pytest

import runtime
from tests.cases import op_cases
from tests.cases.expert_cases import ExpertsCase, group_router
from tests.cases.indexer_cases import INDEXERS
from tests.cases.kernel_cases import ATTENTION, F16, F32, MATMULS, NORMS, MatmulCase, QuantizedCase
from tests.cases.latent_cases import BY_HEAD, LATENT, SPARSE_LATENT, SideBySideCase
from tests.cases.level_cases import EXACT, ROUNDED
from tests.cases.recurrence_cases import RECURRENCES
from tests.cases.schema_cases import WITH_ONNXRUNTIME, WITH_REFERENCE
from tests.cases.sparse_cases import SELECTIONS
from tests.runtime.generation.test_drafting_kernels import DECODERS
from tests.sampler_rig import SamplerRig
from tests.support import LLAMA


def run_kernel_cases(cases):
    for case in cases:
        model, feeds, _ = case.build()
        runtime.InferenceSession(model, strict=True).run(None, feeds)


def test_every_template_compiles(described, nvrtc, exports):
    card = described(90)
    run_kernel_cases([*ATTENTION, *MATMULS, *RECURRENCES, *SELECTIONS, *WITH_ONNXRUNTIME[5::2], *WITH_REFERENCE])
    run_kernel_cases([LATENT[0], LATENT[6], LATENT[9], SPARSE_LATENT[2], BY_HEAD[1], BY_HEAD[4], SideBySideCase()])
    run_kernel_cases([ExpertsCase(dtype, tokens) for dtype in (F16, F32) for tokens in (1, 40)])
    run_kernel_cases([*EXACT[:3], ROUNDED[0]])
    run_kernel_cases([QuantizedCase(F16, 129, 264, 72, 4, 32, True)])
    run_kernel_cases([ExpertsCase(F16, 9, bits=4, block=32, hidden=64)])
    runtime.InferenceSession(group_router(np.zeros(24, F32)), strict=True).run(None, {"z": np.zeros((1, 2, 24), F32)})
    for case in INDEXERS[1:4]:
        runtime.InferenceSession(case.model().SerializeToString(), strict=True).run(None, case.feeds())
    runtime.Generator(exports("dsa-deepseek-v32-mask")[1], max_context=64).generate_batch([[1]], 1)
    for name in op_cases.CASES:
        runtime.InferenceSession(op_cases.build(name), strict=True).run(None, op_cases.FEEDS)
    runtime.Generator(exports(LLAMA)[1]).generate_batch([[1, 2, 3], [4]], 2, 1.0, top_k=3)
    runtime.Generator(DECODERS["delta-128"]().model(), max_context=64, draft="ngram").generate_batch([[1]], 1)
    SamplerRig(card, 128256, ir.DataType.BFLOAT16)
    older = described(75)  # which selects with the portable kernel
    runtime.InferenceSession(INDEXERS[0].model().SerializeToString(), strict=True).run(None, INDEXERS[0].feeds())
    compiled = "\n".join(card.compile() + older.compile())
    for template in (
        *files("runtime").joinpath("kernels/cuda").iterdir(),
        *files("runtime").joinpath("kernels/portable").iterdir(),
    ):
        heading = template.read_text().partition("\n")[0].partition("{{")[0]
        assert (heading and heading in compiled) or heading.startswith("{#"), template.name


@pytest.mark.parametrize(("architecture", "prefill"), [(75, "generic"), (80, "flash_prefill")])
def test_older_cards(architecture, prefill, described):
    card = described(architecture)
    run_kernel_cases([ATTENTION[8]])
    assert card.plans[0][-1].label == f"GroupQueryAttention ({prefill})"


def test_a_wide_product_on_hopper_takes_over_its_activation(described):
    card = described(90)
    run_kernel_cases([MatmulCase(F16, 300, 584, 2104, layer=True)])
    assert [launch.label for launch in card.plans[0]][1:3] == ["MatMul (hopper_tiled)", "MatMul (cublas)"]


def test_a_norm_takes_over_the_sum_whose_rows_it_reads(described, nvrtc):
    card = described(90)
    run_kernel_cases(NORMS)
    assert [len(plan) for plan in card.plans] == [1, 1, 2, 1, 2, 1]
    assert card.compile()


@pytest.mark.parametrize("name", [LLAMA, "llama-optimum-sdpa", "phi3-hf-sdpa", "qwen2-genai-fp32"])
def test_a_decode_step_is_five_launches_a_layer(name, described, exports):
    card = described(90)
    list(runtime.Generator(exports(name)[1]).generate([1, 2, 3], 2))
    labels = [launch.label for launch in card.plans[-1]]
    assert labels.count("GroupQueryAttention (split_decode)") == 2
    assert len(labels) <= 2 * 5 + 8, labels  # the embedding, the head, two for the rotary tables, four to sample


@pytest.mark.parametrize(
    ("name", "routes"),
    [
        ("cohere-dynamo-sdpa-op18-fp16", {"flash_prefill", "split_decode", "matvec", "hopper_matvec", "cublas"}),
        ("gdn-qwen35-scan", {"split_decode", "recurrent"}),
    ],
)
def test_an_engines_plans_compile(name, routes, described, nvrtc, exports):
    card = described(90)
    runtime.Engine(exports(name)[1], max_context=300, max_requests=32 if "cublas" in routes else 2).close()
    assert routes <= {launch.label.partition("(")[2][:-1] for plan in card.plans for launch in plan}
    assert card.compile()


def test_an_engines_decode_pass_is_five_launches_a_layer(described, exports):
    card = described(90)
    runtime.Engine(exports(LLAMA)[1], max_requests=4).close()
    for plan in card.plans[2:]:  # after the two for prompts
        assert len(plan) <= 2 * 5 + 8  # the embedding, the head, two for the rotary tables and four for sampling
