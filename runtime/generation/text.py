"""Text to tokens and back, with the tokenizer and the chat template that lie beside a model."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sized
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from runtime.errors import ModelError
from runtime.generation.settings import read_json
from runtime.io.folders import companion
from runtime.io.text_files import decoded

_LONGEST = 10_000_000
_TRAINING_TAG = re.compile(r"{%(-?)\s*(?:end)?generation\s*(-?)%}")  # which marks the assistant's turns


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's own sandbox guards attributes and calls, but lets one product or power take all memory."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(each) if isinstance(each, Sized) else abs(each) for each in (left, right))
        if (a * b if operator == "*" else float(a) ** b) > _LONGEST:
            _refuse(f"it computes something larger than {_LONGEST:,}")
        return super().call_binop(context, operator, left, right)


def _load_tokenizer(path: Path) -> Any:
    """A tokenizer that neither truncates nor pads, whatever its file says."""
    if not path.is_file():
        raise ModelError(f"{path} is missing; copy the model's tokenizer files beside it")
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(decoded(path.read_bytes(), path))
        if hasattr(tokenizer, "compile"):  # from tokenizers 1.0, only a compiled tokenizer encodes and decodes
            tokenizer.truncation = None
            tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is not a tokenizer: {error}") from error


class Text:
    def __init__(self, model: Path) -> None:
        self._tokenizer = _load_tokenizer(companion(model, "tokenizer.json"))
        self._config = read_json(companion(model, "special_tokens_map.json"))
        self._config |= read_json(companion(model, "tokenizer_config.json"))
        template = (self._config | read_json(companion(model, "chat_template.json"))).get("chat_template")
        if (separate := companion(model, "chat_template.jinja")).is_file():
            template = decoded(separate.read_bytes(), separate)
        if isinstance(template, list):
            named = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
            template = next(named, {}).get("template")
        self._template: str | None = template

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """With `chat`, the prompt is a user's turn in the chat template, if there is one."""
        if not chat or not self._template:
            return list(self._tokenizer.encode(prompt).ids)
        return list(self._tokenizer.encode(self._render(self._template, prompt), add_special_tokens=False).ids)

    def _render(self, template: str, prompt: str) -> str:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        try:
            return environment.from_string(_TRAINING_TAG.sub(r"{#\1 \2#}", template)).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=lambda form: datetime.now().strftime(form),
                **special,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ModelError(f"the chat template fails: {error}; pass --raw to do without it") from error

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens` as it becomes final: a character may take several tokens."""
        seen = list(prompt[-8:])  # some tokenizers drop a space at the very start
        shown = len(text := self._tokenizer.decode(seen))
        for token in tokens:
            seen.append(token)
            text = self._tokenizer.decode(seen)
            if not text.endswith("\ufffd"):
                yield text[shown:]
                seen = seen[-8:]
                shown = len(text := self._tokenizer.decode(seen))
        yield text[shown:]
