"""Ctrl-C reaches the caller, and leaves the object usable."""

import sys
import threading

import pytest

from runtime.execution.interrupts import keeps_interrupts
from runtime.execution.locked_stream import LockedStream
from tests.support import LLAMA, run_apart


class Finalized:
    def __init__(self, error):
        self.error = error

    def __del__(self):
        raise self.error


def test_an_interrupted_generator(webgpu, exports):
    run_apart("tests.runtime.interrupted_use", "generator", webgpu, exports(LLAMA)[1])


def test_an_interrupted_session(webgpu):
    run_apart("tests.runtime.interrupted_use", "session", webgpu)


def test_only_an_interrupt_is_raised_from_a_finalizer(monkeypatch):
    dropped = []
    monkeypatch.setattr(sys, "unraisablehook", dropped.append)

    @keeps_interrupts
    def finalize(error):
        Finalized(error)

    with pytest.raises(KeyboardInterrupt):
        finalize(KeyboardInterrupt)
    finalize(OSError)
    assert [each.exc_type for each in dropped] == [OSError]
    assert sys.unraisablehook == dropped.append


def test_a_stream_does_not_go_on_without_the_item_that_an_interrupt_cost():
    def items():
        yield 1
        Finalized(KeyboardInterrupt)
        yield from (2, 3)

    stream = LockedStream(items(), threading.Lock())
    assert next(stream) == 1
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    assert list(stream) == []
