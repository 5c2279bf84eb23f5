"""Uses of the runtime from several threads. As a script it plays one, since a fault may abort the process."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import runtime
from runtime.backends.devices import open_device
from runtime.errors import FeedError
from runtime.graph.loading import load
from runtime.session.sample_feeds import sample_feeds

PROMPTS = [[5, 17, 99, 3, 64], [7], [90, 4, 33]]
NEW_TOKENS = 6
CONTEXT = 16
ROUNDS = 3


def together(*calls):
    """The result of each call. They start at once, each in a thread of its own, and switch often."""
    barrier = threading.Barrier(len(calls))

    def start(call):
        barrier.wait()
        return call()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(start, calls))
    finally:
        sys.setswitchinterval(interval)


def tokens_on_cpu(path):
    return runtime.Generator(path, "cpu", CONTEXT).generate_batch(PROMPTS, NEW_TOKENS)


def cases_on_cpu(path):
    """Feeds that differ in their tokens, each with its logits."""
    feeds = sample_feeds(load(path))
    session = runtime.InferenceSession(path, "cpu")
    cases = [feeds | {"input_ids": (feeds["input_ids"] + shift) % 128} for shift in range(3)]
    return [(case, session.run(None, case)[0]) for case in cases]


def check_runs(session, feeds, logits):
    for _ in range(ROUNDS):
        np.testing.assert_allclose(session.run(None, feeds)[0], logits, rtol=1e-4, atol=1e-4)
        assert session.report()["routes"]


def check_batches(generator, prompt, tokens):
    for _ in range(ROUNDS):
        assert generator.generate_batch([prompt], NEW_TOKENS) == [tokens]
        assert generator.report()["fallback"] is None


def check_streams(generator, prompt, tokens):
    for _ in range(ROUNDS):
        found = []
        try:
            found.extend(generator.generate(prompt, NEW_TOKENS))
        except FeedError as error:
            assert "taken over" in str(error)
            assert found and found == tokens[: len(found)]
        else:
            assert found == tokens


def one_generator(backend, path):
    wanted = tokens_on_cpu(path)
    generator = runtime.Generator(path, backend, CONTEXT)
    batches = [partial(check_batches, generator, *case) for case in zip(PROMPTS, wanted, strict=True)]
    streams = [partial(check_streams, generator, *case) for case in zip(PROMPTS, wanted, strict=True)]
    together(generator.report, *batches, *streams)

    stream = generator.generate(PROMPTS[0], NEW_TOKENS)
    assert [together(partial(next, stream))[0] for _ in range(NEW_TOKENS)] == wanted[0]

    stream = generator.generate(PROMPTS[0], NEW_TOKENS)
    shares = together(*[partial(list, stream)] * 3)
    assert sorted(token for share in shares for token in share) == sorted(wanted[0])

    abandoned = [generator.generate(PROMPTS[0], NEW_TOKENS)]
    together(partial(next, abandoned[0]))
    together(abandoned.clear, gc.collect, batches[1])


def one_session(backend, path):
    session = runtime.InferenceSession(path, backend)
    together(session.report, *(partial(check_runs, session, *case) for case in cases_on_cpu(path)))


def many_objects(backend, path):
    """Each thread opens its own, so they also race to open the device, to plan and to compile."""
    wanted = tokens_on_cpu(path)
    cases = cases_on_cpu(path)

    def generate(row):
        check_batches(runtime.Generator(path, backend, CONTEXT), PROMPTS[row], wanted[row])

    def run():
        check_runs(runtime.InferenceSession(path, backend), *cases[0])

    def move_memory():
        device = open_device(backend)
        for seed in range(40):
            numbers = np.random.default_rng(seed).integers(0, 1000, 256, np.int32)
            source = device.allocate(numbers.nbytes)
            destination = device.allocate(numbers.nbytes)
            device.write(source, numbers)
            device.copy(destination, source, numbers.nbytes)
            np.testing.assert_array_equal(device.read(destination, numbers.dtype, numbers.shape), numbers)

    together(partial(generate, 0), partial(generate, 2), run, move_memory)


if __name__ == "__main__":
    scenario, *arguments = sys.argv[1:]
    {each.__name__: each for each in (one_generator, one_session, many_objects)}[scenario](*arguments)
