"""Images and audio follow the envelope as native blocks."""

import base64
import json
import random

from tests.metatools.rig import block, read, reply
from tests.support.client import envelope


def media(size, kind="image", mime_type="image/png"):
    return {
        "type": kind,
        "mimeType": mime_type,
        "data": base64.b64encode(random.Random(size).randbytes(size)).decode(),
    }


def marker(index, kind="image", mime_type="image/png"):
    return {"type": kind, "mimeType": mime_type, "attachment": index}


PNG, WAV = media(300_000), media(3000, "audio", "audio/wav")


def test_media_leave_the_envelope_and_do_not_count_against_its_limit(rig):
    answer = rig.execute(reply("A chart:", PNG), reply(WAV), limit=400)
    contents = [entry["content"] for entry in answer["results"]]
    assert contents == [[block("A chart:"), marker(1)], [marker(2, "audio", "audio/wav")]]
    assert rig.attachments == [PNG, WAV]


def test_a_copy_in_the_structured_content_does_not_come_back_as_text(rig):
    icon = media(3000)
    structured = {"content": [icon], "raw": icon["data"], "other": "x" * 40}
    (entry,) = rig.execute(reply(icon, json.dumps(structured), structuredContent=structured))["results"]
    assert entry["content"] == [marker(1)]
    assert entry["structuredContent"] == {**structured, "content": [marker(1)], "raw": marker(1)}
    assert rig.attachments == [icon]


def test_a_select_shows_an_image_only_if_it_picks_it(rig):
    structured = {"content": [PNG], "width": 3}
    assert rig.value(reply(PNG, structuredContent=structured, select="width")) == 3
    assert rig.attachments == []
    assert rig.value(reply(PNG, structuredContent=structured, select="content[0]")) == marker(1)
    assert rig.attachments == [PNG]


def test_a_reference_gets_the_bytes_and_not_the_marker(rig):
    upload = ("up__recall", {"bytes": {"$result": 0, "select": "content[0].data"}})
    assert rig.execute(reply(WAV, structuredContent={"content": [WAV]}), upload)["ok"]
    assert rig.calls[-1]["arguments"] == {"bytes": WAV["data"]}


def test_an_overflow_still_delivers_the_images(rig):
    answer = rig.execute(reply("x" * 1000, PNG), limit=500)
    assert rig.attachments == [PNG]
    assert rig.saved_text(answer["resultId"]) == "x" * 1000 + "\n" + json.dumps(marker(1), indent=2)


async def test_media_past_their_own_limit_are_saved(serve, upstream):
    settings = {"max_attachment_bytes": 5000, "max_output_bytes": 3000}
    client = await (
        await serve(upstreams={"up": {"url": (await upstream()).url}}, tool_search=settings)
    ).client()
    second = media(2400)
    result = await client.call("execute_tools", {"calls": [reply(WAV), reply(second)]})
    assert result["content"][1:] == [WAV]
    page = await client.execute(read(envelope(result)["resultId"]))
    assert second["data"][:2000] in page["results"][0]["structuredContent"]["text"]
