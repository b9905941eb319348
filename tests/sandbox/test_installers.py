"""What a sandboxed installer is given of its user's settings."""

import os
import shutil
from pathlib import Path

import pytest

from gateway.sandbox.installers import Installer


@pytest.mark.external
async def test_npm_keeps_its_registries_and_authority_but_not_its_tokens(tmp_path):
    (tmp_path / "company.pem").write_text("the company's authority")
    (tmp_path / ".npmrc").write_text(
        "registry=http://127.0.0.1:4873/\r\n@acme:registry = https://127.0.0.2/npm/\r\n"
        f"//127.0.0.2/npm/:_authToken=a-token\r\ncafile={tmp_path / 'company.pem'}\r\n"
    )
    installer = Installer.behind(
        Path(shutil.which("npx")), {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    )
    assert await installer.registries() == {("127.0.0.1", 4873), ("127.0.0.2", 443)}

    (inside := tmp_path / "inside").mkdir()
    settings = Path(installer.copy_settings(inside)["NPM_CONFIG_USERCONFIG"]).read_text()
    assert ("@acme:registry" in settings, "a-token" in settings) == (True, False)
    assert f"cafile={inside / 'ca.pem'}" in settings
    assert (inside / "ca.pem").read_text() == "the company's authority"
