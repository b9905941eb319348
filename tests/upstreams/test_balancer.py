"""The official SDKs' servers behind nginx, which routes by a cookie, filters, and adds a long header."""

import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.client import LEGACY
from tests.support.programs import started
from tests.support.running import free_port

pytestmark = pytest.mark.external

PYTHON_SERVER = """
import itertools, sys
from mcp.server.mcpserver import MCPServer
server, calls = MCPServer("counter"), itertools.count(1)
server.tool("tally", structured_output=False)(lambda: f"call {next(calls)}")
server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
"""
SERVERS = {
    "python": [sys.executable, "-c", PYTHON_SERVER],
    "typescript": ["node", Path(__file__).with_name("ts-server.mjs")],
}
# A request without a cookie goes to either server, and is told to stay with that one.
NGINX_CONF = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; proxy_buffering off; proxy_http_version 1.1; proxy_set_header Host 127.0.0.1:%(port)d;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream either { server 127.0.0.1:%(first)d; server 127.0.0.1:%(second)d; }
    map $cookie_route $target { "" either; default $cookie_route; }
    server {
        listen 127.0.0.1:%(port)d;
        location / {
            set $long %(long)s;
            if ($http_x_note = filtered) { return 400 "Request blocked by filter"; }
            if ($http_x_note = forbidden) { return 403; }
            add_header Set-Cookie "route=$upstream_addr; Path=/; HttpOnly";
            add_header Content-Security-Policy $long$long$long;
            proxy_pass http://$target;
        }
    }
}
"""


@contextmanager
def listening(command, port, folder):
    with started(command, port, folder / "log") as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("sdk", SERVERS)
async def test_a_session_survives_the_balancer_and_its_filter_and_is_replaced_after_a_restart(
    front, tmp_path, sdk
):
    port, ports = free_port(), [free_port(), free_port()]
    conf = tmp_path / "nginx.conf"
    user = "user root root;" * (os.getuid() == 0)
    conf.write_text(
        user + NGINX_CONF % {"port": port, "first": ports[0], "second": ports[1], "long": "x" * 3000}
    )
    with (
        listening(["nginx", "-p", tmp_path, "-e", "stderr", "-c", conf], port, tmp_path),
        ExitStack() as servers,
    ):

        def start_servers():
            for each in ports:
                servers.enter_context(listening([*SERVERS[sdk], each], each, tmp_path))

        async def tally(note="none"):
            up.client.headers["X-Note"] = note
            return " ".join(block["text"] for block in (await up.client.call("tally"))["content"])

        start_servers()
        up = await front(None, LEGACY, url=f"http://127.0.0.1:{port}/mcp", forward_headers=["X-Note"])
        assert [await tally() for _ in range(4)] == ["call 1", "call 2", "call 3", "call 4"]
        assert "HTTP 400: Request blocked by filter" in await tally("filtered")
        assert "HTTP 403: 403 Forbidden" in await tally("forbidden")
        assert await tally() == "call 5"
        servers.close()
        start_servers()
        assert (await tally()).startswith("call 1")
