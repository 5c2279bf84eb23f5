"""A model's chat template, which renders what transformers' `apply_chat_template` does."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sized
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from runtime.errors import FeedError, ModelError
from runtime.generation.settings import read_json
from runtime.generation.text.messages import in_parts
from runtime.io.folders import companion
from runtime.io.text_files import decoded

_LONGEST = 10_000_000
_PROBE_TEXT = "Is this shown"
_PROBE = [{"role": "user", "content": _PROBE_TEXT}]
_TRAINING_TAG = re.compile(r"{%(-?)\s*(?:end)?generation\s*(-?)%}")  # which marks the assistant's turns


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's own sandbox guards attributes and calls, but lets one product or power take all memory."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(each) if isinstance(each, Sized) else abs(each) for each in (left, right))
        if (a * b if operator == "*" else float(a) ** b) > _LONGEST:
            _refuse(f"it computes something larger than {_LONGEST:,}")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    """Any thread may call it.

    Attributes:
        special_tokens: The spelling of `bos_token`, `eos_token` and the like.
    """

    def __init__(self, model: Path) -> None:
        config = read_json(companion(model, "tokenizer_config.json"))
        token_map = read_json(companion(model, "special_tokens_map.json"))
        config = token_map | config if "added_tokens_decoder" in config else config | token_map  # as in transformers
        self.special_tokens = _special_tokens(config)
        self._sources = _sources(model, config)
        self._compiled: dict[str, jinja2.Template] = {}
        self._takes_only_parts: dict[str, bool] = {}

    def source(self, *, with_tools: bool) -> str:
        """Empty if the model has no template. Some have a second one for tools."""
        if with_tools and "tool_use" in self._sources:
            return self._sources["tool_use"]
        return self._sources.get("default", "")

    def render(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> str:
        """The conversation, up to where the assistant's next turn begins."""
        source = self.source(with_tools=tools is not None)
        template = self._compile(source)
        if source not in self._takes_only_parts:
            self._takes_only_parts[source] = not self._shows(template, _PROBE) and self._shows(
                template, in_parts(_PROBE)
            )
        return self._render(template, in_parts(messages) if self._takes_only_parts[source] else messages, tools)

    def _shows(self, template: jinja2.Template, probe: list[dict[str, Any]]) -> bool:
        """The template of a model that also takes images may pass over a content that is a plain string."""
        try:
            return _PROBE_TEXT in self._render(template, probe, None)
        except FeedError:
            return False

    def _render(
        self, template: jinja2.Template, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None
    ) -> str:
        try:
            return template.render(
                self.special_tokens, messages=messages, tools=tools, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise FeedError(f"the chat template fails on these messages: {error}") from error

    def _compile(self, source: str) -> jinja2.Template:
        if not source and any(self._sources.values()):
            names = ", ".join(self._sources)
            raise FeedError(f'messages need a chat template named "default", and the model has only {names}')
        if not source:
            raise FeedError("messages need a chat template, and the model has none; give it plain text")
        if source not in self._compiled:
            sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
            sandbox.filters["tojson"] = _to_json
            functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
            try:
                self._compiled[source] = sandbox.from_string(_TRAINING_TAG.sub(r"{#\1 \2#}", source), functions)
            except jinja2.TemplateSyntaxError as error:
                raise ModelError(f"the chat template fails: line {error.lineno}: {error.message}") from error
            except Exception as error:  # Jinja evaluates constants as it compiles
                raise ModelError(f"the chat template fails: {error}") from error
        return self._compiled[source]


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    spelled = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: spelling for name, spelling in spelled.items() if isinstance(spelling, str)}


def _sources(model: Path, config: dict[str, Any]) -> dict[str, str]:
    """By their names. Files of their own take the place of the templates in a JSON file."""
    files = {
        "default": companion(model, "chat_template.jinja"),
        "tool_use": companion(model, "additional_chat_templates") / "tool_use.jinja",
    }
    if found := {name: decoded(path.read_bytes(), path) for name, path in files.items() if path.is_file()}:
        return found
    stored = (config | read_json(companion(model, "chat_template.json"))).get("chat_template")
    if isinstance(stored, list):
        stored = {str(each.get("name")): each.get("template") for each in stored if isinstance(each, dict)}
    elif not isinstance(stored, dict):
        stored = {"default": stored}
    return {name: source for name, source in stored.items() if isinstance(source, str)}
