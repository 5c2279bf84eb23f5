"""The bodies of requests. A field that is null counts as absent, and one that is not known is ignored."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from runtime.errors import FeedError
from runtime.generation.text.messages import content_text
from runtime.plan.lower.sampler.layout import MAX_LOGPROBS
from runtime.serving.errors import ApiError, bad_field, refusal
from runtime.serving.settings import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_CHOICES,
    MAX_EMBEDDING_INPUTS,
    MAX_SCHEMA_BYTES,
    MAX_STOP_STRINGS,
)

Prompt = str | list[int]


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _prompts(value: Any) -> list[Prompt]:
    prompts = value if isinstance(value, list) and not _is_token_ids(value) else [value]
    if not prompts or not all(isinstance(each, str) or _is_token_ids(each) for each in prompts):
        raise ValueError("give a string, a list of token ids, or a list of either, and no empty list")
    return prompts


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _within_schema_limit(value: Any) -> Any:
    if len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is larger than {MAX_SCHEMA_BYTES >> 10} KiB")
    return value


def _unsupported(*harmless: Any) -> Any:
    """For a field that would change the reply, so that it must not be ignored."""

    def check(value: Any) -> None:
        if value not in harmless:
            raise ValueError("it is not supported")

    return PlainValidator(check)


def _biases(given: Any) -> dict[int, float]:
    if not isinstance(given, dict) or not all(key.isdecimal() for key in given):
        raise ValueError("it must be an object whose keys are token ids")
    if not all(type(bias) in (int, float) and abs(bias) <= 100 for bias in given.values()):
        raise ValueError("its values must be numbers from -100 to 100")
    return {int(key): bias for key, bias in given.items()}


def check_characters(field: str, prompts: Iterable[Any], context: int) -> None:
    """Chat messages count with their punctuation, and a token id counts as a few characters."""
    most = MAX_CHARACTERS_PER_TOKEN * context
    if any(len(each) > most or (isinstance(each, list) and len(str(each)) > most) for each in prompts):
        problem = f"it has over {most} characters, which is too long for a context of {context} tokens"
        raise bad_field(field, problem, "context_length_exceeded")


def check_messages(messages: list[dict[str, Any]], context: int) -> None:
    """An image makes them long, but a client that is told so would drop old turns and send the image again."""
    try:
        check_characters("messages", [messages], context)
    except ApiError:
        try:
            for index, message in enumerate(messages[:context]):
                content_text(f"messages[{index}].content", message.get("content") or "")
        except FeedError as error:
            raise refusal(error, "messages") from None
        raise


Prompts = Annotated[list[Prompt], PlainValidator(_prompts)]
Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)]
Schemas = AfterValidator(_within_schema_limit)


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("it is not an object")
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(_Object):
    include_usage: bool = False


class NamedSchema(_Object):
    definition: Annotated[dict[str, Any], Schemas] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise bad_field("response_format.json_schema", "Field required")
        return self.json_schema.definition


class GenerationBody(_Object):
    """What chat and text completions share."""

    model: str = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, float], PlainValidator(_biases)] | None = None
    seed: int | None = None
    stop: Annotated[Stop, BeforeValidator(_listed)] | None = None
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")

    def arguments(self) -> dict[str, Any]:
        """For `Engine.submit`, but without the prompt and the seed. Those that are not given are None."""
        top_k = None if self.top_k is None else max(self.top_k, 0)
        return {
            "temperature": self.temperature,
            "top_k": 1 if self.top_p == 0 else top_k,
            "top_p": self.top_p or None,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias,
            "stop": self.stop or None,
            "end_tokens": () if self.ignore_eos else None,
            "json_schema": self.response_format.definition(),
        }


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: TopCount | None = None
    echo: Annotated[None, _unsupported(False)] = None
    suffix: Annotated[None, _unsupported("")] = None
    best_of: Annotated[None, _unsupported(1)] = None

    def arguments(self) -> dict[str, Any]:
        if self.n * len(self.prompt) > MAX_CHOICES:
            raise bad_field("prompt", f"the number of prompts times n can be at most {MAX_CHOICES}")
        return super().arguments() | {"max_new_tokens": self.max_tokens, "logprobs": self.logprobs}


class ChatBody(GenerationBody):
    """The engine checks what is in the messages, the tools and the choice of a tool."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True), Schemas] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    functions: Annotated[None, _unsupported([])] = None
    modalities: Annotated[None, _unsupported(["text"])] = None

    def arguments(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "it needs logprobs to be true")
        return super().arguments() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "fill_context": True,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class EmbeddingBody(_Object):
    model: str = ""
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None

    def inputs(self) -> list[Prompt]:
        if len(self.input) > MAX_EMBEDDING_INPUTS:
            raise bad_field("input", f"it can have at most {MAX_EMBEDDING_INPUTS} items")
        return self.input
