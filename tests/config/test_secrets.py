import pytest

TOKEN = "9f8Qe2Lx7Zp4Tn6Vb1Hs"


def upstream(settings):
    return f"upstreams:\n  a: {{{settings}}}\nendpoints: {{org: {{path: '/{{org}}'}}}}\n"


@pytest.mark.parametrize(
    ("text", "secrets"),
    [
        (
            upstream("url: 'http://h', headers: {Authorization: Bearer hush-1, X-Org: hush-2}"),
            {"hush-1", "hush-2"},
        ),
        (
            upstream("url: 'http://h/?k=hush%2F1&b=c'"),
            {"hush/1", "hush%2F1", "k=hush%2F1&b=c", "k=hush/1&b=c"},
        ),
        (upstream("url: 'http://me:hush%401@h'"), {"hush%401", "hush@1", "bWU6aHVzaEAx"}),
        (upstream(f"url: 'http://h/s/{TOKEN}/mcp'"), {TOKEN}),
        (upstream("url: 'http://h', proxy: 'http://me:hush-1@p'"), {"hush-1", "bWU6aHVzaC0x"}),
        (upstream("url: 'http://h', oauth: {client_id: public, client_secret: hush-1}"), {"hush-1"}),
        (
            upstream("command: x, env: {API_KEY: hush-1, DB: 'pg://me:hush-2@h', MODE: public}"),
            {"hush-1", "hush-2"},
        ),
        (upstream("command: x, args: [--token, hush-1, --password=hush-2, public]"), {"hush-1", "hush-2"}),
        (upstream("command: x, args: [--header, 'Authorization: Bearer hush-1']"), {"hush-1"}),
        (
            upstream("command: x, args: ['a${ANY}', '${MYSQL_PWD}', '${HOME}', '${DATA_DIR}']"),
            {"hush-1", "hush-2"},
        ),
        (upstream("command: x, env: {TOKEN: '${UNSET:-hush-1}'}"), {"hush-1"}),
        (
            "upstreams:\nauth: {keys: {a: 7Hq2xVn9RbT4mZw5}}\nredis: 'redis://:hush-2@h'",
            {"7Hq2xVn9RbT4mZw5", "hush-2"},
        ),
        (
            upstream("url: 'http://h/?org=${route.org}&k=hush-1', headers: {X-User: '${caller.name}'}"),
            {"hush-1"},
        ),
        (upstream("command: x, args: [--key, '${caller.key}'], env: {TOKEN: 'a${route.org}'}"), set()),
        (upstream("url: 'http://h', headers: {Accept: application/json, X-Api-Version: 2024-01-01}"), set()),
        (upstream("command: x, args: [--no-auth, public], env: {KEY: short, KEY_FILE: /etc/key}"), set()),
    ],
)
def test_the_values_to_hide(load, text, secrets):
    config = load(text, ANY="hush-1", MYSQL_PWD="hush-2", HOME="/home/me", DATA_DIR="/srv/data")
    assert config.secrets == secrets


def test_the_admin_key_is_hidden(load):
    assert load("upstreams:", TOOLWAY_KEY="7Hq2xVn9RbT4mZw5\n").secrets == {"7Hq2xVn9RbT4mZw5"}


def test_the_gateways_own_address_is_not_hidden(load):
    assert (
        load("upstreams:\nauth: none\nserver:\n  public_url: ${URL}", URL="https://mcp.example.com").secrets
        == set()
    )


@pytest.mark.parametrize(
    "text",
    [
        "upstreams: {a: {url: '${S}'}}",
        "upstreams: {a: {url: 'http://me:${S}/x@h'}}",
        "upstreams: {a: {url: 'http://[${S}]/'}}",
        "upstreams: {a: {url: 'http://me:${S}\u2100@h/'}}",
        "upstreams: {a: {url: 'http://h', headers: {A: \"${S}\\nB\"}}}",
        "upstreams: {a: {url: 'http://h', headers: '${S}'}}",
        "upstreams: {a: {url: 'http://h', headers: {Authorization:Bearer hush}}}",
        "upstreams: {a: {command: x, env: {KEY=hush: a}}}",
        "upstreams: {a: {url: 'http://h', timeout: '${S}'}}",
        "upstreams:\nserver: {port: '${S}'}",
        "upstreams:\nredis: ${S}",
        "upstreams:\nauth: ${S}",
        "upstreams:\nauth: {keys: {a: '${S}', b: '${S}'}}",
        "upstreams:\nauth: {keys: {a: '${S}é'}}",
    ],
)
def test_an_error_never_quotes_a_value(problems, text):
    assert "hush" not in problems(text, S="hush")
