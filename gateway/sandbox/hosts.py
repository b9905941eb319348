"""Which hosts and addresses a sandbox's rules admit. Nothing here touches the network."""

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass

from gateway.config.sandbox import WEB_PORTS, HostRule

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Many servers refuse a name that resolves to a private address, so a stand-in is a public one, and the
# proxy checks the name's real address. This range is a sink for DNS queries (RFC 7535), which no server
# needs. Here it exists only on the loopback device of a sandbox's namespace.
_STAND_INS = ipaddress.ip_network("192.31.196.0/24")


def as_address(host: str) -> Address | None:
    """The address that this text spells, with an IPv4 address taken out of its IPv6 forms."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return ipaddress.IPv4Address(address.packed[-4:])
        return address.ipv4_mapped or address.sixtofour or address
    return address


def entry_for(host: str, port: int) -> str:
    """The entry of ``sandbox.network`` that would admit this host and port."""
    host = f"[{host}]" if ":" in host else host
    return host if port in WEB_PORTS else f"{host}:{port}"


@dataclass(frozen=True)
class AllowList:
    """Decides on a connection twice: by the host that was asked for, and by each address that it has.

    Whoever owns a listed name decides where it points. So a name leads only to public addresses, unless
    the address is listed as well.
    """

    rules: tuple[HostRule, ...]
    gateway_port: int

    def admits_host(self, host: str, port: int) -> bool:
        if address := as_address(host):
            return self._lists(address, port) or (_is_public(address) and "*" in self._names(port))
        return any(
            name in ("*", host) or (name.startswith("*.") and host.endswith(name[1:]))
            for name in self._names(port)
        )

    def admits_address(self, host: str, address: Address, port: int) -> bool:
        if port == self.gateway_port and (address.is_loopback or address.is_unspecified):
            return False
        if host == "localhost" and address.is_loopback and host in self._names(port):
            return True
        return _is_public(address) or self._lists(address, port)

    def _names(self, port: int) -> Iterable[str]:
        return [rule.host for rule in self.rules if port in rule.ports and isinstance(rule.host, str)]

    def _lists(self, address: Address, port: int) -> bool:
        return any(
            port in rule.ports and not isinstance(rule.host, str) and address in rule.host
            for rule in self.rules
        )


def _is_public(address: Address) -> bool:
    return address.is_global and not address.is_multicast and not address.is_reserved


def stand_ins(rules: Iterable[HostRule]) -> dict[tuple[str, int], str]:
    """For each listed name and loopback address, the address and port that stand for it in a namespace.

    A client that ignores the proxy variables, such as a database driver, connects there.
    """
    addresses = {"localhost": "127.0.0.1"}
    hosts: dict[tuple[str, int], str] = {}
    for rule in rules:
        if isinstance(rule.host, str) and "*" not in rule.host and len(addresses) < 255:
            host = rule.host
            address = addresses.setdefault(host, str(_STAND_INS[len(addresses)]))
        elif not isinstance(rule.host, str) and rule.host.is_loopback and rule.host.num_addresses == 1:
            host = address = str(rule.host.network_address)
        else:
            continue
        hosts |= {(address, port): host for port in rule.ports}
    return hosts
