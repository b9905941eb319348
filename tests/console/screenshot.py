"""Takes docs/console.png: the console in front of real servers, after real calls.

python -m tests.console.screenshot FILE [light|dark] [WIDTH]

Reducing it to a palette afterwards keeps it under 200 KB.
"""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp
from playwright.async_api import async_playwright, expect

from gateway.config.keys import new_key
from tests.console.chromium import launch
from tests.support.running import as_process, eventually

NODE = Path(__file__).parents[1] / "node/node_modules/.bin"
KEYS = {"laptop": new_key(), "ci": new_key(), "ops": {"key": new_key(), "admin": True}}


def config(folder):
    upstreams = {
        "files": {"command": f"{NODE}/mcp-server-filesystem", "args": [str(folder)]},
        "memory": {"command": f"{NODE}/mcp-server-memory", "env": {"MEMORY_FILE_PATH": f"{folder}/memory"}},
        "everything": {"command": f"{NODE}/mcp-server-everything"},
        "time": {"command": "uvx", "args": ["mcp-server-time"]},
        "git": {"command": "uvx", "args": ["mcp-server-git"]},
    }
    return {
        "upstreams": {name: {**each, "isolation": "shared"} for name, each in upstreams.items()},
        "auth": {"keys": KEYS},
    }


async def work(served, folder):
    laptop, ci = [await served.client(key=KEYS[name]) for name in ("laptop", "ci")]
    for turn in range(9):
        note = {"path": f"{folder}/note-{turn}.md"}
        entity = {"name": f"note {turn}", "entityType": "note", "observations": ["written today"]}
        await laptop.search("write a file")
        await laptop.execute(
            ("files__write_file", {**note, "content": "A line of the note.\n" * 40 * (turn + 1)}),
            ("memory__create_entities", {"entities": [entity]}),
            ("everything__get-sum", {"a": turn, "b": 2}),
        )
        if turn % 4 == 0:
            await ci.execute(("files__read_text_file", {"path": f"{folder}/missing.md"}))
        if turn % 4 == 1:
            await ci.execute(("everything__trigger-long-running-operation", {"duration": 0.4, "steps": 2}))
        await ci.execute(("git__git_status", {"repo_path": str(folder)}), ("memory__read_graph", {}))
        await laptop.execute(("time__get_current_time", {"timezone": "UTC"}), ("files__read_text_file", note))


async def main(file, theme="light", width="1360"):
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary).resolve() / "notes").mkdir()
        subprocess.run(["git", "init", "-q", folder], check=True)
        async with aiohttp.ClientSession() as http, async_playwright() as playwright:
            with as_process(folder.parent, config(folder), http) as served:
                await eventually(lambda: len(served.events("upstream.ready")) == 5, timeout=180)
                await work(served, folder)
                browser = await launch(playwright)
                page = await browser.new_page(
                    viewport={"width": int(width), "height": 900}, color_scheme=theme, device_scale_factor=1.5
                )
                await page.goto(f"{served.url}/console")
                await page.get_by_label("Admin key").fill(KEYS["ops"]["key"])
                await page.keyboard.press("Enter")
                await page.get_by_label("Search tools").fill("show the staged changes")
                await expect(page.locator(".tool").first).to_contain_text("git__")
                await page.screenshot(path=file, full_page=True)
                await browser.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
