"""Any public object may be called from any thread."""

from functools import partial

import compiler
from runtime.backends.tuned_routes import remember_tuned_routes, tuned_routes
from runtime.backends.wgpu_waiting import Waiter
from runtime.graph import expr
from runtime.io import cache_folder
from runtime.plan.ir import scalar
from tests.runtime.threaded_use import many_objects, one_generator, one_session, together
from tests.support import LLAMA, run_apart


def play(scenario, backend, path):
    """Only a device can abort the process."""
    if backend == "cpu":
        scenario(backend, path)
    else:
        run_apart(scenario.__module__, scenario.__name__, backend, path)


def test_threads_share_a_generator(backend, exports):
    play(one_generator, backend, exports(LLAMA)[1])


def test_threads_share_a_session(backend, exports):
    play(one_session, backend, exports(LLAMA)[1])


def test_objects_in_different_threads_share_a_device(gpu, exports):
    play(many_objects, gpu, exports(LLAMA)[1])


def test_optimizing_in_two_threads_gives_what_it_gives_in_one(exports, tmp_path):
    original, optimized = exports(LLAMA)

    def optimize(folder):
        path = tmp_path / folder / optimized.name
        compiler.optimize(original).save(path)
        return path.read_bytes()

    assert together(partial(optimize, "a"), partial(optimize, "b")) == [optimized.read_bytes()] * 2


def test_equal_expressions_are_one_object_in_all_threads():
    def build():
        made = []
        for extent in range(2, 1000):
            made.append(scalar.argument(f"x{extent}") * scalar.argument("y"))
            made.append(scalar.dim(expr.minimum(expr.index("i", extent), 7)))
            if extent % 100 == 0:
                expr.forget()
        return made

    first, *others = together(*[build] * 4)
    assert all(a is b for other in others for a, b in zip(first, other, strict=True))


def test_no_thread_overwrites_the_tuned_routes_of_another(tmp_path, monkeypatch):
    monkeypatch.setenv(cache_folder.VARIABLE, str(tmp_path))
    together(*(partial(remember_tuned_routes, "adapter", {key: "tiled"}) for key in "abcd"))
    assert tuned_routes("adapter") == dict.fromkeys("abcd", "tiled")


def test_a_thread_blocks_the_queue_only_while_no_other_submits():
    waiter = Waiter()
    may_block = []

    def poll(allowed):
        may_block.append(allowed)
        return len(may_block) != 2

    waiter.note_submission()
    waiter.wait(poll)
    together(waiter.note_submission)
    waiter.wait(poll)
    assert may_block == [True, False, False]
