"""One program that is written for onnxruntime, run against it and against Fusewright, and what differs."""

import ctypes
import queue
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import fusewright
from runtime.graph.loading import load
from runtime.session.providers import BACKENDS, CPU, CUDA
from runtime.session.sample_feeds import sample_feeds
from tests.support import LLAMA, Graph, export, on_onnxruntime

PROVIDERS = {backend: name for name, backend in BACKENDS.items()}
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def path(tmp_path):
    """`y = x @ weight + bias` and `best = argmax(y)`, where `bias` has a default."""
    nodes = [
        helper.make_node("MatMul", ["x", "weight"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["y"]),
        helper.make_node("ArgMax", ["y"], ["best"], axis=1, keepdims=0),
    ]
    declare = helper.make_tensor_value_info
    inputs = [declare("x", onnx.TensorProto.FLOAT, ["n", 3]), declare("bias", onnx.TensorProto.FLOAT, [3])]
    outputs = [declare("y", onnx.TensorProto.FLOAT, ["n", 3]), declare("best", onnx.TensorProto.INT64, ["n"])]
    weights = {"weight": np.eye(3, dtype=np.float32)[::-1], "bias": np.float32([1, 0, -1])}
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "affine", inputs, outputs, tensors, doc_string="of the graph")
    about = {"producer_name": "tests", "domain": "example", "doc_string": "of the model", "model_version": 7}
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10, **about)
    helper.set_model_props(model, {"colour": "green"})
    onnx.save(model, tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def fails(call, *arguments):
    try:
        call(*arguments)
    except Exception:
        return True
    return False


def described(value):
    return value.shape(), value.data_type(), value.element_type(), value.tensor_size_in_bytes(), value.numpy()


def program(ort, path, provider, device):
    """Yields what each call gives. All numbers are whole, so they are exact everywhere."""
    yield "set-up", [ort.set_default_logger_severity(3), ort.preload_dlls(cuda=False, cudnn=False)]
    options = ort.SessionOptions()
    yield "defaults", [int(options.graph_optimization_level), int(options.execution_mode), options.enable_mem_pattern]
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    yield "a misspelled option", fails(setattr, options, "intra_op_threads", 1)
    yield "available", [CPU in ort.get_available_providers(), provider in ort.get_available_providers()]
    for session in (
        ort.InferenceSession(path, providers=[provider]),
        ort.InferenceSession(path, None, [provider], [{}]),
        ort.InferenceSession(Path(path).read_bytes(), options, [(provider, {})]),
        ort.InferenceSession(
            path_or_bytes=Path(path), sess_options=options, providers=[provider], provider_options=[{}]
        ),
    ):
        yield "providers", [session.get_providers()[0] == provider, session.get_providers()[-1]]
        yield "provider options", list(session.get_provider_options()) == session.get_providers()
    for each in (*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs()):
        yield "port", [each.name, each.type, each.shape]
    meta = session.get_modelmeta()
    yield "names", [meta.producer_name, meta.graph_name, meta.domain, meta.version]
    yield "texts", [meta.description, meta.graph_description, meta.custom_metadata_map]
    yield "level", int(session.get_session_options().graph_optimization_level)

    yield "run", session.run(None, {"x": X})
    yield "no names", session.run([], {"x": X[:1]}, None)
    yield "by name", session.run(output_names=["best", "y"], input_feed={"x": X}, run_options=ort.RunOptions())
    yield "a list", session.run(["y"], {"x": X.tolist()})
    yield "a default", session.run(["y"], {"x": X, "bias": X[1]})
    for names, feeds in ((None, {}), (["z"], {"x": X}), (None, {"x": X.T}), (None, {"x": X, "z": X})):
        yield "a bad run", fails(session.run, names, feeds)
    stop = ort.RunOptions()
    stop.terminate = True
    yield "terminate", fails(session.run, None, {"x": X}, stop)

    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    yield "value", [*described(value), value.device_name(), value.data_ptr() == array.ctypes.data]
    yield "kind", [value.has_value(), value.is_tensor(), value.is_tensor_sequence(), value.is_sparse_tensor()]
    value.update_inplace(X + 1)
    yield "shared", [array, np.from_dlpack(value), np.asarray(value), ort.OrtValue.from_dlpack(array).numpy()]
    yield "a bad update", fails(value.update_inplace, X[:1])
    yield "a value as a feed", session.run(None, {"x": value})
    yield "values", [described(each) for each in session.run_with_ort_values(None, {"x": value})]
    yield "bfloat16", ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.uint16), 16).data_type()

    binding = session.io_binding()
    yield "a bad name", fails(binding.bind_cpu_input, "z", X)
    binding.bind_cpu_input("x", X)
    yield "no outputs", fails(session.run_with_iobinding, binding)
    binding.bind_output("best")
    binding.bind_output("y", device)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    yield "bound", binding.copy_outputs_to_cpu()
    kept = []
    for _ in range(4):
        kept.append(binding.get_outputs()[1])
        binding.bind_ortvalue_input("x", kept[-1])
        binding.bind_output("y", device)
        session.run_with_iobinding(binding, ort.RunOptions())
    yield "fed back", [[each.device_name() == device, *described(each)] for each in kept]

    x = ort.OrtValue.ortvalue_from_numpy(X.copy(), device, 0)
    y = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, device, 0)
    best = ort.OrtValue.ortvalue_from_shape_and_type([2], onnx.TensorProto.INT64, device)
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    binding.bind_ortvalue_output("best", best)
    for scale in (1, -2):
        x.update_inplace(scale * X)
        session.run_with_iobinding(binding)
        yield "into values", [described(y), described(best), binding.get_outputs()[0].numpy()]

    result = np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, array.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, X.shape, result.ctypes.data_as(ctypes.c_void_p).value)
    session.run_with_iobinding(binding)
    yield "by address", result
    binding.bind_output("y", "cpu", 0, np.float32, [1, 3], result.ctypes.data)
    yield "too small", fails(session.run_with_iobinding, binding)
    binding.clear_binding_inputs()
    yield "nothing bound", fails(session.run_with_iobinding, binding)
    yield "another's binding", fails(ort.InferenceSession(path, providers=[provider]).run_with_iobinding, binding)

    binding = onnxruntime.IOBinding(session)  # as optimum makes it
    binding.bind_output("y", "cpu", 0, np.float32, X.shape, result.ctypes.data)
    binding.bind_output("best")
    yield "onnxruntime's binding, with no input", fails(session.run_with_iobinding, binding)
    for feed in (X * 3, -X):
        binding.bind_input("x", "cpu", 0, np.float32, X.shape, feed.ctypes.data)
        session.run_with_iobinding(binding)
        yield "onnxruntime's binding", [result, binding.copy_outputs_to_cpu()]

    session.set_providers([CPU])
    yield "moved", [session.get_providers(), session.run(None, {"x": X})]

    options.intra_op_num_threads = 2  # onnxruntime needs them for `run_async`
    weight = ort.OrtValue.ortvalue_from_numpy(np.ones((3, 3), np.float32))
    options.add_initializer("weight", weight)
    with warnings.catch_warnings(action="ignore"):
        session = ort.InferenceSession(path, options, [provider])
    done = queue.SimpleQueue()
    for feed in (X, X.T.copy()):
        session.run_async(["y"], {"x": feed}, lambda *given: done.put(given), "mine")
        outputs, user_data, error = done.get(timeout=60)
        yield "run_async", [outputs, user_data, bool(error)]


def plain(result):
    if isinstance(result, np.ndarray):
        return result.dtype.name, result.shape, result.tolist()
    return [plain(item) for item in result] if isinstance(result, list | tuple) else result


@pytest.mark.filterwarnings("error")
def test_one_program_gives_the_same_call_by_call(path, backend):
    theirs = program(onnxruntime, path, CPU, "cpu")
    ours = program(fusewright, path, PROVIDERS[backend], backend)
    for wanted, found in zip(theirs, ours, strict=True):
        assert plain(found) == plain(wanted)


def test_released_calls_still_work(path, webgpu):
    assert fusewright.InferenceSession(path, "webgpu", True).report()["backend"] == "webgpu"
    assert fusewright.InferenceSession(model=path, backend="cpu", strict=False).get_providers() == [CPU]


@pytest.mark.parametrize("module", [fusewright, onnxruntime])
def test_thread_counts_reach_the_cpu_backend(module, path, monkeypatch):
    seen = []
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: (seen.append(a[1]), real(*a, **k))[1])
    options = module.SessionOptions()
    options.intra_op_num_threads = 3
    options.inter_op_num_threads = 2
    options.execution_mode = module.ExecutionMode.ORT_PARALLEL
    with warnings.catch_warnings(action="error"):
        fusewright.InferenceSession(path, options, [CPU])
    assert (seen[-1].intra_op_num_threads, seen[-1].inter_op_num_threads, int(seen[-1].execution_mode)) == (3, 2, 1)


def test_what_cannot_apply_is_ignored_with_one_warning(path, webgpu):
    options = fusewright.SessionOptions()
    options.enable_mem_pattern = False
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.use_env_allocators", "1")
    providers = ["TensorrtExecutionProvider", (CUDA, {"device_id": 99}), (PROVIDERS[webgpu], {"layout": "NHWC"})]
    with pytest.warns(UserWarning) as caught:
        session = fusewright.InferenceSession(path, options, providers)
    (warning,) = caught
    assert warning.filename == __file__
    for name in ("Tensorrt", CUDA, "layout", "enable_mem_pattern", "intra_op_num_threads", "use_env_allocators"):
        assert name in str(warning.message)
    run_options = fusewright.RunOptions()
    run_options.add_run_config_entry("gpu_graph_id", "1")
    with pytest.warns(UserWarning, match="gpu_graph_id") as caught:
        assert [session.run(["best"], {"x": X}, run_options)[0].tolist() for _ in range(2)] == [[0, 0]] * 2
    assert len(caught) == 1


def test_forbidding_the_fallback_is_strict(webgpu):
    g = Graph()
    model = g.model(g.Det(g.input("x", np.float32, [2, 2]))).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(fusewright.BackendError, match="strict"):
        fusewright.InferenceSession(model, options, [PROVIDERS[webgpu]]).run(None, {"x": X[:, :2]})
    with pytest.raises(fusewright.BackendError, match="no provider is usable"):
        fusewright.InferenceSession(model, options, ["DmlExecutionProvider"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"providers": CPU}, "providers is a list"),
        ({"providers": [3]}, "a provider is a name"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "a dict for each"),
        ({"providers": [(CUDA, {"device_id": "first"})]}, "number of a card"),
        ({"providers": [CPU], "backend": "cpu"}, "not both"),
        ({"sess_options": {}}, "is a SessionOptions"),
        ({"sess_options": fusewright.SessionOptions(intra_op_num_threads=-1)}, "number of threads"),
    ],
)
def test_bad_arguments(arguments, message, path):
    with pytest.raises(ValueError, match=message):
        fusewright.InferenceSession(path, **arguments)


def test_bad_bindings(path):
    binding = fusewright.InferenceSession(path, "cpu").io_binding()
    for call, arguments, message in [
        (binding.bind_output, ("y", "cuda"), "bound to cuda:0, and the session runs on cpu"),
        (binding.bind_output, ("z",), "no output 'z'"),
        (binding.bind_output, ("y", "npu"), "not a device type"),
        (binding.bind_output, ("y", "cpu", 0, None, None, 64), "needs an element_type"),
        (binding.bind_input, ("x", "cpu", 0, np.float32, [2, 3], 0), "is an address"),
        (binding.bind_input, ("x", "cpu", 0, 999, [2, 3], X.ctypes.data), "element type"),
        (binding.bind_ortvalue_input, ("x", X), "ortvalue_from_numpy"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*arguments)


def test_a_model_is_fused_as_it_loads_and_only_once(exports, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "model.onnx"
    onnx.save(export(LLAMA), path)
    feeds = sample_feeds(load(exports(LLAMA)[1]))
    level = fusewright.SessionOptions()
    level.graph_optimization_level = fusewright.GraphOptimizationLevel.ORT_ENABLE_ALL

    def is_fused(*arguments, **options):
        session = fusewright.InferenceSession(path, *arguments, providers=[CPU], **options)
        np.testing.assert_allclose(session.run(None, feeds)[0], on_onnxruntime(path, feeds)[0], atol=1e-4)
        assert "fusewright.io" not in session.get_modelmeta().custom_metadata_map
        return bool(session.report()["routes"])

    assert not is_fused(fusewright.SessionOptions()) and not is_fused(level, optimize=False)
    assert is_fused(optimize=True)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["cache", "model.onnx"]

    def refuse(*_, **__):
        raise OSError("the disk is full")

    monkeypatch.setattr("compiler.pipeline.optimize", refuse)
    assert is_fused(level)
    path.write_bytes(path.read_bytes())
    with pytest.warns(UserWarning, match="the disk is full"):
        assert not is_fused(optimize=True)


def test_a_changed_checkout_fuses_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    g = Graph()
    model = g.model(g.Neg(g.like("x", X))).SerializeToString()
    for checkout, code, copies in (("a", "old", 1), ("b", "old", 1), ("c", "new", 2)):
        source = tmp_path / checkout / "passes/attention/mask.py"
        source.parent.mkdir(parents=True)
        source.write_text(code)
        monkeypatch.setattr("runtime.session.optimizing._INSTALL_FOLDER", tmp_path / checkout)
        fusewright.InferenceSession(model, "cpu", optimize=True)
        assert len(list(tmp_path.glob("cache/models/*"))) == copies
