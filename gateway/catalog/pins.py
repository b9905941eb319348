"""Pinned tool definitions: the file that records them, and how a tool differs from its pin."""

import difflib
from pathlib import Path
from typing import Literal

import msgspec

from gateway.config import Config, ConfigError
from gateway.protocol.codec import Json, MalformedJson, decode, decoder, encode
from gateway.store.files import write_private

# A tool has several accepted definitions when they differ by route value or by caller.
UpstreamPins = dict[str, list[Json]]
Pins = dict[str, UpstreamPins]
# An upstream's own description and instructions are pinned under this name, which no tool can have.
ABOUT = ""

_MAX_DIFF_LINES = 2000
_CANONICAL = msgspec.json.Encoder(decimal_format="number", order="sorted").encode


class _PinFile(msgspec.Struct):
    """The stored form of ``pins.json``."""

    version: Literal[1]
    upstreams: Pins


def pin_file(config: Config) -> Path:
    return config.server.state_dir / "pins.json"


def read_pins(config: Config) -> Pins | None:
    """None if nothing was ever pinned. A damaged file is an error: ignoring it would let changes in."""
    path = pin_file(config)
    try:
        return decode(path.read_text("utf-8-sig"), decoder(_PinFile)).upstreams
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, MalformedJson, UnicodeError) as error:
        raise ConfigError(f"{path}: {error}; restore it, or delete it and run `toolway pin`") from None


def write_pins(config: Config, pins: Pins) -> None:
    write_private(pin_file(config), msgspec.json.format(encode(_PinFile(1, pins))) + b"\n")


def difference(accepted: list[Json], definition: Json) -> str | None:
    if _CANONICAL(definition) in map(_CANONICAL, accepted):  # To Python's ==, true is 1.
        return None
    if not accepted:
        return "it is new since `toolway pin`"
    lines = difflib.unified_diff(_lines(accepted[-1]), _lines(definition), lineterm="", n=1)
    return "\n".join(
        ["it changed since `toolway pin`", *(line for line in list(lines)[2:] if line[0] != "@")]
    )


def _lines(definition: Json) -> list[str]:
    text = msgspec.json.format(_CANONICAL(definition)).decode()
    return text.split("\n")[:_MAX_DIFF_LINES]
