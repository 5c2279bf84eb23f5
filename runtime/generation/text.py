"""Text to tokens and back, with the tokenizer and the chat template that lie beside a model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from runtime.errors import ModelError
from runtime.generation.settings import read_json


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Text:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise ModelError(f"{path} is missing; copy the model's tokenizer files beside it")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{path} is not a tokenizer: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        separate = folder / "chat_template.jinja"
        template = separate.read_text("utf-8-sig") if separate.is_file() else self._config.get("chat_template")
        if isinstance(template, list):
            template = next((each.get("template") for each in template if each.get("name") == "default"), None)
        self._template: str | None = template

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """With `chat`, the prompt is a user's turn in the chat template, if there is one."""
        if not chat or not self._template:
            return list(self._tokenizer.encode(prompt).ids)
        return list(self._tokenizer.encode(self._render(self._template, prompt), add_special_tokens=False).ids)

    def _render(self, template: str, prompt: str) -> str:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        try:
            return environment.from_string(template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=lambda form: datetime.now().strftime(form),
                **special,
            )
        except (jinja2.TemplateError, TypeError) as error:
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
