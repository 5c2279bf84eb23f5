"""What a dump plans: the exports, the benchmarks' shapes, and the kernel tests' cases."""

import importlib.util
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

import compiler
import runtime
from models import shapes
from runtime.backends.described import DEVICES
from runtime.graph.loading import load
from runtime.ops.dsa import Slot as SparseSlot
from runtime.session.sample_feeds import sample_feeds
from tests import support
from tests.cases import head_cases, op_cases
from tests.cases.kernel_cases import ATTENTION, MATMULS, NORMS
from tests.cases.recurrence_cases import RECURRENCES
from tests.cases.schema_cases import WITH_ONNXRUNTIME, WITH_REFERENCE
from tests.cases.sparse_cases import SELECTIONS

ALL_DEVICES = tuple(DEVICES)
UNLIKE_DEVICES = ("h100", "a100", "t4", "webgpu", "webgpu-baseline")  # the other cards plan as the A100 does
MICROSOFT = {"domain": "com.microsoft"}


@dataclass(frozen=True)
class Workload:
    """`run` opens a session or a generator, uses it, and returns its report."""

    name: str
    run: Callable[[], dict]
    devices: tuple[str, ...] = UNLIKE_DEVICES


def workloads(models):
    """`models` is a folder in which optimized models are kept, so that two dumps plan the very same files."""
    yield from _kernel_cases()
    yield from _benchmark_ops()
    for name in support.EXPORT_NAMES:
        path = partial(_optimized_export, name, models)
        yield Workload(f"export-run-{name}", partial(_run_file, path))
        yield Workload(f"export-generate-{name}", partial(_generate, path, [20], 64))
    llama = partial(_optimized_export, support.LLAMA, models)
    yield Workload("export-sampled-batch", partial(_generate, llama, [20, 3], 64, temperature=1.0, top_k=3))
    if not importlib.util.find_spec("transformers"):
        print("the benchmarks' whole models are left out: they need the export extra", file=sys.stderr)
        return
    for name in ("smollm2-135m", "llama-3.2-1b", "llama-3.2-1b int4", "llama-3.1-8b", "qwen3.5-0.8b"):
        path = partial(_optimized_shape, name, models)
        yield Workload(f"shape-decode-{name}", partial(_generate, path, [992], 1056), ALL_DEVICES)
        yield Workload(f"shape-prefill-{name}", partial(_generate, path, [2048], 2051), ("h100",))


def _run(build, routes=None):
    model, feeds = build()[:2]
    session = runtime.InferenceSession(model, routes=routes)
    session.run(None, feeds)
    return session.report()


def _run_file(path):
    model = load(path())
    return _run(lambda: (model, sample_feeds(model)))


def _generate(path, lengths, context, **sampling):
    generator = runtime.Generator(path(), max_context=context)
    generator.generate_batch([[1] * length for length in lengths], 3, **sampling)
    return generator.report()


def _kernel_cases():
    groups = {
        "gqa": ATTENTION,
        "gqa-schema": [*WITH_ONNXRUNTIME, *WITH_REFERENCE],
        "dsa": SELECTIONS,
        "gdn": RECURRENCES,
        "matmul": MATMULS,
        "norm": NORMS,
    }
    for group, cases in groups.items():
        for number, case in enumerate(cases):
            yield Workload(f"case-{group}-{number}", partial(_run, cache(case.build)))
    for name in op_cases.CASES:
        build = partial(lambda name: (op_cases.build(name), op_cases.FEEDS), name)
        yield Workload(f"case-op-{name}", partial(_run, build), ("h100", "webgpu", "webgpu-baseline"))
    for build, twist in head_cases.TWISTS:
        yield Workload(f"case-heads-{build.__name__}-{twist}", partial(_run, partial(build, twist)))


def _benchmark_ops():
    builders = {
        "gqa-prefill-2k": partial(_attention, 1, 2048, 0, 128),
        "gqa-prefill-8k": partial(_attention, 1, 8192, 0, 128),
        "gqa-prefill-h64": partial(_attention, 1, 2048, 0, 64),
        "gqa-prefill-h256": partial(_attention, 1, 2048, 0, 256),
        "gqa-decode-4k": partial(_attention, 1, 1, 4095, 128),
        "gqa-decode-32k": partial(_attention, 1, 1, 32767, 128),
        "gqa-decode-b32": partial(_attention, 32, 1, 4095, 128),
        "gqa-decode-h64": partial(_attention, 1, 1, 4095, 64),
        "gqa-decode-h256": partial(_attention, 1, 1, 4095, 256),
        "gdn-prefill-2k": partial(_recurrence, 1, 2048),
        "gdn-decode": partial(_recurrence, 1, 1),
        "gdn-decode-b64": partial(_recurrence, 64, 1),
        "dsa-decode": partial(_sparse, 1),
        "dsa-prefill": partial(_sparse, 512),
        "matmul-m1": partial(_matmuls, 1, 2048, 8192),
        "matmul-m16": partial(_matmuls, 16, 768, 3072),
        "matmul-m128": partial(_matmuls, 128, 768, 3072),
        "matmul-m2048": partial(_matmuls, 2048, 2048, 8192),
    }
    for name, build in builders.items():
        yield Workload(f"benchmark-{name}", partial(_run, build), ALL_DEVICES)


def _zeros(graph, dtype, **sizes):
    feeds = {name: np.zeros(shape, dtype) for name, shape in sizes.items()}
    for name, array in feeds.items():
        graph.like(name, array, 0)
    return feeds


def _attention_inputs(graph, batch, tokens, past, size):
    new = (batch, tokens, 8 * size)
    cached = (batch, 8, past + tokens, size)
    return _zeros(graph, np.float16, q=(batch, tokens, 32 * size), k=new, v=new, keys=cached, values=cached)


def _attention(batch, tokens, past, size):
    graph = support.Graph()
    feeds = _attention_inputs(graph, batch, tokens, past, size)
    lengths = np.int32([past + tokens - 1] * batch), np.int32(past + tokens)
    outputs = graph.GroupQueryAttention(*feeds, *lengths, num_heads=32, kv_num_heads=8, outputs=3, **MICROSOFT)
    return graph.model(outputs[0]), feeds


def _sparse(tokens):
    graph = support.Graph()
    feeds = _attention_inputs(graph, 1, tokens, 32768 - tokens, 128)
    feeds |= _zeros(graph, np.int32, indices=(tokens, 2048), counts=(tokens,))
    given = {"query": "q", "key": "k", "value": "v", "past_key": "keys", "past_value": "values"}
    given |= {"indices": "indices", "counts": "counts", "seqlens_k": np.int32([32767]), "total": np.int32(32768)}
    inputs = [given.get(slot.name.lower()) for slot in SparseSlot]
    outputs = graph.DynamicSparseAttention(*inputs, num_heads=32, kv_num_heads=8, outputs=3, **MICROSOFT)
    return graph.model(outputs[0]), feeds


def _recurrence(batch, tokens):
    graph = support.Graph()
    keys = (batch, tokens, 16, 128)
    gates = (batch, tokens, 32)
    feeds = _zeros(graph, support.BFLOAT16, q=keys, k=keys, v=(*gates, 128))
    feeds |= _zeros(graph, np.float32, decay=gates, beta=gates, state=(batch, 32, 128, 128))
    outputs = graph.GatedDeltaNet("q", "k", "v", None, "decay", "beta", "state", outputs=2, **MICROSOFT)
    return graph.model(*outputs), feeds


def _matmuls(rows, width, inner):
    graph = support.Graph()
    feeds = _zeros(graph, np.float16, x=(rows, width))
    wide = graph.MatMul("x", np.zeros((width, inner), np.float16))
    return graph.model(graph.MatMul(wide, np.zeros((inner, width), np.float16))), feeds


def _optimized_export(name, models):
    path = models / name / "model.opt.onnx"
    if not path.exists():
        compiler.optimize(support.export(name).SerializeToString()).save(path)
    return path


def _optimized_shape(name, models):
    """Two blocks of layers. The others would repeat the second's launches."""
    path = models / name / "model.opt.onnx"
    if not path.exists():
        shape = shapes.SHAPES[name.split()[0]]
        with tempfile.TemporaryDirectory() as scratch:
            original = shapes.build(replace(shape, layers=2 * (shape.recurrent_layers + 1)), Path(scratch, "model"))
            if name.endswith("int4"):
                original = compiler.quantize(original, calibration="none").model
            compiler.optimize(original).save(path)
    return path
