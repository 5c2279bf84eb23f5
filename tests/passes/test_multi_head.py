"""Cross-attention and learned biases become MultiHeadAttention, and what only looks like them does not."""

import json
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import compiler
import runtime
from runtime.execution.memory import DeviceArray
from runtime.ops.accuracy import relative_error
from tests.runtime.session.test_fed_back import run_bound
from tests.support import Graph, on_onnxruntime

F32, F16 = np.float32, np.float16
HEADS, WIDTH = 3, 24
MHA, GQA = "MultiHeadAttention", "GroupQueryAttention"


@dataclass(frozen=True)
class Layer:
    """`keys` come from `other` tokens, from a `cache` of those by head, from the queries' `own`, or after a `past`."""

    keys: str = "other"
    mask: str | None = None
    bias: str | None = None
    size: int = 8
    value_size: int | None = None
    dtype: type = F32
    queries: int | str = "s"
    others: int | str = "t"
    kv_heads: int = HEADS
    guard: bool = False
    softcap: bool = False
    operator: bool = False

    def graph(self):
        """With its outputs. Inputs are declared as they are first read."""
        g, random = Graph(23 if self.operator else 18), np.random.default_rng(0)
        value_size = self.value_size or self.size
        onnx_type = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))

        def number(value):
            return np.array(value, self.dtype)

        def weight(*shape):
            return (random.standard_normal(shape) / 4).astype(self.dtype)

        def heads(x, size, count=HEADS):
            split = g.Reshape(g.MatMul(x, weight(WIDTH, count * size)), [0, 0, count, size])
            return g.Transpose(split, perm=[0, 2, 1, 3])

        x = g.input("x", self.dtype, ["b", self.queries, WIDTH])
        q, presents = heads(x, self.size), []
        sizes = {"k": self.size, "v": value_size}
        if self.keys == "cache":
            k, v = (g.input(f"cross_{n}", self.dtype, ["b", HEADS, self.others, size]) for n, size in sizes.items())
        else:
            batch = 1 if self.keys == "shared" else "b"
            source = x if self.keys in ("own", "past") else g.input("other", self.dtype, [batch, self.others, WIDTH])
            k, v = (heads(source, size, self.kv_heads) for size in sizes.values())
        if self.keys == "past":
            pasts = [g.input(f"past_{n}", self.dtype, ["b", HEADS, "p", size]) for n, size in sizes.items()]
            presents = k, v = [g.Concat(past, new, axis=2) for past, new in zip(pasts, (k, v), strict=True)]

        lengths = [g.Squeeze(g.Shape(each, start=2, end=3)) for each in (q, k)]
        query_at = g.Unsqueeze(g.Range(g.Sub(*lengths[::-1]), lengths[1], 1), [1])
        distance = g.Sub(query_at, g.Range(0, lengths[1], 1))
        terms, lowest = [], number(np.finfo(self.dtype).min)
        if self.bias == "table":
            buckets = g.Min(g.Abs(distance), 5)
            terms.append(g.Unsqueeze(g.Transpose(g.Gather(4 * weight(6, HEADS), buckets), perm=[2, 0, 1]), [0]))
        elif self.bias == "gated":
            terms.append(g.Mul(g.Sigmoid(heads(x, 1)), g.Cast(distance, to=onnx_type)))
        elif self.bias == "fed":
            terms.append(g.input("fed", self.dtype, ["b", 1, self.queries, self.others]))
        if self.keys == "past":
            terms.append(g.Where(g.Less(distance, 0), lowest, number(0)))
        shown = None
        if self.mask:
            columns = {"own": self.queries, "past": "n"}.get(self.keys, self.others)
            marks = g.Unsqueeze(g.input("mask", np.int64, ["b", columns]), [1, 2])
            shown = g.Cast(marks, to=onnx.TensorProto.BOOL)
        if self.mask == "added":
            marks = g.Cast(marks, to=onnx_type)
            terms.append(g.Mul(g.Sub(number(1), marks), lowest))
        elif self.mask == "late key":  # which no sample shows
            shown = g.And(shown, g.Not(g.Equal(g.Range(0, lengths[1], 1), 700)))
        elif self.mask == "late query":
            shown = g.And(shown, g.Not(g.Equal(g.Unsqueeze(g.Range(0, lengths[0], 1), [1]), 700)))
        elif self.mask == "more queries":
            shown = g.And(shown, g.LessOrEqual(*lengths))

        if self.operator:
            mixed = g.Attention(q, k, v, g.Expand(shown, g.Shape(distance)))
        else:
            scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), number(0.25))
            scores = g.Tanh(scores) if self.softcap else scores
            for term in terms:
                scores = g.Add(scores, term)
            if self.mask not in (None, "added"):
                scores = g.Where(shown, scores, number(-np.inf) if self.guard else lowest)
            weights = g.Softmax(scores, axis=-1)
            mixed = g.MatMul(g.Where(g.IsNaN(weights), number(0), weights) if self.guard else weights, v)
        merged = g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
        return g, [g.MatMul(merged, weight(HEADS * value_size, WIDTH)), *presents]

    def model(self):
        g, outputs = self.graph()
        return g.model(*outputs)


def feeds_for(model, **sizes):
    """The second request is padded on the right, and the third on the left."""
    random, feeds = np.random.default_rng(1), {}
    sizes = {"b": 3, "s": 5, "t": 7, "p": 4} | sizes
    sizes["n"] = sizes["p"] + sizes["s"]
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim]
        feeds[value.name] = random.standard_normal(shape).astype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
        if value.name == "mask":
            feeds["mask"][:] = 1
            feeds["mask"][1, -1] = feeds["mask"][2, 0] = 0
    return feeds


def attention_records(result):
    return [entry for entry in result.log if entry["pass"] == "attention"]


def assert_alike(model, result, backend=None, **sizes):
    feeds = feeds_for(model, **sizes)
    optimized = ir.to_proto(result.model)
    session = backend and runtime.InferenceSession(optimized, backend, strict=backend != "cpu")
    actual = session.run(None, feeds) if session else on_onnxruntime(optimized, feeds)
    for ours, wanted in zip(actual, on_onnxruntime(model, feeds), strict=True):
        assert relative_error(ours, wanted) < (1e-5 if wanted.dtype == F32 else 3e-3)


FUSED = {
    "cross": (Layer(), {"cross": True, "bias": None}),
    "cross with padding": (Layer(mask="added"), {"bias": "key padding"}),
    "cross with a guard": (Layer(mask="where", guard=True), {"bias": "key padding"}),
    "cross by the standard op": (Layer(mask="where", operator=True), {"bias": "key padding"}),
    "cross on a cache": (Layer("cache", mask="added", dtype=F16), {"bias": "key padding", "dtype": "float16"}),
    "one query on fixed keys": (Layer("cache", queries=1, others=30), {"cross": True}),
    "fixed queries": (Layer(queries=40, mask="where"), {"bias": "key padding"}),
    "odd heads": (Layer("cache", size=12, value_size=5), {"head_size": 16, "key_head_size": 12, "value_head_size": 5}),
    "odd heads by token": (Layer(size=3), {"head_size": 8}),
    "keys for all requests": (Layer("shared"), {"cross": True}),
    "keys for all heads": (Layer(kv_heads=1), {"kv_heads": HEADS}),
    "cross with a fed bias": (Layer(bias="fed", mask="added"), {"bias": "general"}),
    "a table": (Layer("own", bias="table", mask="added"), {"cross": False, "bias": "general"}),
    "a table in 16 bits": (Layer("own", bias="table", mask="where", dtype=F16), {"dtype": "float16"}),
    "a table after a past": (Layer("past", bias="table"), {"bias": "general"}),
    "a gated bias": (Layer("own", bias="gated", mask="added"), {"bias": "general"}),
}


@pytest.mark.parametrize("name", FUSED)
def test_it_is_fused_and_onnxruntime_gives_the_same_in_every_row(name):
    layer, facts = FUSED[name]
    model = layer.model()
    result = compiler.optimize(model)
    (entry,) = attention_records(result)
    assert (entry["status"], entry["op"]) == ("fused", MHA), entry["reason"]
    assert facts.items() <= entry["facts"].items()
    assert entry["proved"]
    assert not {"Softmax", "Attention"} & {node.op_type for node in result.model.graph}
    assert_alike(model, result)
    assert_alike(model, result, s=9, t=2, p=0)


@pytest.mark.parametrize("name", ["cross on a cache", "a table after a past", "odd heads", "keys for all requests"])
@pytest.mark.sweep(every=2)
def test_the_fused_model_runs_on_every_backend(name, backend):
    model = FUSED[name][0].model()
    assert_alike(model, compiler.optimize(model), backend)


@pytest.mark.parametrize("layer", [Layer("past", bias="table", size=16), Layer("cache", size=16)], ids=["own", "cross"])
def test_a_loop_with_bound_caches_never_reads_them_back(layer, gpu, monkeypatch):
    model = layer.model()
    session = runtime.InferenceSession(compiler.optimize(model).model, gpu, strict=True)
    feeds = feeds_for(model, s=1)
    caches = [name for name in feeds if name != "x"]
    bound = feeds | {name: runtime.OrtValue.ortvalue_from_numpy(feeds[name], gpu) for name in caches}
    for _ in range(4):
        with monkeypatch.context() as patch:
            patch.setattr(DeviceArray, "read", None)
            result, *presents = run_bound(session, bound).values()
        wanted, *grown = on_onnxruntime(model, feeds)
        assert relative_error(result.numpy(), wanted) < 1e-5
        bound |= zip(caches, presents, strict=False)
        feeds |= zip(caches, grown, strict=False)


@pytest.mark.parametrize("mask", ["late key", "late query", "more queries"])
def test_a_mask_that_only_looks_like_padding_is_not_taken_for_it(mask):
    (entry,) = attention_records(compiler.optimize(Layer(mask=mask, guard=True).model()))
    assert (entry["status"], entry["op"]) == ("missed", MHA)
    assert "a query may see no key" in entry["reason"]


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(Layer(softcap=True), "no softcap"), (Layer(bias="fed", mask="where", guard=True), "may see no key")],
)
def test_what_the_op_cannot_express_is_a_miss(layer, reason):
    (entry,) = attention_records(compiler.optimize(layer.model()))
    assert (entry["status"], entry["op"]) == ("missed", MHA)
    assert reason in entry["reason"]


def test_a_query_from_which_a_fed_bias_hides_all_keys_still_averages_them(backend):
    model = Layer(bias="fed", mask="added").model()
    feeds = feeds_for(model)
    feeds["fed"][:, :, 2] = np.finfo(F32).min
    session = runtime.InferenceSession(compiler.optimize(model).model, backend)
    assert relative_error(session.run(None, feeds)[0], on_onnxruntime(model, feeds)[0]) < 1e-5


def test_a_learned_bias_whose_padded_rows_would_change_goes_to_the_other_op():
    (entry,) = attention_records(compiler.optimize(Layer("past", bias="table", mask="added").model()))
    assert (entry["status"], entry["op"]) == ("fused", GQA)


def test_skipping_and_optimizing_again():
    cross, learned = Layer().model(), Layer("own", bias="table").model()
    assert attention_records(compiler.optimize(cross, skip=["mha"])) == []
    assert attention_records(compiler.optimize(cross, skip=["gqa"])) == []
    assert [entry["op"] for entry in attention_records(compiler.optimize(learned, skip=["mha"]))] == [GQA]
    for model in (cross, learned):
        again = compiler.optimize(compiler.optimize(model).model)
        assert attention_records(again) == []
        assert [node.op_type for node in again.model.graph].count(MHA) == 1


def test_padded_queries_pass_through_cross_attention():
    """A causal layer changes the rows of padding, and the cross-attention after it keeps them in their places."""
    first, outputs = Layer("past", mask="added").graph()
    second, (result,) = Layer().graph()
    after = onnx.compose.add_prefix(second.model(result), "second_", rename_inputs=False)
    for node in after.graph.node:
        node.input[:] = [outputs[0] if name == "x" else name for name in node.input]
    first.nodes += after.graph.node
    first.weights += after.graph.initializer
    first.inputs += after.graph.input[1:]
    logits = first.MatMul(after.graph.output[0].name, np.ones((WIDTH, 5), F32))
    records = attention_records(compiler.optimize(first.model(logits, *outputs[1:])))
    assert [(entry["status"], entry["op"]) for entry in records] == [("fused", GQA), ("fused", MHA)]
    assert any("reach no real token" in claim for claim in records[0]["proved"])


def merged(with_past, first):
    g, branches = Graph(), {}
    for name, layer in (("then_branch", with_past), ("else_branch", first)):
        inner, outputs = layer.graph()
        graph = onnx.compose.add_prefix(inner.model(*outputs), name, rename_inputs=False).graph
        g.inputs += [value for value in graph.input if value not in g.inputs]
        g.weights += graph.initializer
        branches[name] = helper.make_graph(graph.node, name, [], graph.output)
    return g.model(g.If(g.input("use_cache", bool, [1]), **branches))


def test_only_the_chosen_branch_of_a_merged_decoder_has_requirements(tmp_path):
    model = merged(Layer("cache", mask="added"), Layer(mask="added"))
    compiler.optimize(model).save(tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx", "cpu")
    feeds = feeds_for(model)
    feeds |= {name: feeds[name][:, :, :0] for name in ("cross_k", "cross_v")} | {"use_cache": np.array([False])}
    assert relative_error(session.run(None, feeds)[0], on_onnxruntime(model, feeds)[0]) < 1e-5
    with pytest.raises(ValueError, match="input 'cross_k' has shape"):
        session.run(None, feeds | {"use_cache": np.array([True])})


def test_the_branches_of_a_merged_decoder_get_recipes():
    result = compiler.optimize(merged(Layer("cache", others=5000), Layer()))
    nodes = [node for node in result.model.graph.all_nodes() if node.op_type == MHA]
    recipes = [json.loads(node.metadata_props["fusewright.recipe"]) for node in nodes]
    assert sorted(recipe["limits"]["keys"] for recipe in recipes) == [4096, 5000]
    assert all(recipe["backends"][backend]["bound"] > 0 for recipe in recipes for backend in ("cuda", "webgpu"))
