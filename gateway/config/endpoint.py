"""The settings of one URL, and of the meta-tools on it."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from gateway.config.fields import Duration, Globs, Settings, Strings, beside_config

MIN_OUTPUT_BYTES = 256
MAX_VALUE_LENGTH = 256
DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_OWN_PATHS = {"healthz", "readyz", "metrics", "console", ".well-known"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SEGMENT = re.compile(r"/(?:\{(\w+)(?::(.+?))?\}|([\w.~-]+))(?=/|$)", re.ASCII)


def unsafe_because(value: str) -> str | None:
    """Why a route or caller value could be more than data in a URL, path, header or command line."""
    if not 0 < len(value) <= MAX_VALUE_LENGTH:
        return f"must have 1 to {MAX_VALUE_LENGTH} characters"
    if not value.isprintable() or value != value.strip():
        return "cannot hold a control character, or a space at either end"
    if "/" in value or "\\" in value or ".." in value:
        return "cannot hold a slash, a backslash or `..`"
    return "cannot start with -, ., ~ or @" if value[0] in "-.~@" else None


def _time_or_never(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("expected a time above zero, such as 50 or 2m, or `never`") from None


class ToolSearchSettings(Settings):
    """The limits and options of the meta-tools, for the gateway or for one endpoint."""

    max_tool_calls: int = Field(25, ge=1, description="The most calls in one batch.")
    max_output_bytes: int = Field(65536, ge=MIN_OUTPUT_BYTES, description="The size of an answer's text.")
    max_attachment_bytes: int = Field(
        8 * 2**20, ge=0, description="The size of an answer's images and audio."
    )
    wait: Annotated[Duration | Literal["never"], WrapValidator(_time_or_never)] = Field(
        50.0, description="When a batch that still runs answers `StillRunning`; or `never`."
    )
    scripts: bool = Field(True, description="Let `execute_tools` take a Python `script` in place of `calls`.")
    max_script_calls: int | None = Field(None, ge=1, description="By default, eight times `max_tool_calls`.")
    script_timeout: Duration = Field(900, description="How long a script may go on making calls.")
    ranking: Literal["hybrid", "keyword"] = Field("hybrid", description="How search orders tools.")
    read_tools: bool = Field(False, description="Add `read_tools`, which runs read-only tools alone.")
    model: str = Field(
        DEFAULT_MODEL,
        description="The sentence model of `hybrid`: a name on the Hugging Face hub, a folder, or `none`.",
    )

    @field_validator("model")
    @classmethod
    def _name_or_folder(cls, model: str, info: ValidationInfo) -> str:
        """A folder becomes an absolute path, which tells it from a name."""
        if model.lower() == "none":
            return "none"
        if model and (folder := beside_config(Path(model), info)).is_dir():
            return str(folder)
        if not _HUB_NAME.fullmatch(model):
            raise ValueError("expected a folder that exists, a hub name like `owner/model`, or `none`")
        return model


class EndpointSettings(Settings):
    """One URL of the gateway, with the upstreams and tools that it offers."""

    path: str = Field(description="Such as `/mcp`, `/mcp/{organisation}` or `/mcp/{id:[0-9]+}`.")
    upstreams: Strings | None = Field(
        None, description="By default, all whose route values the path supplies."
    )
    include: Globs = Field(("*",), description="Globs on `upstream/name` of the tools to keep.")
    exclude: Globs = Field((), description="Globs on `upstream/name` of the tools to leave out.")
    read_only: bool = Field(False, description="Offer read-only tools alone.")
    open_params: Strings = Field((), description="Route parameters that need no matching claim.")
    tool_search: ToolSearchSettings = Field(ToolSearchSettings(), description="Overrides the top-level keys.")

    @field_validator("path")
    @classmethod
    def _well_formed(cls, path: str) -> str:
        path = path.rstrip("/") if path.startswith("/") else "?"
        if _SEGMENT.sub("", path):
            raise ValueError("expected a path like /mcp or /mcp/{name}, each parameter a whole segment")
        segments = _SEGMENT.findall(path)
        if segments and segments[0][2] in _OWN_PATHS:
            raise ValueError(f"/{segments[0][2]} is the gateway's own path")
        names = [name for name, _, _ in segments if name]
        if len(set(names)) < len(names):
            raise ValueError("a parameter appears twice")
        for _, pattern, _ in segments:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"the pattern is not a regular expression: {error}") from None
        return path or "/"

    @cached_property
    def segments(self) -> list[tuple[str, str, str]]:
        """Each segment as (parameter, its pattern, literal text); those that do not apply are empty."""
        return _SEGMENT.findall(self.path)

    @cached_property
    def params(self) -> list[str]:
        return [name for name, _, _ in self.segments if name]

    def path_with(self, values: dict[str, str]) -> str:
        """The path with ``values``, which are already URL-encoded, in place of its parameters."""
        return "/" + "/".join(values[name] if name else text for name, _, text in self.segments)
