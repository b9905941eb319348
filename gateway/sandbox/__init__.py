"""Confines stdio servers on Linux, with no container engine.

There are two degrees. A *sandbox* (`sandbox:` on an upstream) starts from nothing, and adds the runtime, a
private home, and the listed folders and hosts. A *shield* (the default with auth on) leaves a server all
that it had, except the gateway's own files and other processes' environments.

Each is enforced with namespaces where the system lets a user make them, and otherwise with Landlock.

    wrapper.py      what the stdio transport uses: it wraps one child's command, and lives as long as it
    mechanisms.py   finds what this system can enforce, and writes the launcher's steps for each mechanism
    launcher.py     a program that takes those steps and then becomes the server
    files.py        which paths a server needs, and how to grant a folder without the secrets in it
    hosts.py        which hosts and addresses the rules admit
    proxy.py        the only way out of a sandbox, served on the gateway's event loop
    seccomp.py      the filter of system calls, and the answers to the connections that it intercepts
    installers.py   what `npx` and `uvx` need for a first install
"""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from gateway.config.sandbox import GatewayPrivacy, SandboxSettings

if TYPE_CHECKING:
    from gateway.sandbox.wrapper import Wrapper


def wrapper_for(
    upstream: str,
    sandbox: SandboxSettings | Literal[False] | None,
    privacy: GatewayPrivacy,
    owner: str,
    caller_dir: Path | None,
) -> "Wrapper | None":
    """The wrapper for one new process, if it needs any. Processes of one ``owner`` share a private home."""
    if not (sandbox or privacy.by_default):
        return None
    from gateway.sandbox import wrapper

    if sandbox:
        folder = privacy.state_dir / "sandboxes" / f"{upstream}-{owner}"
        return wrapper.Sandbox(upstream, sandbox, privacy, folder, caller_dir)
    if sandbox is False:
        wrapper.hide_own_environment()
        return None
    return wrapper.Shield(privacy, caller_dir)
