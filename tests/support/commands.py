"""The command line, run in this process, which takes a hundredth of the time of a new one."""

import asyncio
import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from gateway.cli import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def run(*arguments, stdin=""):
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.multiple(
            sys, argv=["toolway", *map(str, arguments)], stdin=io.TextIOWrapper(io.BytesIO(stdin.encode()))
        ),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return Ran(ended.value.code, out.getvalue(), err.getvalue())


async def command(*arguments, stdin=""):
    """In a thread, so that this loop's mocks and gateways go on serving."""
    return await asyncio.to_thread(run, *arguments, stdin=stdin)
