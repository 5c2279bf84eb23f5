"""The tokens whose being padding can change an element."""

from __future__ import annotations

from collections.abc import Mapping

from runtime.graph import expr
from runtime.graph.expr import Atom, Dim
from runtime.graph.facts import Index
from runtime.graph.requirements import MAX_LENGTH
from runtime.ops.independence.dependence import Dependences, Tokens

Marks = tuple[Tokens, ...]

ANY_TOKEN = Tokens(expr.index("any row", MAX_LENGTH), expr.index("any slot", MAX_LENGTH))  # no index names it


class Mixes(Exception):
    """A real token's element reads that of a padding token."""


def slot_of(token: Tokens) -> Dim:
    assert token.slot is not None
    return token.slot


def tokens_in(dependences: Dependences) -> Marks:
    return tuple(dict.fromkeys(each for each in dependences if isinstance(each, Tokens)))


def symbols_in(marks: Marks) -> set[expr.Symbol]:
    return expr.symbols(*(each.row for each in marks), *map(slot_of, marks))


def are_named_by(at: Index, marks: Marks) -> bool:
    """Whether the index of an element says which tokens these are."""
    return {symbol for symbol in symbols_in(marks) if symbol.end is not None} <= expr.symbols(*at)


def substituted(marks: Marks, mapping: Mapping[Atom | None, Dim]) -> Marks:
    return tuple(Tokens(expr.substitute(each.row, mapping), expr.substitute(slot_of(each), mapping)) for each in marks)
