"""Which paths a sandboxed server needs, and how to grant a folder without the gateway's files in it."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gateway.protocol.errors import Unavailable

# Of /etc, only what programs need in order to run: the rest holds the machine's secrets.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/sys/devices/system/cpu")
_IN_ETC = re.compile(
    r"alternatives|ca-certificates|crypto-policies|fonts|ld\.so\..*|ld-musl.*|localtime|timezone|locale\..*"
    r"|mime\.types|nsswitch\.conf|os-release|passwd|group|protocols|services|python3.*|java.*|gitconfig"
)
_CERTIFICATES = ("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs")
_CERTIFICATE_VARIABLES = re.compile(
    r"SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|NODE_EXTRA_CA_CERTS|NPM_CONFIG_CAFILE", re.I
)
# A prefix may be a home folder or ~/.local, so only these parts of it count as the runtime.
_IN_A_PREFIX = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg", "ssl/cacert.pem", *_CERTIFICATES)


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    text = f"{path}/"  # Comparing text is many times faster than `Path.is_relative_to`.
    return any(text.startswith(f"{folder}/".replace("//", "/")) for folder in folders)


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


@dataclass
class Grants:
    """The paths that a process may use. All but ``links`` are real paths, with no symbolic link in them."""

    read: list[Path] = field(default_factory=list)
    write: list[Path] = field(default_factory=list)
    # Folders that hold something hidden. They can be listed, and their other entries are granted one by one.
    divided: list[Path] = field(default_factory=list)
    # The symbolic links on the way to granted paths, with their targets.
    links: dict[Path, Path] = field(default_factory=dict)

    def add(self, path: Path, hidden: list[Path], *, writable: bool) -> None:
        """Grant a path, without whatever ``hidden`` names below it."""
        target = real(path)
        if is_within(target, hidden) or not os.path.exists(target):  # noqa: PTH110 (Path's own can raise)
            return
        if target != path:
            self._add_links(path)
        if below := [each for each in hidden if is_within(each, [target])]:
            self.divided.append(target)
            with suppress(PermissionError):
                for entry in target.iterdir():
                    if entry.is_symlink():  # It may point anywhere, so it grants nothing.
                        self.links[entry] = entry.readlink()
                    else:
                        self.add(entry, below, writable=writable)
        else:
            (self.write if writable else self.read).append(target)

    def _add_links(self, path: Path) -> None:
        for step in (*reversed(path.parents), path):
            if step.is_symlink() and (link := real(step.parent) / step.name) not in self.links:
                self.links[link] = step.readlink()
                self._add_links(link.parent / step.readlink())

    def covers(self, path: Path) -> bool:
        return is_within(real(path), [*self.read, *self.write, *self.divided])


def system_paths(environment: Mapping[str, str]) -> list[Path]:
    etc = Path("/etc")
    return [
        *map(Path, _SYSTEM),
        *(entry for entry in etc.iterdir() if _IN_ETC.fullmatch(entry.name)),
        *(etc / name for name in _CERTIFICATES),
        *(
            Path(path)
            for name, path in environment.items()
            if _CERTIFICATE_VARIABLES.fullmatch(name) and path
        ),
    ]


def runtime_paths(program: Path, search_path: str, depth: int = 8) -> Iterator[Path]:
    """The program, the installation that it belongs to, and the same for whatever runs it."""
    if not depth or not os.access(program, os.X_OK) or not program.is_file():
        return
    yield program
    folder = program.parent
    if "node_modules" in program.parts:
        yield Path(*program.parts[: program.parts.index("node_modules") + 1])
    elif folder.name == "shims":  # A version manager, such as pyenv or asdf.
        yield folder.parent
    elif folder.name == "bin":
        yield from (folder.parent / name for name in _IN_A_PREFIX)
    if program.is_symlink():
        following: str | None = os.path.normpath(real(folder) / program.readlink())
    else:
        following = _interpreter_of(program, search_path)
    if following:
        yield from runtime_paths(Path(following), search_path, depth - 1)
    with suppress(OSError):  # A virtual environment whose interpreter is a copy names its origin here.
        for home in re.findall(r"(?m)^home *= *(.+)", (folder.parent / "pyvenv.cfg").read_text()):
            yield from runtime_paths(Path(home, "python3"), search_path, depth - 1)


def _interpreter_of(script: Path, search_path: str) -> str | None:
    with suppress(OSError), script.open("rb") as file:
        if (line := file.readline(512)).startswith(b"#!"):
            words = [word for word in os.fsdecode(line[2:]).split() if not word.startswith("-")]
            if len(words) > 1 and words[0].endswith("/env"):
                return shutil.which(words[1], path=search_path)
            return words[0] if words else None
    return None


def check_listed(read: Iterable[Path], write: Iterable[Path], own: list[Path], hidden: list[Path]) -> None:
    """Refuse a listed path that cannot be granted as written, and make the missing folders of ``write``."""
    writable = [*write, *own]
    for path in (*write, *read):
        # The server may have put a symbolic link there on an earlier run, to widen its own sandbox.
        for folder in writable:
            if is_within(path, [folder]) and not is_within(real(path), [real(folder)]):
                raise Unavailable(f"its sandbox lists {path}, which is a link that leads out of {folder}")
        if is_within(real(path), hidden) and not is_within(real(path), own):
            raise Unavailable(f"its sandbox lists {path}, which is private to the gateway")
        if not path.exists():
            if path not in writable:
                raise Unavailable(f"its sandbox lists {path} under `read`, and that does not exist")
            path.mkdir(parents=True, exist_ok=True)
