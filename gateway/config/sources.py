"""Where the config's variables get their values: the environment, ``.env``, files and commands."""

import io
import json
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gateway.config.document import NO_BREAK_SPACE, ConfigError
from gateway.config.secrets import looks_secret
from gateway.config.variables import NoValue, Unreadable, expand

ENV_FILE = ".env"
MAX_SOURCE_BYTES = 2**20
COMMAND_SECONDS = 120  # Long enough for a person to unlock a vault.

_NOT_TEXT = re.compile("[\0\ufffd]")


class Sources:
    """Finds the values for one reading of the config.

    A file is read and a command is run only when a value needs it, and at most once. A reload makes a
    new ``Sources``, and so sees their current values. ``before_reading`` is told of each file, so that
    the caller can watch it for changes.
    """

    def __init__(
        self,
        folder: Path,
        environ: Mapping[str, str],
        commands: Any = None,
        before_reading: Callable[[Path], None] = lambda _: None,
    ) -> None:
        self.used: dict[str, str] = {}  # The values that were given out, which logs must hide.
        # A virtual environment's folder may have the name of the `.env` file.
        self.files = [] if (folder / ENV_FILE).is_dir() else [folder.absolute() / ENV_FILE]
        self._folder, self._environ, self._before_reading = folder, environ, before_reading
        self._commands = commands if isinstance(commands, dict) else {}
        self._secrets: dict[str, str | NoValue] = {}
        before_reading(folder / ENV_FILE)
        self._env_file = _read_env_file(folder / ENV_FILE)

    def value(self, name: str) -> str:
        """The value of ``NAME``, ``file:PATH`` or ``secret:NAME``. Raises ``NoValue`` if it has none."""
        if ":" in name:
            return self._secret(name)
        if not (value := self.variable(name)):
            state = "is not set" if value is None else "is empty"
            # Whatever is suggested for a secret becomes somebody's password.
            advice = "" if looks_secret(name) else f", or give a default: ${{{name}:-default}}"
            raise NoValue(f"the variable {name} {state}; set it in the environment or in {ENV_FILE}{advice}")
        self.used[name] = value
        return value

    def variable(self, name: str) -> str | None:
        """The environment wins over ``.env``, as it does in other programs."""
        value = self._environ.get(name) or self._env_file.get(name, self._environ.get(name))
        if isinstance(value, Unreadable):
            raise value
        return value

    def _secret(self, reference: str) -> str:
        if reference not in self._secrets:
            kind, _, name = reference.partition(":")
            try:
                value = self._from_file(name) if kind == "file" else self._from_command(name)
                self._secrets[reference] = self.used[f"{reference} secret"] = value
            except NoValue as error:
                self._secrets[reference] = error
        if isinstance(found := self._secrets[reference], NoValue):
            raise found
        return found

    def _from_file(self, name: str) -> str:
        path = self._folder / os.path.expanduser(name)  # noqa: PTH111  Path's own raises for an unknown ~user.
        self._before_reading(path)
        self.files.append(path.absolute())
        try:
            if path.exists() and not path.is_file():  # Reading a pipe or a device might never end.
                raise NoValue(f"{path} is not a regular file")
            return _one_value(_read(path), f"the file {path}")
        except OSError as error:
            raise NoValue(f"the file {path} cannot be read: {error.strerror}") from None

    def _from_command(self, name: str) -> str:
        words = self._commands.get(name)
        if not (words and isinstance(words, list) and all(isinstance(word, str) for word in words)):
            raise ValueError(f"`secret_commands` has no command named {name}; write `{name}: [PROGRAM, ARG]`")
        argv = [expand(word, self._value_in_command) for word in words]
        what = f"the command of the secret {name}"
        try:
            done = subprocess.run(
                argv,
                cwd=self._folder,
                env=self._environ,
                stdin=subprocess.DEVNULL,  # With `serve --stdio`, ours belongs to the client.
                capture_output=True,
                timeout=COMMAND_SECONDS,
                check=False,
            )
        except OSError as error:
            raise NoValue(f"{what} cannot be started: {words[0]}: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise NoValue(f"{what} did not end within {COMMAND_SECONDS} s") from None
        if done.returncode:
            said = _text(done.stderr).strip().rpartition("\n")[2]
            for value in self.used.values():
                said = said.replace(value, "[redacted]")
            raise NoValue(f"{what} exited with {done.returncode}: {said[:300]}".removesuffix(": "))
        return _one_value(done.stdout, f"the output of {what}")

    def _value_in_command(self, name: str) -> str:
        if name.startswith("secret:"):
            raise ValueError("the command of one secret cannot use another")
        return self.value(name)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_SOURCE_BYTES + 1)


def _text(raw: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace").read()


def _one_value(raw: bytes, what: str) -> str:
    """Editors and ``echo`` add a line break, which is no part of a secret."""
    if len(raw) > MAX_SOURCE_BYTES:
        raise NoValue(f"{what} is larger than {MAX_SOURCE_BYTES} bytes")
    if _NOT_TEXT.search(value := _text(raw).strip()):
        raise NoValue(f"{what} is not UTF-8 text")
    if not value:
        raise NoValue(f"{what} is empty")
    return value


def _read_env_file(path: Path) -> dict[str, str | Unreadable]:
    if not path.is_file():  # A virtual environment's folder may have that name.
        return {}
    try:
        return read_env_file(path)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def read_env_file(path: Path) -> dict[str, str | Unreadable]:
    """Each name's value, or why it has none. Other programs may share the file, so bad lines are no error."""
    from dotenv.parser import parse_stream

    if len(raw := _read(path)) > MAX_SOURCE_BYTES:
        raise ConfigError(f"{path}: larger than {MAX_SOURCE_BYTES} bytes")
    values: dict[str, str | Unreadable] = {}
    for name, value, (typed, line), _ in parse_stream(io.StringIO(_text(raw))):
        line += typed.count("\n", 0, len(typed) - len(typed.lstrip()))
        if name and value is not None:
            problem = _doubt_about(value, typed.partition("=")[2].lstrip()[:1])
            values[name] = Unreadable(f"{path}:{line}: {name} {problem}") if problem else value
            continue
        for named in re.findall(r"(?m)^\s*(?:export\s+|set\s+|\$env:)?(\w+)[ \t]*[=: ]", typed):
            values[named] = Unreadable(f"{path}:{line}: expected {named}=value, with any quote closed")
    return values


def _doubt_about(value: str, quote: str) -> str | None:
    """Why a value in ``.env`` is probably not what its author meant."""
    if _NOT_TEXT.search(value):
        return "is not UTF-8 text; save the file as UTF-8"
    if quote == "'":
        return None
    if "${" in value:
        return "refers to another variable; write the value itself, in single quotes if it holds ${"
    if quote in ("\N{LEFT DOUBLE QUOTATION MARK}", "\N{LEFT SINGLE QUOTATION MARK}"):
        return "is in curly quotes; use straight ones"
    if quote == '"' and re.search(r"[\a\b\t\v\f\r]", value):
        return "has a \\ that double quotes turn into a control character; use single quotes"
    return f"has a no-break space; {NO_BREAK_SPACE}" if "\xa0" in value else None
