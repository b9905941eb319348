"""The system's Firefox, driven by Playwright through WebDriver BiDi."""

import shutil

_PREFERENCES = {
    # No name resolves, so neither the page nor the browser's own services reach beyond loopback.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "app.update.enabled": False,
    "toolkit.telemetry.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.events.testing.asyncClipboard": True,
}


async def launch(playwright):
    program = shutil.which("firefox")
    assert program, "These tests need `firefox` on the PATH."
    return await playwright.firefox.launch(
        channel="moz-firefox", executable_path=program, firefox_user_prefs=_PREFERENCES
    )
