"""Errors that outlive the step in which they were raised."""

from __future__ import annotations

import traceback

from runtime.errors import FeedError


def described(error: BaseException) -> str:
    return str(error) or type(error).__name__


def without_frames(error: BaseException) -> BaseException:
    """Turn the tracebacks of an error and its causes into notes. Their frames would keep the model's memory alive."""
    pending: list[BaseException | None] = [error]
    while pending:
        each = pending.pop()
        if each is None or each.__traceback__ is None:
            continue
        frames = "".join(traceback.format_tb(each.__traceback__)).rstrip()
        each.add_note(f"In the step:\n{frames}")
        each.__traceback__ = None
        pending += [each.__cause__, each.__context__]
    return error


def callback_failure(argument: str, error: BaseException) -> FeedError:
    """For an error of the function that the user has given as that argument."""
    failure = FeedError(f"{argument} has failed: {described(error)}")
    failure.__cause__ = without_frames(error)
    return failure
