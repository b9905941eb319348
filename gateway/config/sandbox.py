"""What a confined stdio server may reach: hosts, and folders to read and to write."""

import ipaddress
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, get_args

from pydantic import AfterValidator, Field

from gateway.config.fields import LocalPath, Settings, Strings

WEB_PORTS = (80, 443)

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_ENTRY = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"\*|(\*\.)?([a-z0-9_-]+\.)*[a-z][a-z0-9_-]*")


@dataclass(frozen=True)
class HostRule:
    """One entry of ``sandbox.network``: a name, a pattern of names or a range of addresses, and its ports."""

    host: str | Network
    ports: tuple[int, ...]

    @staticmethod
    def parse(entry: str) -> "HostRule":
        if "\0" in entry:
            raise ValueError("a route or caller value cannot name a host")
        if match := _ENTRY.fullmatch(entry.strip().lower()):
            ports = (int(match["port"]),) if match["port"] else WEB_PORTS
            if not 0 < ports[0] < 65536:
                raise ValueError(f"{ports[0]} is not a port")
            host = match["ipv6"] or match["host"].removesuffix(".")
            if _NAME.fullmatch(host):
                return HostRule(host, ports)
            try:
                return HostRule(ipaddress.ip_network(host), ports)
            except ValueError:
                pass
        raise ValueError(
            f"`{entry}` is not a host; write one an entry, with no scheme or path, as in api.example.com, "
            '"*.example.com", db.example.com:5432 or "[::1]:8080"'
        )


def _hosts(entries: tuple[str, ...]) -> tuple[str, ...]:
    for entry in entries:
        HostRule.parse(entry)
    return entries


Paths = Annotated[tuple[LocalPath, ...], *get_args(Strings)[1:]]  # One path, or a list of them.


class SandboxSettings(Settings):
    network: Annotated[Strings, AfterValidator(_hosts)] = Field(
        (), description="The hosts that it may reach."
    )
    read: Paths = Field((), description="The files and folders that it may read.")
    write: Paths = Field((), description="The files and folders that it may read and change.")

    @cached_property
    def host_rules(self) -> tuple[HostRule, ...]:
        return tuple(map(HostRule.parse, self.network))


@dataclass(frozen=True)
class GatewayPrivacy:
    """What the gateway keeps from its stdio servers. It follows from the config, and is not a setting."""

    files: tuple[Path, ...] = ()
    state_dir: Path = Path()
    port: int = 0
    # With auth on, even a server with no `sandbox` is kept from the files.
    by_default: bool = False

    def covers(self, other: "GatewayPrivacy") -> bool:
        """Whether a server that was started under this is already kept from all that ``other`` names."""
        return set(other.files) <= set(self.files) and self.by_default >= other.by_default
