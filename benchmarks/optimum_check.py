"""Whether optimum's models give the same with Fusewright's session as with onnxruntime's.

optimum needs an older transformers, so this runs in an environment of its own. See docs/onnxruntime.md.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import runtime
from runtime.ops.accuracy import relative_error
from runtime.session.providers import BACKENDS

TOLERANCE = 1e-4
NEW_TOKENS = 8
TEXTS = ["The capital of France is", "translate English to German: The house is small and old."]


@contextmanager
def swapped_session(provider: str, *, optimize: bool) -> Iterator[None]:
    """optimum refuses a provider that its onnxruntime lacks, so it asks for the CPU, and gets `provider`."""

    def open_session(path: Path, **options: Any) -> runtime.InferenceSession:
        options["providers"] = [provider]
        return runtime.InferenceSession(path, **options, optimize=optimize)

    with ExitStack() as patches:
        for module in ("modeling", "modeling_decoder", "modeling_seq2seq"):
            patches.enter_context(mock.patch(f"optimum.onnxruntime.{module}.InferenceSession", open_session))
        yield


def _tokenized(folder: Path, side: str) -> Any:
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(folder, padding_side=side)
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


def _generated(model: Any, **inputs: Any) -> list[Any]:
    done = model.generate(
        **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    return [done.sequences, *done.logits]


def _features(model: Any, folder: Path) -> list[Any]:
    inputs = _tokenized(folder, "right").to(model.device)
    return [model(**inputs).last_hidden_state[inputs["attention_mask"].bool()]]


def _continuation(model: Any, folder: Path) -> list[Any]:
    return _generated(model, **_tokenized(folder, "left").to(model.device))


def _translation(model: Any, folder: Path) -> list[Any]:
    return _generated(model, **_tokenized(folder, "right").to(model.device))


def _transcript(model: Any, folder: Path) -> list[Any]:
    extractor = import_module("transformers").AutoFeatureExtractor.from_pretrained(folder)
    chirp = np.sin(np.linspace(20, 110, 32000) ** 2)
    features = extractor(chirp, sampling_rate=16000, return_tensors="pt").input_features
    return _generated(model, input_features=features.to(model.device), language="en")


USES: dict[str, Callable[[Any, Path], list[Any]]] = {
    "ORTModelForFeatureExtraction": _features,
    "ORTModelForCausalLM": _continuation,
    "ORTModelForSeq2SeqLM": _translation,
    "ORTModelForSpeechSeq2Seq": _transcript,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimum_check", description=__doc__)
    parser.add_argument("model_class", choices=USES)
    parser.add_argument("folder", type=Path, help="written by `optimum-cli export onnx`")
    parser.add_argument("--provider", choices=BACKENDS, default="CPUExecutionProvider")
    parser.add_argument("--optimize", action="store_true", help="fuse the models as they load")
    parser.add_argument("--split", action="store_true", help="take the two decoders, and not the merged one")
    args = parser.parse_args()
    model_class = getattr(import_module("optimum.onnxruntime"), args.model_class)
    use = USES[args.model_class]
    options = {"use_merged": not args.split} if "Seq2Seq" in args.model_class else {}

    def results(*, bound: bool) -> list[np.ndarray]:
        model = model_class.from_pretrained(args.folder, use_io_binding=bound, **options)
        return [each.cpu().numpy() for each in use(model, args.folder)]

    wanted = results(bound=False)
    passed = True
    for binding in (None, "onnxruntime", "runtime"):
        binding_class = import_module(binding or "onnxruntime").IOBinding
        with (
            swapped_session(args.provider, optimize=args.optimize),
            mock.patch("optimum.onnxruntime.base.IOBinding", binding_class),
        ):
            found = results(bound=binding is not None)
        error = max(relative_error(ours, theirs) for ours, theirs in zip(found, wanted, strict=True))
        same_tokens = wanted[0].dtype.kind == "f" or np.array_equal(found[0], wanted[0])
        passed &= same_tokens and error < TOLERANCE
        print(f"{args.model_class}, IOBinding of {binding}: same tokens {same_tokens}, error {error:.1e}", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
