"""The socket, and uvicorn on it."""

from __future__ import annotations

import asyncio
import gc
import logging
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from runtime.errors import FeedError
from runtime.serving.settings import PATIENCE_SECONDS

_SWITCH_SECONDS = 50e-6
_OBJECTS_PER_COLLECTION = 2000  # far fewer than other commands wait for: garbage here may hold a large body
_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none sends on one that is being closed


def bind(host: str, port: int) -> socket.socket:
    """Take the address now, so that a wrong one is found before the model loads. It takes no calls yet."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise FeedError(f"cannot listen on {host} port {port}: {error}; choose another --host or --port") from error
    if sys.platform == "linux":  # it ends a connection whose client has stopped reading, or has vanished
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * PATIENCE_SECONDS)
    return listener


def listen(listener: socket.socket) -> None:
    listener.listen(_BACKLOG)


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def favour_the_engine() -> None:
    """The engine's thread gives up the interpreter's lock at every kernel launch, and must get it back at once.

    By default it would wait 5 ms for a busy event loop each time. A collection that searched the model's graphs and
    plans would hold the lock far longer.
    """
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C. It then lets the open requests finish, and raises that signal again."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
    uvicorn.Server(config).run([listener])


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """A second Ctrl-C cancels the open requests, and each would print a traceback."""
    return not record.exc_info or record.exc_info[0] is not asyncio.CancelledError
