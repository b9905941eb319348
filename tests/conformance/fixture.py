"""The server that the official conformance suite expects, on the official Python SDK, in both eras.

    python tests/conformance/fixture.py --port 9100
    python tests/conformance/fixture.py --stdio

The suite fixes the names, and some of the texts and schemas.
"""

import argparse
import asyncio
import base64
import functools
import io
import itertools
import json
import warnings
import wave
from typing import Annotated

import mcp_types as types
from mcp.server.lowlevel import NotificationOptions
from mcp.server.mcpserver import Audio, Context, Image, MCPServer, UserMessage
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPDeprecationWarning, MCPError
from pydantic import Field

MODERN = "2026-07-28"
PAUSE = 0.05
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)

server = MCPServer("conformance-fixture", version="1.0.0", log_level="WARNING")
serial = itertools.count(1)


def tool(function):
    """The suite wants a description on every tool, and no structured copy of its text."""
    return server.tool(description=function.__name__.replace("_", " "), structured_output=False)(function)


def prompt(function):
    return server.prompt(description=function.__name__.replace("_", " "))(function)


def embedded(uri, text, mime_type="text/plain"):
    return types.EmbeddedResource(
        resource=types.TextResourceContents(uri=uri, mime_type=mime_type, text=text)
    )


# Content and notifications


@tool
def test_simple_text():
    return "This is a simple text response for testing."


@tool
def test_image_content():
    return Image(data=PIXEL, format="png")


@tool
def test_audio_content():
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16))
    return Audio(data=sound.getvalue(), format="wav")


@tool
def test_embedded_resource():
    return embedded("test://embedded-resource", "This is an embedded resource content.")


@tool
def test_multiple_content_types():
    data = embedded("test://mixed-content-resource", '{"test":"data","value":123}', "application/json")
    return ["Multiple content types test:", Image(data=PIXEL, format="png"), data]


@tool
def test_error_handling():
    raise ToolError("This tool intentionally returns an error for testing")


@tool
async def test_tool_with_logging(ctx: Context):
    for line in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        await ctx.info(line)
        await asyncio.sleep(PAUSE)
    return "Logged three lines."


@tool
async def test_logging_tool(ctx: Context):
    await ctx.info("Only for a request that names a log level.")
    return "Logged one line."


@tool
async def test_tool_with_progress(ctx: Context):
    for done in (0, 50, 100):
        await ctx.report_progress(done, 100)
        await asyncio.sleep(PAUSE)
    return "Reported progress."


@tool
def test_header_parameter(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    return f"Region: {region}"


@tool
async def test_trigger_tool_change(ctx: Context):
    server.add_tool(test_simple_text, name=f"test_added_tool_{next(serial)}", description="Added later")
    await ctx.notify_tools_changed()
    if ctx.protocol_version != MODERN:
        await ctx.session.send_tool_list_changed()
    return "Added a tool."


@tool
async def test_trigger_prompt_change(ctx: Context):
    server.prompt(f"test_added_prompt_{next(serial)}", description="Added later")(test_simple_prompt)
    await ctx.notify_prompts_changed()
    if ctx.protocol_version != MODERN:
        await ctx.session.send_prompt_list_changed()
    return "Added a prompt."


# Questions in the legacy era: requests from the server


def user_says(text):
    return [types.SamplingMessage(role="user", content=types.TextContent(text=text))]


async def elicit(ctx, message, properties, **keywords):
    schema = {"type": "object", "properties": properties, **keywords}
    answer = await ctx.session.elicit_form(message, schema, ctx.request_id)
    return f"action={answer.action}, content={json.dumps(answer.content)}"


@tool
async def test_sampling(prompt: str, ctx: Context):
    answer = await ctx.session.create_message(
        user_says(prompt), max_tokens=100, related_request_id=ctx.request_id
    )
    return f"LLM response: {answer.content.text}"


@tool
async def test_elicitation(message: str, ctx: Context):
    fields = {"username": {"type": "string"}, "email": {"type": "string"}}
    return "User response: " + await elicit(ctx, message, fields, required=list(fields))


@tool
async def test_elicitation_sep1034_defaults(ctx: Context):
    fields = {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    }
    return "Elicitation completed: " + await elicit(ctx, "Check these defaults.", fields)


@tool
async def test_elicitation_sep1330_enums(ctx: Context):
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    fields = {
        "untitledSingle": plain,
        "titledSingle": {"type": "string", "oneOf": titled},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["1", "2", "3"]},
        "untitledMulti": {"type": "array", "items": plain},
        "titledMulti": {"type": "array", "items": {"anyOf": titled}},
    }
    return "Elicitation completed: " + await elicit(ctx, "Pick from each list.", fields)


# Questions in the modern era: `input_required` results. The SDK seals and verifies their state.


def form(message, field, kind="string"):
    schema = {"type": "object", "properties": {field: {"type": kind}}, "required": [field]}
    return types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=schema))


def sample(text, max_tokens=100):
    params = types.CreateMessageRequestParams(messages=user_says(text), max_tokens=max_tokens)
    return types.CreateMessageRequest(params=params)


NAME = form("What is your name?", "name")
CONFIRM = form("Please confirm", "ok", "boolean")
CAPITAL = sample("What is the capital of France?")
ROOTS = types.ListRootsRequest(params=types.RequestParams())


def unanswered(ctx, state=None, **questions):
    """The result that asks these questions, or None once the request brings their answers and state."""
    if ctx.request_state == state and questions.keys() <= (ctx.input_responses or {}).keys():
        return None
    return types.InputRequiredResult(input_requests=questions, request_state=state)


@tool
def test_input_required_result_elicitation(ctx: Context):
    return unanswered(ctx, user_name=NAME) or f"Hello, {ctx.input_responses['user_name'].content['name']}!"


@tool
def test_input_required_result_sampling(ctx: Context):
    return unanswered(ctx, capital_question=CAPITAL) or ctx.input_responses["capital_question"].content.text


@tool
def test_input_required_result_list_roots(ctx: Context):
    if question := unanswered(ctx, client_roots=ROOTS):
        return question
    return "Roots: " + ", ".join(str(root.uri) for root in ctx.input_responses["client_roots"].roots)


@tool
def test_input_required_result_request_state(ctx: Context):
    return unanswered(ctx, "asked", confirm=CONFIRM) or "state-ok"


@tool
def test_input_required_result_tampered_state(ctx: Context):
    return unanswered(ctx, "sealed", confirm=CONFIRM) or "state-ok"


@tool
def test_input_required_result_multiple_inputs(ctx: Context):
    greeting = sample("Generate a greeting", 50)
    return unanswered(ctx, "three", user_name=NAME, greeting=greeting, client_roots=ROOTS) or "Got all three."


@tool
def test_input_required_result_multi_round(ctx: Context):
    if ctx.request_state != "second" and (question := unanswered(ctx, "first", step1=NAME)):
        return question
    return unanswered(ctx, "second", step2=form("What is your favorite color?", "color")) or "Got both."


@tool
def test_input_required_result_capabilities(ctx: Context):
    kinds = {"elicitation": NAME, "sampling": CAPITAL, "roots": ROOTS}
    allowed = {kind: ask for kind, ask in kinds.items() if getattr(ctx.client_capabilities, kind) is not None}
    return unanswered(ctx, **allowed) or f"Asked for {sorted(allowed)}."


@tool
def test_streaming_elicitation(ctx: Context):
    return unanswered(ctx, confirm=CONFIRM) or "Confirmed."


@tool
def test_missing_capability(ctx: Context):
    if ctx.client_capabilities.sampling is None:
        raise MCPError(-32021, "This tool needs sampling.", {"requiredCapabilities": {"sampling": {}}})
    return "Sampling is declared."


# Prompts and completion


@prompt
def test_simple_prompt():
    return "This is a simple prompt for testing."


@prompt
def test_prompt_with_arguments(arg1: str, arg2: str):
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@prompt
def test_prompt_with_embedded_resource(resourceUri: str):
    resource = embedded(resourceUri, "Embedded resource content for testing.")
    return [UserMessage(resource), "Please process the embedded resource above."]


@prompt
def test_prompt_with_image():
    return [UserMessage(Image(data=PIXEL, format="png")), "Please analyze the image above."]


@prompt
def test_input_required_result_prompt(ctx: Context):
    question = unanswered(ctx, user_context=form("What context should the prompt use?", "context"))
    return question or f"Context: {ctx.input_responses['user_context'].content['context']}"


@server.completion()
async def complete(ref, argument, context):
    return types.Completion(values=[word for word in ("paris", "park") if word.startswith(argument.value)])


# Resources


@server.resource("test://static-text", description="A text", mime_type="text/plain")
def static_text():
    return "This is the content of the static text resource."


@server.resource("test://static-binary", description="An image", mime_type="image/png")
def static_binary():
    return PIXEL


@server.resource("test://watched-resource", description="A text to subscribe to", mime_type="text/plain")
def watched_resource():
    return "This text never changes."


@server.resource("test://template/{id}/data", description="Data by id", mime_type="application/json")
def template(id: str):
    return json.dumps({"id": id, "templateTest": True, "data": f"Data for ID: {id}"})


def offer_legacy_features(lowlevel):
    """MCPServer has no public way to offer these to a legacy client."""

    async def accept(ctx, params):
        return types.EmptyResult()

    lowlevel.add_request_handler("logging/setLevel", types.SetLevelRequestParams, accept)
    lowlevel.add_request_handler("resources/subscribe", types.SubscribeRequestParams, accept)
    lowlevel.add_request_handler("resources/unsubscribe", types.UnsubscribeRequestParams, accept)
    changes = NotificationOptions(prompts_changed=True, tools_changed=True)
    lowlevel.create_initialization_options = functools.partial(
        lowlevel.create_initialization_options, changes
    )


def main():
    parser = argparse.ArgumentParser(description="The conformance suite's fixture server.")
    transport = parser.add_mutually_exclusive_group(required=True)
    transport.add_argument("--port", type=int, help="serve http://127.0.0.1:PORT/mcp")
    transport.add_argument("--stdio", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", MCPDeprecationWarning)  # The suite still scores logging and sampling.
    offer_legacy_features(server._lowlevel_server)
    if args.stdio:
        server.run("stdio")
    else:
        server.run("streamable-http", port=args.port)


if __name__ == "__main__":
    main()
