"""Nothing of a caller's request reaches an upstream unless its config names it."""

import pytest

from gateway.config import ConfigError
from tests.support.teams import callers, keys, whoami

SENT = {"Cookie": "id=private", "X-Api-Key": "private", "X-User": "private", "x-tenant": "r-1"}


async def test_only_the_listed_headers_are_forwarded_and_only_with_their_own_call(
    serve, upstream, era, version
):
    up = await upstream(era)
    own = {"Authorization": "Bearer the-gateways", "X-User": "${caller.name}"}
    upstreams = {
        "up": {"url": up.url, "headers": own, "forward_headers": "X-Tenant"},
        "bare": {"url": up.url},
    }
    gateway = await serve(upstreams=upstreams, auth=keys("alice"))
    (alice,) = await callers(gateway, "alice", version=version, headers=SENT)

    assert (await whoami(alice))["headers"].items() >= {
        **own,
        "X-User": "alice",
        "X-Tenant": "r-1",
    }.items()
    assert "r-1" not in (await whoami(alice, "bare"))["headers"].values()
    alice.headers = {}
    assert "X-Tenant" not in (await whoami(alice))["headers"]
    everything = repr([request.raw_headers for request in up.requests]) + repr(up.received)
    assert ("private" in everything, "alice-key" in everything, everything.count("r-1")) == (False, False, 1)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("authorization", "never forwarded"),
        ("Cookie", "never forwarded"),
        ("Proxy-Authorization", "never forwarded"),
        ("Mcp-Session-Id", "belongs to the protocol"),
        ("x-user", "a caller could replace the header x-user"),
    ],
)
async def test_credentials_and_headers_that_the_gateway_sets_cannot_be_listed(serve, name, said):
    up = {"url": "http://127.0.0.1/mcp", "headers": {"X-User": "${caller.name}"}, "forward_headers": [name]}
    with pytest.raises(ConfigError, match=said):
        await serve(upstreams={"up": up})
