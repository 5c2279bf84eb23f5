"""Open a model with the state of many requests, and the drafter that a user's `draft` names."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runtime.backends.base import Device
from runtime.errors import FeedError, ModelError, TooLargeError
from runtime.execution.constants import Constants
from runtime.generation.engine.blueprint import draw_up, logits_width
from runtime.generation.engine.device_model import DeviceModel
from runtime.generation.engine.draft_model import ModelDrafter
from runtime.generation.engine.drafters import Drafter, DraftFunction, FunctionDrafter, NgramDrafter
from runtime.generation.engine.host_model import HostModel
from runtime.generation.engine.limits import Limits, calls_of, token_shape
from runtime.generation.engine.model import Model
from runtime.generation.engine.speculation import Speculation
from runtime.generation.verifying import why_not_verifiable
from runtime.graph.interface import Interface
from runtime.graph.loading import ModelSource, load, model_path
from runtime.io.folders import companion
from runtime.ops.independence import with_independence
from runtime.plan.integers import for_generation
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import Unsupported
from runtime.session.executor import open_executor
from runtime.session.options import RunOptions, resolve_options

DraftSource = str | os.PathLike[str] | DraftFunction
NGRAM = "ngram"

_DRAFT_MODEL_REQUESTS = 8  # for which it keeps state at once
_DRAFT_MODEL_CONTEXTS = 2  # that its cache holds, for all of them together


class Source(NamedTuple):
    """A model that can generate."""

    graph: Graph
    interface: Interface
    path: Path | None

    @classmethod
    def read(cls, model: ModelSource, device: Device | None) -> Source:
        graph = Graph.to_run(load(model), on_device=device is not None)
        interface = with_independence(graph.model, Interface.read(graph.model))
        token_shape(interface)  # which raises for a model that cannot generate
        return cls(graph, interface, model_path(model))

    def context(self, asked: int) -> int:
        return min(asked, self.interface.max_context or asked)


def open_model(source: Source, device: Device | None, options: RunOptions, limits: Limits) -> tuple[Model, str | None]:
    """With the reason why its state passes through the host, although there is a device."""
    graph, interface, _ = source
    fallback = None
    if device is not None and options.target is not None:
        target = for_generation(graph, interface, options.target)
        options = replace(options, target=target)
        try:
            model = DeviceModel(Constants(device), draw_up(graph, interface, target, limits))
            model.warm_up()
            return model, None
        except Unsupported as reason:
            fallback = str(reason)
    executor = open_executor(graph, device, options)
    return HostModel(graph, interface, executor, limits, backend=device.target.backend if device else "cpu"), fallback


def open_speculation(
    draft: DraftSource | None, source: Source, device: Device | None, options: RunOptions, limits: Limits
) -> Speculation:
    """For the model in `source`, which will have these limits."""
    if draft is None:
        return Speculation.without_drafts()
    if not callable(draft) and not isinstance(draft, str | os.PathLike):
        raise FeedError(f"draft must be {NGRAM!r}, the path of a model or a function, not {draft!r}")
    drafter: Drafter | Source
    if callable(draft):
        drafter = FunctionDrafter(draft)
    elif draft == NGRAM:
        drafter = NgramDrafter()
    else:
        drafter = _draft_source(existing_draft(draft), source, device)
    vocabulary = logits_width(source.graph, source.interface)
    if obstacle := _why_no_drafts(source, vocabulary):
        return Speculation.without_drafts(obstacle)
    assert vocabulary is not None
    if isinstance(drafter, Source):
        drafter = _model_drafter(drafter, device, options, limits)
    return Speculation(drafter, vocabulary)


def _why_no_drafts(source: Source, vocabulary: int | None) -> str | None:
    chunks = calls_of(source.interface).chunks
    if token_shape(source.interface)[1] == 1:
        return "the model takes one token at a time"
    if not chunks.holds:
        return f"a token's result may depend on the call that it is in: {chunks.reason}"
    if vocabulary is None:
        return "the number of its logits is not a constant"
    return why_not_verifiable(source.graph, source.interface)


def existing_draft(path: str | os.PathLike[str]) -> Path:
    if not os.path.exists(path):
        raise FeedError(f"draft must be {NGRAM!r} or the path of a model, and there is no {os.fspath(path)!r}")
    return Path(path)


def _draft_source(path: Path, source: Source, device: Device | None) -> Source:
    try:
        draft = Source.read(path, device)
    except ModelError as error:
        raise ModelError(f"the draft model cannot be used: {error}") from error
    chunks = calls_of(draft.interface).chunks
    if not chunks.holds:
        raise ModelError(f"the draft model {path} cannot take a request a few tokens at a time: {chunks.reason}")
    if difference := _vocabulary_difference(draft, source):
        raise ModelError(f"the draft model {path} has another vocabulary: {difference}")
    return draft


def _vocabulary_difference(draft: Source, source: Source) -> str | None:
    """Where one of them has no tokenizer, only the sizes can be compared."""
    logits = [logits_width(each.graph, each.interface) for each in (draft, source)]
    embedded = [each.interface.vocabulary for each in (draft, source)]
    for own, wanted in (logits, embedded):
        if own != wanted and None not in (own, wanted):
            return f"it has {own} tokens, and the model has {wanted}"
    files = [companion(each.path, "tokenizer.json") for each in (draft, source) if each.path]
    if len(files) < 2 or not all(map(Path.is_file, files)) or files[0].read_bytes() == files[1].read_bytes():
        return None
    from runtime.generation.text.tokenizer import Tokenizer  # which a `Generator` otherwise starts without

    tokenizers = list(map(Tokenizer, files))
    for token in range(min(each.size for each in tokenizers)):
        spelling, wanted_spelling = (each.spelling_of(token) for each in tokenizers)
        if spelling != wanted_spelling:
            return f"its token {token} is {spelling!r}, and the model's is {wanted_spelling!r}"
    return None


def _model_drafter(draft: Source, device: Device | None, options: RunOptions, limits: Limits) -> ModelDrafter:
    context = draft.context(limits.context)
    requests = min(limits.requests, _DRAFT_MODEL_REQUESTS)
    own_limits = Limits(
        context=context,
        requests=requests,
        cache_tokens=min(requests, _DRAFT_MODEL_CONTEXTS) * context
        if limits.cache_tokens is None
        else min(limits.cache_tokens, requests * context),
        budget=limits.budget,
        free_bytes=limits.free_bytes,
        is_draft_model=True,
    )
    own_options = resolve_options(draft.graph, device, strict=options.strict, routes=None, memory_budget=options.budget)
    try:
        model, fallback = open_model(draft, device, own_options, own_limits)
    except TooLargeError as error:
        raise TooLargeError(f"the draft model does not fit: {error}") from error
    return ModelDrafter(model, calls_of(draft.interface), fallback)
