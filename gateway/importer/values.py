"""A client's values in the gateway's syntax, with a variable in place of each secret."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import PurePath

from gateway.config import secrets
from gateway.config.variables import blanks, fill
from gateway.importer.formats import Syntax
from gateway.importer.lists import Entry, table

_BRACES = r"\$\{(?P<inside>[^{}]*)\}"
_REFERENCE = {
    "braces": re.compile(_BRACES),
    # Gemini CLI leaves an unset one as it is, so the `$` in a password must not be taken for one.
    "bare": re.compile(rf"{_BRACES}|(?<![a-z\d$])\$(?P<bare>[A-Z][A-Z\d]*\b|[A-Za-z]*_\w*)", re.ASCII),
    "opencode": re.compile(r"\{(?P<inside>(?:env|file):[^{}]*)\}"),
    "toolway": re.compile(rf"(?<!\$){_BRACES}"),
    "none": re.compile("(?!)"),
}
_VARIABLE = re.compile(r"(?:env:|localEnv:)?([A-Za-z_]\w*)(?::-(.*))?", re.ASCII | re.DOTALL)
_WORKSPACE = {"workspaceFolder", "workspaceRoot", "workspacePath", "CLAUDE_PROJECT_DIR"}
_PLUGIN = {"CLAUDE_PLUGIN_ROOT", "extensionPath"}
_CLIENT_VALUE = re.compile(r"/$|(input|config|command|workspaceFolder|file):.|user_config\..")
_CONSTANTS = {"userHome": "${HOME}", "pathSeparator": "/", "/": "/"}
_COMMON_WORDS = {"API", "KEY", "TOKEN", "AUTH", "SECRET", "ACCESS", "MCP", "SERVER"}

SecretDetector = Callable[[str, str], Iterator[secrets.Found]]


@dataclass
class NewVariables:
    """The variables that an import uses. Two secrets never share one, or a server would get another's."""

    taken: set[str]
    sources: dict[str, str] = field(default_factory=dict)
    _by_value: dict[tuple[str, str], str] = field(default_factory=dict, repr=False)

    def new(self, wanted: str, value: str, source: str) -> str:
        if (wanted, value) not in self._by_value:
            names = (f"{wanted}_{n}" if n > 1 else wanted for n in count(1))
            name = next(name for name in names if name not in self.taken)
            self.taken.add(name)
            self.sources[name] = source
            self._by_value[wanted, value] = name
        return f"${{{self._by_value[wanted, value]}}}"

    @property
    def values(self) -> dict[str, str]:
        return {name: value for (_, value), name in self._by_value.items()}


class Translator:
    """Translates one entry's values. References are held as blanks while the rest is searched for secrets."""

    def __init__(self, entry: Entry, syntax: Syntax, upstream: str, variables: NewVariables) -> None:
        self._entry = entry
        self._syntax = syntax
        self._upstream = upstream
        self._variables = variables

    def text(
        self, name: str, text: str, find: SecretDetector = secrets.in_value, own: Iterable[str] = ()
    ) -> str:
        """``own`` names the variables that the server is given, which its command line expands itself."""
        text = _REFERENCE[self._syntax].sub(lambda match: self._hold(match, own), text)
        pieces, done = [], 0
        for start, end, label in sorted(find(name, text), key=lambda found: (found.start, -found.end)):
            secret = text[start:end]
            if start < done or text.count("\0", 0, start) % 2 or secret.count("\0") % 2:
                continue
            if blanks(secret) and not any(secrets.in_value("", fill(secret, lambda _: " "))):
                reference = self._release(re.sub(":-[^\0]+", "", secret))  # Such a default is a secret too.
            elif blanks(secret):
                continue
            else:
                reference = self.secret(label, secret)
            pieces += [self._release(text[done:start]), reference]
            done = end
        return "".join([*pieces, self._release(text[done:])])

    def secret(self, label: str, value: str, source: str = "copy it from the client's file") -> str:
        return self._variables.new(variable_name(label, self._upstream), value, source)

    def _hold(self, match: re.Match[str], own: Iterable[str]) -> str:
        inside = match["inside"] or match.groupdict().get("bare") or ""
        if self._syntax == "toolway":
            return f"\0{inside}\0"
        workspace = self._entry.workspace
        if workspace and inside.partition(":-")[0] in _WORKSPACE:
            return str(workspace)
        if workspace and inside == "workspaceFolderBasename":
            return workspace.name
        if self._entry.plugin and inside in _PLUGIN:
            return str(self._entry.plugin)
        known = _VARIABLE.fullmatch(inside) or _CLIENT_VALUE.match(inside)
        return f"\0{inside}\0" if known and inside not in own else match[0]

    def _release(self, text: str) -> str:
        if self._syntax == "toolway":
            return fill(text, lambda inside: f"${{{inside}}}")
        return fill(text.replace("${", "$${"), self._reference)

    def _reference(self, inside: str) -> str:
        if inside in _CONSTANTS:
            return _CONSTANTS[inside]
        if asked := re.match(r"input:|user_config\.", inside):
            return self._input(inside[asked.end() :])
        if inside.startswith("file:"):  # A list may come from anyone, so it never makes us read a file.
            path = inside.removeprefix("file:")
            return self.secret(PurePath(path).stem, inside, f"the client read it from the file {path}")
        variable = _VARIABLE.fullmatch(inside)
        if not variable or inside.startswith(("workspaceFolder", "workspaceRoot")):
            return self._variables.new(
                _identifier(_upper_snake_case(inside)), inside, f"the client's ${{{inside}}}"
            )
        name, default = variable.groups()
        if default is None or any(secrets.in_value(name, default)):
            return f"${{{name}}}"
        return f"${{{name}:-{default}}}"

    def _input(self, name: str) -> str:
        prompt = next((each for each in map(table, self._entry.inputs) if each.get("id") == name), {})
        source = f"the client asked for it: {prompt.get('description') or name}"
        reference = self.secret(name, f"input:{name}", source)
        default = str(prompt.get("default") or "")
        if not default or prompt.get("password") or "}" in default or any(secrets.in_value(name, default)):
            return reference
        return f"{reference[:-1]}:-{default}}}"


def variable_name(label: str, upstream: str, *, always_prefixed: bool = False) -> str:
    """A name for an upstream's value, such as ``GITHUB_TOKEN``. It says once whose it is."""
    name, owner = _upper_snake_case(label), _upper_snake_case(upstream)
    says_whose = set(name.split("_")) & set(owner.split("_")) - _COMMON_WORDS
    if name.startswith(f"{owner}_") or (says_whose and not always_prefixed):
        return _identifier(name)
    return _identifier(f"{owner}_{name}")


def _upper_snake_case(name: str) -> str:
    return "_".join(re.findall(r"[A-Z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper()))


def _identifier(name: str) -> str:
    return name if re.match("[A-Z]", name) else f"MCP_{name}"
