"""The kinds of value that several settings share."""

import fnmatch
import os
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
)
from yarl import URL

MIN_ENCRYPTION_KEY_LENGTH = 32

_SECONDS_IN = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Settings(BaseModel):
    """The base of every config model. It is immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def _seconds(value: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|)", str(value))
    if not match or not float(match[1]):
        raise ValueError('expected a time above zero, in seconds or like "90s", "5m" or "1h"')
    return float(match[1]) * _SECONDS_IN[match[2]]


def switched(value: Any) -> Any:
    """Read ``true`` as a section with all of its defaults, and ``false`` as none."""
    switch = str(value).lower()
    return {} if switch in ("true", "yes", "on") else None if switch in ("false", "no", "off") else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / os.path.expanduser(path)  # noqa: PTH111  Path's own raises for an unknown ~user.


def web_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        port = None if "\0" in parts.netloc else parts.port
    except ValueError:  # Its message quotes the URL, which may hold a password.
        raise ValueError("the host or port is malformed; percent-encode any / ? # [ in a password") from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("expected a URL that starts with http:// or https://")
    if "\0" in parts.netloc:
        raise ValueError("a route or caller value may fill the path or the query, never the host")
    if port == 0:
        raise ValueError("0 is not a port")
    try:  # The HTTP client's parser is stricter, and a URL that it refuses must never be put in force.
        URL(url).origin()
    except ValueError:
        raise ValueError("the host, user or password is malformed; percent-encode any \\ or space") from None
    return url


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,48}", name):
        raise ValueError("a name is 1 to 48 letters, digits, _ or -")
    return name


def _globs(globs: tuple[str, ...]) -> tuple[str, ...]:
    """Several globs in one string would match nothing, and so restrict nothing. A URI may hold a comma."""
    globs = tuple(glob.strip() for glob in globs)
    for glob in globs:
        if re.search(r"\n|,\s|,$" if "://" in glob else r"[\n,]", glob):
            raise ValueError("write several globs as a list, such as [a, b]; `?` matches a comma in a name")
    return globs


def header_name(name: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError("not a valid header name")
    return name


def _header_value(value: str) -> str:
    if re.search(r"[\x01-\x08\x0a-\x1f\x7f\xa0]", value := value.strip()):
        raise ValueError("a header cannot hold a line break, a control character or a no-break space")
    return value


_STRINGS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}

Duration = Annotated[float, BeforeValidator(_seconds), WithJsonSchema({"type": ["number", "string"]})]
Strings = Annotated[tuple[str, ...], BeforeValidator(_as_list), WithJsonSchema(_STRINGS)]
Globs = Annotated[Strings, AfterValidator(_globs)]
AsTyped = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean", "null"]})]
LocalPath = Annotated[Path, AfterValidator(beside_config)]
WebUrl = Annotated[str, AfterValidator(web_url)]
Headers = dict[Annotated[str, AfterValidator(header_name)], Annotated[AsTyped, AfterValidator(_header_value)]]
Name = Annotated[str, AfterValidator(_name)]


class Limits(Settings):
    """How many calls a caller or an upstream may start in a minute, and run at once."""

    calls_per_minute: int | None = Field(None, ge=1, description="Calls started in one minute.")
    concurrent_calls: int | None = Field(None, ge=1, description="Calls running at once on one replica.")


@lru_cache(maxsize=4096)
def matcher(globs: tuple[str, ...]) -> Callable[[str], object]:
    """A test for names that match any of ``globs``: shell style, ignoring case, and ``*`` crosses ``/``."""
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)", re.IGNORECASE).match
