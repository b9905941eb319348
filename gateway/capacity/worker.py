"""The program of a worker process: read a function and its arguments, call it, and write back the outcome.

It ends when the gateway closes the socket that is its standard input. It imports only what a job needs.
"""

import gc
import pickle
import resource
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Raw

from gateway.protocol.account import Given, unwrapped


class _Pickler(pickle.Pickler):
    """Sends undecoded JSON without copying it, and errors whatever their constructors take."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Raw:
            return Raw, (pickle.PickleBuffer(value),)
        if type(value) is Given:
            return unwrapped, (unwrapped(value),)
        if isinstance(value, Exception):
            return _rebuilt, (type(value), value.args), vars(value)
        return NotImplemented


def _rebuilt(kind: type[Exception], arguments: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = arguments
    return error


def send(value: Any, to: socket.socket) -> None:
    with to.makefile("wb") as stream:
        _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)


def _limit_memory(allowance: int | None) -> None:
    """Let the process grow by this much. Only Linux enforces it."""
    with suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (most if allowance is None else in_use + allowance, most))


def _next_outcome(gateway: socket.socket) -> tuple[Any, Exception | None]:
    with gateway.makefile("rb") as stream:
        allowance, function, arguments = pickle.load(stream)
    _limit_memory(allowance)
    try:
        return function(*arguments), None
    except MemoryError:
        return None, MemoryError("it needs more memory than `server.max_memory_bytes` allows one job")
    except Exception as error:  # noqa: BLE001 (the gateway raises it)
        error.add_note("".join(traceback.format_tb(error.__traceback__, -8)))
        return None, error.with_traceback(None)
    finally:
        _limit_memory(None)


def main() -> None:
    gc.disable()  # Parsed JSON has no cycles, and looking for them would double the time to parse it.
    gateway, depth = socket.socket(fileno=0), sys.getrecursionlimit()
    with gateway, suppress(OSError, EOFError, pickle.UnpicklingError):
        while True:
            outcome = _next_outcome(gateway)
            sys.setrecursionlimit(4 * depth)  # Whatever could be parsed must be fit to send.
            send(outcome, gateway)
            sys.setrecursionlimit(depth)
            del outcome
            gc.collect()


if __name__ == "__main__":
    from gateway.capacity import worker  # So that what it pickles is named after this module.

    worker.main()
