"""What ``npx`` and ``uvx`` need in order to install a server inside its sandbox.

They need their user's settings, which the private home lacks, and their registries. No registry is known
here by name: each installer is asked, outside the sandbox, so a company's mirror works too.
"""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

import structlog

log = structlog.get_logger()

_URL = re.compile(r"https?://[^\s\"',]+")
# The installer is asked outside the sandbox, so it gets no variable that could make it load other code.
_SETTING_VARIABLE = re.compile(
    r"PATH|HOME|XDG_\w+|NPM_CONFIG_.+|UV_\w+|\w+_PROXY|SSL_CERT_\w+|NODE_EXTRA_CA_CERTS", re.IGNORECASE
)
_NPM_CA_FILE = re.compile(r"(?m)^\s*cafile\s*=\s*\"?([^\"\r\n]+)")
# The lines of an .npmrc that say where packages come from. Its tokens stay outside.
_NPM_SETTING = re.compile(r"(?m)^\s*(?:(?:@[^\s:]+:)?registry|ca|ca\[\]|strict-ssl|ignore-scripts)\s*=.*$")
_NPM_REGISTRY = re.compile(r'"(?:@[^":]+:)?registry": *"([^"]+)"')
# uv tells where an index keeps its files only by resolving something, so it resolves this small project.
_UV_PROJECT = '[project]\nname = "probe"\nversion = "0"\nrequires-python = ">=3.11"\ndependencies = ["pip"]\n'


@dataclass(frozen=True)
class Installer:
    """npm or uv, as the gateway's user has set it up."""

    name: str
    program: Path
    environment: tuple[tuple[str, str], ...]

    @staticmethod
    def behind(program: Path, environment: Mapping[str, str]) -> "Installer | None":
        name = {"npx": "npm", "npm": "npm", "uvx": "uv", "uv": "uv"}.get(program.name)
        found = name and shutil.which(name, path=f"{program.parent}{os.pathsep}{environment['PATH']}")
        settings = tuple(pair for pair in environment.items() if _SETTING_VARIABLE.fullmatch(pair[0]))
        return Installer(name, Path(found), settings) if name and found else None

    def programs(self) -> list[Path]:
        """What it runs. uv needs a Python, and it could not download one from inside the sandbox."""
        return [self.program, *([Path(sys.executable)] if self.name == "uv" else [])]

    def copy_settings(self, folder: Path) -> dict[str, str]:
        """Copy the user's settings into a new folder, and return the variables that lead there."""
        if self.name == "npm":
            home = Path(dict(self.environment).get("HOME", "/"))
            files = (self.program.parents[1] / "etc/npmrc", Path("/etc/npmrc"), home / ".npmrc")
            lines = [line for file in files for line in _NPM_SETTING.findall(_text_of(file))]
            for authority in [path for file in files for path in _NPM_CA_FILE.findall(_text_of(file))][-1:]:
                (folder / "ca.pem").write_text(_text_of(Path(authority.strip())))
                lines.append(f"cafile={folder / 'ca.pem'}")
            (folder / "npmrc").write_text("\n".join([*lines, "update-notifier=false", "audit=false"]))
            return {"NPM_CONFIG_USERCONFIG": str(folder / "npmrc"), "NPM_CONFIG_GLOBALCONFIG": os.devnull}
        (folder / "uv.toml").write_text(self.uv_settings())
        return {"UV_CONFIG_FILE": str(folder / "uv.toml")}

    def uv_settings(self) -> str:
        environment = dict(self.environment)
        user = Path(environment.get("XDG_CONFIG_HOME") or Path(environment.get("HOME", "/"), ".config"))
        return _text_of(user / "uv/uv.toml") or _text_of(Path("/etc/uv/uv.toml"))

    async def registries(self) -> frozenset[tuple[str, int]]:
        try:
            return await asyncio.to_thread(_ask_for_registries, self)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            log.warning("sandbox.registry_unknown", installer=self.name, error=str(error))
            return frozenset()


def _text_of(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


@lru_cache(64)
def _ask_for_registries(installer: Installer) -> frozenset[tuple[str, int]]:
    # An empty folder has no project settings, which a server could have written on an earlier run.
    with tempfile.TemporaryDirectory() as folder:

        def output(*arguments: str) -> str:
            return subprocess.run(
                [installer.program, *arguments],
                cwd=folder,
                env=dict(installer.environment),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=25,
                check=True,
            ).stdout

        if installer.name == "npm":
            urls = _NPM_REGISTRY.findall(output("config", "list", "--json", "--no-update-notifier"))
        else:
            Path(folder, "pyproject.toml").write_text(_UV_PROJECT)
            output("lock", "--no-cache", "--no-build", "--python", sys.executable)
            # The lock names only the index that had the package, so the settings add the others.
            indexes = [value for name, value in installer.environment if re.match("UV_.*INDEX", name)]
            settings = re.sub(r"(?m)(^|\s)#.*", "", installer.uv_settings())
            urls = _URL.findall(" ".join([Path(folder, "uv.lock").read_text(), settings, *indexes]))
    return frozenset(
        (url.hostname, url.port or (443 if url.scheme == "https" else 80))
        for url in map(urlsplit, urls)
        if url.hostname
    )
