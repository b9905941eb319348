"""Which of a client's entries become upstreams, and under which names."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from gateway.config import rules
from gateway.config.document import map_strings, strings_in
from gateway.config.keys import new_key
from gateway.config.load import ADMIN_KEY_NAME, explain
from gateway.config.models import Config, ServerSettings, is_loopback
from gateway.config.snippets import KEY_VARIABLE
from gateway.config.sources import Sources
from gateway.config.variables import expand
from gateway.importer.editing import ConfigFile
from gateway.importer.entries import Conversion
from gateway.importer.lists import Entry, read_entries, table
from gateway.importer.values import NewVariables

_IDENTITY = ("command", "args", "cwd", "env", "url", "headers")
_REQUIRED = re.compile(r"(?<!\$)\$\{(\w+)\}")


@dataclass
class EntryReport:
    """What became of one entry of the client's list."""

    entry: str
    upstream: str | None = None  # None when it was skipped.
    enabled: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass
class Needed:
    """A variable to set: where the config uses it, and where its value comes from."""

    name: str
    setting: str
    value: str
    source: str


@dataclass
class Report:
    """What an import did, and the variables that are still to be set."""

    servers: list[EntryReport]
    variables: list[Needed]


def import_servers(
    source: Path, config: Path, *, starter: Path | None = None, environ: Mapping[str, str] = os.environ
) -> Report:
    """Add the servers of the client's file ``source`` to ``config``, which need not exist yet.

    An upstream that is still as the file ``starter`` has it gives way to an entry of the same name.
    """
    entries = read_entries(source)
    file = ConfigFile(config)
    plan = _Plan(file, entries, ConfigFile(starter).upstreams if starter else {}, environ)
    reports = [plan.add(entry) for entry in entries]
    if plan.upstreams:
        file.change_upstreams(plan.upstreams)
    return Report(reports, plan.needed())


class _Plan:
    """Collects the upstreams to add. Nothing is written until every entry has been looked at."""

    def __init__(
        self, file: ConfigFile, entries: list[Entry], starters: dict[str, Any], environ: Mapping[str, str]
    ) -> None:
        self.upstreams: dict[str, Any] = {}
        self._path = file.path
        self._sources = Sources(file.path.absolute().parent, environ)
        self._before = file.data
        self._untouched = {name for name, each in file.upstreams.items() if starters.get(name) == each}
        self._server = map_strings(table(file.data, "server"), lambda _, text: self._expanded(text))
        self._seen: list[tuple[Entry, str]] = []
        in_list = re.findall(r"(?:\$\{?|env:)(\w+)", f"{[entry.fields for entry in entries]}")
        self._variables = NewVariables({ADMIN_KEY_NAME, KEY_VARIABLE, *in_list, *file.variables})

    def _expanded(self, text: str) -> str:
        try:
            return expand(text, lambda name: "" if ":" in name else self._sources.value(name))
        except ValueError:
            return ""

    def add(self, entry: Entry) -> EntryReport:
        try:
            name = self._name_for(entry)
            conversion = Conversion(entry, name, self._variables, self._path.absolute().parent)
            conflicts = self._conflicts(name, conversion.settings)
        except ValidationError as invalid:
            location, message = explain(invalid.errors()[0])
            key = ".".join(map(str, location[2:] if location[:1] == ("upstreams",) else location))
            return EntryReport(entry.name, notes=[f"{key}: {message}".removeprefix(": ")])
        except ValueError as reason:
            return EntryReport(entry.name, notes=[str(reason)])
        for conflict in conflicts:
            conversion.disable(conflict)
        endpoints = table(self._before, "endpoints").values()
        if endpoints and all("upstreams" in table(endpoint) for endpoint in endpoints):
            conversion.notes.append("to serve it, add it to an endpoint's `upstreams`")
        if name in self._untouched:
            conversion.notes.append("it replaces the starter of that name")
        self._seen.append((entry, name))
        self.upstreams[name] = conversion.settings
        return EntryReport(entry.name, name, conversion.settings.get("enabled", True), conversion.notes)

    def needed(self) -> list[Needed]:
        needed: dict[str, Needed] = {}
        enabled = {name: each for name, each in self.upstreams.items() if each.get("enabled", True)}
        for location, value in strings_in({"upstreams": enabled}):
            setting = ".".join(map(str, location))
            for name in _REQUIRED.findall(value):
                if name in self._variables.sources or not self._expanded(f"${{{name}}}"):
                    source = self._variables.sources.get(name, "the client had it in its environment")
                    needed.setdefault(name, Needed(name, setting, value, source))
        return list(needed.values())

    def _name_for(self, entry: Entry) -> str:
        """A free name; or a ValueError that says why the entry needs none."""
        draft = Conversion(entry, "draft", NewVariables(set()), self._path.absolute().parent).settings
        if self._is_the_gateway(draft):
            raise ValueError("it points at the gateway itself")
        for earlier, name in self._seen:
            same_place = "url" in draft or earlier.workspace == entry.workspace
            if same_place and replace(earlier, workspace=entry.workspace) == entry:
                raise ValueError(f"the same as {name}")
        written = {name.lower(): each for name, each in table(self._before, "upstreams").items()}
        if _cleaned(entry.name) in self._untouched:
            del written[_cleaned(entry.name)]
        claimed = {"gateway", *(name.lower() for _, name in self._seen)}
        names = (name for name in _names(entry) if name.lower() not in claimed)
        while (name := next(names)).lower() in written:
            if _same_server(written[name.lower()], draft):
                self._seen.append((entry, name))
                raise ValueError(f"already in the config as {name}")
        return name

    def _is_the_gateway(self, settings: dict[str, Any]) -> bool:
        words = " ".join([settings.get("command", ""), *settings.get("args", ())])
        if re.search(r"(\btoolway(\.exe|[@=]\S+)?|-m gateway) serve\b", words):
            return True
        port = str(self._server.get("port") or ServerSettings.model_fields["port"].default)
        public = str(self._server.get("public_url") or "").rstrip("/")
        bridged = settings.get("args", ()) if "mcp-remote" in words else ()
        for text in [settings.get("url", ""), *bridged]:
            try:
                url = self._expanded(text)
                host, its_port = urlsplit(url).hostname or "", urlsplit(url).port
            except ValueError:
                continue
            here = is_loopback(host) or host in ("0.0.0.0", self._server.get("host"))
            if (here and str(its_port) == port) or (public and f"{url}/".startswith(f"{public}/")):
                return True
        return False

    def _conflicts(self, name: str, settings: dict[str, Any]) -> list[str]:
        """Validates the upstream, and says what in the rest of the config rules it out."""
        refuse_files_and_secrets(settings)
        upstream = _filled(settings)
        if settings.get("url", "").startswith("${"):
            upstream["url"] = "https://unknown"
        trial: dict[str, Any] = {"upstreams": {name: upstream}}
        if self._before.get("redis"):
            trial["redis"] = "redis://"
        if table(self._before, "auth") or self._expanded(f"${{{ADMIN_KEY_NAME}}}"):
            trial["auth"] = {"keys": {"anyone": new_key()}}
        return [message for _, message in rules.conflicts(Config.model_validate(trial), [name])]


def _names(entry: Entry) -> Iterator[str]:
    name = _cleaned(entry.name) or "server"
    yield name
    if entry.workspace:
        yield _cleaned(f"{name}-{entry.workspace.name}")
    yield from (f"{name}-{number}" for number in count(2))


def _cleaned(name: str) -> str:
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return "-".join(re.findall(r"[A-Za-z0-9_]+", plain))[:42].rstrip("-")


def _same_server(written: Any, settings: dict[str, Any]) -> bool:
    """One that the person has disabled counts as the same, so that importing again does not bring it back."""
    same = all(_filled(table(written).get(key) or None) == _filled(settings.get(key)) for key in _IDENTITY)
    return same or written == {"enabled": False}


def refuse_files_and_secrets(settings: dict[str, Any]) -> None:
    """An entry may come from anyone, and must not have the gateway send them a file or a stored secret."""

    def value_of(name: str) -> str:
        if ":" in name:
            raise ValueError("it names a file or a secret of the gateway, which an imported entry may not")
        return name

    for _, text in strings_in(settings):
        expand(text, value_of)


def _filled(value: Any) -> Any:
    """``value`` with a stand-in for each variable, since the person has yet to set them."""
    return map_strings(value, lambda _, text: expand(text, lambda _: "1"))
