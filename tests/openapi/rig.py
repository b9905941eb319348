"""Small OpenAPI files, and a service that records the requests that it gets."""

import json
from dataclasses import dataclass

from aiohttp import web

from gateway.upstreams.openapi.requests import RequestBuilder
from gateway.upstreams.openapi.service import Service, Site
from tests.bench.packages import Package

GITHUB_OPENAPI = Package("npm", "@octokit/openapi", "24.0.0")
GITHUB = GITHUB_OPENAPI.folder / "node_modules/@octokit/openapi/generated/api.github.com.json"

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
STRINGS = {"type": "array", "items": STRING}
BINARY = {"type": "string", "format": "binary"}


def document(paths, **rest):
    version = {} if "swagger" in rest else {"openapi": "3.0.3"}
    return {**version, "info": {"title": "Shop", "version": "1"}, "paths": paths, **rest}


def operation(name="op", *parameters, **rest):
    responses = {"200": {"description": "Done."}}
    return {"operationId": name, "parameters": list(parameters), "responses": responses, **rest}


def parameter(name, location="query", schema=STRING, **rest):
    return {"name": name, "in": location, "schema": schema, "required": location == "path", **rest}


def body(media_type, schema, **rest):
    return {"content": {media_type: {"schema": schema, **rest}}}


def objects(**properties):
    return {"type": "object", "properties": properties}


def service_of(file, site=None):
    return Service(file if isinstance(file, bytes) else json.dumps(file).encode(), site or Site())


def tools_of(file):
    return {tool["name"]: tool for tool in map(json.loads, map(bytes, service_of(file).tools))}


def request_for(file, arguments, name="op", url="http://127.0.0.1:1", headers=None):
    """The request is built, and never sent."""
    builder = RequestBuilder(url, headers or {}, ())
    service = service_of(file, builder.site)
    return builder.build(service, service.operations[name], arguments)


@dataclass
class Seen:
    method: str
    target: str
    headers: object
    body: bytes


class Recorder:
    """Answers with `answers[path](request)`, or else with a small JSON object."""

    def __init__(self):
        self.seen, self.answers = [], {}

    async def handle(self, request):
        self.seen.append(Seen(request.method, request.raw_path, request.headers, await request.read()))
        answer = self.answers.get(request.path, lambda request: web.json_response({"done": True}))(request)
        return answer if isinstance(answer, web.StreamResponse) else await answer

    async def __aenter__(self):
        self.runner = web.ServerRunner(
            web.Server(self.handle, handler_cancellation=True), shutdown_timeout=0.1
        )
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exception):
        await self.runner.cleanup()
