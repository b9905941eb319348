"""With Redis, the console and `toolway status` say which replica they describe."""

from tests.support.commands import command


async def test_each_replica_names_itself(either):
    await either.start(upstreams={})
    said = [(await command("status", "--url", each.url)).out.splitlines()[1] for each in either.replicas]
    assert all(line.startswith("This is the replica ") for line in said)
    assert said[0] != said[1]
