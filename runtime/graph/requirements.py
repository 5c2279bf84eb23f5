"""What the compiler assumed of a model's inputs. `fusewright.io` records it, and every run checks it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypeVar

import numpy as np

from runtime.errors import FeedError
from runtime.graph import expr

MAX_LENGTH = 1 << 30  # the fused ops count tokens in 32 bits, so no call is longer

# A number, a dimension as `(input, axis)`, or `(function, size, size)`.
Size: TypeAlias = int | tuple[Any, ...]
Feeds: TypeAlias = Mapping[str, Any]
Switch: TypeAlias = tuple[str, bool]  # the input that an If tests, and its value
Length = TypeVar("Length", bound=expr.Dim)

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "min": expr.minimum,
    "max": expr.maximum,
}
_FIELDS = {
    "binary": {"input"},  # it holds only 0 and 1
    "unpadded": {"input"},  # it holds only 1
    "count": {"input"},  # it lies between 0 and the maximum length
    "consecutive": {"input"},  # and also rises by 1 along its last axis
    "max_length": {"length"},  # of any dimension of an input
    "equal": {"size", "other"},
    "at_least": {"size", "other"},
    "broadcast": {"size", "other"},  # where the dimension `size` is 1, the feed is repeated to `other`
}
_REFUSAL = "the optimized model cannot take these inputs"


@dataclass(frozen=True)
class Requirement:
    kind: str
    input: str | None = None
    length: int | None = None
    size: Size | None = None
    other: Size | None = None
    when: Switch | None = None  # given if it concerns only one branch of a merged decoder

    @classmethod
    def from_json(cls, found: Mapping[str, Any]) -> Requirement:
        """Raises `KeyError` or `TypeError` if it is damaged."""
        if set(found) - {"when"} != {"kind", *_FIELDS[found["kind"]]}:
            raise TypeError("a requirement has other fields than its kind")
        if not isinstance(found.get("input", ""), str) or not isinstance(found.get("length", 0), int):
            raise TypeError("a requirement's input is a name, and its length a number")
        sizes = {name: _parse_size(found[name]) for name in ("size", "other") if name in found}
        if found["kind"] == "broadcast" and any(list(dimensions(size)) != [size] for size in sizes.values()):
            raise TypeError("a dimension is broadcast to another")
        return cls(**{**found, **sizes, "when": _parse_switch(found["when"]) if "when" in found else None})

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def dimensions(self) -> list[tuple[str, int]]:
        return [*dimensions(self.size or 0), *dimensions(self.other or 0)]

    def fits(self, ranks: Mapping[str, int]) -> bool:
        """Whether inputs of these ranks have all that it names."""
        has_input = self.input is None or self.input in ranks
        has_switch = self.when is None or self.when[0] in ranks
        return has_input and has_switch and all(0 <= axis < ranks.get(name, 0) for name, axis in self.dimensions())

    def applies_to(self, feeds: Feeds) -> bool:
        return self.when is None or bool(feeds[self.when[0]].all()) == self.when[1]


def _parse_switch(found: Any) -> Switch:
    match found:
        case [str(name), bool(value)]:
            return name, value
    raise TypeError(f"{found!r} is not an input with a truth value")


def _parse_size(found: Any) -> Size:
    match found:
        case int():
            return found
        case [str(name), int(axis)]:
            return name, axis
        case [str(function), left, right] if function in _FUNCTIONS:
            return function, _parse_size(left), _parse_size(right)
    raise TypeError(f"{found!r} is not a size")


def dimensions(size: Size) -> Iterator[tuple[str, int]]:
    if isinstance(size, int):
        return
    if len(size) == 2:
        yield size
    else:
        yield from dimensions(size[1])
        yield from dimensions(size[2])


def max_length(requirements: Iterable[Requirement]) -> int | None:
    return min((each.length for each in requirements if each.length is not None), default=None)


def conform(requirements: tuple[Requirement, ...], feeds: Feeds) -> dict[str, Any]:
    """The feeds, repeated along the axes that the original broadcasts. Raises `FeedError` for one that does not fit."""
    conformed = dict(feeds)
    requirements = tuple(each for each in requirements if each.applies_to(feeds))
    for requirement in requirements:
        if requirement.kind == "broadcast":
            _broadcast(requirement, conformed)
    for requirement in requirements:
        if requirement.kind in ("equal", "at_least"):
            _check_sizes(requirement, conformed, feeds)
        elif requirement.length is not None:
            _check_lengths(requirement.length, feeds)
    check_values(requirements, feeds)
    return conformed


def check_values(requirements: Sequence[Requirement], feeds: Feeds) -> None:
    """The part of `conform` that shapes do not settle."""
    for requirement in requirements:
        if requirement.input is not None and requirement.applies_to(feeds):
            _check_values(requirement, feeds[requirement.input], max_length(requirements) or MAX_LENGTH)


def inspected_inputs(requirements: Sequence[Requirement]) -> set[str]:
    """Those whose elements `conform` always reads. One that it may have to repeat is read only then."""
    names = {each.input for each in requirements if each.input is not None}
    return names | {each.when[0] for each in requirements if each.when is not None}


def evaluate(size: Size | None, length_of: Callable[[str, int], Length]) -> Length | int:
    """`length_of` gives an axis of an input, as a number or in symbols."""
    assert size is not None
    if isinstance(size, int):
        return size
    if len(size) == 2:
        return length_of(*size)
    result: Length = _FUNCTIONS[size[0]](evaluate(size[1], length_of), evaluate(size[2], length_of))
    return result


def _evaluate(size: Size | None, feeds: Feeds) -> int:
    return evaluate(size, lambda name, axis: int(feeds[name].shape[axis]))


def spelled(size: Size | None) -> str:
    if not isinstance(size, tuple):
        return str(size)
    if len(size) == 2:
        return f"{size[0]}.shape[{size[1]}]"
    function, left, right = size
    if function in ("+", "*"):  # a size is a sum of products, so it needs no brackets
        return f"{spelled(left)} {function} {spelled(right)}"
    return f"{function}({spelled(left)}, {spelled(right)})"


def _broadcast(requirement: Requirement, feeds: dict[str, Any]) -> None:
    name, axis = requirement.dimensions()[0]
    wanted = _evaluate(requirement.other, feeds)
    if feeds[name].shape[axis] == 1 and wanted > 1:
        feeds[name] = feeds[name].repeat(wanted, axis)


def _check_sizes(requirement: Requirement, conformed: Feeds, given: Feeds) -> None:
    size = _evaluate(requirement.size, conformed)
    other = _evaluate(requirement.other, conformed)
    if size == other or (size > other and requirement.kind == "at_least"):
        return
    names = dict.fromkeys(name for name, _ in requirement.dimensions())
    shapes = ", and ".join(f"input {name!r} has shape {list(given[name].shape)}" for name in names)
    if size == 0 and requirement.other == 1:
        raise FeedError(f"{_REFUSAL}: {shapes}, so it is empty")
    relation = "equal" if requirement.kind == "equal" else "be at least"
    raise FeedError(
        f"{_REFUSAL}: {shapes}, but {spelled(requirement.size)} must {relation} {spelled(requirement.other)}"
    )


def _check_lengths(limit: int, feeds: Feeds) -> None:
    for name, feed in feeds.items():
        shape = list(getattr(feed, "shape", ()))
        if max(shape, default=0) > limit:
            raise FeedError(f"{_REFUSAL}: input {name!r} has shape {shape}, and no dimension may exceed {limit}")


def _check_values(requirement: Requirement, feed: Any, limit: int) -> None:
    feed = np.atleast_1d(feed)
    if requirement.kind == "binary":
        rule = "must hold only 0 and 1"
        wrong = (feed != 0) & (feed != 1)
    elif requirement.kind == "unpadded":
        rule = "must hold only 1, since real tokens of this model would read the rows of padding tokens"
        wrong = feed != 1
    else:
        rule = f"must lie between 0 and {limit}"
        wrong = (feed < 0) | (feed > limit)
    if requirement.kind == "consecutive":
        rule += " and rise by 1 along its last axis"
        wrong[..., 1:] |= feed[..., 1:] != feed[..., :-1] + 1
    if wrong.any():
        index = np.argwhere(wrong)[0].tolist()
        raise FeedError(f"{_REFUSAL}: input {requirement.input!r} holds {feed[tuple(index)]} at {index}, and {rule}")
