"""The flags of `generate` and `chat` that say how a token is chosen."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any, NamedTuple


class _Flag(NamedTuple):
    name: str
    neutral: float  # at which it has no effect
    help: str


_FLAGS = (
    _Flag("temperature", 0.0, "0 is greedy"),
    _Flag("top_k", 0, "sample among the N likeliest tokens"),
    _Flag("top_p", 1.0, "sample among the likeliest X of the probability"),
    _Flag("min_p", 0.0, "sample among the tokens that are at least X times as likely as the best"),
    _Flag("repetition_penalty", 1.0, "divide by X the logit of each token so far"),
    _Flag("presence_penalty", 0.0, "take X off the logit of each token in the reply"),
    _Flag("frequency_penalty", 0.0, "take X off it for each time that it is there"),
)
NEUTRAL = {flag.name: flag.neutral for flag in _FLAGS}


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_sampling_flags(command: ArgumentParser, *, defaults_from_files: bool) -> None:
    for flag in _FLAGS:
        shown_default = "from the generation files" if defaults_from_files else f"{flag.neutral:g}"
        command.add_argument(
            spelled(flag.name),
            type=type(flag.neutral),
            default=None if defaults_from_files else flag.neutral,
            metavar="N" if isinstance(flag.neutral, int) else "X",
            help=f"{flag.help} (default: {shown_default})",
        )
    command.add_argument(
        "--logit-bias", type=_bias, action="append", default=[], metavar="TOKEN=X", help="add X to a token id's logit"
    )
    command.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    command.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; may be repeated")


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a token id and a number, such as 17=-2.5") from None


def sampling_arguments(args: Namespace) -> dict[str, Any]:
    """The fields of `Sampling` for which the flags have a value."""
    given = {name: getattr(args, name) for name in NEUTRAL if getattr(args, name) is not None}
    return given | {"logit_bias": dict(args.logit_bias)}
