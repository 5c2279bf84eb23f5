"""Ctrl-C at many points of a call. A fault may abort or hang, so each scenario runs in a process of its own."""

import itertools
import signal
import sys
import time

import numpy as np
import pytest

import runtime
from tests.runtime.session.test_control_flow import indexing_loop

POINTS = 30
SIGNALS = 15


def interrupt_at(point, call):
    """Raise where Python looks for signals, which is as a function starts or a built-in one returns, at the `point`-th
    such place in `call`. Returns how many there are, if they are fewer.
    """
    counter = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(counter) == point:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(counter)


def check_points(call, is_right):
    """The number of places varies a little, with how often the device is polled."""
    assert is_right()
    count = interrupt_at(-1, call)
    for point in np.random.default_rng(0).permutation(count)[:POINTS]:
        try:
            passed = interrupt_at(point, call)
        except KeyboardInterrupt:
            pass
        else:
            assert passed <= point, f"the interrupt at {point} was dropped"
        assert is_right(), point


def check_signals(call, is_right):
    """A real signal mostly arrives while the host waits for a buffer to be mapped."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in np.random.default_rng(0).uniform(1e-3, 2e-2, SIGNALS):
        deadline = time.monotonic() + 5
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while time.monotonic() < deadline:
                call()
        assert is_right()


def check(call, is_right):
    check_points(call, is_right)
    if hasattr(signal, "setitimer"):
        check_signals(call, is_right)


def generator(backend, path):
    wanted = list(runtime.Generator(path, "cpu", 16).generate([9, 8], 4))
    ours = runtime.Generator(path, backend, 16)
    check(lambda: list(ours.generate([5, 17, 99], 3)), lambda: list(ours.generate([9, 8], 4)) == wanted)


def session(backend):
    """The loop frees device memory as it runs, and its feed is changed in place between runs."""
    random = np.random.default_rng(0)
    feeds = {"x": np.zeros((3, 2, 8), np.float32), "trips": np.array(2)}
    ours = runtime.InferenceSession(indexing_loop(), backend)
    cpu = runtime.InferenceSession(indexing_loop(), "cpu")

    def is_right():
        feeds["x"][...] = random.normal(size=feeds["x"].shape)
        pairs = zip(ours.run(None, feeds), cpu.run(None, feeds), strict=True)
        return all(np.allclose(found, wanted, rtol=1e-4, atol=1e-4) for found, wanted in pairs)

    check(lambda: ours.run(None, feeds), is_right)


if __name__ == "__main__":
    scenario, *arguments = sys.argv[1:]
    {each.__name__: each for each in (generator, session)}[scenario](*arguments)
