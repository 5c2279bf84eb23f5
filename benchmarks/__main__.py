"""Command line: `python -m benchmarks [ROW_PATTERN] [--json FILE]`."""

from __future__ import annotations

import argparse
import json
import platform
import sys
import tempfile
import warnings
from dataclasses import asdict
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from runtime.cli.terminal import guarded
from runtime.io.files import replacing

# The backend that a row needs, the module that measures it, and the work that it is given.
ROWS = {
    "cuda-decode-135m": ("cuda", "decode", "cuda decode smollm2-135m"),
    "cuda-decode-1b": ("cuda", "decode", "cuda decode llama-3.2-1b"),
    "cuda-decode-8b": ("cuda", "decode", "cuda decode llama-3.1-8b"),
    "cuda-prefill-1b": ("cuda", "decode", "cuda prefill llama-3.2-1b"),
    "cuda-decode-hybrid": ("cuda", "decode", "cuda decode qwen3.5-0.8b"),
    "cuda-sampled-1b": ("cuda", "serving", "cuda sampled llama-3.2-1b"),
    "cuda-batch-1b-32": ("cuda", "serving", "cuda batch llama-3.2-1b 32"),
    "cuda-batch-1b-128": ("cuda", "serving", "cuda batch llama-3.2-1b 128"),
    "cuda-mixed-1b": ("cuda", "serving", "cuda mixed llama-3.2-1b"),
    "cuda-mixed-hybrid": ("cuda", "serving", "cuda mixed qwen3.5-0.8b"),
    "cuda-turn-1b": ("cuda", "serving", "cuda turn llama-3.2-1b"),
    "cuda-serve-8b": ("cuda", "http_serving", "cuda llama-3.1-8b"),
    "cuda-verify-1b": ("cuda", "drafting", "cuda step llama-3.2-1b 7"),
    "cuda-verify-hybrid": ("cuda", "drafting", "cuda step qwen3.5-0.8b 2"),
    "cuda-draft-right": ("cuda", "drafting", "cuda reply llama-3.2-1b 7"),
    "cuda-draft-useless": ("cuda", "drafting", "cuda reply llama-3.2-1b 0"),
    "cuda-session-1b": ("cuda", "session_loop", "llama-3.2-1b"),
    **{
        f"cuda-gqa-{work}": ("cuda", "attention", work)
        for kind, sizes in (("prefill", "2k 8k 2047 h64 h256 bf16 padded"), ("decode", "4k 32k b8 b32 h64 h256"))
        for work in (f"{kind}-{size}" for size in sizes.split())
    },
    "cuda-gdn-prefill-2k": ("cuda", "recurrence", "cuda-2k"),
    "cuda-gdn-prefill-8k": ("cuda", "recurrence", "cuda-8k"),
    "cuda-gdn-decode": ("cuda", "recurrence", "cuda-decode"),
    "cuda-gdn-decode-b64": ("cuda", "recurrence", "cuda-decode-b64"),
    "cuda-dsa-decode": ("cuda", "sparse", "cuda-decode"),
    "cuda-dsa-decode-8k": ("cuda", "sparse", "cuda-decode-8k"),
    "cuda-dsa-decode-128k": ("cuda", "sparse", "cuda-decode-128k"),
    "cuda-dsa-prefill": ("cuda", "sparse", "cuda-prefill"),
    **{f"cuda-latent-{work}": ("cuda", "latent", work) for work in ("b32", "32k")},
    "cuda-prefill-v32": ("cuda", "sparse_prefill", "16000"),
    **{f"cuda-experts-{work}": ("cuda", "experts", f"cuda-{work}") for work in ("1", "32", "2k", "oss-2k")},
    "cuda-decode-moe": ("cuda", "experts_decode", "cuda qwen3-30b-a3b 8"),
    **{f"cuda-indexer-{work}": ("cuda", "indexer", work) for work in ("decode", "decode-128k", "prefill")},
    **{f"cuda-int4-m{rows}": ("cuda", "quantized", f"llama-3.1-8b {rows}") for rows in (1, 16, 64)},
    "cuda-decode-8b-int4": ("cuda", "quantized", "llama-3.1-8b token"),
    **{f"cuda-encoder-{batch}": ("cuda", "encoder", batch) for batch in ("1", "32")},
    "webgpu-decode-135m": ("webgpu", "decode", "webgpu decode smollm2-135m"),
    "webgpu-decode-1b-int4": ("webgpu", "decode", "webgpu decode llama-3.2-1b int4"),
    "webgpu-prefill-1b-int4": ("webgpu", "decode", "webgpu prefill llama-3.2-1b int4"),
    "webgpu-decode-hybrid": ("webgpu", "decode", "webgpu decode qwen3.5-0.8b"),
    **{f"webgpu-matmul-{rows}": ("webgpu", "products", rows) for rows in ("m1", "m16", "m128", "m2048")},
    "webgpu-splitk-encoder": ("webgpu", "products", "encoder"),
    "webgpu-gqa-prefill-2k": ("webgpu", "attention", "webgpu-prefill-2k"),
    "webgpu-gdn-prefill-2k": ("webgpu", "recurrence", "webgpu-2k"),
    "webgpu-gdn-decode": ("webgpu", "recurrence", "webgpu-decode"),
    "webgpu-dsa-decode": ("webgpu", "sparse", "webgpu-decode"),
    "webgpu-experts-1": ("webgpu", "experts", "webgpu-1"),
    "compile-135m": ("cpu", "compile_time", "smollm2-135m"),
}


def _run(pattern: str, json_path: Path | None) -> int:
    from runtime.backends.devices import open_device
    from runtime.errors import BackendError

    names = [name for name in ROWS if any(fnmatch(name, f"*{part.strip()}*") for part in pattern.split(","))]
    if not names:
        raise ValueError(f"no row matches {pattern!r}; the rows are {', '.join(ROWS)}")
    warnings.filterwarnings("ignore", "the route and recipe metadata")  # single ops are built without it
    device_name, rows = f"CPU ({platform.machine()})", {}
    for name in names:
        backend, module, shape = ROWS[name]
        try:
            device = open_device(backend)
            if device and "llvmpipe" in device.name:
                raise BackendError("the peer needs a hardware adapter")
            with tempfile.TemporaryDirectory() as folder:
                found = import_module(f"benchmarks.{module}").measure(shape, Path(folder))
        except (BackendError, ModuleNotFoundError) as error:
            hint = "; install the extra: pip install '.[bench]'" * isinstance(error, ModuleNotFoundError)
            print(f"{name}: skipped: {error}{hint}", file=sys.stderr)
            continue
        device_name = device.name if device else device_name
        rows[name] = asdict(found)
        times = f"ours {found.ours_us:12.1f} us  peer {found.peer_us:12.1f} us"
        print(f"{name:22} {times}  ratio {found.peer_us / found.ours_us:5.2f}  error {found.error:.1e}", flush=True)
        if json_path:  # after each row, so that an interrupted run keeps what it measured
            with replacing(json_path) as (scratch,):
                scratch.write_text(json.dumps({"device": device_name, "rows": rows}, indent=2) + "\n")
    if not rows:
        raise ValueError("none of these rows can run on this machine")
    print(f"on {device_name}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time Fusewright beside its peers.")
    parser.add_argument("pattern", nargs="?", default="*", metavar="ROW_PATTERN", help=f"from {', '.join(ROWS)}")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    return guarded(lambda: _run(args.pattern, args.json))


if __name__ == "__main__":
    sys.exit(main())
