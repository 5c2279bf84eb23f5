"""From texts to their embeddings, through a session."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError, ModelError
from runtime.generation import arguments
from runtime.generation.settings import read_json
from runtime.generation.text import Text
from runtime.graph.interface import BATCH, SEQUENCE, Interface, step_feeds
from runtime.io.folders import companion
from runtime.io.module_list import ENCODER_CONFIG
from runtime.serving.pooling import read_pooling, unit_length
from runtime.serving.settings import Settings
from runtime.session.inference_session import InferenceSession

_POOLED = "sentence_embedding"
_TOKEN_STATES = ("last_hidden_state", "token_embeddings")
_BATCH_TOKENS = 8192  # padding included


def embedding_output(model: ir.Model) -> str | None:
    """The output from which a model's embeddings come, or None for a model that gives logits."""
    interface = Interface.read(model)
    outputs = {value.name: value for value in model.graph.outputs}
    if interface.logits is None or "logit" in interface.logits:
        return None
    if named := [name for name in (_POOLED, *_TOKEN_STATES) if name in outputs]:
        return named[0]
    if interface.state:
        return None
    shapes = {name: value.shape for name, value in outputs.items() if value.shape and len(value.shape) == 3}
    return next((name for name, shape in shapes.items() if shape[-1] != interface.vocabulary), None)


class Encoder:
    def __init__(self, model: ir.Model, output: str, settings: Settings) -> None:
        path = settings.model
        self._model = model
        self._output = output
        self._interface = Interface.read(model)
        if obstacle := self._interface.obstacle():
            raise ModelError(f"cannot embed with this model: {obstacle}")
        self._batch, length = (1, *self._interface.inputs[self._interface.named("tokens")[0]].shape)[-2:]
        if length != SEQUENCE or self._batch not in (BATCH, 1):
            raise ModelError("cannot embed with this model: its sizes are fixed; export it with a dynamic length")
        self._pooling = None if output == _POOLED else read_pooling(path)
        self._text = Text(path) if companion(path, "tokenizer.json").is_file() else None
        config = read_json(companion(path, ENCODER_CONFIG))
        self._lowers_case = bool(config.get("do_lower_case"))
        tokenizer_limit = read_json(companion(path, "tokenizer_config.json")).get("model_max_length")
        limits = (settings.max_context, self._interface.max_context, config.get("max_seq_length") or tokenizer_limit)
        self.context = min(limit for limit in limits if isinstance(limit, int) and limit > 0)
        self.session = InferenceSession(path, settings.backend, memory_budget=settings.memory_budget)
        self.width = len(self._embed_batch([[0] * min(self.context, 8)])[0])

    def notes(self) -> list[str]:
        notes = [self._pooling.describe() if self._pooling else f"embeddings are the model's own {_POOLED}"]
        if self._text is None:
            notes.append("there is no tokenizer.json beside the model, so inputs must be token ids")
        return notes

    def tokens(self, given: str | list[int]) -> list[int]:
        """Raises `FeedError` for what the model cannot take whole."""
        if isinstance(given, str):
            if self._text is None:
                raise FeedError("the model has no tokenizer.json; send token ids")
            if not given:
                raise FeedError("the text is empty")
            given = self._text.encode(given.lower() if self._lowers_case else given, chat=False)
        if len(given) > self.context:
            raise FeedError(f"it has {len(given)} tokens, and the model takes {self.context}; cut it into parts")
        return arguments.token_ids(given, self._interface.vocabulary).tolist()

    def batches(self, inputs: Sequence[list[int]]) -> Iterator[list[int]]:
        """The positions of inputs that go through the model together. They have like lengths, the longest first."""
        assert self._interface.independence is not None
        can_share = self._batch == BATCH and self._interface.independence.batch.holds
        can_pad = bool(self._interface.named("mask"))
        batch: list[int] = []
        for position in sorted(range(len(inputs)), key=lambda each: -len(inputs[each])):
            if batch:
                longest = len(inputs[batch[0]])
                shortest = longest // 2 if can_pad else longest
                if not can_share or len(inputs[position]) < shortest or longest * (len(batch) + 1) > _BATCH_TOKENS:
                    yield batch
                    batch = []
            batch.append(position)
        yield batch

    def embed(self, batch: Sequence[list[int]], dimensions: int | None) -> np.ndarray:
        """As float32. With `dimensions`, the vectors are cut before they are scaled."""
        vectors = self._embed_batch(batch)[:, :dimensions]
        if not np.isfinite(vectors).all():
            raise ModelError("the model's embeddings are not finite; if it is in float16, export it in float32")
        return unit_length(vectors) if self._pooling and self._pooling.normalizes else vectors

    def _embed_batch(self, batch: Sequence[list[int]]) -> np.ndarray:
        lengths = np.array([len(each) for each in batch])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate(batch)
        (states,) = self.session.run([self._output], step_feeds(self._model, self._interface, tokens, mask, {}))
        states = states.astype(np.float32)
        if self._pooling is None:
            return states
        return np.stack([self._pooling.pool(row[:length]) for row, length in zip(states, lengths, strict=True)])
