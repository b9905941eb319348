"""Random values in every style pass through the gateway, and a real framework must decode exactly those."""

import base64
import json
import random
from pathlib import Path

import pytest

from tests.bench.packages import Package
from tests.openapi.rig import BINARY, INTEGER, STRING, STRINGS, body, document, objects, operation, parameter
from tests.support.programs import started
from tests.support.running import free_port

pytestmark = pytest.mark.external

FRAMEWORK = Package(
    "pypi", "openapi-core", "0.23.1", ("starlette==0.52.1", "uvicorn==0.58.0", "python-multipart==0.0.37")
)
VALUES_A_CASE = 25
PIECES = [
    *"abcXYZ019" * 3,
    *" !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    "%2F",
    "%00",
    "&x=1",
    "..",
    "\r\n",
    *"é漢😀\t",
]
SHAPES = {
    "text": STRING,
    "integer": INTEGER,
    "boolean": {"type": "boolean"},
    "list": STRINGS,
    "object": objects(a=STRING, b=STRING),
}
# Each location and style, with the shapes that the specification defines for it.
STYLES = [
    *(
        ("path", style, explode, SHAPES)
        for style in ("simple", "label", "matrix")
        for explode in (False, True)
    ),
    *(("query", "form", explode, SHAPES) for explode in (False, True)),
    *(("header", "simple", explode, SHAPES) for explode in (False, True)),
    *(("query", style, False, ("list", "object")) for style in ("spaceDelimited", "pipeDelimited")),
    ("query", "deepObject", True, ("object",)),
]


def text(chance, without=""):
    pieces = [piece for piece in PIECES if not set(piece) & set(without)]
    return "".join(chance.choices(pieces, k=chance.randint(1, 5)))


def value_of(shape, chance, without=""):
    return {
        "text": text(chance, without),
        "integer": chance.randint(-(2**70), 2**70),
        "boolean": chance.random() < 0.5,
        "list": [text(chance, without) for _ in range(chance.randint(1, 3))],
        "object": {"a": text(chance, without), "b": text(chance, without)},
    }[shape]


@pytest.fixture
def framework(tmp_path, serve):
    """`await framework(paths)` gives a client of a gateway in front of the framework."""
    FRAMEWORK.install()
    processes = []

    async def start(paths):
        file, port = tmp_path / "openapi.json", free_port()
        file.write_text(json.dumps(document(paths)))
        command = [FRAMEWORK.program("python"), Path(__file__).with_name("validating_server.py"), port, file]
        processes.append(started(command, port, tmp_path / "server.log"))
        upstream = {"openapi": str(file), "url": f"http://127.0.0.1:{port}", "expose": "*", "prefix": ""}
        return await (await serve(upstreams={"api": upstream})).client()

    yield start
    for process in processes:
        process.kill()
        process.wait()


async def test_a_parameter_arrives_as_it_was_given_or_is_refused_before_it_is_sent(framework):
    cases = {
        f"{location}-{style}-{explode}-{shape}": (location, shape, {"style": style, "explode": explode})
        for location, style, explode, shapes in STYLES
        for shape in shapes
    }
    client = await framework(
        {
            f"/{name}" + "/{v}" * (location == "path"): {
                "post": operation(name, parameter("v", location, SHAPES[shape], **style))
            }
            for name, (location, shape, style) in cases.items()
        }
    )
    chance, wrong, arrived = random.Random(20), [], dict.fromkeys(cases, 0)
    for name, (_, shape, style) in cases.items():
        for _ in range(VALUES_A_CASE):
            # The framework's pattern for a matrix value stops at a line break.
            value = value_of(shape, chance, without="\n" if style["style"] == "matrix" else "")
            result = await client.call(name, {"v": value})
            if result.get("structuredContent", {}).get("body") == {"v": value}:
                arrived[name] += 1
            elif "the request was not sent" not in result["content"][0]["text"]:
                wrong.append((name, value, result["content"][0]["text"]))
    assert not wrong
    assert min(arrived.values()) >= VALUES_A_CASE // 4, arrived


async def test_a_body_arrives_as_it_was_given(framework):
    encoding = {
        "list": {"style": "form", "explode": True},
        "object": {"style": "deepObject", "explode": True},
    }
    bodies = {
        "json": body("application/json", objects(**SHAPES)),
        "form": body("application/x-www-form-urlencoded", objects(**SHAPES), encoding=encoding),
        "multipart": body("multipart/form-data", objects(text=STRING, list=STRINGS, file=BINARY)),
    }
    client = await framework(
        {f"/{name}": {"post": operation(name, requestBody=bodies[name])} for name in bodies}
    )
    chance = random.Random(20)

    async def decoded(name, value):
        result = await client.call(name, {"body": value})
        assert not result["isError"], (value, result)
        return result["structuredContent"]["body"]["body"]

    for _ in range(4 * VALUES_A_CASE):
        value = {shape: value_of(shape, chance) for shape in SHAPES}
        assert await decoded("json", value) == value
        assert await decoded("form", value) == value
        # The standard escapes quotes and line breaks in a file's name in a way that servers do not undo.
        fields = {"text": value["text"], "list": value["list"]}
        name, data = text(chance, without='"\r\n\\'), chance.randbytes(chance.randint(0, 200))
        file = {"filename": name, "base64": base64.b64encode(data).decode()}
        expected = {**fields, "file": {"filename": name, "hex": data.hex()}}
        assert await decoded("multipart", {**fields, "file": file}) == expected
