"""Nothing that a release offered is removed or changed. `tests/surface.py` says how to pin another release."""

import argparse
import json
from pathlib import Path

import pytest

import compiler
import fusewright
import runtime
from runtime import errors
from tests import surface

PINNED = sorted(Path(__file__).with_name("released").glob("surface-*.json"))


def changes(pinned, current):
    """The entries of `pinned` that are gone or different, each with its old and its new value."""
    return {name: (value, current.get(name)) for name, value in pinned.items() if current.get(name) != value}


def test_every_released_signature_flag_route_and_key_stays(described):
    described(90)
    current = surface.surface("cuda")
    assert PINNED
    for path in PINNED:
        assert changes(json.loads(path.read_text("utf-8")), current) == {}, path.name


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda model, backend="auto", threads=1, *, seed=0, strict=False: None, True),
        (lambda model, threads=1, backend="auto", *, strict=False: None, False),
        (lambda model, backend="cpu", *, strict=False: None, False),
        (lambda model, backend="auto", *, strict=False, seed: None, False),
        (lambda model, *, backend="auto", strict=False: None, False),
        (lambda path, backend="auto", *, strict=False: None, False),
        (lambda model, backend="auto": None, False),
    ],
    ids=["added", "inserted", "new default", "newly required", "keyword-only", "renamed", "removed"],
)
def test_a_signature_may_only_grow(later, is_compatible):
    pinned = dict(surface.signature("open", lambda model, backend="auto", *, strict=False: None))
    assert (changes(pinned, dict(surface.signature("open", later))) == {}) == is_compatible


def test_a_command_may_gain_only_optional_flags():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=1)
    pinned = dict(surface.flags("run", parser))
    parser.add_argument("--seed")
    assert changes(pinned, dict(surface.flags("run", parser))) == {}
    parser.add_argument("--key", required=True)
    parser.set_defaults(batch=2)
    assert list(changes(pinned, dict(surface.flags("run", parser)))) == ["run --batch", "run requires"]


def test_one_import_offers_every_public_name():
    assert sorted(fusewright.__all__) == sorted(compiler.__all__ + runtime.__all__)
    for package in (compiler, runtime):
        for name in package.__all__:
            assert getattr(fusewright, name) is getattr(package, name)
            assert name in dir(fusewright) and name in dir(package)
    assert {name for name in vars(errors) if name.endswith("Error")} <= set(runtime.__all__)
    assert not hasattr(fusewright, "optimise")
