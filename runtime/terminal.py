"""What the command lines share."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

BACKENDS = ("auto", "cuda", "webgpu", "cpu")


def printable(text: object, keep: str = "") -> str:
    """Escape control characters, so that a name from a model cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def guarded(command: Callable[[], int]) -> int:
    """Run a command. Bad input becomes one line on standard error and exit status 2."""
    try:
        return command()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, OSError) as error:
        print(f"error: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
