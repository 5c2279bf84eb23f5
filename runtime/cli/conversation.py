"""The `chat` command."""

from __future__ import annotations

import io
import sys
import time
from argparse import Namespace
from contextlib import suppress
from importlib import import_module
from typing import Any

from runtime.cli.prompt import from_argument, read_turn
from runtime.cli.reply_output import ReplyOutput
from runtime.cli.sampling_flags import sampling_arguments
from runtime.cli.terminal import say
from runtime.errors import FeedError
from runtime.generation.engine.engine import Engine
from runtime.generation.engine.reply import Completion

_Message = dict[str, str]


class Conversation:
    """Each turn submits all messages, and the engine's prefix cache spares it those that it has seen."""

    def __init__(self, engine: Engine, args: Namespace) -> None:
        self._engine = engine
        self._system = [{"role": "system", "content": from_argument(args.system)}] if args.system is not None else []
        self._turns: list[_Message] = []  # the user's and the assistant's, in turn
        self._max_new_tokens: int | None = args.max_new_tokens
        self._settings: dict[str, Any] = sampling_arguments(args) | {"seed": args.seed, "stop": args.stop}

    def hold(self) -> None:
        """Until the input ends. On a terminal, a message that is refused does not end it."""
        is_typed = sys.stdin is not None and sys.stdin.isatty()
        if is_typed:
            with suppress(ImportError):  # Windows lacks it, and edits lines by itself
                import_module("readline")
            say("Ctrl-C ends a reply, and Ctrl-D the chat.")
        if isinstance(sys.stdin, io.TextIOWrapper):
            # A pipe is read as `generate` reads it, whatever the locale. A stray byte is treated as in an argument.
            sys.stdin.reconfigure(encoding=None if is_typed else "utf-8", errors="surrogateescape")
        while (line := read_turn("> " if is_typed else "")) is not None:
            try:
                self._answer({"role": "user", "content": line})
            except FeedError as error:
                if not is_typed:
                    raise
                say(f"error: {error}")
        if is_typed:
            print()

    def _answer(self, question: _Message) -> None:
        output = ReplyOutput()
        started = time.perf_counter()
        reply = None
        with suppress(KeyboardInterrupt):
            room = self._make_room(question)
            count = room if self._max_new_tokens is None else min(self._max_new_tokens, room)
            reply = self._engine.submit([*self._system, *self._turns, question], count, **self._settings)
            for piece in reply:
                output.reasoning(piece.reasoning)
                output.answer(piece.text)
        output.close()
        done = None
        while reply is not None and done is None:
            with suppress(KeyboardInterrupt):  # a second one, while the step that is running ends
                reply.cancel()
                done = reply.result()
        if done is not None:
            if done.text:  # some templates refuse an empty turn
                self._turns += [question, _as_message(done)]
            say(_summary(done, time.perf_counter() - started))

    def _make_room(self, question: _Message) -> int:
        """Forget the oldest turns if little room is left for a reply, and return the room."""
        context = self._engine.max_context

        def room(turns: list[_Message]) -> int:
            return context - len(self._engine.tokenize([*self._system, *turns, question]))

        if room([]) < 1:
            raise FeedError(f"the message leaves no room in a context of {context} tokens; see --max-context")
        needed = min(self._max_new_tokens or context, context // 4)
        kept = self._turns
        if room(kept) < max(needed, 1):
            while kept and room(kept) < context // 2:  # more than is needed, since the rest must be computed again
                kept = kept[2:]
        if forgotten := len(self._turns) - len(kept):
            say(f"the context of {context} tokens is nearly full, so the oldest {forgotten} messages are forgotten")
        self._turns = kept
        return room(kept)


def _as_message(done: Completion) -> _Message:
    message = {"role": "assistant", "content": done.text}
    if done.reasoning:
        message["reasoning"] = done.reasoning
    return message


def _summary(done: Completion, seconds: float) -> str:
    summary = f"{done.prompt_tokens} prompt tokens ({done.cached_tokens} cached), {len(done.tokens)} new"
    ending = {"cancelled": "; interrupted", "length": "; cut short by the limit on tokens"}.get(done.finish_reason, "")
    return f"{summary} in {seconds:.2f} s{ending}"
