"""Habits that make code hard to read, and that ruff does not find. `python -m tests.style PATH...` lists them."""

import ast
import sys
from pathlib import Path

COLUMNS = 120
OWN = ("self", "cls")


def _is_text_or_list(node):
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text or isinstance(node, ast.JoinedStr | ast.List)


def _is_condition(node):
    is_call = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("bool", "isinstance", "any", "all")
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_call or is_negation or isinstance(node, ast.Compare | ast.BoolOp)


def _fault(node):
    match node:
        case ast.Assign(targets=[ast.Tuple()], value=ast.Tuple()):
            return "several assignments on one line"
        case ast.IfExp() if any(isinstance(inner, ast.IfExp) for inner in (node.body, node.orelse)):
            return "a conditional expression inside another"
        case ast.BinOp(op=ast.Mult()) if _is_text_or_list(node.left) and _is_condition(node.right):
            return "text or a list times a condition"
        case ast.Attribute(attr=name) if name.startswith("_") and not name.startswith("__"):
            if getattr(node.value, "id", "") not in OWN and name not in ("_replace", "_asdict"):
                return f"another object's private name {name}"
        case ast.ImportFrom(names=names) if any(alias.name.startswith("_") for alias in names):
            return "an import of a private name"
    return None


def faults(path):
    text = path.read_text("utf-8")
    if path.suffix != ".py":
        long_lines = [number for number, line in enumerate(text.splitlines(), 1) if len(line) > COLUMNS]
        return [f"{path}:{number}: more than {COLUMNS} columns" for number in long_lines]
    return [f"{path}:{node.lineno}: {fault}" for node in ast.walk(ast.parse(text)) if (fault := _fault(node))]


def sources(path):
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    return [each for each in found if each.suffix in (".py", ".cu", ".wgsl")]


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        for source in sources(Path(argument)):
            for line in faults(source):
                print(line)
