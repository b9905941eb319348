"""Each rule refuses one config, and accepts the config that its message asks for."""

import pytest

PLAIN = "upstreams: {files: {command: x, prefix: f}}\n"
ROUTED = "upstreams: {crm: {url: 'http://h/${route.org}'}}\n"
PUBLIC = PLAIN + "server: {host: 0.0.0.0}\n"
JWT = "auth: {jwt: {issuer: 'https://id.example.com'%s}}\n"


@pytest.mark.parametrize(
    ("text", "problem", "old", "new"),
    [
        (
            "upstreams:\n  a: {command: '${caller.name}'}",
            "2: upstreams.a.command: ${caller.name} can only be used in an upstream's url, headers, args",
            "command:",
            "command: x, cwd:",
        ),
        (
            PLAIN + "server: {allowed_hosts: ['${route.org}']}",
            "2: server.allowed_hosts.0: ${route.org} can only be used",
            "${route.org}",
            "localhost",
        ),
        (
            "upstreams:\n  Gateway: {command: x}",
            "2: upstreams.Gateway: the prefix `gateway` is reserved; rename the upstream",
            "x}",
            "x, prefix: g}",
        ),
        (
            ROUTED + "#",
            "1: upstreams.crm: no endpoint supplies its route values; add one with the path /mcp/{org}",
            "#",
            "endpoints: {org: {path: '/mcp/{org}'}}",
        ),
        (
            PLAIN + "redis: redis://h",
            "1: upstreams.files: with `redis`, each replica",
            "x,",
            "x, stateless: true,",
        ),
        (
            "auth: {keys: {a: 7Hq2xVn9RbT4mZw5}}\nupstreams:\n  a: {url: 'http://h', oauth: true}",
            "3: upstreams.a.oauth: every caller would act as the person who ran `toolway login`; say",
            "true",
            "true, identity: shared",
        ),
        (
            "auth: {keys: {a: 7Hq2xVn9RbT4mZw5}}\nupstreams:\n  a: {url: 'http://h', oauth: {}}",
            "3: upstreams.a.oauth: every caller",
            "{}",
            "{grant: client_credentials, client_id: a, client_secret: b, issuer: 'http://i'}",
        ),
        (
            PLAIN + "endpoints:\n  a: {path: '/mcp/{x}'}\n  b: {path: '/mcp/{y}/'}",
            "4: endpoints.b.path: the endpoint a has the same path",
            "{y}",
            "{y}/b",
        ),
        (
            PLAIN + "endpoints: {a: {path: /a, upstreams: [file]}}",
            "2: endpoints.a.upstreams: no upstream is named file; there are: files",
            "[file]",
            "[files]",
        ),
        (
            ROUTED + "endpoints:\n  a: {path: '/{org}'}\n  b: {path: /b/c, upstreams: [crm]}",
            "4: endpoints.b.path: the upstream crm needs {org} in this path",
            "/b/c",
            "'/b/{org}'",
        ),
        (
            PLAIN + "endpoints: {a: {path: '/{org}', open_params: [team]}}",
            "2: endpoints.a.open_params: the path has no {team}",
            "team",
            "org",
        ),
        (
            PLAIN + "endpoints: {a: {path: /a, include: [read_*]}}",
            '2: endpoints.a.include: "read_*" names no upstream; globs match upstream/name, for: files',
            "read_*",
            "files/read_*",
        ),
        (
            PLAIN + "endpoints: {a: {path: /a, exclude: [f/rm]}}",
            '2: endpoints.a.exclude: "f/rm"',
            "f/",
            "FI*/",
        ),
        (
            PLAIN + "endpoints: {a: {path: /a, exclude: ['*x/rm']}}",
            '2: endpoints.a.exclude: "*x/rm"',
            "*x/",
            "*",
        ),
        (
            PLAIN + "auth: {keys: {a: {key: 7Hq2xVn9RbT4mZw5, deny: [f/rm]}}}",
            '2: auth.keys.a.deny: "f/rm"',
            "f/",
            "files/",
        ),
        (PLAIN + JWT % ", rules: [{deny: [f/rm]}]", '2: auth.jwt.rules.0.deny: "f/rm"', "f/", "files/"),
        (
            PUBLIC + "#",
            "2: server.host: anyone who can reach 0.0.0.0 could run your tools; set TOOLWAY_KEY",
            "#",
            "auth: none",
        ),
        (PUBLIC + JWT % "", "3: auth.jwt: set `server.public_url`", "0.0}", "0.0, public_url: 'https://h'}"),
    ],
)
def test_a_rule_and_its_fix(load, problems, text, problem, old, new):
    (line,) = problems(text).splitlines()
    assert line.startswith(problem)
    assert load(text.replace(old, new)).upstreams


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "localhost"])
def test_loopback_needs_no_key(load, host):
    assert load(PLAIN, flags={"host": host}).auth is None


@pytest.mark.parametrize("host", ["", "::", "192.0.2.1", "localhost.example.com"])
def test_a_flag_cannot_open_the_gateway_either(problems, host):
    assert "could run your tools" in problems(PLAIN, flags={"host": host})


def test_a_disabled_upstream_may_still_be_named(load):
    config = load("""
        upstreams: {off: {command: x, enabled: false}}
        endpoints: {a: {path: /a, upstreams: [off], exclude: [off/rm]}}
        redis: redis://h
    """)
    assert config.upstreams_of(config.endpoints["a"]) == []
