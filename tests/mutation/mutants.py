"""Drawing mutants. An id such as `llama-dynamo-sdpa-op18/mask/change/17` is all that it takes to make one again."""

import random
import re
from dataclasses import dataclass
from itertools import count, islice

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from tests.mutation import changing_edits, keeping_edits
from tests.mutation.editor import Editor, NoSite
from tests.mutation.plays import Reach
from tests.mutation.subjects import Subject, subject

_EDITS = {"change": changing_edits.EDITS, "keep": keeping_edits.EDITS}
_KEEPING_SHARE = 0.2
_ATTEMPTS = 50

# How often each region is drawn, for each kind of export.
_ENCODER = {"mask": 10, "scores": 3, "norm": 1}
_NO_CACHE = _ENCODER | {"rotary": 3}
_NO_ROTARY = _ENCODER | {"cache": 2}
_DECODER = _NO_CACHE | _NO_ROTARY
_SPARSE = {"selection": 10, "mask": 2, "scores": 2, "cache": 1}
_HYBRID = {"recurrence": 1}
# How often each export is drawn: the quick ones most. Those that came fused have nothing to edit.
_EXPORTS = {
    "bert-dynamo-sdpa-op18": (3, _ENCODER),
    "cohere-dynamo-sdpa-op18-fp16": (2, _DECODER),
    "gemma2-dynamo-eager-op18": (4, _DECODER),
    "gpt2-optimum-eager": (2, _NO_ROTARY),
    "gptneox-torchscript-eager-op17": (3, _DECODER),
    "gptoss-dynamo-eager-op18": (3, _DECODER),
    "granite-dynamo-sdpa-op18-nocache": (5, _NO_CACHE),
    "llama-dynamo-sdpa-op18": (6, _DECODER),
    "llama-dynamo-sdpa-op18-static": (4, _DECODER | {"cache": 6}),
    "llama-optimum-sdpa": (2, _DECODER),
    "mistral-dynamo-sdpa-op18": (4, _DECODER),
    "mistral-dynamo-sdpa-op18-window600": (2, _DECODER),
    "phi3-hf-sdpa": (2, _DECODER),
    "qwen2-dynamo-eager-op18-noopt": (2, _DECODER),
    "qwen3-dynamo-sdpa-op23": (4, _DECODER),
    "qwen3-mobius": (3, _DECODER),
    "trap-bloom-dynamo-eager-op18": (2, _NO_ROTARY),
    "trap-prefixlm-dynamo-sdpa-op18": (1, _DECODER),
    "dsa-deepseek-v32-mask": (6, _SPARSE),
    "dsa-deepseek-v4-csa": (2, _SPARSE),
    "dsa-qwen4-hybrid-gather": (3, _SPARSE | {"recurrence": 2}),
    "dsa-qwen4-mask": (3, _SPARSE),
    "dsa-trap-minimax-per-head": (1, _SPARSE),
    "gdn-kimi-decode-step": (4, _HYBRID),
    "gdn-olmo-loop": (5, _HYBRID),
    "gdn-qwen35-chunked-dynamic": (1, _HYBRID),
    "gdn-qwen35-chunked-static": (1, _HYBRID),
    "gdn-qwen35-mobius-function": (2, _HYBRID),
    "gdn-qwen35-scan": (6, _HYBRID),
    "gdn-qwen3next-opset27": (2, _HYBRID),
    "gdn-trap-value-decay": (1, _HYBRID),
}


@dataclass(frozen=True)
class Mutant:
    subject: Subject
    model: onnx.ModelProto
    unedited: onnx.ModelProto  # with the same weights
    reach: Reach
    keeps_meaning: bool
    description: str


def draw_ids(how_many, seed, only=""):
    """The first ids of a seed that match a regular expression."""
    ids = islice(_ids(seed), 1000 * how_many)
    return list(islice(filter(re.compile(only).search, ids), how_many))


def _ids(seed):
    generator = random.Random(seed)
    for number in count(seed * 1_000_000):
        export = _weighted(generator, {name: weight for name, (weight, _) in _EXPORTS.items()})
        region = _weighted(generator, _EXPORTS[export][1])
        kind = "keep" if generator.random() < _KEEPING_SHARE else "change"
        yield f"{export}/{region}/{kind}/{number}"


def _weighted(generator, weights):
    return generator.choices(list(weights), list(weights.values()))[0]


def export_of(mutant_id):
    return mutant_id.partition("/")[0]


def make_mutant(mutant_id):
    export, region, kind, _ = mutant_id.split("/")
    original = subject(export)
    editor = Editor(original, region, mutant_id)
    for _ in range(_ATTEMPTS):
        edit = _weighted(editor.random, _EDITS[kind])
        try:
            words = edit(editor)
            break
        except NoSite:
            if editor.site is not None:  # the edit may have begun
                editor = Editor(original, region, editor.random.random())
    else:
        raise NoSite(f"the {region} of {export} has no place for an edit")
    description = f"{edit.__name__} at {editor.site.op_type} {editor.site.name!r}: {words}"
    model = ir.to_proto(editor.model)
    if kind == "change":
        del model.graph.value_info[:]  # the exporter's shapes may no longer hold
    model, unedited = (scale_weights(each, editor.gains) for each in (model, original.proto))
    return Mutant(original, model, unedited, editor.reach, kind == "keep", description)


def scale_weights(model, factors):
    """A copy in which the named initializers are multiplied, each by a number or an array."""
    scaled = onnx.ModelProto()
    scaled.CopyFrom(model)
    for tensor in scaled.graph.initializer:
        if tensor.name in factors:
            array = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array((array * factors[tensor.name]).astype(array.dtype), tensor.name))
    return scaled
