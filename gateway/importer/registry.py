"""A registry's ``server.json`` as the settings of an upstream.

Anyone can publish such a file. So its text is never read as a reference, it cannot choose the program that
is run, and its variables carry the upstream's name, which keeps it from asking for another's secret.
"""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, AliasGenerator, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from gateway.importer.values import variable_name

# The program and its first arguments, and how a version is joined to the package's name.
_LAUNCHERS = {
    "npm": (["npx", "-y"], "@"),
    "pypi": (["uvx"], "=="),
    "oci": (["docker", "run", "-i", "--rm"], ":"),
    "nuget": (["dnx", "--yes"], "@"),
}


class _Model(BaseModel):
    """Reads today's keys in camel case, and those of the first schemas in snake case."""

    model_config = ConfigDict(
        alias_generator=AliasGenerator(validation_alias=lambda name: AliasChoices(to_camel(name), name)),
        coerce_numbers_to_str=True,
    )


class Input(_Model):
    """An argument, a variable or a header: a fixed value, or one that the person has to give."""

    type: str = ""
    name: str = ""
    value_hint: str = ""
    description: str = ""
    value: str | None = None
    default: str | None = None
    is_required: bool = False
    is_secret: bool = False
    variables: dict[str, "Input"] = {}


class Package(_Model):
    """One way to run the server on this machine."""

    registry_type: str
    identifier: str = Field(pattern=r"^[@\w][\w@./:+-]*$")
    version: str = Field("", pattern=r"^[\w.+!-]*$")
    transport: dict[str, Any] = {}
    runtime_arguments: list[Input] = []
    package_arguments: list[Input] = []
    environment_variables: list[Input] = []


class Remote(_Model):
    """An address at which the server's maker runs it."""

    type: str = ""
    url: str
    headers: list[Input] = []
    variables: dict[str, Input] = {}


class ServerJson(_Model):
    """The parts of ``server.json`` that say how to reach the server."""

    description: str = ""
    packages: list[Package] = []
    remotes: list[Remote] = []


@dataclass(frozen=True)
class Wanted:
    """A value that the server needs from the person."""

    description: str
    secret: bool


class RegistryEntry:
    """Turns one ``server.json`` into ``settings``, and collects the variables that are ``wanted`` for them.

    A package is chosen before a remote server, unless ``remote`` is set. ``given`` holds the person's values
    by the file's own names for them. Those that were not secret are written into the settings.
    """

    def __init__(self, data: Any, upstream: str, given: dict[str, str], *, remote: bool) -> None:
        server = ServerJson.model_validate(data.get("server", data))  # The registry's API wraps it.
        self.wanted: dict[str, Wanted] = {}
        self.values: dict[str, str] = {}  # The secrets in ``given``, by their variables' names.
        self.unused = dict(given)
        self._upstream, self._given = upstream, given
        packages = [
            each
            for each in server.packages
            if each.registry_type in _LAUNCHERS and each.transport.get("type", "stdio") == "stdio"
        ]
        if packages and not remote:
            settings = self._package(packages[0])
        elif server.remotes:
            settings = self._remote(min(server.remotes, key=lambda each: each.type == "sse"))
        else:
            nor_package = "" if remote else f", and no stdio package for {', '.join(_LAUNCHERS)}"
            raise ValueError(f"it has no remote server{nor_package}")
        settings["description"] = _literal(server.description)
        self.settings = {key: value for key, value in settings.items() if value}

    def _package(self, package: Package) -> dict[str, Any]:
        (command, *args), joiner = _LAUNCHERS[package.registry_type]
        env = self._by_name(package.environment_variables)
        args += [
            word for word in self._arguments(package.runtime_arguments) if word not in ("-y", "run", "--rm")
        ]
        name, version = package.identifier, package.version
        if package.registry_type == "oci":
            args += [word for variable in env for word in ("-e", _literal(variable))]
            version = "" if ":" in name.rpartition("/")[2] else version
        args.append(f"{name}{joiner}{version}" if version and version != "latest" else name)
        own = self._arguments(package.package_arguments)
        args += ["--", *own] if own and package.registry_type == "nuget" else own
        return {"command": command, "args": args, "env": env}

    def _remote(self, remote: Remote) -> dict[str, Any]:
        url = self._value(Input(value=remote.url, variables=remote.variables), "url")
        return {"url": url, "headers": self._by_name(remote.headers)}

    def _by_name(self, inputs: list[Input]) -> dict[str, str]:
        values = {each.name: self._value(each, each.name) for each in inputs}
        return {name: value for name, value in values.items() if value is not None}

    def _arguments(self, inputs: list[Input]) -> list[str]:
        words = []
        for each in inputs:
            value = self._value(each, each.value_hint or each.name.lstrip("-") or "argument")
            if value is not None:
                words += [_literal(each.name), value] if each.type == "named" else [value]
        return [word for word in words if word]

    def _value(self, wanted: Input, name: str) -> str | None:
        """The input in the config's syntax, or None for an optional one that was not given."""
        text = self._text(wanted, name, required=wanted.is_required)
        if text is None:
            return None
        return "".join(piece if at % 2 else _literal(piece) for at, piece in enumerate(text.split("\0")))

    def _text(self, wanted: Input, name: str, *, required: bool) -> str | None:
        """Our own references stand between NULs, so that the file's text is escaped once it is joined."""

        def variable_in(found: re.Match[str]) -> str:
            inner = wanted.variables.get(found[1])
            return (self._text(inner, found[1], required=True) or "") if inner else found[0]

        if "\0" in f"{wanted.value}{wanted.default}":
            raise ValueError("a value cannot hold a NUL character")
        if wanted.value is not None:
            return re.sub(r"\{([\w.-]+)\}", variable_in, wanted.value)
        variable = variable_name(name, self._upstream, always_prefixed=True)
        if name in self._given:
            self.unused.pop(name, None)
            if not wanted.is_secret or "${" in self._given[name]:
                return f"\0{self._given[name]}\0" if self._given[name] else ""
            self.values[variable] = self._given[name]
        elif wanted.default is not None and not wanted.is_secret:
            return wanted.default
        elif required:
            self.wanted[variable] = Wanted(wanted.description or name, wanted.is_secret)
        else:
            return None
        return f"\0${{{variable}}}\0"


def _literal(text: str) -> str:
    return text.replace("${", "$${")
