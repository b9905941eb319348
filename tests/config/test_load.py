from pathlib import Path

import pytest

from gateway.config import ConfigError


def test_only_upstreams_is_required(load, tmp_path):
    config = load("upstreams: {time: {command: uvx}}")
    assert (config.server.local_url, config.auth) == ("http://127.0.0.1:8000", None)
    assert (config.tool_search.max_tool_calls, config.tool_search.max_output_bytes) == (25, 65536)
    assert [endpoint.path for endpoint in config.endpoints.values()] == ["/mcp"]
    assert (config.server.state_dir, config.upstreams["time"].cwd) == (tmp_path / ".toolway", tmp_path)


def test_paths_start_at_the_config_file(load, tmp_path):
    config = load(
        "upstreams: {a: {command: x, cwd: data}, b: {command: x, cwd: ~/data}, c: {command: x, cwd: /}}"
    )
    assert [each.cwd for each in config.upstreams.values()] == [
        tmp_path / "data",
        Path.home() / "data",
        Path("/"),
    ]


@pytest.mark.parametrize(
    ("typed", "seconds"), [("90", 90), ("0.5", 0.5), ("250ms", 0.25), ("5m", 300), ("1 h", 3600)]
)
def test_durations(load, typed, seconds):
    assert load(f"upstreams: {{a: {{command: x, timeout: {typed}}}}}").upstreams["a"].timeout == seconds


def test_a_tilde_that_names_no_user_is_a_folder(load, tmp_path):
    assert (
        load("upstreams: {a: {command: x, cwd: ~no-such-user}}").upstreams["a"].cwd
        == tmp_path / "~no-such-user"
    )


def test_flags_win_over_the_file(load):
    config = load("upstreams:\nserver: {host: localhost, port: 1}", flags={"host": "::1", "port": 0})
    assert config.server.local_url == "http://[::1]:0"


def test_the_file_wins_over_the_environments_state_folder(load):
    assert load("upstreams:", TOOLWAY_STATE_DIR="/a").server.state_dir == Path("/a")
    assert load("upstreams:\nserver: {state_dir: /b}", TOOLWAY_STATE_DIR="/a").server.state_dir == Path("/b")


@pytest.mark.parametrize(
    ("auth", "others"), [("", []), ("auth: none", []), ("auth: {keys: {a: 7Hq2xVn9RbT4mZw5}}", ["a"])]
)
def test_the_environments_key_adds_an_admin(load, auth, others):
    keys = load(f"upstreams:\nserver: {{host: 0.0.0.0}}\n{auth}", TOOLWAY_KEY="mine-7Hq2xVn9RbT4").access.keys
    assert list(keys) == [*others, "TOOLWAY_KEY"]
    assert (keys["TOOLWAY_KEY"].key, keys["TOOLWAY_KEY"].admin) == ("mine-7Hq2xVn9RbT4", True)


@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_does_not_open_the_gateway(load, key):
    with pytest.raises(ConfigError, match="TOOLWAY_KEY is empty"):
        load("upstreams:", TOOLWAY_KEY=key)


@pytest.mark.parametrize(
    ("text", "key", "nearest"),
    [
        ("tool-search: {}", "tool-search", "tool_search"),
        ("server: {Port: 1}", "server.Port", "port"),
        ("endpoints: {a: {path: /a, tool_search: {rank: x}}}", "endpoints.a.tool_search.rank", "ranking"),
        ("auth: {keys: {a: {key: 7Hq2xVn9RbT4mZw5, alow: x}}}", "auth.keys.a.alow", "allow"),
        ("auth: {jwt: {issuer: 'http://h', rules: [{scopes: x}]}}", "auth.jwt.rules.0.scopes", "scope"),
    ],
)
def test_an_unknown_key_gets_the_nearest_valid_one(problems, text, key, nearest):
    assert problems(f"upstreams:\n{text}") == f"2: {key}: unknown key; did you mean `{nearest}`?"


def test_a_key_like_no_other_gets_them_all(problems):
    assert problems("upstreams:\nquestions: {zzz: 1}").endswith("the valid ones are: timeout, max_parked")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("comand: x", "a.comand: unknown key; did you mean `command`?"),
        ("command: x, type: stdio", "a.type: unknown key; the transport is detected, so remove it"),
        ("command: x, disabled: true", "a.disabled: unknown key; write `enabled: false`"),
        ("url: 'http://h', oauth: {scope: x}", "a.oauth.scope: unknown key; did you mean `scopes`?"),
        ("command: x, tools: {'t[1]': {nam: x}}", "a.tools.t[1].nam: unknown key; did you mean `name`?"),
        ("command: x, 'args[0]': y", "a.args[0]: unknown key; did you mean `args`?"),
        ("description: x", "a: give either `command` (a stdio server) or `url` (an HTTP server)"),
        (
            "command: x, url: 'http://h'",
            "a: give either `command` (a stdio server) or `url` (an HTTP server)",
        ),
        ("url: 'http://h', env: {A: b}", "a: `env` does not go with `url`"),
        ("url: example.com/mcp", "a.url: expected a URL that starts with http:// or https://"),
        ("command: x, args: -y z", "a.args: expected a list, such as [a, b]"),
        ("command: x, args: [{a: b}]", "a.args.0: expected text; put quotes around it"),
        ("command: x, env: [A=b]", "a.env: expected `key: value` pairs"),
        (
            "command: x, timeout: soon",
            'a.timeout: expected a time above zero, in seconds or like "90s", "5m" or "1h"',
        ),
        ("command: x, protocol: new", "a.protocol: expected 'auto', 'legacy' or 'modern'"),
        ("command: x, prefix: a b", "a.prefix: a name is 1 to 48 letters, digits, _ or -"),
        ("command: x, roots: {a: b}", "a.roots: expected a list, such as [a, b]"),
        ("command: ''", "a.command: cannot be empty"),
        ("command: x, cwd: [a]", "a.cwd: expected a path"),
        ("command: x, env: {A=b: c}", "a.env.A=...: not a variable's name; write `NAME: value`"),
        ("command: x, lazy: [a]", "a.lazy: expected true or false"),
        ("command: x, max_instances: [1]", "a.max_instances: expected a whole number"),
        ("command: x, lazy: perhaps", "a.lazy: expected true or false"),
        ("command: x, max_instances: 1k", "a.max_instances: expected a whole number"),
        ("command: x, max_instances: 0", "a.max_instances: expected at least 1"),
        (
            "command: x, exclude: a, b",
            "a: a key inside { } has no value; put a space after a colon, brackets",
        ),
        ("command: x, exclude:a", "a: a key inside { } has no value"),
        ("url: 'http://${caller.name}/'", "a.url: a route or caller value may fill the path or the query"),
        (
            "command: sh, args: [-c, 'x ${caller.name}']",
            "a: a shell would run a route or caller value as code",
        ),
    ],
)
def test_a_bad_upstream_gets_one_line_with_the_fix(problems, settings, problem):
    (line,) = problems(f"# Mine\nupstreams:\n  a: {{{settings}}}\n").splitlines()
    assert line.startswith(f"3: upstreams.{problem}")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("endpoints: {a: {path: mcp}}", "endpoints.a.path: expected a path like /mcp"),
        ("endpoints: {a: {path: /metrics/a}}", "endpoints.a.path: /metrics is the gateway's own path"),
        ("endpoints: {a: {path: '/{x}/{x}'}}", "endpoints.a.path: a parameter appears twice"),
        ("endpoints: {a: {path: '/{x:(}'}}", "endpoints.a.path: the pattern is not a regular expression"),
        ("redis: localhost:6379", "redis: expected a URL that starts with redis://, rediss:// or unix://"),
        (
            "server: {allowed_origins: app.example}",
            "server.allowed_origins: an origin starts with its scheme",
        ),
        ("endpoints: {}", "endpoints: cannot be empty"),
        ("auth: {keys: {}}", "auth: give `keys`, `login` or `jwt`, or say `auth: none`"),
        ("auth: {keys: {a: ''}}", "auth.keys.a.key: the key is empty"),
        ("auth: {keys: [a]}", "auth.keys: expected `key: value` pairs"),
        (
            "auth: {keys: {a: 7Hq2xVn9RbT4mZw5, b: 7Hq2xVn9RbT4mZw5}}",
            "auth: the keys of a and b are the same",
        ),
        (
            "auth: {keys: {a: {key: 7Hq2xVn9RbT4mZw5, allow: files}}}",
            "auth.keys.a.allow: globs match upstream/name",
        ),
        ("  a: {url: 'http://h', forward_headers: Cookie}", "upstreams.a.forward_headers: Cookie is the"),
        ("  a: {url: 'http://h', forward_headers: Host}", "upstreams.a.forward_headers: Host belongs to"),
    ],
)
def test_other_bad_settings_get_the_fix(problems, text, problem):
    assert problems(f"upstreams:\n{text}").startswith(f"2: {problem}")


def test_every_problem_is_reported_on_its_own_line(problems):
    text = """
        tool_search:
          max_output_bytes: 255
        upstreams:
          my files:
            command: x
          b:
            command: x
            args:
              - fine
              - [nested]
        auth: off
    """
    assert problems(text).splitlines() == [
        "2: tool_search.max_output_bytes: expected at least 256",
        "4: upstreams.my files: a name is 1 to 48 letters, digits, _ or -",
        "10: upstreams.b.args.1: expected text; put quotes around it",
        "11: auth: expected 'none'",
    ]


def test_an_endpoint_overrides_only_what_it_names(load):
    config = load("""
        upstreams:
        tool_search: {max_tool_calls: 3}
        endpoints: {a: {path: /a, tool_search: {ranking: keyword}}}
    """)
    merged = config.tool_search_of(config.endpoints["a"])
    assert (merged.max_tool_calls, merged.ranking) == (3, "keyword")
