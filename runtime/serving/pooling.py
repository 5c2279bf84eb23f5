"""From a vector for each token to one for the text, as the files of sentence-transformers beside a model say."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.errors import ModelError
from runtime.generation.settings import read_json
from runtime.io.folders import companion
from runtime.io.module_list import MODULE_LIST, read_modules

# Each takes `[tokens, width]`. Where several are switched on, their results are joined in this order.
_MODES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1, dtype=np.float32)),
    "lasttoken": lambda states: states[-1],
}
_SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_USUAL_FOLDER = "1_Pooling"


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    normalizes: bool
    is_stated: bool = True  # by the model's files

    def pool(self, states: np.ndarray) -> np.ndarray:
        return np.concatenate([_MODES[mode](states) for mode in self.modes])

    def describe(self) -> str:
        if not self.is_stated:
            return f"there is no {_USUAL_FOLDER}/config.json beside the model, so an embedding is its tokens' mean"
        ending = ", and scaled to length 1" if self.normalizes else ""
        return f"embeddings are pooled by {' and '.join(self.modes)}{ending}"


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def read_pooling(model: Path) -> Pooling:
    listing = companion(model, MODULE_LIST)
    modules = read_modules(listing) if listing.is_file() else {}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(
            f"{listing} has a {min(others)} module, which is not supported; "
            "use an export that has it in its graph, with the output sentence_embedding"
        )
    path = companion(model, modules.get("Pooling") or _USUAL_FOLDER) / "config.json"
    if path.is_file():
        return Pooling(_modes(path), "Normalize" in modules)
    if "Pooling" in modules:
        raise ModelError(f"{path} is missing, though {listing} names it; copy it from the model's repository")
    return Pooling(("mean",), "Normalize" in modules, is_stated=False)


def _modes(path: Path) -> tuple[str, ...]:
    """The file names its modes, or has a switch for each."""
    fields = read_json(path)
    switched_on = [mode for mode, switch in zip(_MODES, _SWITCHES, strict=True) if fields.get(f"pooling_mode_{switch}")]
    named = fields.get("pooling_mode") or switched_on
    modes = tuple(map(str, named if isinstance(named, list) else [named]))
    if not modes or not all(mode in _MODES for mode in modes):
        raise ModelError(f"{path} must choose its pooling from {', '.join(_MODES)}")
    return modes
