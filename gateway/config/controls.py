"""The settings of the controls on a call: guards, approval and the hook."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field

from gateway.config.fields import Duration, Globs, Headers, LocalPath, Settings, Strings, WebUrl

CALLER_FIELDS = ("name", "id", "admin", "claims", "endpoint", "route")

# In these nodes of a JMESPath tree, each child but the first reads what the one before it gave.
_CHAINS = {"subexpression", "index_expression", "pipe", "projection", "value_projection", "filter_projection"}


def paths_read(node: Any) -> Iterator[tuple[str, ...]]:
    """The start of each path that a parsed JMESPath expression reads from its input."""
    kind, children = node["type"], node["children"]
    if kind == "field":
        yield (node["value"],)
    elif kind == "subexpression" and children[0]["type"] == "field":
        yield children[0]["value"], *next(paths_read(children[1]), ())[:1]
    elif kind not in ("expref", "slice"):
        children = [child for child in children if child["type"] != "current"]
        for child in children[:1] if kind in _CHAINS else children:
            yield from paths_read(child)


def _condition(expression: str) -> str:
    """A misspelt name or a bare word is valid JMESPath, but reads as null, so its guard would never apply."""
    import jmespath

    try:
        paths = list(paths_read(jmespath.compile(expression).parsed))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JMESPath: {' '.join(str(error).split())[:200]}") from None
    for first, *rest in paths:
        if first not in ("arguments", "caller"):
            raise ValueError(
                f"`{first}` is neither `arguments` nor `caller`; in JMESPath, write text in single quotes "
                "and other values in backticks, as in 'main', `100` or `true`"
            )
        if first == "caller" and rest and rest[0] not in CALLER_FIELDS:
            raise ValueError(f"a caller has no `{rest[0]}`; it has: {', '.join(CALLER_FIELDS)}")
    return expression


class Guard(Settings):
    """One rule on the calls of an upstream's tools."""

    tools: Globs = Field(("*",), min_length=1, description="Globs of the tools that it applies to.")
    when: Annotated[str, AfterValidator(_condition)] | None = Field(
        None, description="A JMESPath condition over `arguments` and `caller`; by default, always."
    )
    then: Literal["deny", "confirm", "approve"] = Field(description="What happens to such a call.")
    message: str = Field("", description="Why, for the model and for whoever approves.")


class Webhook(Settings):
    """An HTTP address to which the gateway posts JSON."""

    url: WebUrl = Field(description="Where to post.")
    headers: Headers = Field({}, description="Headers for every request.")
    ca_file: LocalPath | None = Field(None, description="A private certificate authority to trust.")
    timeout: Duration = Field(10, description="How long an answer may take.")


class HookSettings(Webhook):
    """The service that is asked about each call and its result."""

    stages: Annotated[tuple[Literal["before", "after"], ...], *get_args(Strings)[1:]] = Field(
        ("before", "after"), min_length=1, description="When it is asked."
    )


class ApprovalSettings(Settings):
    """How calls wait for an administrator."""

    timeout: Duration = Field(900, description="How long a call waits for a decision.")
    webhook: Webhook | None = Field(None, description="Told of each call that waits.")
