"""Symbolic integers as Python functions, for what is evaluated on every run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from runtime.graph import expr
from runtime.graph.expr import Atom, Call, Dim, Symbol

Nested: TypeAlias = "Dim | Sequence[Nested]"
_FUNCTIONS = {"floordiv": lambda a, b: a // b if b else 0, "min": min, "max": max}


def compiled(dims: Nested) -> Callable[[Mapping[str, int]], Any]:
    """A function from the symbols' values, by name, to `dims` as integers in tuples.

    It agrees with `expr.evaluate`, and walks no expression.
    """
    function: Callable[[Mapping[str, int]], Any] = eval(f"lambda sizes: {_source(dims)}", dict(_FUNCTIONS))
    return function


def _source(dims: Nested) -> str:
    if isinstance(dims, Sequence):
        return "(" + "".join(f"{_source(each)}, " for each in dims) + ")"
    return expr.render(dims, _spelled) or "0"


def _spelled(atom: Atom) -> str:
    if isinstance(atom, Call):
        return f"{atom.function}{_source(atom.args)}"
    assert isinstance(atom, Symbol)
    return f"sizes[{atom.name!r}]"
