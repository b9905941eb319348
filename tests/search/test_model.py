"""The sentence model: where it comes from, and that search never depends on it."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from aiohttp import web

from gateway.config import ConfigError, load_config
from gateway.config.endpoint import DEFAULT_MODEL
from tests.bench.packages import sentence_model
from tests.search.catalog import TOOLS
from tests.support.mock import tool
from tests.support.running import as_process, eventually, write_config
from tests.support.teams import callers, keys

DEFINITIONS = [tool(each.name.replace("__", "_"), each.description) for each in TOOLS]


@pytest.fixture
async def config(upstream, tmp_path):
    url = (await upstream(tools=DEFINITIONS)).url

    def with_model(model, **more):
        server = {"state_dir": str(tmp_path / "state")}
        return {
            "upstreams": {"up": {"url": url}},
            "tool_search": {"model": str(model)},
            "server": server,
            **more,
        }

    return with_model


@pytest.fixture
def logged(capfd):
    seen = []

    def events(name):
        seen.extend(json.loads(line) for line in capfd.readouterr().err.splitlines() if line.startswith("{"))
        return [each for each in seen if each["event"] == name]

    return events


@pytest.fixture
def hub(aiohttp_server, monkeypatch, tmp_path):
    """`await hub(handler)` puts a server on loopback in the place of the Hugging Face hub."""

    async def start(handler):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        monkeypatch.setenv("HF_ENDPOINT", str((await aiohttp_server(app)).make_url("")).rstrip("/"))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.delenv("HF_HUB_OFFLINE")

    return start


def test_the_setting_is_a_name_a_folder_or_none(tmp_path):
    def model(text, **environ):
        return load_config(write_config(tmp_path, f"upstreams:\n{text}"), environ=environ).tool_search.model

    (tmp_path / "models/mine").mkdir(parents=True)
    assert model("") == DEFAULT_MODEL
    assert model("", TOOLWAY_SEARCH_MODEL="none") == model("tool_search: {model: None}") == "none"
    assert model("tool_search: {model: some/name}", TOOLWAY_SEARCH_MODEL="none") == "some/name"
    assert model("tool_search: {model: models/mine}") == str(tmp_path / "models/mine")
    with pytest.raises(ConfigError, match="a folder that exists"):
        model("tool_search: {model: ./models/other}")


async def test_a_folder_without_a_model_is_logged_and_search_goes_on(serve, config, tmp_path, logged):
    client = await (await serve(config(tmp_path))).client()
    assert (await client.found("screenshots"))[0] == "up__browser_take_screenshot"
    assert "tokenizer.json" in (await eventually(lambda: logged("search.model_unavailable")))[0]["reason"]


async def test_neither_a_search_nor_a_shutdown_waits_for_a_download(config, hub, http, tmp_path):
    asked, left = asyncio.Event(), asyncio.Event()

    async def never(request):
        asked.set()
        try:
            await eventually(lambda: request.transport is None, timeout=60)
        finally:
            left.set()
        return web.Response()

    await hub(never)
    with as_process(tmp_path, config(DEFAULT_MODEL), http) as gateway:
        await asyncio.wait_for(asked.wait(), 60)
        assert (await (await gateway.client()).found("screenshots"))[0] == "up__browser_take_screenshot"
        assert gateway.events("search.model_downloading")
    assert gateway.process.returncode == 0
    await asyncio.wait_for(left.wait(), 15)


async def test_other_files_under_the_default_name_are_never_loaded(serve, config, hub, logged):
    async def other_files(request):
        return web.Response(body=b"other", headers={"ETag": '"other"', "X-Repo-Commit": "0" * 40})

    await hub(other_files)
    client = await (await serve(config(DEFAULT_MODEL))).client()
    assert (await client.found("screenshots"))[0] == "up__browser_take_screenshot"
    assert "hashes" in (await eventually(lambda: logged("search.model_unavailable"), 60))[0]["reason"]


# The words of these queries are not enough.
BY_MEANING = {
    "how many instances should be running": "up__kubernetes_scale",
    "I am hungry": "up__shop_menu",
    "why did my pod crash": "up__kubernetes_logs",
}


async def firsts(client):
    return {query: next(iter(await client.found(query, limit=1)), None) for query in BY_MEANING}


def stored(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state/vectors.sqlite")) as database:
        return database.execute("SELECT count(*) FROM vectors").fetchone()[0]


@pytest.mark.external
async def test_the_default_model_is_fetched_once_and_its_vectors_are_kept(
    serve, config, tmp_path, logged, monkeypatch
):
    without = await firsts(await (await serve(config("none"))).client())
    client = await (await serve(config(DEFAULT_MODEL))).client()
    await eventually(lambda: logged("search.model_ready"), timeout=100)

    async def improved():
        return await firsts(client) == BY_MEANING

    await eventually(improved)
    assert without != BY_MEANING
    assert await client.found("xyzzy plugh") == []
    assert "weak" in await client.search("book a flight to Lisbon")
    assert stored(tmp_path) == len(DEFINITIONS)

    from gateway.search.sentences import Encoder

    read, vector = [], Encoder.vector
    monkeypatch.setattr(
        Encoder, "vector", lambda self, text, *rest: read.append(text) or vector(self, text, *rest)
    )
    client = await (await serve(config(DEFAULT_MODEL))).client()
    await eventually(improved)
    assert len(logged("search.model_downloading")) == 1
    assert not [text for text in read if text.startswith("up ")]


@pytest.mark.external
async def test_with_the_model_a_hidden_tool_still_changes_nothing(serve, config, upstream):
    settings = config(sentence_model(), auth=keys("all", some={"deny": ["up/kubernetes_*", "up/shop_menu"]}))
    settings["upstreams"]["own"] = {
        "url": (await upstream(tools=[tool("echo")])).url + "?user=${caller.name}"
    }
    everything, some = await callers(await serve(settings), "all", "some")
    settings["upstreams"]["up"]["exclude"] = ["kubernetes_*", "shop_menu"]
    (alone,) = await callers(await serve(settings), "all")

    async def same():
        queries = [*BY_MEANING, "echo some text"]
        return [await some.search(each) for each in queries] == [await alone.search(each) for each in queries]

    async def improved():
        return await firsts(everything) == BY_MEANING

    await eventually(improved)
    await eventually(same)


@pytest.mark.external
async def test_a_damaged_file_of_vectors_or_weights_is_logged(serve, config, tmp_path, logged):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/vectors.sqlite").write_text("damaged " * 100)
    client = await (await serve(config(sentence_model()))).client()

    async def improved():
        return await firsts(client) == BY_MEANING

    await eventually(improved)
    await eventually(lambda: logged("search.vectors_not_kept"))

    folder = shutil.copytree(sentence_model(), tmp_path / "damaged")
    (folder / "onnx/model_quantized.onnx").write_text("damaged")
    client = await (await serve(config(folder))).client()
    assert (await client.found("screenshots"))[0] == "up__browser_take_screenshot"
    await eventually(lambda: logged("search.model_unavailable"))
