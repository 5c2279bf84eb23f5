"""The CUDA kernels for repacked weights of 4 and 8 bits."""

import numpy as np
import pytest

import compiler
import runtime
from runtime.backends.described import DEVICES
from runtime.ops.accuracy import relative_error
from runtime.plan.ir.repacking import STEP, RepackedForm
from tests.cases.kernel_cases import F16, QuantizedCase
from tests.conftest import need
from tests.null_device import null_device
from tests.support import BFLOAT16, TOLERANCES, Graph, run_twice

CASES = [
    QuantizedCase(F16, 1, 4104, 4099, 4, 32, False),
    QuantizedCase(BFLOAT16, 1, 14_344, 67, 8, 256, True),
    QuantizedCase(F16, 1, 1032, 2104, 4, 16, True, layer=True),
    QuantizedCase(BFLOAT16, 1, 264, 33_001, 4, 128, False),
    QuantizedCase(F16, 1, 1800, 26_003, 4, 16, True),
    QuantizedCase(BFLOAT16, 3, 2312, 264, 4, 128, True, layer=True),
    QuantizedCase(F16, 2, 264, 100, 8, 32, False, layer=True),
    QuantizedCase(F16, 7, 8, 1, 4, 16, False),
    QuantizedCase(F16, 8, 4360, 1032, 8, 64, True, layer=True),
    QuantizedCase(BFLOAT16, 13, 1096, 131, 4, 64, False),
    QuantizedCase(F16, 16, 4104, 3000, 4, 128, False),
    QuantizedCase(BFLOAT16, 17, 584, 9000, 4, 32, True, layer=True),
    QuantizedCase(F16, 50, 2056, 1032, 8, 16, True, layer=True),
    QuantizedCase(F16, 64, 8, 8, 4, 256, True),
    QuantizedCase(F16, 77, 1160, 17_001, 4, 256, True),
    QuantizedCase(BFLOAT16, 128, 3080, 520, 8, 128, False, layer=True),
    QuantizedCase(F16, 129, 2312, 136, 4, 32, True),
    QuantizedCase(BFLOAT16, 300, 584, 2104, 4, 64, False, layer=True),
    QuantizedCase(F16, 2350, 648, 4104, 4, 32, False, layer=True),
    QuantizedCase(BFLOAT16, 1000, 776, 4104, 8, 16, True),
    QuantizedCase(F16, 200, 264, 67, 4, 16, True),
    QuantizedCase(F16, 5, 4360, 264, 4, 32, True, route="hopper_quantized_tiled"),
    QuantizedCase(F16, 1, 520, 264, 4, 32, False, layer=True, route="hopper_quantized_matvec"),
    QuantizedCase(F16, 3, 520, 72, 4, 64, True, layer=True, route="tensor_matvec"),
    QuantizedCase(F16, 1, 520, 72, 8, 32, True, layer=True, route="matvec"),
    QuantizedCase(BFLOAT16, 40, 520, 72, 4, 256, True, route="split_k"),
]


@pytest.fixture(params=["cuda"])
def card(request):
    return need(request.param)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_float64(case, card):
    model, feeds, (wanted,) = case.build()
    (actual,) = run_twice(runtime.InferenceSession(model, card, strict=True), feeds)
    assert relative_error(actual, wanted) < TOLERANCES[case.dtype]


@pytest.mark.parametrize("rows", [16, 32, 64, 128])
@pytest.mark.parametrize(("bits", "block"), [(4, 128), (8, 16)])
def test_an_inbox_leaves_room_for_the_rings(rows, bits, block):
    model, feeds, _ = QuantizedCase(F16, rows, 8192, 16, bits, block, True).build()
    with null_device(DEVICES["h100"]) as device:
        runtime.InferenceSession(model, strict=True).run(None, feeds)
    options = device.plans[0][-1].kernel.options
    assert options.tiling.splits > 1
    assert min(options.rings.slab_stages, options.rings.x_stages) >= 3


def gathered_and_multiplied(case):
    """Rows of a table, times that table."""
    random, g = np.random.default_rng(0), Graph()
    (levels, scales, zero_points), exact = case.weight(random, case.k, case.n)
    ids = random.integers(0, case.n, case.m)
    attributes = {"domain": "com.microsoft", "bits": case.bits, "block_size": case.block}
    rows = g.GatherBlockQuantized(levels.reshape(case.n, -1), g.like("ids", ids), scales, zero_points, **attributes)
    products = g.MatMulNBits(rows, levels, scales, zero_points, N=case.n, K=case.k, **attributes)
    return g.model(rows, products), {"ids": ids}, [exact.T[ids], exact.T[ids] @ exact]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_gather_reads_the_repacked_table(bits, card):
    model, feeds, wanted = gathered_and_multiplied(QuantizedCase(F16, 5, 576, 1001, bits, 32, True))
    results = runtime.InferenceSession(model, card, strict=True).run(None, feeds)
    for actual, exact in zip(results, wanted, strict=True):
        assert relative_error(actual, exact) < TOLERANCES[F16]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_threads_16_bytes_hold_its_own_operands(bits):
    """Of each 8 elements along k, tensor cores give thread t of four the elements 2t and 2t + 1."""
    levels = RepackedForm(n=8, k=STEP, bits=bits, block_size=32, has_zero_points=False).levels
    fields = [levels.field(depth) for depth in range(STEP)]
    assert sorted(fields) == list(range(STEP))
    assert [field * bits // 128 % 4 for field in fields] == [depth % 8 // 2 for depth in range(STEP)]


@pytest.mark.parametrize(
    ("name", "case", "route"),
    [
        ("h100", QuantizedCase(BFLOAT16, 1, 264, 72, 8, 16, True, layer=True), "quantized_matvec"),
        ("h100", QuantizedCase(F16, 100, 1032, 72, 4, 256, True), "hopper_quantized_matvec"),
        ("h100", QuantizedCase(F16, 100, 264, 71, 8, 32, False), "quantized_matvec"),
        ("h100", QuantizedCase(F16, 129, 264, 71, 4, 32, False), "cublas"),
        ("h100", QuantizedCase(F16, 1, 100, 72, 4, 32, False), "matvec"),
        ("h100", QuantizedCase(F16, 1, 256, 72, 2, 32, False), "matvec"),
        ("a100", QuantizedCase(BFLOAT16, 128, 264, 72, 4, 64, True), "quantized_matvec"),
        ("a100", QuantizedCase(F16, 129, 264, 72, 4, 32, False), "cublas"),
        ("t4", QuantizedCase(F16, 1, 256, 72, 4, 32, False), "matvec"),
    ],
    ids=str,
)
def test_routes_compile(name, case, route, nvrtc):
    model, feeds, _ = case.build()
    with null_device(DEVICES[name]) as device:
        session = runtime.InferenceSession(model, "cuda", strict=True)
        session.run(None, feeds)
    assert set(session.report()["routes"].values()) == {route}
    assert device.compile()


@pytest.mark.parametrize("name", ["h100", "a100", "rtx3090"])
@pytest.mark.parametrize(("bits", "block"), [(4, 128), (8, 16)])
def test_blocks_fit_the_shared_memory(name, bits, block):
    target = DEVICES[name]
    for rows in (1, 4, 8, 16, 32, 64, 128, 256):
        model, feeds, _ = QuantizedCase(F16, rows, 4096, 72, bits, block, True, layer=True).build()
        with null_device(target) as device:
            runtime.InferenceSession(model, "cuda", strict=True).run(None, feeds)
        assert max(getattr(launch, "shared_bytes", 0) for launch in device.plans[0]) <= target.shared_bytes


def llama(layers):
    """In float16, with a tied table."""
    random, g = np.random.default_rng(0), Graph()

    def weight(*shape):
        return random.standard_normal(shape).astype(F16)

    def norm(x):
        return g.SimplifiedLayerNormalization(x, weight(256), epsilon=1e-5)

    g.input("ids", np.int64, ["batch", "sequence"])
    g.input("mask", np.int64, ["batch", "total"])
    total = g.Cast(g.Squeeze(g.Shape("mask", start=1)), to=6)
    last = g.Expand(g.Sub(total, np.int32(1)), g.Shape("ids", end=1))
    x = g.Gather(weight(136, 256), "ids")
    table = g.nodes[-1].input[0]
    caches = []
    for layer in range(layers):
        pasts = [g.input(f"past_{name}{layer}", F16, ["batch", 2, "past", 64]) for name in ("key", "value")]
        normed = norm(x)
        mixed, *presents = g.GroupQueryAttention(
            *(g.MatMul(normed, weight(256, n)) for n in (256, 128, 128)), *pasts, last, total,
            outputs=3, domain="com.microsoft", num_heads=4, kv_num_heads=2,
        )  # fmt: skip
        caches += presents
        x = g.Add(x, g.MatMul(mixed, weight(256, 256)))
        normed = norm(x)
        gate, up = (g.MatMul(normed, weight(256, 384)) for _ in range(2))
        x = g.Add(x, g.MatMul(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), weight(384, 256)))
    return compiler.optimize(g.model(g.MatMul(norm(x), g.Transpose(table, perm=[1, 0])), *caches)).model


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_a_decode_step_is_five_launches_a_layer(weights, architecture, described):
    model = compiler.quantize(llama(2), weights=weights, calibration="none").model
    device = described(architecture)
    list(runtime.Generator(model).generate([1, 2, 3], 2))
    runtime.Engine(model, max_context=300, max_requests=2).close()
    matmul = "MatMulNBits (quantized_matvec)"
    layer = [matmul, "GroupQueryAttention (split_decode)", matmul, matmul, matmul]
    for plan in (device.plans[1], device.plans[-1]):
        assert [launch.label for launch in plan[:-4]] == ["GatherBlockQuantized", *layer, *layer, matmul]


def test_all_plans_and_a_gathered_and_multiplied_share_one_copy_of_each_weight(described):
    device = described(90)
    model = compiler.quantize(llama(1), calibration="none").model
    runtime.Engine(model, max_context=300, max_requests=32).close()
    launches = [launch for plan in device.plans for launch in plan]
    routes = {launch.label.partition("(")[2][:-1] for launch in launches if "MatMulNBits (" in launch.label}
    assert routes == {"quantized_matvec", "hopper_quantized_matvec", "hopper_quantized_tiled"}
    sizes = {buffer.key: buffer.size for launch in launches for buffer in launch.buffers if buffer.kind == "constant"}
    weights = 256 * (136 + 512 + 256 + 3 * 384)
    assert sum(size for size in sizes.values() if size > 512) == weights // 2 + weights // 32 * 2
