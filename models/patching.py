"""Swap functions of transformers' modeling files while a model is traced."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch


def sources(model: Any) -> set[Any]:
    """The Python modules that define the model's layers."""
    return {sys.modules[type(module).__module__] for module in model.modules()}


@contextmanager
def replaced(owners: Iterable[Any], functions: Mapping[str, Any]) -> Iterator[None]:
    """Each owner gets those of `functions` whose names it has."""
    with ExitStack() as stack:
        for owner in owners:
            for name, function in functions.items():
                if hasattr(owner, name):
                    stack.enter_context(patch.object(owner, name, function))
        yield
