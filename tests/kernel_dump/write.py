"""A dump is a folder: `launches/WORKLOAD.DEVICE.json` lists the plans, and `kernels/` holds each source once."""

import hashlib
import json
import re
import warnings

from runtime.backends.described import DEVICES
from runtime.plan.codegen.launch import Launch
from tests.kernel_dump.workloads import workloads
from tests.null_device import null_device


def write_dump(folder, only, models):
    (folder / "launches").mkdir(parents=True, exist_ok=True)
    (folder / "kernels").mkdir(exist_ok=True)
    warnings.filterwarnings("ignore", "the route and recipe metadata")  # single ops are built without it
    count = 0
    for workload in workloads(models):
        for device_name in workload.devices:
            name = re.sub(r"[^\w.+-]+", "_", f"{workload.name}.{device_name}")
            if re.search(only, name):
                record = _planned(workload, DEVICES[device_name], folder / "kernels")
                (folder / "launches" / f"{name}.json").write_text(json.dumps(record, indent=1))
                count += 1
    print(f"wrote {count} launch lists to {folder}")


def _planned(workload, target, kernels):
    with null_device(target) as device:
        try:
            report = workload.run()
        except ValueError as refusal:
            report = {"refused": str(refusal)}
    plans = [_launch_list(*plan, kernels) for plan in zip(device.plans, device.spans, strict=True)]
    return {"report": report, "plans": plans}


def _launch_list(launches, spans, kernels):
    numbers = {}  # buffers are numbered in the order of their first use

    def place(buffer):
        number = numbers.setdefault(buffer, len(numbers))
        span = spans[buffer]
        return f"#{number} {buffer.kind} {buffer.dtype.name} {span.size} bytes at {span.offset}"

    return [
        _kernel(launch, place, kernels) if isinstance(launch, Launch) else _library_call(launch, place)
        for launch in launches
    ]


def _kernel(launch, place, kernels):
    file = hashlib.sha256(launch.source.encode()).hexdigest()[:16] + ".txt"
    (kernels / file).write_text(launch.source)
    bindings = zip(launch.buffers, launch.starts, launch.writable, strict=True)
    return {
        "label": launch.label,
        "source": file,
        "groups": str(launch.groups),
        "threads": launch.threads,
        "shared_bytes": launch.shared_bytes,
        "bindings": [f"{place(buffer)} from {start}, writable {writable}" for buffer, start, writable in bindings],
        "tensor_maps": str([tuple(tensor_map) for tensor_map in launch.tiled]),
        "work": [str(count) for count in launch.work],
    }


def _library_call(gemm, place):
    return {
        "label": gemm.label,
        "sizes": [str(size) for size in (gemm.m, gemm.n, gemm.k)],
        "bindings": [place(buffer) for buffer in (gemm.x, gemm.weight, gemm.out)],
    }
