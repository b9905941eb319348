"""Calls made as a model makes them, with a count of what they put into its context."""

from msgspec.json import decode, encode

from tests.bench.clients import expect


def step(name, select=None, **arguments):
    """One call of a batch."""
    return {"name": name, "arguments": arguments} | ({"select": select} if select else {})


class Model:
    """Counts the arguments written and the text blocks read.

    `structuredContent` is left out. That favours a direct connection, since some clients show the model both.
    """

    def __init__(self, client):
        self.client = client
        self.round_trips = self.context_bytes = self.largest_answer = 0

    async def call(self, tool, arguments, *, fails=False):
        result = decode(await self.client.call(tool, arguments, fails=fails))["result"]
        text = "\n".join(block["text"] for block in result["content"])
        size = len(text.encode())
        self.round_trips += 1
        self.context_bytes += len(encode(arguments)) + size
        self.largest_answer = max(self.largest_answer, size)
        return text

    async def execute(self, *calls, fails=False):
        return decode(await self.call("execute_tools", {"calls": calls}, fails=fails))

    async def data(self, *calls):
        """The `structuredContent` of a batch's last entry."""
        return (await self.execute(*calls))["results"][-1]["structuredContent"]

    async def overflow(self, call):
        """The id under which a result that does not fit was saved."""
        envelope = await self.execute(call, fails=True)
        expect("resultId" in envelope, f"nothing was saved: {envelope}")
        return envelope["resultId"]

    async def read_result(self, saved, **arguments):
        return await self.data(step("gateway__read_result", id=saved, **arguments))

    async def read_to_the_end(self, saved):
        pages, offset = [], 0
        while offset is not None:
            page = await self.read_result(saved, offset=offset)
            expect(page["text"], f"an empty page at {offset}")
            pages.append(page["text"])
            offset = page["nextOffset"]
        return "".join(pages)
