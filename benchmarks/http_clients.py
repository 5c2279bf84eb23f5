"""The clients of `cuda-serve-8b`. They run in processes of their own, and import nothing slow."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator
from typing import Any

import aiohttp


def stream_all(url: str, bodies: list[dict[str, Any]], clients: int) -> list[list[dict[str, Any]]]:
    """For each body, the choice in each of its events. A client sends its next request when its last has ended."""
    return asyncio.run(_stream_all(url, bodies, clients))


def count_words(url: str, bodies: list[dict[str, Any]], clients: int) -> list[int]:
    return [len("".join(each["text"] for each in choices).split()) for choices in stream_all(url, bodies, clients)]


async def _stream_all(url: str, bodies: list[dict[str, Any]], clients: int) -> list[list[dict[str, Any]]]:
    choices: list[list[dict[str, Any]]] = [[] for _ in bodies]

    async def client(session: aiohttp.ClientSession, work: Iterator[tuple[dict[str, Any], list[Any]]]) -> None:
        for body, received in work:
            async with session.post(f"{url}/v1/completions", json=body | {"stream": True}) as response:
                async for line in response.content:
                    if line.startswith((b"{", b'data: {"error"')):
                        raise RuntimeError(f"the server says {line.decode()}")
                    if line.startswith(b"data: {"):
                        received += json.loads(line[6:])["choices"]

    shared_work = zip(bodies, choices, strict=True)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session, shared_work) for _ in range(clients)))
    return choices
