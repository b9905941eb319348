"""The fuzzers that go through a gateway on loopback: the sign-in endpoints, scripts and OpenAPI calls."""

import ast
import base64
import json
import textwrap
import warnings
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote

import aiohttp
from yarl import URL

from gateway.metatools.scripts.source import InvalidScript, plain_text, prepare
from tests.fuzz.mutation import ODD_TEXT, changed_bytes, changed_data, changed_text
from tests.fuzz.programs import START, program
from tests.openapi.rig import STRINGS, Recorder, body, document, objects, operation, parameter
from tests.signin.rig import CALLBACK, App, Browser, MockProvider
from tests.support.client import envelope, strong
from tests.support.running import in_process


@asynccontextmanager
async def gateway_with(folder, **config):
    config |= {"server": {"state_dir": str(folder / "state")}, "telemetry": {"log_level": "error"}}
    async with aiohttp.ClientSession() as http, in_process(folder, config, http) as gateway:
        yield gateway


def as_form(fields, chance):
    """The fields with one of them spoiled, left out or given twice."""
    pairs = list(fields.items())
    name, value = pairs.pop(chance.randrange(len(pairs)))
    pairs += [(name, changed_text(value, chance)) for _ in range(chance.choice([0, 1, 1, 1, 1, 2]))]
    return "&".join(f"{name}={quote(value, errors='surrogatepass')}"[:6000] for name, value in pairs)


@asynccontextmanager
async def sign_in(folder):
    """No input gives a server error, a redirect to a stranger, or a token for a spoiled code.

    No redirect is followed, and no client id is a URL, so the gateway fetches nothing.
    """
    browser = Browser()
    async with (
        browser.http,
        MockProvider() as provider,
        gateway_with(folder, upstreams={}, auth=provider.login() | {"keys": {"al": "al-key"}}) as gateway,
    ):
        app = await App(gateway).register()
        code = await app.code(browser)
        await browser.open(app.url())
        consent = browser.page.buttons["Allow"][1]
        asked = {**app.url().query, "resource": f"{gateway.url}/mcp", "scope": "a b"}
        client = {"client_id": app.client_id, "client_secret": "", "resource": f"{gateway.url}/mcp"}
        redeeming = {"grant_type": "authorization_code", "code_verifier": "wrong", "redirect_uri": CALLBACK}
        metadata = {
            "client_name": "Editor",
            "redirect_uris": [CALLBACK, "http://127.0.0.1:80/a", "app://x/y", "http://[::1]/"],
            "token_endpoint_auth_method": "client_secret_basic",
        }
        requests = [
            ("GET", "/oauth/authorize", asked),
            ("POST", f"/oauth/authorize?{app.url().raw_query_string}", consent),
            ("GET", "/oauth/callback", {"code": "1", "state": "2", "iss": provider.url, "error": "no"}),
            ("POST", "/oauth/token", client | redeeming | {"code": code}),
            ("POST", "/oauth/token", client | {"grant_type": "refresh_token", "refresh_token": code}),
            ("POST", "/oauth/revoke", client | {"token": code}),
            ("GET", "/account/sign-in", {"next": "/account"}),
            ("POST", "/account/sign-in", consent | {"next": "/account", "key": strong("al-key")}),
            ("POST", "/account/revoke", consent | {"grant": "x"}),
            ("GET", "/account/connect/up", {"link": code}),
            ("GET", "/account/callback/up", {"code": "1", "state": code}),
            ("POST", "/oauth/register", None),
        ]

        async def case(chance):
            (method, path, fields), data = chance.choice(requests), None
            headers = {"Origin": gateway.url, "Content-Type": "application/x-www-form-urlencoded"}
            if fields is None:
                data = json.dumps(changed_data(metadata, chance)).encode()
            elif method == "GET":
                path += f"?{as_form(fields, chance)}"[:7000]
            else:
                data = as_form(fields, chance).encode()
            if data and chance.random() < 0.2:
                data = changed_bytes(data, chance)
            if chance.random() < 0.1:
                secret = base64.b64encode(
                    changed_bytes(f"{app.client_id}:s".encode(), chance)[:3000]
                ).decode()
                headers["Authorization"] = f"Basic {secret}{chance.choice(['', '=', 'é'])}"
            http = gateway.http if chance.random() < 0.2 else browser.http
            if http is gateway.http:
                cookie = chance.choice(list(browser.http.cookie_jar))
                spoiled = "".join(filter(str.isprintable, changed_text(cookie.value, chance)))
                headers["Cookie"] = f"{cookie.key}={spoiled[:3000]}"
            url, sent = URL(gateway.url + path, encoded=True), (method, path, data, headers)
            options = {"data": data, "headers": headers, "allow_redirects": False}
            async with http.request(method, url, **options, max_field_size=2**16) as response:
                assert response.status < 500, sent
                assert "access_token" not in await response.text(), sent
                known = (f"{gateway.url}/", f"{provider.origin}/", f"{CALLBACK}?")
                assert response.headers.get("Location", known[0]).startswith(known), sent

        yield case


def in_python(source):
    """What a script returns when Python itself runs it, or None if it fails there."""
    names = {}
    with warnings.catch_warnings(action="ignore"), suppress(LookupError, NameError, SyntaxError, TypeError):
        exec("import json, re\ndef script():\n" + textwrap.indent(source, " "), names)
        return json.loads(json.dumps(names["script"]()))
    return None


@asynccontextmanager
async def scripts(folder):
    """A script gives what Python gives. Any text is refused or rewritten to valid Python."""
    async with gateway_with(folder, upstreams={}) as gateway:
        client = await gateway.client()

        async def case(chance):
            source = program(chance)
            words = [*ODD_TEXT, " await ", " call(", "del ", "import ", "lambda ", " for x in ", "```"]
            with warnings.catch_warnings(action="ignore"), suppress(InvalidScript):
                ast.parse(prepare(plain_text(changed_text(source, chance, words))).code)
            answer = envelope(await client.call("execute_tools", {"script": source}))
            if "del xs[::2]" in source:
                assert answer["error"]["kind"] == "InvalidInput", (source, answer)
            elif (expected := in_python(source)) is not None:
                assert answer.get("value") == expected, (source[len(START) :], answer, expected)

        yield case


@asynccontextmanager
async def openapi(folder):
    """Any arguments are refused, or reach the operation's own path with their values whole."""
    parameters = [
        parameter("id", "path"),
        parameter("q"),
        parameter("tags", schema=STRINGS),
        parameter("filter", schema=objects(a={}), style="deepObject", explode=True),
        parameter("X-Note", "header"),
        parameter("crumb", "cookie"),
    ]
    media = {"json": "application/json", "form": "application/x-www-form-urlencoded"}
    media["parts"] = "multipart/form-data"
    paths = {
        f"/{name}/{{id}}/end": {"post": operation(name, *parameters, requestBody=body(kind, objects(a={})))}
        for name, kind in media.items()
    }
    (file := folder / "api.json").write_text(json.dumps(document(paths)))
    given = {"id": "7", "q": "a", "tags": ["b"], "filter": {"a": "c"}, "X-Note": "d", "crumb": "e"}
    async with (
        Recorder() as service,
        gateway_with(folder, upstreams={"api": {"openapi": str(file), "url": service.url}}) as gateway,
    ):
        client = await gateway.client()

        async def case(chance):
            name, arguments = chance.choice(list(media)), changed_data(given | {"body": {"a": "f"}}, chance)
            if "\\ud800" in json.dumps(arguments):  # The request as a whole would be refused.
                return
            service.seen.clear()
            (result,) = (await client.execute((f"api__{name}", arguments)))["results"]
            assert "nternal error" not in str(result), arguments
            assert result["isError"] or service.seen, arguments
            for seen in service.seen:
                url = URL(seen.target, encoded=True)
                assert (len(url.raw_parts), url.raw_parts[1::2]) == (4, (name, "end")), arguments
                for key, value in (("id", url.parts[2]), ("q", url.query.get("q"))):
                    assert type(arguments.get(key)) is not str or value == arguments[key], arguments

        yield case
