"""One call on its way through the gateway, and the form of the steps that it passes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from gateway.catalog.tools import Tool
from gateway.config.controls import Guard
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import InvalidParams
from gateway.routing.views import View
from gateway.telemetry.activity import Outcome

TOOL, PROMPT, RESOURCE, COMPLETION = "tools/call", "prompts/get", "resources/read", "completion/complete"

# Something that a call must wait for, such as the user's answer. It raises if the call cannot go on.
Wait = Callable[[], Awaitable[None]]


@dataclass(slots=True, eq=False)
class Target:
    """Where a call goes, under the config and the listings of one moment."""

    view: View
    upstream: str
    original: str  # The upstream's own name for the tool or prompt, or its own URI for the resource.
    label: str  # What errors, traces and the audit log call it. A URI holds arguments, so it is never one.
    tool: Tool | None = None


@dataclass(slots=True, eq=False)
class Call:
    """A caller's request to run a tool, get a prompt, read a resource or complete an argument.

    It is a record that the steps of the pipeline share. Its maker sets the first group of fields, and
    each step sets those that the later steps need.
    """

    caller: Caller
    method: str
    params: Json  # As the client sent them, under the published names.
    on_progress: Callable[[Json], None]
    via: Literal["direct", "execute_tools", "read_tools"] = "direct"
    fill_arguments: Callable[[], Awaitable[Json]] | None = None  # If they depend on earlier results.
    builtin: Callable[[Json], Awaitable[Any]] | None = None  # If the gateway itself runs the tool.
    audit: Json = field(default_factory=dict)  # More fields for its audit event. Steps add to them.

    target: Target | None = None
    confirmed: bool = False
    needs_approval: Guard | None = None
    may_wait_long: bool = False  # Whether some calls of its tool need approval, so that it runs as a job.
    agreed: dict[str, object] = field(default_factory=dict)  # What a person or the hook has said yes to.
    visited_pages: bool = False
    asked_to_connect: bool = False
    held_limits: list[str] | None = None
    span: Any = None
    sent: bool = False  # Whether this pass through the steps has reached the upstream.
    started: float = 0.0  # When this pass began, by ``time.perf_counter``.
    result: Any = None
    error: BaseException | None = None
    outcome: Outcome | None = None  # It stays None while the call has only paused to wait.

    @property
    def arguments(self) -> Json:
        arguments = self.params.get("arguments") or {}
        if type(arguments) is not dict:
            raise InvalidParams("`arguments` must be an object.")
        return arguments


class Step:
    """One thing that the gateway does to calls. A subclass defines ``run``, ``finish`` or both."""

    refusal = "policy"  # The reason that the audit log gives if this step, or its wait, refuses a call.

    def applies(self, call: Call, target: Target) -> bool:
        """Whether the step has anything to do. The answer is kept for a tool until the next reload.

        So it may depend on the config and the tool, but not on the caller or the arguments.
        """
        return True

    async def run(self, call: Call, target: Target) -> Wait | None:
        """Check or change the call, or raise ``Refused`` to end it.

        A step never waits for a person itself. It returns the wait, and must note on the call that it has
        had its answer, because the call then starts again from the first step.
        """

    def finish(self, call: Call) -> None:
        """End one pass through the steps, however it went, and whether or not ``run`` was reached."""
