"""An export, with all that its mutants share."""

from dataclasses import dataclass
from functools import lru_cache

import onnx
import onnx.inliner
import onnx_ir as ir

import compiler
from runtime.graph.interface import Interface
from tests import support
from tests.mutation.plays import LONGEST_PREFILL, Play, Reach, Signature, open_on_onnxruntime, perform
from tests.mutation.regions import find_regions

# Sizes that no other axis of an export has, so that a sample's shape tells what its axes are.
SAMPLE_BATCH = 7
SAMPLE_SEQUENCE = 11
SAMPLE_PAST = 12
_LONGEST_CALLS = {"gdn-qwen35-chunked-dynamic": 64, "gdn-qwen35-chunked-static": 70, "gdn-kimi-decode-step": 1}
_LONGEST_SPARSE_CALL = 150  # the `cpu` backend runs that op in NumPy


@dataclass(frozen=True)
class Sample:
    dtype: ir.DataType
    shape: tuple[int | None, ...] | None  # inside a body, sizes are not known, and perhaps not the rank


@dataclass(frozen=True)
class Subject:
    proto: onnx.ModelProto
    signature: Signature
    log: list[dict]  # of the export as it is
    samples: dict[str, Sample]
    sample_play: Play
    regions: dict[str, list[int]]  # places in `all_nodes()`


@lru_cache(maxsize=2)
def subject(name):
    proto = support.export(name)
    if any(node.op_type == "Scan" for function in proto.functions for node in function.node):
        proto = onnx.inliner.inline_local_functions(proto)
    result = compiler.optimize(proto.SerializeToString())
    model = ir.from_proto(proto)
    interface = Interface.read(result.model)
    signature = Signature(model, interface, _longest_call(name), _longest_context(name, interface))
    play = signature.fit(Play(SAMPLE_BATCH, (SAMPLE_SEQUENCE,), SAMPLE_PAST if interface.state else 0))
    samples = _inferred_samples(proto) | _traced_samples(proto, signature, play)
    places = {node: place for place, node in enumerate(model.graph.all_nodes())}
    regions = find_regions(model.graph, samples, interface)
    by_place = {region: sorted(places[node] for node in nodes) for region, nodes in regions.items()}
    return Subject(proto, signature, result.log, samples, play, by_place)


def _longest_call(name):
    return _LONGEST_CALLS.get(name, _LONGEST_SPARSE_CALL if name.startswith("dsa-") else LONGEST_PREFILL)


def _longest_context(name, interface):
    """The model's own limit, or else what is quick to run."""
    if not interface.state:
        return interface.max_context or LONGEST_PREFILL
    return interface.max_context or (10_000 if name.startswith(("dsa-", "gdn-")) else 100_000)


def _traced_samples(proto, signature, play):
    traced = onnx.ModelProto()
    traced.CopyFrom(proto)
    declared = {value.name for value in traced.graph.output}
    inner = [name for node in traced.graph.node for name in node.output if name and name not in declared]
    traced.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    (call,) = perform(open_on_onnxruntime(traced.SerializeToString()), signature, play, Reach())
    arrays = {name: array for name, array in call.outputs.items() if not isinstance(array, list)}
    return {name: Sample(ir.DataType.from_numpy(array.dtype), array.shape) for name, array in arrays.items()}


def _inferred_samples(proto):
    samples = {}
    for node in ir.from_proto(onnx.shape_inference.infer_shapes(proto)).graph.all_nodes():
        for value in node.outputs:
            if value.dtype is not None:
                shape = None if value.shape is None else (None,) * len(value.shape)
                samples[value.name] = Sample(value.dtype, shape)
    return samples
