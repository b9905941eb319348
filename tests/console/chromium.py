"""The system's Chromium, driven by Playwright, which then downloads no browser of its own."""

import shutil


async def launch(playwright):
    program = shutil.which("chromium")
    assert program, "These tests need `chromium` on the PATH."
    # No name resolves, so neither the page nor the browser's own services reach beyond loopback.
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    return await playwright.chromium.launch(executable_path=program, args=[offline, "--no-proxy-server"])
