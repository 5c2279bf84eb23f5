"""Two dumps agree if their launch lists are equal, and their kernels are equal after a one-to-one renaming."""

import json
import re
from functools import cache
from itertools import zip_longest

COMMENT = re.compile(r"//[^\n]*")
TOKEN = re.compile(r'"[^"\n]*"|\d[\w.]*|\w+|[-+*/%&|^<>=!]+|\S')
DIRECTIVE = re.compile(r"^\s*#.*", re.MULTILINE)  # the end of its line means something
SHOWN = 10


def compare(before, after, *, partial=False):
    """Prints what differs, and every renaming, so that a reader can see that `min` has not become `max`."""
    old_names = {path.name for path in (before / "launches").iterdir()}
    new_names = {path.name for path in (after / "launches").iterdir()}
    unpaired = new_names - old_names if partial else new_names ^ old_names
    faults = [f"{name}: is in one dump only" for name in sorted(unpaired)]
    renamings = set()
    kernels = set()
    for name in sorted(old_names & new_names):
        old, new = (json.loads((folder / "launches" / name).read_text()) for folder in (before, after))
        try:
            for old_launch, new_launch in _paired_launches(old, new):
                if "source" in old_launch:
                    pair = before / "kernels" / old_launch["source"], after / "kernels" / new_launch["source"]
                    renamings |= _renamings(*pair)
                    kernels.add(pair)
        except ValueError as difference:
            faults.append(f"{name}: {difference}")
    if renamings:
        print("renamed:", ", ".join(f"{old} -> {new}" for old, new in sorted(renamings)))
    for fault in faults[:SHOWN]:
        print(fault)
    print(f"{len(old_names & new_names)} launch lists, {len(kernels)} kernels: {len(faults)} differ")
    return not faults


def _paired_launches(old, new):
    for key in old["report"].keys() | new["report"].keys():
        _require_equal(f"{key} of the report", old["report"].get(key), new["report"].get(key))
    labels = ([[launch["label"] for launch in plan] for plan in record["plans"]] for record in (old, new))
    _require_equal("launches", *labels)
    for old_plan, new_plan in zip(old["plans"], new["plans"], strict=True):
        for old_launch, new_launch in zip(old_plan, new_plan, strict=True):
            for key in old_launch.keys() - {"source"}:
                _require_equal(f"{key} of {old_launch['label']}", old_launch[key], new_launch.get(key))
            yield old_launch, new_launch


def _require_equal(what, old, new):
    if old != new:
        raise ValueError(f"{what}: {str(old)[:400]} became {str(new)[:400]}")


def _tokens(path):
    text = COMMENT.sub("", path.read_text())
    return TOKEN.findall(DIRECTIVE.sub(r"\g<0> $", text))


@cache
def _renamings(old_path, new_path):
    old_tokens = _tokens(old_path)
    new_tokens = _tokens(new_path)
    forward = {}
    backward = {}
    for position, (old, new) in enumerate(zip_longest(old_tokens, new_tokens, fillvalue="")):
        if old.isidentifier() and new.isidentifier():
            agrees = forward.setdefault(old, new) == new and backward.setdefault(new, old) == old
        else:
            agrees = old == new
        if not agrees:
            around = slice(max(position - 10, 0), position + 6)
            raise ValueError(
                f"{old!r} became {new!r}\n  {old_path}: {' '.join(old_tokens[around])}"
                f"\n  {new_path}: {' '.join(new_tokens[around])}"
            )
    return frozenset((old, new) for old, new in forward.items() if old != new)
