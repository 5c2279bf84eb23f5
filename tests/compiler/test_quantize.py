"""`quantize`: what it writes, how close that stays, and what it refuses."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import compiler
import runtime
from compiler.quantization import figures, samples
from compiler.quantization.blocks import Format, round_to_nearest
from compiler.quantization.fitting import Fitter
from compiler.quantization.moments import Moments
from runtime.graph.interface import KEY, Interface, step_feeds
from runtime.graph.levels import unpack_fields
from runtime.ops.accuracy import relative_error
from tests import support
from tests.cases.expert_cases import ExpertsCase

F32 = np.float32
# The relative error of one matmul with Gaussian weights, with a quarter to spare.
ROUNDING = {"int4": 0.11, "int8": 0.007}
TEXT = " ".join(f"w{number * number % 127}" for number in range(700))


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(samples, "_SAMPLED", 9)
    monkeypatch.setattr(samples, "_SAMPLED_LENGTH", 24)


def _ops(model):
    return Counter(node.op_type for node in model.graph.all_nodes())


def _on_onnxruntime(result, feeds):
    return support.on_onnxruntime(ir.to_proto(result.model), feeds)


def _normal(*shape, dtype=F32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def _decisions(result):
    return {entry["anchor"]: entry["decision"] for entry in result.log if "decision" in entry}


def _dequantized(packed, bits):
    zero_points = 1 << bits - 1
    if packed.zero_points is not None:
        zero_points = unpack_fields(packed.zero_points, bits)[:, : packed.scales.shape[1], None]
    steps = unpack_fields(packed.levels, bits).astype(np.float64) - zero_points
    return (steps * packed.scales[..., None].astype(np.float64)).reshape(len(steps), -1)


def _fitted(weight, moments, form, dtype=F32):
    with ThreadPoolExecutor(2) as pool:
        pieces = list(Fitter(moments, form, pool).fit(weight, np.dtype(dtype)))
    return np.concatenate([_dequantized(piece, form.bits) for piece in pieces])[:, : weight.shape[1]]


@pytest.mark.parametrize("calibration", ["none", "auto"])
@pytest.mark.parametrize(
    ("weights", "block", "dtype"), [("int4", 32, F32), ("int8", 16, np.float16), ("int4", 128, np.float16)]
)
def test_matmuls_in_every_spelling(weights, block, dtype, calibration):
    g = support.Graph()
    x = _normal(5, 75, dtype=dtype)
    source = g.like("x", x)
    by_row = _normal(70, 75, dtype=dtype)
    bias = _normal(70, dtype=dtype)
    model = g.model(
        g.MatMul(source, by_row.T),
        g.MatMul(source, g.Transpose(by_row)),
        g.MatMul(source, g.Cast(by_row.T.astype(np.float16), to=ir.DataType.from_numpy(x.dtype))),
        g.Gemm(source, by_row, bias, transB=1, alpha=0.5, beta=3.0),
        g.Gemm(g.Transpose(source), by_row.T, transA=1),
    )
    before = model.SerializeToString()
    result = compiler.quantize(model, weights=weights, block=block, calibration=calibration)
    assert model.SerializeToString() == before
    assert _ops(result.model)["MatMulNBits"] == 5
    assert set(_decisions(result).values()) == {"rounded" if calibration == "none" else "searched"}
    limit = ROUNDING[weights] * (1.2 if block == 128 else 1)
    for actual, wanted in zip(_on_onnxruntime(result, {"x": x}), support.on_onnxruntime(model, {"x": x}), strict=True):
        assert relative_error(actual, wanted) < limit


def _tied(width, dtype=F32, *, stored_twice=False):
    g = support.Graph()
    table = _normal(300, width, dtype=dtype)
    name = g._name(table)
    rows = g.Gather(name, g.input("input_ids", np.int64, ["batch", "tokens"]))
    logits = g.MatMul(g.Tanh(rows), table.T if stored_twice else g.Transpose(name))
    return g.model(logits, rows), table


@pytest.mark.parametrize(("width", "stored_twice", "calibration"), [(64, False, "none"), (72, True, "auto")])
def test_a_tied_table_is_stored_once(width, stored_twice, calibration, backend):
    model, table = _tied(width, stored_twice=stored_twice)
    result = compiler.quantize(model, calibration=calibration, backend="cpu")
    assert sum(value.const_value.nbytes >= table.size // 2 for value in result.model.graph.initializers.values()) == 1
    feeds = {"input_ids": np.array([[0, 299, 7]])}
    logits, rows = _on_onnxruntime(result, feeds)
    assert relative_error(rows, table[feeds["input_ids"]]) < 1.3 * ROUNDING["int4"]
    ours = runtime.InferenceSession(result.model, backend, strict=True).run(None, feeds)
    assert relative_error(ours[0], logits) < 1e-5 and relative_error(ours[1], rows) < 1e-6


@pytest.mark.parametrize("calibration", ["none", "auto"])
def test_bfloat16(calibration):
    model, table = _tied(64, support.BFLOAT16)
    result = compiler.quantize(model, calibration=calibration, backend="cpu")
    rows = runtime.InferenceSession(result.model, "cpu").run(None, {"input_ids": np.array([[3, 4]])})[1]
    assert relative_error(rows, table[None, 3:5]) < 1.3 * ROUNDING["int4"]


@pytest.mark.parametrize(("bits", "depth"), [(4, 300), (8, 64)])
def test_fitting_beats_rounding_on_inputs_that_it_has_not_seen(bits, depth):
    random = np.random.default_rng(0)
    mixing = random.standard_normal((depth // 8, depth)) * random.lognormal(0, 0.5, depth)
    seen, unseen = (random.standard_normal((n, depth // 8)) @ mixing + _normal(n, depth) for n in (3000, 500))
    weight = _normal(50, depth)
    form = Format(bits, 32)
    moments = Moments(depth)
    moments.add(seen)
    rounded = _dequantized(round_to_nearest(weight, form, np.dtype(F32)), bits)[:, :depth]
    candidates = (rounded, _fitted(weight, Moments(depth), form), _fitted(weight, moments, form))
    plain, searched, calibrated = (relative_error(unseen @ each.T, unseen @ weight.T) for each in candidates)
    assert searched < 0.95 * plain and calibrated < 0.6 * searched


@pytest.mark.parametrize("dtype", [F32, np.float16])
def test_blocks_of_zeros_and_of_extreme_weights(dtype):
    limits = np.finfo(dtype)
    sizes = np.array([0, limits.smallest_subnormal, 1e-3, 1, min(float(limits.max) / 8, 1e30)])[:, None]
    weight = np.concatenate([_normal(5, 64) * sizes, np.ones((1, 64)), -np.ones((1, 64))]).astype(dtype)
    moments = Moments(64)
    moments.add(np.concatenate([_normal(99, 32), np.zeros((99, 32))], axis=1))
    with np.errstate(all="raise", under="ignore"):
        fitted = _fitted(weight, moments, Format(4, 32), dtype)
    assert not fitted[0].any() and np.abs(fitted[1]).max() < 1e-6
    for row, wanted in zip(fitted[2:], weight[2:], strict=True):
        assert relative_error(row, wanted) < 0.2


@pytest.mark.parametrize("calibration", ["none", "auto"])
@pytest.mark.parametrize(
    ("changes", "block"),
    [
        ({"hidden": 64, "width": 96}, 32),
        ({"hidden": 48, "width": 32, "normalizes": False, "biases": True}, 16),
        ({"hidden": 40, "width": 22}, 0),
        ({"hidden": 32, "width": 32, "activation": "relu", "gating": None}, 32),
    ],
)
def test_experts(changes, block, calibration):
    model, feeds, wanted = ExpertsCase(F32, 7, **changes).build()
    result = compiler.quantize(model, calibration=calibration)
    (node,) = (node for node in result.model.graph if node.op_type == "QMoE")
    assert node.attributes.get_int("block_size", 0) == block
    (actual,) = _on_onnxruntime(result, feeds)
    assert relative_error(actual, wanted) < 2 * ROUNDING["int4"]


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("gpt2-optimum-eager", ("GroupQueryAttention", "LayerNormalization")),
        ("experts/qwen3-moe-hf-grouped", ("GroupQueryAttention", "SimplifiedLayerNormalization", "QMoE")),
        ("gdn-qwen3next-opset27", ("GatedDeltaNet", "CausalConvWithState", "GatedRMSNorm", "RMSNormalization")),
    ],
)
@pytest.mark.filterwarnings("error:the route and recipe metadata")
def test_either_order_gives_the_same_model(name, fused):
    original = support.export(name)
    optimized = compiler.optimize(original).model
    quantized = compiler.quantize(original, weights="int8", calibration="none").model
    assert KEY not in quantized.metadata_props
    first = compiler.optimize(quantized).model
    second = compiler.quantize(optimized, weights="int8", calibration="none").model
    assert all(_ops(first)[op] == _ops(second)[op] > 0 for op in (*fused, "MatMulNBits", "GatherBlockQuantized"))
    interface = Interface.read(first)
    assert (interface.inputs, interface.independence) == (
        Interface.read(second).inputs,
        Interface.read(second).independence,
    )
    tokens = np.array([[3, 1, 4, 1, 5]])
    feeds = step_feeds(first, interface, tokens, np.ones(tokens.shape, bool), {})
    wanted, *others = (runtime.InferenceSession(each, "cpu").run(None, feeds)[0] for each in (optimized, first, second))
    assert all(relative_error(actual, wanted) < 0.05 for actual in others)


def test_experts_are_calibrated_and_their_router_stays():
    result = compiler.quantize(support.export("experts/qwen3-moe-hf-grouped"), backend="cpu")
    assert [entry["decision"] for entry in result.log if entry["op"] == "QMoE"] == ["calibrated"]
    assert sum("router" in entry["reason"] for entry in result.log if entry.get("decision") == "kept") == 1
    assert 0 < result.log[-1]["kl_divergence"] < 0.2


def test_what_is_sensitive_stays():
    g = support.Graph()
    x = g.input("x", F32, ["batch", "tokens", 256])
    wide = _normal(256, 160)
    latents = g.Concat(g.input("past", F32, ["batch", "past", 256]), x, axis=1)
    model = g.model(
        g.MatMul(x, wide),
        g.TopK(g.Sigmoid(g.MatMul(x, wide * 2)), np.array([2]), outputs=2)[1],
        g.Softplus(g.MatMul(x, wide * 3)),
        g.MatMul(x, _normal(256, 4)),
        g.MatMul(latents, wide * 4),
        g.Einsum(x, wide * 5, equation="btk,kn->btn"),
        latents,
    )
    result = compiler.quantize(model, calibration=None)
    reasons = [entry["reason"] for entry in result.log if entry.get("decision") == "kept"]
    words = ("a router", "a gate, whose", "only 4 outputs", "latent cache", "not the plain weight")
    assert all(word in reason for word, reason in zip(words, reasons, strict=True))
    assert _ops(result.model)["MatMulNBits"] == 1


def test_weights_in_branches_and_weights_that_are_inputs():
    text = """<ir_version: 10, opset_import: ["" : 18]>
    model (float[2, 64] x, bool flag, float[64, 64] w, float[2, 64] unread) => (float[2, 64] y) {
        y = If (flag) <then_branch = one () => (float[2, 64] a) { a = MatMul (x, w) },
                       else_branch = other () => (float[2, 64] b) { t = Transpose (w)  b = MatMul (x, t) }>
    }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(_normal(64, 64), "w"))
    model.graph.initializer.append(numpy_helper.from_array(_normal(2, 64), "unread"))
    result = compiler.quantize(model, weights="int8")
    assert [value.name for value in result.model.graph.inputs] == ["x", "flag", "unread"]
    assert _ops(result.model) == {"If": 1, "MatMulNBits": 2}
    onnx.checker.check_model(ir.to_proto(result.model))
    for flag in (True, False):
        feeds = {"x": _normal(2, 64), "flag": np.array(flag)}
        assert relative_error(*_on_onnxruntime(result, feeds), *support.on_onnxruntime(model, feeds)) < ROUNDING["int8"]


def test_the_figures():
    original = np.log([[0.5, 0.5, 1e-99], [0.9, 0.05, 0.05]])
    quantized = np.log([[0.25, 0.75, 1e-99], [0.9, 0.05, 0.05]]) + 7
    found = figures.of_logits([(original, quantized)])
    assert found == pytest.approx({"kl_divergence": np.log(4 / 3) / 4, "top1_agreement": 0.5, "tokens": 2}, rel=1e-5)


def test_the_command_calibrates_measures_and_leaves_its_input(cli, model):
    files = {path: path.read_bytes() for path in model.parent.iterdir()}
    status, output, _ = cli("compiler quantize . --backend cpu")
    assert status == 0
    assert "15 MatMulNBits: 4 bits in blocks of 32, fitted to its inputs" in output
    assert "text that the model sampled" in output and "KL divergence" in output and "top-1 agreement" in output
    assert all(path.read_bytes() == contents for path, contents in files.items())
    log = [json.loads(line) for line in Path("model.int4.rewrites.jsonl").read_text().splitlines()]
    assert log[-1]["bytes_after"] < log[-1]["bytes_before"] / 4
    assert len(list(runtime.Generator("model.int4.onnx", "cpu").generate([1, 2], 3))) == 3
    assert "fused 2 of 2 GroupQueryAttention" in cli("compiler inspect model.int4.onnx")[1]
    onnx.checker.check_model("model.int4.onnx")
    status, _, errors = cli("compiler quantize model.int4.onnx -o again.onnx")
    assert status == 2 and "already quantized" in errors


def test_a_text_file_in_any_encoding_gives_the_same_model(cli, model):
    support.save_tokenizer()
    written = set()
    for encoding, newline in (("utf-8", "\n"), ("utf-16", "\r\n")):
        Path("text").write_text(TEXT.replace("w1 ", "w1\n"), encoding, newline=newline)
        status, output, _ = cli("compiler quantize model.opt.onnx --weights int8 --calibration text --backend cpu")
        assert status == 0 and "tokens: text" in output
        written.add(Path("model.int8.onnx").read_bytes())
    assert len(written) == 1


@pytest.mark.sweep()
def test_calibration_on_a_device_does_what_it_does_on_the_cpu(gpu, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    support.save_tokenizer()
    Path("text").write_text(TEXT)
    device, cpu = (compiler.quantize(model.parent, calibration="text", backend=each).log for each in (gpu, "cpu"))
    assert device[:-1] == cpu[:-1]
    assert device[-1]["kl_divergence"] == pytest.approx(cpu[-1]["kl_divergence"], rel=0.25)
    assert compiler.quantize(model.parent, backend=gpu).log[-1]["kl_divergence"] < 3 * cpu[-1]["kl_divergence"]


def test_an_encoder_is_judged_by_its_vectors():
    g = support.Graph()
    rows = g.Gather(_normal(99, 64), g.input("input_ids", np.int64, ["batch", "tokens"]))
    result = compiler.quantize(g.model(g.MatMul(rows, _normal(64, 48))), backend="cpu")
    assert any("random tokens" in entry["reason"] for entry in result.log)
    assert 0.98 < result.log[-1]["cosine_similarity"] < 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--block 48", "no block of 48"),
        ("--block 8", "no block of 8"),
        ("--block 512", "no block of 512"),
        ("--weights int3", "int4 or int8"),
        ("-o model.onnx", "is an input"),
        ("--calibration long -o long", "is an input"),
        ("--calibration absent", "absent does not exist"),
        ("--calibration short", "has 2 characters"),
        ("--calibration model.opt.onnx", "not text"),
        ("--calibration long", "tokenizer.json is missing"),
        ("--backend tpu", "tpu"),
    ],
)
def test_bad_flags_are_refused(flags, cause, cli, model):
    Path("short").write_text("w1\n")
    Path("long").write_text(TEXT)
    before = {path: path.read_bytes() for path in model.parent.iterdir()}
    status, _, errors = cli(f"compiler quantize model.onnx {flags}")
    assert status == 2 and cause in errors and errors.count("\n") == 1
    assert {path: path.read_bytes() for path in model.parent.iterdir()} == before


@pytest.mark.parametrize("dtype", [F32, np.float16, support.BFLOAT16])
@pytest.mark.parametrize(("number", "word"), [(np.nan, "NaN"), (-np.inf, "inf")])
def test_a_weight_that_is_not_finite_is_refused(number, word, dtype):
    g = support.Graph()
    weight = _normal(64, 64, dtype=dtype)
    weight[63, 5] = number
    model = g.model(g.MatMul(g.input("x", dtype, [2, 64]), g.Transpose(weight)))
    with pytest.raises(runtime.ModelError, match=f"the weight 'w0' is not finite: it holds {word}"):
        compiler.quantize(model, calibration="none")


def test_an_infinite_mask_is_no_fault_but_a_model_without_weights_is():
    g = support.Graph()
    masked = g.Add(g.input("x", F32, [2, 64]), np.array([0, -np.inf] * 32, F32))
    with pytest.raises(runtime.ModelError, match="no weight that can be quantized"):
        compiler.quantize(g.model(masked))
    assert compiler.quantize(g.model(g.MatMul(g.Softmax(masked), _normal(64, 64)))).log
