"""The rules on hosts and addresses, as pure functions: nothing here connects anywhere."""

import pytest

from gateway.config.sandbox import HostRule
from gateway.sandbox.hosts import AllowList, as_address, stand_ins


def allowing(*entries):
    return AllowList(tuple(map(HostRule.parse, entries)), gateway_port=8000)


@pytest.mark.parametrize(
    ("entry", "host", "port", "admitted"),
    [
        ("API.Example.com.", "api.example.com", 443, True),
        ("api.example.com", "api.example.com", 80, True),
        ("api.example.com", "api.example.com", 22, False),
        ("api.example.com", "x.api.example.com", 443, False),
        ("api.example.com", "api.example.com.example.org", 443, False),
        ("db.example.com:5432", "db.example.com", 5432, True),
        ("db.example.com:5432", "db.example.com", 443, False),
        ("*.example.com", "a.b.example.com", 443, True),
        ("*.example.com", "example.com", 443, False),
        ("*.example.com", "notexample.com", 443, False),
        ("*", "example.org", 443, True),
        ("*", "93.184.216.34", 443, True),
        ("*", "10.0.0.1", 443, False),
        ("10.0.0.0/8:5432", "10.1.2.3", 5432, True),
        ("[::1]:8080", "::1", 8080, True),
    ],
)
def test_an_entry_admits_only_what_it_names(entry, host, port, admitted):
    assert allowing(entry).admits_host(host, port) is admitted


@pytest.mark.parametrize(
    "address",
    [
        *(
            "127.0.0.1",
            "0.0.0.0",
            "10.0.0.1",
            "172.16.0.1",
            "192.168.0.1",
            "169.254.169.254",
            "100.100.100.200",
        ),
        *("224.0.0.1", "::", "::1", "fe80::1", "fd00:ec2::254", "::ffff:10.0.0.1", "64:ff9b::a9fe:a9fe"),
        *("2002:a00:1::", "::10.0.0.1"),
    ],
)
def test_a_name_does_not_lead_to_an_address_that_is_not_public(address):
    assert not allowing("*", "example.com").admits_address("example.com", as_address(address), 443)


def test_a_name_leads_to_public_and_listed_addresses_but_never_to_the_gateway():
    allowed = allowing("example.com", "10.0.0.0/8", "localhost:8000", "localhost:8001", "127.0.0.1:8000")
    for address in ("93.184.216.34", "2606:2800:220:1::1", "10.0.0.1"):
        assert allowed.admits_address("example.com", as_address(address), 443)
    loopback = as_address("127.0.0.1")
    assert allowed.admits_address("localhost", loopback, 8001)
    assert not allowed.admits_address("localhost", loopback, 8000)
    assert not allowing("*").admits_address("localhost", loopback, 443)


@pytest.mark.parametrize(
    "entry",
    [
        "https://example.com",
        "example.com/path",
        "a.com, b.com",
        "a.com b.com",
        "",
        "a*.com",
        "a.com:0",
        "1.2.3",
    ],
)
def test_an_entry_that_is_not_a_host_is_refused(entry):
    with pytest.raises(ValueError, match=r"is not a (host|port)"):
        HostRule.parse(entry)


def test_each_listed_name_has_an_address_of_its_own_that_passes_as_public():
    found = stand_ins(
        allowing("a.example.com", "b.example.com:22", "a.example.com:22", "*.example.org").rules
    )
    assert sorted((host, port) for (_, port), host in found.items()) == [
        *(("a.example.com", port) for port in (22, 80, 443)),
        ("b.example.com", 22),
    ]
    assert len({address for address, _ in found if as_address(address).is_global}) == 2
