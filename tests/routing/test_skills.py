"""Skills of a real SDK server reach a client with their bytes unchanged, under the caller's policy."""

import base64
import hashlib
import sys
from pathlib import Path

from mcp.extensions.skills.types import ListSkillsResult

from tests.support.client import META
from tests.support.running import eventually
from tests.support.teams import callers, keys, refusal


def shop(name):
    return {"command": sys.executable, "args": [str(Path(__file__).with_name("skills_server.py")), name]}


async def skills_of(client):
    """By URI, once the SDK has checked each entry."""
    result = await client.request("skills/list")
    ListSkillsResult.model_validate(result)
    return {skill["uri"]: skill for skill in result["skills"]}


async def digest_of(client, uri):
    (content,) = (await client.request("resources/read", {"uri": uri}))["contents"]
    assert content["uri"] == uri
    data = base64.b64decode(content["blob"]) if "blob" in content else content["text"].encode()
    return "sha256:" + hashlib.sha256(data).hexdigest()


async def test_skills_are_merged_read_searched_and_filtered(serve):
    auth = keys("ann", bob={"deny": "b/*"}, cy={"deny": ["a/refunds", "b/skill://refunds/logo.png"]})
    gateway = await serve(upstreams={"a": shop("a"), "b": shop("b")}, auth=auth)
    await eventually(lambda: all(each.listing for each in gateway.gateway.pool.instances()), 60)
    ann, bob, cy = await callers(gateway, "ann", "bob", "cy")
    discovered = await ann.request("server/discover")
    assert discovered["capabilities"]["extensions"][META + "skills"] == {"directoryRead": True}

    stock = ["skill://a-stock/SKILL.md", "skill://b-stock/SKILL.md"]
    refunds = [f"skill://toolway/{name}/refunds/SKILL.md" for name in "ab"]
    skills = await skills_of(ann)
    assert sorted(skills) == stock + refunds
    for uri, skill in skills.items():
        assert (await ann.request("skills/get", {"uri": uri}))["skill"] == skill
        assert [await digest_of(ann, file["uri"]) for file in skill["resources"]] == [
            file["digest"] for file in skill["resources"]
        ]
    folder = await ann.request("resources/directory/read", {"uri": "skill://toolway/b/refunds/references"})
    assert [each["uri"] for each in folder["resources"]] == ["skill://toolway/b/refunds/references/policy.md"]

    assert sorted(each["uri"] for each in (await ann.search("refund an order"))["skills"]) == refunds
    assert "skills" not in await ann.search("convert a time between zones")

    assert sorted(await skills_of(bob)) == [stock[0], "skill://refunds/SKILL.md"]
    assert sorted(await skills_of(cy)) == stock
    assert "skills" not in await cy.search("refund an order")
    for uri in refunds:
        assert (await refusal(cy, "skills/get", {"uri": uri})).code == -32602
    assert (await refusal(cy, "resources/read", {"uri": "skill://toolway/a/refunds/logo.png"})).code == -32602


async def test_a_list_may_be_cached_unless_it_lacks_an_upstream(serve, upstream):
    upstreams = {"up": {"url": (await upstream()).url}}
    gateway = await serve(upstreams=upstreams)
    client = await gateway.client()
    for method in ("prompts/list", "resources/list", "skills/list", "tools/list"):
        result = await client.request(method)
        assert (result["ttlMs"], result["cacheScope"]) == (60_000, "private")
    await gateway.reload({"upstreams": {**upstreams, "down": {"command": "false"}}})
    assert (await client.request("prompts/list"))["ttlMs"] == 0
