"""Fixing the version of a package that ``npx`` or ``uvx`` would otherwise fetch anew at each start."""

import json
import re
import subprocess
from pathlib import Path

from uv import find_uv_bin

LOOKUP_SECONDS = 120

_NPM_PACKAGE = re.compile(r"((?:@[\w.-]+/)?\w[\w.-]*)(?:@([^/:]+))?")
_PYPI_PACKAGE = re.compile(r"(\w[\w.-]*)(\[[\w,.-]+\])?(@latest|[<>~!]=?[\w.,<>=!*]+)?")
_EXACT = re.compile(r"\d+\.\d+\.\d+([-+].*)?")
# Options that come before the package and take a value, and those whose value is the package.
_TAKES_A_VALUE = {"--python", "--with", "--cache", "--prefix", "--cache-dir", "--env-file"}
_NAMES_THE_PACKAGE = {"npx": ("--package", "-p"), "bunx": ("--package", "-p"), "uvx": ("--from",)}
_OTHER_INDEX = re.compile(r"--(registry|index|default-index|index-url|extra-index-url)(=.*)?|-i")


def pinned(command: str, args: list[str]) -> list[str] | None:
    """The arguments with the package's version made exact, or None if they name no registry's package.

    The version is the one that this machine's own npm or uv would choose. Raises ``ValueError``.
    """
    launcher = Path(command).name
    if launcher not in _NAMES_THE_PACKAGE or (at := _package_index(launcher, args)) is None:
        return None
    flag, package = ("", args[at]) if not args[at].startswith("--") else args[at].split("=", 1)
    exact = _exact_pypi(package) if launcher == "uvx" else _exact_npm(package)
    if exact is None:
        return None
    return [*args[:at], f"{flag}={exact}" if flag else exact, *args[at + 1 :]]


def _package_index(launcher: str, args: list[str]) -> int | None:
    for at, (before, word) in enumerate(zip(["", *args], args, strict=False)):
        if _OTHER_INDEX.fullmatch(word):
            return None
        if before in _NAMES_THE_PACKAGE[launcher] or word.startswith(f"{_NAMES_THE_PACKAGE[launcher][0]}="):
            return at
        if not word.startswith("-") and before not in (*_TAKES_A_VALUE, "-p"):
            return at
    return None


def _exact_npm(package: str) -> str | None:
    if not (parts := _NPM_PACKAGE.fullmatch(package)):
        return None
    name, wanted = parts[1], parts[2] or "latest"
    if _EXACT.fullmatch(wanted):
        return package
    answer = _ask(package, ["npm", "view", "--json", "--no-update-notifier", f"{name}@{wanted}", "version"])
    if not (versions := json.loads(answer or "[]")):
        raise ValueError(f"no version of {name} matches {wanted}")
    return f"{name}@{versions if isinstance(versions, str) else versions[-1]}"


def _exact_pypi(package: str) -> str | None:
    if re.fullmatch(r"[\w.,\[\]-]+(==|@)\d[\w.+!-]*", package):
        return package
    if not (parts := _PYPI_PACKAGE.fullmatch(package)) or package.endswith((".py", ".whl", ".gz")):
        return None
    requirement = parts[1] + (parts[3] or "").removeprefix("@latest")
    options = ["--quiet", "--no-deps", "--no-header", "--no-annotate", "--color", "never"]
    answer = _ask(package, [find_uv_bin(), "pip", "compile", *options, "-"], requirement)
    return f"{parts[1]}{parts[2] or ''}=={answer.partition('==')[2].split()[0]}"


def _ask(package: str, argv: list[str], given: str = "") -> str:
    try:
        done = subprocess.run(
            argv, input=given, capture_output=True, text=True, timeout=LOOKUP_SECONDS, check=False
        )
    except OSError as error:
        raise ValueError(f"cannot look up {package}: {argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ValueError(f"the registry did not answer about {package} within {LOOKUP_SECONDS} s") from None
    if done.returncode:
        said = " ".join(done.stderr.strip().splitlines()[:2])
        raise ValueError(f"cannot look up {package}: {' '.join(said.split())[:300]}")
    return done.stdout.strip()
