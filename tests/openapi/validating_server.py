"""Answers each request with the values that openapi-core and Starlette decode from it.

python validating_server.py PORT OPENAPI_FILE
"""

import sys

import uvicorn
from openapi_core import OpenAPI
from openapi_core.contrib.starlette import StarletteOpenAPIRequest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

port, file = sys.argv[1:]
api = OpenAPI.from_file_path(file)


async def echo(request):
    if request.url.path == "/multipart":
        async with request.form() as form:
            upload = form["file"]
            file = {"filename": upload.filename, "hex": (await upload.read()).hex()}
            return JSONResponse({"body": {"text": form["text"], "list": form.getlist("list"), "file": file}})
    # openapi-core cannot decode these two styles, so they are read from Starlette's query.
    name, query = request.path_params["name"], request.query_params
    if name == "query-form-True-object":
        return JSONResponse({"v": dict(query)})
    if name.startswith("query-spaceDelimited"):
        parts = query["v"].split(" ")
        return JSONResponse(
            {"v": parts if "list" in name else dict(zip(parts[::2], parts[1::2], strict=True))}
        )
    adapted = StarletteOpenAPIRequest(request, await request.body())
    if "v" in request.path_params:  # It looks for a path's value under a key that depends on the style.
        adapted.path_pattern = f"/{name}/{{v}}"
        adapted.parameters.path = dict.fromkeys(("v", ".v", ".v*", ";v", ";v*"), request.path_params["v"])
    found = api.unmarshal_request(adapted)
    if found.errors:
        return JSONResponse([f"{error!r}: {error.__cause__!r}" for error in found.errors], 400)
    given = found.parameters
    body = {} if found.body is None else {"body": found.body}
    return JSONResponse({**given.path, **given.query, **given.header, **given.cookie, **body})


application = Starlette(routes=[Route(path, echo, methods=["POST"]) for path in ("/{name}", "/{name}/{v}")])
uvicorn.run(application, host="127.0.0.1", port=int(port), log_level="warning")
