"""What `verify` found, and how it is printed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field


@dataclass
class Outcome:
    """Steps that share a title keep the largest error of each output."""

    tolerance: float
    errors: dict[str, dict[str, float]] = field(default_factory=dict)  # by title, then by output
    details: dict[str, str] = field(default_factory=dict)  # by title: the inputs of its worst step
    notes: list[str] = field(default_factory=list)
    tokens: int = 0
    left_out: int = 0  # of those, because rounding may have sent one to another expert

    @property
    def worst(self) -> float:
        return max((error for step in self.errors.values() for error in step.values()), default=0.0)

    @property
    def passed(self) -> bool:
        return bool(self.errors) and self.worst <= self.tolerance and not self._is_all_left_out

    @property
    def _is_all_left_out(self) -> bool:
        return 0 < self.tokens <= self.left_out

    def count_tokens(self, tokens: int, left_out: int) -> None:
        self.tokens += tokens
        self.left_out += left_out

    def add(self, title: str, errors: Mapping[str, float], detail: str = "") -> None:
        """A step with a `detail` gets a line of its own, and one without it a column of the table."""
        if not errors:
            return
        known = self.errors.setdefault(title, {})
        if detail and max(errors.values()) >= max(known.values(), default=0.0):
            self.details[title] = detail
        for name, error in errors.items():
            known[name] = max(error, known.get(name, 0.0))

    def lines(self) -> Iterator[str]:
        yield from self.notes
        if self.left_out:
            cause = "each is, or follows, one whose last expert and the next had nearly the same score"
            yield f"{self.left_out} of {self.tokens} tokens are not compared: {cause}"
        yield from self._table()
        width = max(map(len, self.details), default=0)
        for title, detail in self.details.items():
            name, error = max(self.errors[title].items(), key=lambda item: item[1])
            yield f"{title:{width}}  {error:.1e} in {name}, with {detail}"
        verdict = "ok" if self.passed else "FAILED"
        yield f"{verdict}: the largest error is {self.worst:.1e}, and the limit {self.tolerance:.0e}"

    def _table(self) -> Iterator[str]:
        columns = {title: errors for title, errors in self.errors.items() if title not in self.details}
        if not columns:
            return
        outputs = list(dict.fromkeys(name for errors in columns.values() for name in errors))
        width = max(map(len, ["relative error", *outputs]))
        yield "relative error".ljust(width) + "".join(f"  {title:>8}" for title in columns)
        for name in outputs:
            row = name.ljust(width)
            for title, errors in columns.items():
                cell = f"{errors[name]:.1e}" if name in errors else "-"
                row += f"  {cell:>{max(len(title), 8)}}"
            yield row
