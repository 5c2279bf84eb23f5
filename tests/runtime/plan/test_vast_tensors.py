"""Tensors of more than 2^31 elements. Their weights are files of holes, with a few rows written."""

import numpy as np
import onnx_ir as ir
import pytest

import runtime
from runtime.backends.described import DEVICES
from runtime.graph import expr
from runtime.ops.accuracy import relative_error
from runtime.ops.routing import Target
from runtime.plan.ir import program, scalar
from tests.cases.expert_cases import F16, ExpertsCase
from tests.conftest import need
from tests.null_device import null_device
from tests.support import TOLERANCES, Graph

pytestmark = pytest.mark.filterwarnings("ignore:the route and recipe metadata")
ROWS, WIDTH = 262144, 8960  # Gemma 3n's table
IDS = np.array([0, 119836, 119837, 239674, 239675, 239676, ROWS - 1])


def holes(path, dtype, *shape):
    return np.memmap(path, dtype, "w+", shape=shape)


def with_weights(g, outputs, **weights):
    for name, array in weights.items():
        g.input(name, array.dtype, array.shape)
    model = ir.from_proto(g.model(*outputs))
    for name, array in reversed(weights.items()):
        value = model.graph.inputs.pop()
        value.const_value = ir.Tensor(array, name=name)
        model.graph.register_initializer(value)
    return model


def tied_table(folder, shape=(ROWS, WIDTH)):
    """A model that gathers rows of a table, and multiplies them with all of it. Also the table."""
    table = holes(folder / "table", F16, ROWS, WIDTH)
    table[IDS] = np.random.default_rng(0).normal(0, 0.1, (len(IDS), WIDTH))
    g = Graph()
    rows = g.Gather("table", g.input("ids", np.int64, ["tokens"]), axis=len(shape) - 2)
    outputs = [rows, g.Gemm(rows, "table", transB=1)] if len(shape) == 2 else [rows]
    return with_weights(g, outputs, table=table.reshape(shape)), table


def quantized_table(folder):
    g = Graph(21)
    attributes = {"domain": "com.microsoft", "bits": 4, "block_size": 128}
    rows = g.GatherBlockQuantized("table", g.input("ids", np.int64, ["tokens"]), "scales", **attributes)
    products = g.MatMulNBits(rows, "table", "scales", N=ROWS, K=WIDTH, **attributes)
    table = holes(folder / "table", np.uint8, ROWS, WIDTH // 2)
    return with_weights(g, [rows, products], table=table, scales=holes(folder / "scales", F16, ROWS, WIDTH // 128))


def experts(folder):
    """As many as DeepSeek-V3 has, and half as wide."""
    case = ExpertsCase(F16, experts=256, k=2, hidden=7168, width=1024)
    fc1 = holes(folder / "fc1", F16, case.experts, 2 * case.width, case.hidden)
    fc2 = holes(folder / "fc2", F16, case.experts, case.hidden, case.width)
    g = Graph(21)
    g.input("x", F16, ["tokens", case.hidden])
    g.input("scores", F16, ["tokens", case.experts])
    g.nodes.append(case.node({"fc1", "fc2"}))
    return with_weights(g, ["y"], fc1=fc1, fc2=fc2)


def planned(model, device_name, feeds):
    with null_device(DEVICES[device_name]) as device:
        runtime.InferenceSession(model, "cuda", strict=True).run(None, feeds)
    return device


def test_rows_past_32_bits_are_the_right_ones_on_cuda(tmp_path):
    """A software adapter would take minutes."""
    model, table = tied_table(tmp_path)
    rows, products = runtime.InferenceSession(model, need("cuda"), strict=True).run(None, {"ids": IDS})
    np.testing.assert_array_equal(rows, table[IDS])
    assert relative_error(products[:, IDS], rows.astype(float) @ rows.astype(float).T) < TOLERANCES[F16]


@pytest.mark.parametrize(("binding_bytes", "shape"), [(2048, (400, 24)), (1 << 20, (400, 24)), (1 << 20, (2, 200, 24))])
def test_a_table_in_blocks(binding_bytes, shape, webgpu, monkeypatch):
    """In miniature: with more blocks than bindings, and with more elements than an offset can count."""
    monkeypatch.setattr(program, "MAX_ELEMENTS", 4000)
    monkeypatch.setattr(Target, "max_elements", lambda *_: min(binding_bytes // 2, 4000))
    table = np.random.default_rng(0).standard_normal(shape).astype(F16)
    ids = np.array([0, 41, 42, 165, 166, 199, -1])
    g = Graph()
    model = g.model(g.Neg(g.Gather(table, g.input("ids", np.int64, ["tokens"]), axis=table.ndim - 2)))
    limits = {"binding_bytes": binding_bytes, "bindings": 8}
    (rows,) = runtime.InferenceSession(model, webgpu, strict=True, adapter_limits=limits).run(None, {"ids": ids})
    np.testing.assert_array_equal(rows, -table[..., ids, :])


@pytest.mark.parametrize("build", [tied_table, lambda folder: tied_table(folder, (1, ROWS, WIDTH))], ids=["2-D", "3-D"])
def test_no_offset_passes_32_bits_on_an_adapter(build, tmp_path):
    (plan,) = planned(build(tmp_path)[0], "webgpu", {"ids": IDS}).plans
    tables = {buffer for launch in plan for buffer in launch.buffers if buffer.kind == "constant"}
    assert sum(buffer.count for buffer in tables) == ROWS * WIDTH, "the table is held once"
    assert max(offsets(plan)) < 2**31


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("device_name", ["webgpu", "h100"])
def test_quantized_tables_and_experts_stay_within_32_bits(device_name, tokens, tmp_path):
    (plan,) = planned(quantized_table(tmp_path), device_name, {"ids": np.zeros(tokens, np.int64)}).plans
    assert max(offsets(plan)) < 2**31
    feeds = {"x": np.zeros((tokens, 7168), F16), "scores": np.zeros((tokens, 256), F16)}
    (plan,) = planned(experts(tmp_path), device_name, feeds).plans
    weights = [launch.kernel.arrays["weight"].buffer for launch in plan if "weight" in launch.kernel.arrays]
    assert sum(buffer.count for buffer in weights) == 3 * 256 * 7168 * 1024
    assert max(buffer.size for buffer in weights) <= DEVICES[device_name].binding_bytes


def offsets(plan):
    """The greatest value of each offset in the generated functions, and of each dividend on the way to one."""
    for launch in plan:
        roots = [value for function in launch.kernel.functions.values() for value in function.scalars()]
        for offset in (offset for value in scalar.walk(*roots) for offset in scalar.offsets_of(value)):
            parts = [arg for atom in expr.atoms(offset) if isinstance(atom, expr.Call) for arg in atom.args]
            yield from map(greatest, (offset, *parts))


def greatest(value):
    """With up to 64 tokens."""
    limits = {symbol.name: 64 if symbol.end is None else greatest(symbol.end) - 1 for symbol in expr.symbols(value)}
    return expr.interval(value, limits)[1]


def vast_activation():
    """The sums of the rows and the last column of a softmax, whose input is the product of two vectors."""
    g = Graph()
    scores = g.Mul(g.input("a", F16, ["rows", 1]), g.input("b", F16, [1, "columns"]))
    weights = g.Softmax(scores)
    outputs = g.ReduceSum(weights, [1], keepdims=0), g.Gather(weights, -1, axis=1)
    random = np.random.default_rng(0)
    feeds = {"a": random.uniform(1, 2, (66001, 1)).astype(F16), "b": np.zeros((1, 33001), F16)}
    feeds["b"][0, -1] = 7
    return g.model(*outputs), feeds


def test_cuda_computes_offsets_in_64_bits(nvrtc, tmp_path):
    for model, feeds in (vast_activation(), (tied_table(tmp_path)[0], {"ids": IDS})):
        device = planned(model, "h100", feeds)
        assert "[&](integer " in device.plans[-1][0].source
        assert device.compile()


@pytest.mark.sweep()
def test_a_vast_activation(gpu):
    model, feeds = vast_activation()
    session = runtime.InferenceSession(model, gpu, strict=True)
    if gpu == "webgpu":
        with pytest.raises(runtime.TooLargeError, match="use a shorter input"):
            session.run(None, feeds)
        return
    last = np.exp(7 * feeds["a"][:, 0].astype(float))
    assert relative_error(session.run(None, feeds)[1], last / (last + 33000)) < 4 * TOLERANCES[F16]


def test_a_vast_tensor_that_is_only_reshaped_is_not_indexed_in_32_bits():
    g = Graph()
    product = g.Mul(g.input("a", F16, [66001, 1]), g.input("b", F16, [1, 33001]))
    model = g.model(g.Gather(g.Reshape(product, [33001, 66001]), g.input("row", np.int64, [1])))
    feeds = {"a": np.ones((66001, 1), F16), "b": np.ones((1, 33001), F16), "row": np.array([33000])}
    with pytest.raises(runtime.TooLargeError, match="more than a kernel can index"):
        planned(model, "webgpu", feeds)
    assert "[&](integer " in planned(model, "h100", feeds).plans[-1][-1].source
