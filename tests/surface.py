"""What users can rely on, as a flat dict: signatures, attributes, errors, flags, route names and the keys of reports.

An addition gives new entries and leaves the others as they are. To pin a release, run this file in its checkout:

    PYTHONPATH=. python PATH/TO/surface.py webgpu > tests/released/surface-COMMIT.json

It therefore uses only what every release has.
"""

import argparse
import dataclasses
import inspect
import io
import json
import runpy
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

import compiler
import runtime
from benchmarks.__main__ import ROWS
from benchmarks.row import Measurement
from compiler import console
from models.errors import ExportError
from runtime import errors
from tests import support

ROOT = Path(compiler.__file__).parents[1]
OPTIMIZED = ROOT / "tests/released/version1.opt.onnx"
MODULE_COMMANDS = ("compiler", "runtime", "models", "benchmarks", "benchmarks.report")
# Under these keys, this many levels are keyed by the names of nodes, ops, routes or regions, which are data.
DATA_LEVELS = {"routes": 1, "ruled_out": 2, "recipes": 2, "before": 1, "after": 1, "inputs": 1, "symbols": 1}


def signature(name, function):
    """Keyword-only parameters have no position. A new parameter changes an entry unless old calls still work."""
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_"):
            continue
        described = parameter.kind.description
        if parameter.kind != parameter.KEYWORD_ONLY:
            described += f" at {position}"
        if parameter.default is not parameter.empty:
            described += f", default {parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            required.append(parameter.name)
        yield f"{name}({parameter.name})", described
    yield f"{name} requires", sorted(required)


def attributes(name, instance):
    for attribute in dir(instance):
        if attribute.startswith("_"):
            continue
        value = getattr(instance, attribute)
        if not inspect.ismethod(value):
            yield f"{name}.{attribute}", type(value).__name__
        elif value.__self__ is instance:
            yield from signature(f"{name}.{attribute}", value)


def python_interface(result):
    for package in (compiler, runtime):
        for name in package.__all__:
            yield f"{package.__name__}.__all__ has {name}", True
            offered = getattr(package, name)
            if not (inspect.isclass(offered) and issubclass(offered, Exception)):
                yield from signature(f"{package.__name__}.{name}", offered)
    session = runtime.InferenceSession(OPTIMIZED, "cpu")
    yield from attributes("Result", result)
    yield from attributes("InferenceSession", session)
    yield from attributes("NodeArg", session.get_inputs()[0])
    yield from attributes("Generator", runtime.Generator(OPTIMIZED, "cpu"))
    yield from signature("compiler.console.main", console.main)
    for error in (*filter(inspect.isclass, vars(errors).values()), ExportError):
        for base in error.__mro__[1:-1]:
            yield f"{error.__module__}.{error.__name__} is a {base.__name__}", True


class _ParserFound(BaseException):
    pass


def parser_of(main):
    def stop(parser, *_):
        raise _ParserFound(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            main()
    except _ParserFound as found:
        return found.args[0]
    raise AssertionError("the command parsed no arguments")


def flags(command, parser):
    """A positional argument goes by its position, because its name is not typed."""
    actions = vars(parser)["_actions"]
    positionals = [action for action in actions if not action.option_strings]
    required = []
    for action in actions:
        names = action.option_strings or [f"argument {positionals.index(action)}"]
        if action.required:
            required.append(names[-1])
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from flags(f"{command} {name}", subparser)
            continue
        value_type = action.type.__name__ if action.type in (int, float, Path) else "text"
        described = f"{type(action).__name__}, {value_type}, nargs {action.nargs}, default {action.default!r}"
        for name in names:
            yield f"{command} {name}", described
            for choice in action.choices or ():
                yield f"{command} {name} takes {choice}", True
    yield f"{command} requires", required


def command_lines():
    yield from flags("fusewright", parser_of(console.main))
    for module in MODULE_COMMANDS:
        path = ROOT / module.replace(".", "/")
        path = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
        parser = parser_of(lambda path=path: runpy.run_path(str(path), run_name="__main__"))
        yield from flags(f"python -m {module}", parser)
    for row in ROWS:
        yield f"python -m benchmarks has the row {row}", True
    for field in dataclasses.fields(Measurement):
        yield f"python -m benchmarks --json: .rows.*.{field.name}", True


def printed(*words):
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        console.main([str(word) for word in words])
    return output.getvalue()


def route_names():
    """The message that refuses an unknown route lists those that there are."""
    for backend, device in (("cuda", "h100"), ("webgpu", "webgpu-baseline")):
        for op in ("gqa", "dsa", "gdn", "matmul"):
            message = printed("estimate", OPTIMIZED, "--backend", backend, "--device", device, "--route", f"{op}=?")
            for name in message.strip().split("; it has ")[1].split(", "):
                yield f"{op} on {backend} has the route {name}", True


def keys(path, value, data_levels=0):
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item)
    elif isinstance(value, dict) and data_levels:
        for item in value.values():
            yield from keys(f"{path}.*", item, data_levels - 1)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}", True
            yield from keys(f"{path}.{key}", item, DATA_LEVELS.get(key, 0))


def session_report(backend):
    """Of a model that has a node with a route and a recipe, and a node that no GPU backend has a kernel for."""
    graph = support.Graph()
    square = np.eye(64, dtype=np.float32)
    model = graph.model(graph.Det(graph.MatMul(graph.input("x", np.float32, square.shape), square)))
    session = runtime.InferenceSession(model.SerializeToString(), backend)
    session.run(None, {"x": square})
    return session.report()


def report_keys(result, gpu):
    for kind, backend in (("cpu", "cpu"), ("a GPU", gpu)):
        yield from keys(f"InferenceSession.report on {kind}: ", session_report(backend))
        yield from keys(f"Generator.report on {kind}: ", runtime.Generator(OPTIMIZED, backend, 32).report())
    for where in (["--backend", "cpu"], ["--backend", "cuda", "--device", "h100"]):
        estimate = printed("estimate", OPTIMIZED, "--json", "--context", 32, *where)
        yield from keys(f"estimate --json on {where[1]}: ", json.loads(estimate))
    # The miss is made up, because a later release may fuse whatever an earlier one missed.
    missed = {"version": 1, "pass": "attention", "status": "missed", "op": "", "anchor": "", "reason": "", "hint": ""}
    yield from keys("log: ", result.log)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.opt.onnx")
        dataclasses.replace(result, log=[*result.log, missed]).save(path)
        yield from keys("inspect --json: ", json.loads(printed("inspect", path, "--json")))


def surface(gpu):
    """`gpu` names the GPU backend whose reports are read."""
    result = compiler.optimize(ROOT / "models/demo/model.onnx")
    return dict(sorted([*python_interface(result), *command_lines(), *route_names(), *report_keys(result, gpu)]))


if __name__ == "__main__":
    entries = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface(sys.argv[1]).items()]
    print("{", ",\n".join(entries), "}", sep="\n")
