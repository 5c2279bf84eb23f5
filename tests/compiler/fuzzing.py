"""Seeded damage to tiny models, their logs and their metadata. No command may answer it with a traceback.

`python -m tests.compiler.fuzzing FIRST_SEED COUNT` runs each seed in a process of its own, so crashes and hangs show.
"""

import contextlib
import io
import json
import os
import random
import signal
import sys
import tempfile
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

import compiler
import fusewright
from tests.compiler.test_verify import attention, prefix, recurrence
from tests.passes.spellings import Layer, Spelling

INTEGERS = (0, 1, -1, 2, 3, 7, -7, 8, 9, 10, 16, 255, 2**31 - 1, 2**31, 2**63 - 1, -(2**63))
TEXTS = ("", "0", "-1", "-4096", "x", "past", "state", "tokens", "mask", "../x", "9" * 30, "\0", "é\n")
JSON_VALUES = (None, True, 1.5, float("nan"), 10**400, "\ud800", [], [[]], [1], ["x"], {}, {"x": 1}, *INTEGERS, *TEXTS)
OP_TYPES = ("Add", "Softmax", "Reshape", "Constant", "If", "Scan", "Gather", "Cast", "TopK", "Range", "Split", "Einsum")
OPTIMIZE = "optimize m.onnx -o out.onnx"
INSPECT = ("inspect m.onnx --html page.html", "inspect m.onnx --json")
ESTIMATE = "estimate m.onnx --backend cuda --device a100 --context 16"
RUN = "run m.onnx --backend cpu"


@dataclass(frozen=True)
class Sample:
    original: bytes
    optimized: bytes
    log: list


@cache
def samples():
    demo = onnx.load(Path(__file__).parents[2] / "models/demo/model.onnx")
    found = []
    for model in (Layer(Spelling(window=5)).model, attention(prefix), recurrence(), demo):
        result = compiler.optimize(model)
        found.append(Sample(model.SerializeToString(), ir.to_proto(result.model).SerializeToString(), result.log))
    return found


def places(message):
    """Each field that is set in a protobuf message or below it, with the message that has it."""
    for field, contents in message.ListFields():
        yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for child in [contents] if isinstance(contents, Message) else contents:
                yield from places(child)


def damage_field(model, chance):
    """Every kind of field is as likely as any other, however rare it is."""
    by_kind = {}
    for message, field in places(model):
        by_kind.setdefault(field.full_name, []).append((message, field))
    weights = [4 if "Node" in kind or "Attribute" in kind or "Dimension" in kind else 1 for kind in by_kind]
    kind = chance.choices(list(by_kind.values()), weights)[0]
    message, field = chance.choice(kind)
    contents = getattr(message, field.name)
    other = getattr(chance.choice(kind)[0], field.name)
    with contextlib.suppress(ValueError, TypeError):  # a number that the field cannot hold
        if chance.random() < 0.15 or isinstance(contents, Message):
            message.ClearField(field.name)
        elif isinstance(contents, str | bytes | int | float):
            setattr(message, field.name, other_value(field, contents, other, chance))
        elif chance.random() < 0.25:
            contents.append(chance.choice(other))
        elif chance.random() < 0.3 or field.type == FieldDescriptor.TYPE_MESSAGE:
            del contents[chance.randrange(len(contents))]
        else:
            contents[chance.randrange(len(contents))] = other_value(field, contents[0], chance.choice(other), chance)
    return f"{field.full_name} of {getattr(message, 'name', '')!r} = {str(getattr(message, field.name))[:60]!r}"


def other_value(field, value, other, chance):
    if isinstance(value, bytes):
        number = chance.choice(INTEGERS).to_bytes(8, "little", signed=True)
        return chance.choice([value[:-1], other, (number + value[8:])[: len(value)]])
    if isinstance(value, str):
        return chance.choice([other, other, chance.choice(OP_TYPES if field.name == "op_type" else TEXTS)])
    return chance.choice([0.0, -1.0, float("nan"), float("inf")] if isinstance(value, float) else INTEGERS)


def damage_operand(model, chance):
    """Another value in a small integer constant, such as a shape or an axis, or another earlier operand."""
    constants = [tensor for tensor in model.graph.initializer if tensor.data_type == 7 and tensor.raw_data]
    if constants and chance.random() < 0.5:
        tensor = chance.choice(constants)
        array = onnx.numpy_helper.to_array(tensor).copy()
        array.flat[chance.randrange(array.size)] = chance.choice(INTEGERS)
        tensor.raw_data = array.tobytes()
        return f"{tensor.name} = {array.ravel()[:8]}"
    index = chance.randrange(len(model.graph.node))
    node = model.graph.node[index]
    earlier = [name for each in model.graph.node[: index + 1] for name in each.input]
    if node.input:
        node.input[chance.randrange(len(node.input))] = chance.choice(earlier)
    return f"{node.name} reads {list(node.input)}"


def damage_json(root, chance):
    """Replace or delete a value at any depth."""
    container = root
    path = []
    while True:
        key = chance.choice(list(container) if isinstance(container, dict) else range(len(container)))
        path.append(key)
        if not (isinstance(container[key], dict | list) and container[key] and chance.random() < 0.8):
            break
        container = container[key]
    if chance.random() < 0.15:
        del container[key]
        return f"{path} deleted"
    container[key] = chance.choice(JSON_VALUES)
    return f"{path} = {container[key]!r:.40}"


def damage_metadata(model, chance):
    on_nodes = [entry for node in model.graph.node for entry in node.metadata_props if entry.value.startswith("{")]
    entry = chance.choice(on_nodes if on_nodes and chance.random() < 0.3 else model.metadata_props)
    if chance.random() < 0.05:
        entry.value = "[" * 100_000
        return f"{entry.key} nested"
    fields = json.loads(entry.value)
    what = damage_json(fields, chance)
    entry.value = json.dumps(fields)
    return f"{entry.key} {what}"


def make_external(model):
    with open("weights.bin", "wb") as file:
        for tensor in [tensor for tensor in model.graph.initializer if len(tensor.raw_data) > 100][:3]:
            onnx.external_data_helper.set_external_data(tensor, "weights.bin", file.tell(), len(tensor.raw_data))
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")


def write_case(seed):
    """Write damaged files to the current folder. Returns the damage in words, and the commands that read it."""
    chance = random.Random(seed)
    sample = chance.choices(samples(), (4, 3, 3, 1))[0]
    kind = chance.choice(["field"] * 4 + ["operand", "operand", "bytes", "log", "metadata", "metadata"])
    is_optimized = kind in ("log", "metadata") or chance.random() < 0.4
    model = onnx.ModelProto.FromString(sample.optimized if is_optimized else sample.original)
    log = json.loads(json.dumps(sample.log))
    commands = [*INSPECT, ESTIMATE, RUN, OPTIMIZE] if is_optimized else [OPTIMIZE, RUN]
    if chance.random() < 0.3:
        make_external(model)
    what = ""
    if kind == "log":
        what = damage_json(log, chance)
        commands = INSPECT
    elif kind != "bytes":
        what = {"field": damage_field, "operand": damage_operand, "metadata": damage_metadata}[kind](model, chance)
    raw = bytearray(model.SerializeToString())
    if kind == "bytes":  # near a name, since most other bytes are weights
        name = chance.choice([name for node in model.graph.node for name in (node.name, *node.input)]).encode()
        place = chance.choice([raw.find(name), raw.rfind(name)]) + chance.randrange(-4, 24)
        raw[place % len(raw)] = chance.randrange(256)
        what = f"near {name!r}"
    Path("m.onnx").write_bytes(raw)
    Path("m.rewrites.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in log))
    return f"{kind}: {what}", commands


def check(command):
    """The command succeeds, or refuses with exit status 2 and one line. Returns that line."""
    errors = io.StringIO()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
        status = fusewright.main(command.split())
    lines = [line for line in errors.getvalue().splitlines() if not line.startswith("warning: ")]
    assert (status, len(lines)) in ((0, 0), (2, 1)), f"status {status}: {errors.getvalue()}"
    return "".join(lines)


def report(seed):
    """Print each command that fails. Runs in a child."""
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    signal.signal(signal.SIGPROF, signal.default_int_handler)  # a command that takes too long ends with status 130
    signal.setitimer(signal.ITIMER_PROF, 3)
    resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
    what, commands = write_case(seed)
    for command in commands:
        try:
            check(command)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            where = " ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
            print(f"seed {seed}, {command.split()[0]}, {what}\n    {error!r:.200} at {where}", flush=True)
            return


def main(seeds):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # so that no child has to import
        Path("m.onnx").write_bytes(samples()[0].optimized)
        for command in (OPTIMIZE, *INSPECT, ESTIMATE, RUN):
            check(command)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if (child := os.fork()) == 0:
                try:
                    report(seed)
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
            if status := os.waitpid(child, 0)[1]:
                print(f"seed {seed}, {write_case(seed)[0]}\n    killed by signal {os.WTERMSIG(status)}", flush=True)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    main(range(first, first + count))
