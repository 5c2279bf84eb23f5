"""How close `quantize` and onnxruntime's quantizer stay to a model: `python -m benchmarks.quantization FOLDER`.

The text is Python's manual, as `pydoc` has it. Its first half is the calibration file, and its second is held out.
Every model runs on stock onnxruntime, on the CPU.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import compiler
from compiler.quantization.figures import of_logits
from compiler.quantization.matrices import matmul_weight, tensor_of
from passes.interface import describe
from runtime.generation.text import Text
from runtime.graph.interface import step_feeds
from runtime.graph.loading import load
from runtime.io.folders import model_file
from runtime.io.text_files import decoded
from runtime.ops.shape_rules import analyse

BLOCK = 32
WINDOWS = 8  # of each text, spread evenly over it
WINDOW_TOKENS = 256

Feeds = dict[str, np.ndarray]


def manual_halves() -> tuple[str, str]:
    """Topics quote each other, so each paragraph is taken once."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics[name] for name in sorted(topics)).split("\n\n")))
    middle = len(paragraphs) // 2
    return "\n\n".join(paragraphs[:middle]), "\n\n".join(paragraphs[middle:])


def window_feeds(original: Path, text: str) -> list[Feeds]:
    model = load(original)
    interface = describe(analyse(model), {})
    tokens = np.array(Text(original).encode(text, chat=False))
    windows = [part[None, :WINDOW_TOKENS] for part in np.array_split(tokens, WINDOWS)]
    return [step_feeds(model, interface, window, np.ones(window.shape, bool), {}) for window in windows]


def logits(session: onnxruntime.InferenceSession, feeds: list[Feeds]) -> Iterator[np.ndarray]:
    return (session.run(["logits"], each)[0][0] for each in feeds)


def by_onnxruntime(original: Path, output: Path, *, with_tied_head: bool) -> None:
    """Its default quantizer passes over a weight behind a Transpose, as a tied head is, unless that is folded."""
    model = ir.external_data.load_to_model(ir.load(original))
    for node in model.graph if with_tied_head else ():
        stored = matmul_weight(node)
        if stored is not None and not stored.is_transposed and node.op_type == "MatMul":
            weight = ir.val(f"{node.name}.weight", const_value=ir.tensor(tensor_of(stored.value).numpy().T.copy()))
            model.graph.register_initializer(weight)
            node.replace_input_with(1, weight)
    quantizer = MatMulNBitsQuantizer(ir.to_proto(model), block_size=BLOCK)
    quantizer.process()
    quantizer.model.save_model_to_file(str(output), use_external_data_format=True)


def candidates(folder: Path, calibration: Path, scratch: Path) -> Iterator[tuple[str, Path]]:
    for with_tied_head in (False, True):
        path = scratch / f"onnxruntime{with_tied_head}.onnx"
        by_onnxruntime(model_file(folder, optimized=False), path, with_tied_head=with_tied_head)
        yield f"onnxruntime, {'the head too' if with_tied_head else 'a tied head in float'}", path
    path = scratch / "ours.onnx"
    for weights, text in (("int4", "auto"), ("int4", calibration), ("int4", "none"), ("int8", "none")):
        compiler.quantize(folder, weights=weights, block=BLOCK, calibration=text).save(path)
        yield f"quantize --weights {weights} --calibration {Path(text).name}", path


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("folder", type=Path, help="of a model that `export` wrote")
    parser.add_argument("--text", type=Path, action="append", default=[], help="a further held-out text")
    args = parser.parse_args(argv)
    logging.getLogger().setLevel(logging.WARNING)  # importing onnxruntime's quantizer lowers it
    original = model_file(args.folder, optimized=False)
    first_half, second_half = manual_halves()
    texts = {"manual": second_half} | {path.name: decoded(path.read_bytes(), path) for path in args.text}
    feeds = {name: window_feeds(original, text) for name, text in texts.items()}
    session = onnxruntime.InferenceSession(original)
    expected = {name: list(logits(session, each)) for name, each in feeds.items()}
    with tempfile.TemporaryDirectory() as scratch:
        calibration = Path(scratch, "manual.txt")
        calibration.write_text(first_half, "utf-8")
        for label, path in candidates(args.folder, calibration, Path(scratch)):
            session = onnxruntime.InferenceSession(path)
            size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
            cells = [label, f"{size / 2**20:.0f} MiB"]
            for name, each in feeds.items():
                found = of_logits(zip(expected[name], logits(session, each), strict=True))
                cells.append(f"{name}: KL {found['kl_divergence']:.4f}, top-1 {found['top1_agreement']:.1%}")
            print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
