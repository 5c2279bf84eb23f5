"""Bringing Ctrl-C to the caller when it arrives inside a finalizer."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def keeps_interrupts(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Raise, when `function` ends, a `KeyboardInterrupt` that Python could not raise while it ran.

    Python prints and drops an exception in a `__del__` method or a callback. Those run whenever device memory or a
    planner's expressions are freed.
    """

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if threading.get_ident() != threading.main_thread().ident:  # which alone gets signals
            return function(*args, **kwargs)
        outer_hook = sys.unraisablehook
        interrupted = False

        def hook(dropped: sys.UnraisableHookArgs) -> None:
            nonlocal interrupted
            if dropped.exc_type is KeyboardInterrupt:
                interrupted = True
            else:
                outer_hook(dropped)

        try:
            sys.unraisablehook = hook
            return function(*args, **kwargs)
        finally:
            if sys.unraisablehook is hook:
                sys.unraisablehook = outer_hook
            if interrupted:
                raise KeyboardInterrupt

    return call
