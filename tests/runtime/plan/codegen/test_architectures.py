"""Every CUDA route, planned and compiled for a card of each compute capability, within that card's shared memory."""

import struct
from contextlib import suppress
from functools import cache

import pytest

import runtime
from runtime.backends.described import ARCHITECTURES
from runtime.errors import BackendError
from runtime.plan.codegen.launch import Launch
from runtime.tuning.self_test import RouteNotTakenError, run_trial, trials
from tests.cases.indexer_cases import LARGE_INDEXERS
from tests.cases.kernel_cases import ATTENTION, MATMULS
from tests.cases.latent_cases import BY_HEAD, LATENT, SPARSE_LATENT
from tests.cases.recurrence_cases import RECURRENCES
from tests.cases.sparse_cases import SELECTIONS
from tests.null_device import null_device

pytestmark = pytest.mark.filterwarnings("ignore:the route and recipe metadata")
RESERVED_BYTES = 1024  # of shared memory, which a cubin lists from compute capability 9.0 on but no limit counts


def static_shared_bytes(cubin, architecture):
    """The size of the ELF section that holds the kernel's `__shared__` arrays."""
    (start,) = struct.unpack_from("<Q", cubin, 0x28)
    step, count, names_index = struct.unpack_from("<3H", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, start + index * step) for index in range(count)]
    names = sections[names_index][1]
    sizes = [size for name, _, size in sections if cubin.startswith(b".nv.shared.kernel\0", names + name)]
    return max(sum(sizes) - (RESERVED_BYTES if architecture >= 90 else 0), 0)


def launches_of(card):
    return {launch.source: launch for plan in card.plans for launch in plan if isinstance(launch, Launch)}.values()


def assert_compile_and_fit(launches, target):
    from runtime.backends.nvrtc import compile_all

    cubins = compile_all((launch.source for launch in launches), target.architecture)
    for launch in launches:
        static = static_shared_bytes(cubins[launch.source], target.architecture)
        assert static + launch.shared_bytes <= target.shared_bytes, launch.label


def test_static_shared_memory_is_read_from_a_cubin(nvrtc):
    from runtime.backends.nvrtc import compile_source

    source = 'extern "C" __global__ void kernel(int* x) { __shared__ int s[1000]; s[x[0]] = 1; x[2] = s[x[1]]; }'
    for target in ARCHITECTURES.values():
        assert static_shared_bytes(compile_source(source, target.architecture), target.architecture) == 4000


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_route_compiles_or_says_which_card_it_needs(name, nvrtc):
    target = ARCHITECTURES[name]
    reasons = {}
    taken = set()
    with null_device(target) as card:
        for trial in trials("cuda"):
            key = (trial.example.pin, trial.route.name)
            try:
                run_trial("cuda", trial)
                taken.add(key)
            except RouteNotTakenError as reason:
                reasons[key] = reasons.get(key, "") + str(reason)
    unused = {key: reason for key, reason in reasons.items() if key not in taken}
    assert all("needs compute capability" in reason for reason in unused.values()), unused
    assert name != "sm90" or not unused
    assert_compile_and_fit(launches_of(card), target)


@pytest.mark.parametrize("name", ["sm75", "sm86", "sm120"])
def test_the_largest_shapes_fit_in_shared_memory(name, nvrtc):
    """Of each template, the kernel that asks for most is compiled, to learn what it declares besides."""
    target = ARCHITECTURES[name]
    with null_device(target) as card:
        for model, feeds in wide_cases():
            with suppress(BackendError):  # a case may pin a route that this card lacks
                runtime.InferenceSession(model, strict=True).run(None, feeds)
    launches = sorted(launches_of(card), key=lambda launch: launch.shared_bytes)
    largest = {launch.kernel.options.template: launch for launch in launches}
    assert_compile_and_fit(
        [each for each in largest.values() if each.shared_bytes + (48 << 10) > target.shared_bytes], target
    )


@cache
def wide_cases():
    cases = [case for case in ATTENTION if case.size >= 128] + [case for case in SELECTIONS if case.heads[2] >= 128]
    cases += [case for case in RECURRENCES if case.sizes[2] >= 96]
    cases += [*MATMULS[:3], *LATENT[:5], *SPARSE_LATENT[:3], *BY_HEAD[:4]]
    indexers = [(case.model(), case.feeds()) for case in LARGE_INDEXERS[:4]]
    return [case.build()[:2] for case in cases] + indexers
