import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from gateway.cli.import_ import command
from gateway.cli.init import STARTER
from gateway.config import load_config
from gateway.importer.importing import import_servers

LISTS = Path(__file__).with_name("lists")
SAMPLES = sorted(path.name for path in LISTS.iterdir())
ONE = {"new": {"command": "new-server"}}
NEW = "  new:\n    command: new-server\n"


class Mover:
    """Runs the command in a folder, and loads the result with each variable that it asked for."""

    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "config.yaml"
        self.environ = {"HOME": "/home/me"}

    def run(self, source, *flags):
        if isinstance(source, dict):
            source = self.save("mcp.json", json.dumps({"mcpServers": source}))
        app = typer.Typer()
        app.command()(command)
        return CliRunner().invoke(app, [str(source), "-c", str(self.config), *flags], catch_exceptions=False)

    def save(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def move(self, source):
        result = self.run(source, "--json")
        assert result.exit_code == 0, result.output
        report = json.loads(result.stdout)
        self.notes = {each["entry"]: "; ".join(each["notes"]) for each in report["servers"]}
        self.environ |= {each["name"]: f"<{each['name']}>" for each in report["variables"]}
        return load_config(self.config, environ=self.environ).upstreams if self.config.exists() else {}


@pytest.fixture
def mover(tmp_path, monkeypatch):
    monkeypatch.delenv("TOOLWAY_KEY", raising=False)
    monkeypatch.setenv("HOME", "/home/me")
    return Mover(tmp_path)


def test_claude_code_with_its_projects(mover):
    upstreams = mover.move(LISTS / "claude.json")
    assert list(upstreams) == ["github", "db", "docs", "db-blog"]
    assert upstreams["github"].url == "https://github.example.com/mcp"
    assert upstreams["github"].headers == {
        "Authorization": "Bearer <GITHUB_TOKEN>",
        "Accept": "application/json",
    }
    assert upstreams["github"].timeout == 600
    assert upstreams["db"].args[2] == "postgresql://shop:<DB_PASSWORD>@db/shop"
    assert upstreams["db-blog"].args[2] == "postgresql://blog:<DB_BLOG_PASSWORD>@db/blog"
    assert (upstreams["db"].cwd, upstreams["db-blog"].cwd) == (Path("/srv/shop"), Path("/srv/blog"))
    assert "browser-server" in mover.config.read_text()
    assert "NEVER_SET" not in mover.environ


def test_claude_desktop_with_its_bridges(mover):
    upstreams = mover.move(LISTS / "claude_desktop_config.json")
    brave, crm = upstreams["Brave-Search"], upstreams["crm"]
    assert (brave.command, brave.args) == ("npx", ("-y", "search-server"))
    assert brave.env == {"BRAVE_API_KEY": "<BRAVE_API_KEY>", "COUNTRY": "no", "GREETING": "Grüß dich"}
    assert (crm.url, crm.exclude) == ("https://crm.example.com/mcp", ("delete*",))
    assert crm.headers == {"Authorization": "Bearer <CRM_TOKEN>"}
    assert upstreams["tenant"].args == ("mcp-remote", "https://t.example.com/mcp", "--resource", "one")


def test_cursor(mover):
    upstreams = mover.move(LISTS / "cursor.json")
    assert list(upstreams) == ["files", "chat", "wiki"]
    files, oauth = upstreams["files"], upstreams["chat"].oauth
    assert (files.command, files.args, files.exclude) == ("npx", ("-y", "files-server"), ("rm",))
    assert files.env == {"ROOT": "/home/me/notes"}
    assert (oauth.client_id, oauth.client_secret, oauth.scopes) == (
        "cursor",
        "<CHAT_CLIENT_SECRET>",
        ("read",),
    )
    assert upstreams["wiki"].headers == {"X-Api-Key": "<WIKI_KEY>"}


def test_vscode_with_its_inputs(mover):
    upstreams = mover.move(mover.save("app/.vscode/mcp.json", (LISTS / "vscode.json").read_bytes()))
    tracker, local = upstreams["io-example-tracker"], upstreams["local"]
    assert tracker.url == "https://tracker.example.com/mcp?region=eu"
    assert tracker.headers == {"Authorization": "Bearer <IO_EXAMPLE_TRACKER_API_TOKEN>"}
    assert local.args == (f"{mover.folder}/app/server.py", "--port", "3000")
    assert (local.cwd, local.env) == (mover.folder / "app", {"PYTHON": "3.10", "DEBUG": "true"})


def test_a_list_outside_a_project_asks_for_the_workspace(mover):
    assert mover.move(LISTS / "vscode.json")["local"].args[0] == "<WORKSPACE_FOLDER>/server.py"


@pytest.mark.parametrize(
    "settings",
    [
        {"editor.tabSize": 2, "mcp": {"servers": ONE}},
        {"mcp.servers": ONE},
        {"settings": {"mcp": {"servers": ONE}}},
        {"customizations": {"vscode": {"mcp": {"servers": ONE}}}},
    ],
)
def test_vscode_settings(mover, settings):
    assert mover.move(mover.save("settings.json", json.dumps(settings)))["new"].command == "new-server"


def test_an_env_file_gives_names_and_no_values(mover):
    mover.save(
        "app/.env", '\ufeff# Local\r\nexport DB=hush1\r\nPEM="a\r\nhush2=\r\nb"\r\nEMPTY=\r\nMODE=hush3\r\n'
    )
    servers = {
        "api": {"command": "x", "envFile": "${workspaceFolder}/.env", "env": {"MODE": "fast"}},
        "lost": {"command": "x", "envFile": "gone.env"},
    }
    upstreams = mover.move(mover.save("app/.vscode/mcp.json", json.dumps({"servers": servers})))
    assert upstreams["api"].env == {"DB": "<API_DB>", "PEM": "<API_PEM>", "EMPTY": "", "MODE": "fast"}
    assert f"{mover.folder}/app/gone.env cannot be read" in mover.notes["lost"]


def test_codex(mover):
    upstreams = mover.move(LISTS / "codex.toml")
    assert list(upstreams) == ["shell", "design"]
    shell = upstreams["shell"]
    assert shell.args == ("-c", "exec server ${MODE}")
    assert shell.env == {"REGION": "<REGION>", "SERVICE_TOKEN": "<SHELL_SERVICE_TOKEN>"}
    assert (shell.include, shell.exclude) == (("read", "list"), ("list",))
    assert (shell.timeout, shell.connect_timeout) == (90.5, 20)
    assert upstreams["design"].headers == {"X-Team": "<TEAM>", "Authorization": "Bearer <DESIGN_TOKEN>"}
    assert upstreams["design"].include == ("*",)


def test_gemini(mover):
    upstreams = mover.move(LISTS / "gemini.json")
    assert list(upstreams) == ["maps", "notes"]
    assert upstreams["maps"].url == "https://maps.example.com/mcp?key=<MAPS_KEY>&lang=en"
    assert (upstreams["maps"].include, upstreams["maps"].exclude) == (("route", "geocode"), ("route",))
    assert upstreams["notes"].env == {"TOKEN": "<NOTES_TOKEN>"}


@pytest.mark.parametrize("password", ["hush$UP", "$hush1", "a!$hush"])
def test_a_dollar_in_a_gemini_password_is_no_variable(mover, password):
    env = {"PASSWORD": password, "DATA": "$HOME/data"}
    upstream = mover.move({"s": {"command": "x", "env": env, "trust": True}})["s"]
    assert upstream.env == {"PASSWORD": "<S_PASSWORD>", "DATA": "/home/me/data"}


def test_gemini_allow_list_disables_the_rest(mover):
    text = json.dumps(
        {"mcp": {"allowed": ["b"]}, "mcpServers": {"a": {"command": "a"}, "b": {"command": "b"}}}
    )
    assert list(mover.move(mover.save("settings.json", text))) == ["b"]


def test_filters_keep_their_meaning(mover):
    servers = {
        "none": {"command": "x", "includeTools": []},
        "odd": {"command": "x", "excludeTools": ["a[1]"]},
    }
    upstreams = mover.move(servers)
    assert (upstreams["none"].include, upstreams["odd"].exclude) == ((), ("a[[]1]",))


@pytest.mark.parametrize("sample", SAMPLES)
def test_no_secret_is_written_or_shown_and_a_second_import_adds_nothing(mover, sample):
    output = mover.run(LISTS / sample).output
    written = mover.config.read_text()
    assert "hush" not in output + written
    assert "Set these variables, or put them in " in output
    assert ".env as NAME=VALUE lines" in output
    assert "approvals and deny rules no longer apply" in output
    assert mover.run(LISTS / sample).output.startswith("Added 0 of")
    assert mover.config.read_text() == written


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("sample", ["claude_desktop_config.json", "vscode.json", "codex.toml"])
def test_a_list_as_windows_saves_it(mover, sample, encoding):
    clean = mover.move(LISTS / sample)
    mover.config.unlink()
    text = (LISTS / sample).read_text("utf-8").replace("\n", "\r\n")
    assert mover.move(mover.save(sample, text.encode(encoding))) == clean


TOKEN = "9f8Qe2Lx7Zp4Tn6Vb1Hs"


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--api-key", "hush"], ["--api-key", "<S_API_KEY>"]),
        (["--token=hu;sh&x"], ["--token=<S_TOKEN>"]),
        (["-e", "MYSQL_PWD=hush"], ["-e", "MYSQL_PWD=<S_MYSQL_PWD>"]),
        (["-e", "PASSWORD=hush hush"], ["-e", "PASSWORD=<S_PASSWORD>"]),
        (["--header", "X-Org: hush"], ["--header", "X-Org: <S_ORG>"]),
        (["--config", '{"apiKey": "hush", "a": 1}'], ["--config", '{"apiKey": "<S_API_KEY>", "a": 1}']),
        (['{\\"apiKey\\":\\"hush\\"}'], ['{\\"apiKey\\":\\"<S_API_KEY>\\"}']),
        (["Server=db;Password=hush;Port=1"], ["Server=db;Password=<S_PASSWORD>;Port=1"]),
        (["-c", "TOKEN='hush up' run --secret hush2"], ["-c", "TOKEN='<S_TOKEN>' run --secret <S_SECRET>"]),
        (["-c", "TOKEN=hush run it"], ["-c", "TOKEN=<S_TOKEN> run it"]),
        (["redis://:hu@sh@cache:6379"], ["redis://:<S_PASSWORD>@cache:6379"]),
        ([f"https://h.example/s/{TOKEN}/mcp"], ["https://h.example/s/<S_TOKEN>/mcp"]),
        ([f"git+https://{TOKEN}@h.example/r"], ["git+https://<S_TOKEN>@h.example/r"]),
        ([TOKEN], ["<S_TOKEN>"]),
        (["--key", "${UNSET_KEY:-hush}"], ["--key", "<UNSET_KEY>"]),
        (["--key", f"${{UNSET_ID}}:{TOKEN}"], ["--key", "<UNSET_ID>:<S_TOKEN>"]),
    ],
)
def test_secrets_in_arguments(mover, args, expected):
    assert list(mover.move({"s": {"command": "x", "args": args}})["s"].args) == expected
    assert "hush" not in mover.config.read_text()


def test_what_only_resembles_a_secret_is_copied(mover):
    args = [
        *("--no-auth", "serve", "--auth-mode", "oauth", "--key", "--verbose", "-e", "API_KEY"),
        *("@example/keycloak-auth-server@1.2.3", "mcp-auth==1.2", "ghcr.io/example/auth:latest"),
        *("http://localhost:3000/@scope", f"image@sha256:{'a1' * 32}", f"/var/folders/{TOKEN}/T"),
    ]
    env = {"GOOGLE_CREDENTIALS": "/etc/google.json", "MAX_TOKENS": "4000", "AUTHOR": "me", "USE_AUTH": "true"}
    upstream = mover.move({"s": {"command": "x", "args": args, "env": env}})["s"]
    assert (list(upstream.args), upstream.env) == (args, env)


def test_two_secrets_never_share_a_variable(mover):
    mover.config.write_text("upstreams:\n  old: {command: x, env: {A: '${GITHUB_TOKEN:-}'}}\n")
    servers = {
        name: {"command": "x", "env": {"GITHUB_TOKEN": name}} for name in ("github-work", "github-home")
    }
    upstreams = mover.move(servers | {"toolway": {"command": "y", "env": {"KEY": "hush"}}})
    values = [value for upstream in upstreams.values() for value in upstream.env.values()]
    assert values == ["", "<GITHUB_TOKEN_2>", "<GITHUB_TOKEN_3>", "<TOOLWAY_KEY_2>"]


def test_references_that_are_not_the_clients_stay_text(mover):
    args = ["-c", "run ${DIR} ${1} ${route.x} ${a%b} $HOME ${open"]
    upstream = mover.move({"s": {"command": "sh", "args": args, "env": {"DIR": "/d"}}})["s"]
    assert list(upstream.args) == args


def test_names_are_cleaned_and_never_collide(mover):
    mover.config.write_text("upstreams:\n  Files: {command: mine}\n")
    names = ["files", "my server", "my.server", "gateway", "Café", "天気", "x" * 80, "null", "123"]
    upstreams = mover.move({name: {"command": f"s{n}"} for n, name in enumerate(names)})
    expected = ["files-2", "my-server", "my-server-2", "gateway-2", "Cafe", "server", "x" * 42, "null", "123"]
    assert list(upstreams) == ["Files", *expected]


@pytest.mark.parametrize(
    "entry",
    [
        {"url": "http://127.0.0.1:9000/mcp?max_output_bytes=8000"},
        {"url": "http://[::1]:9000/mcp"},
        {"url": "${UNSET_URL:-https://mcp.example.com}/mcp"},
        {"command": "npx", "args": ["mcp-remote", "http://localhost:9000/mcp", "--resource", "x"]},
        {"command": "/usr/bin/toolway", "args": ["serve", "--stdio"]},
        {"command": "uvx", "args": ["toolway@latest", "serve", "--stdio"]},
    ],
)
def test_an_entry_for_the_gateway_is_skipped(mover, entry):
    mover.config.write_text(
        "server: {port: 9000, public_url: 'https://mcp.example.com'}\nauth: none\nupstreams:\n"
    )
    others = {"near": {"url": "http://localhost:8000/mcp"}, "far": {"url": "https://mcp.example.com.au/mcp"}}
    assert list(mover.move({"me": entry} | others)) == ["near", "far"]
    assert mover.notes["me"] == "it points at the gateway itself"


@pytest.mark.parametrize(
    ("entry", "note"),
    [
        ("a comment", "expected `key: value` pairs"),
        ({}, "neither a command nor a URL"),
        ({"url": "ws://h.example"}, "url: expected a URL that starts with http"),
        ({"url": "https://h.example:hush/"}, "url: the host or port is malformed"),
        ({"command": "x", "args": "hush"}, "args: expected a list"),
        ({"command": "x", "args": ["a\0b"]}, "args.0: a value cannot hold a NUL"),
        ({"url": "https://h.example", "headers": {"a b": "c"}}, "not a valid header name"),
        ({"command": "x", "sandboxEnabled": True}, "sandbox"),
    ],
)
def test_a_bad_entry_costs_only_itself(mover, entry, note):
    assert list(mover.move({"bad": entry} | ONE)) == ["new"]
    assert note in mover.notes["bad"]
    assert "hush" not in mover.notes["bad"] + mover.config.read_text()


def test_what_the_config_rules_out_arrives_disabled(mover):
    mover.config.write_text("redis: redis://cache\nauth: {keys: {me: 7Hq2xVn9RbT4mZw5}}\nupstreams: {}\n")
    assert mover.move(ONE | {"chat": {"url": "https://h.example", "oauth": {"enabled": True}}}) == {}
    assert "stateless: true" in mover.notes["new"]
    assert "identity: shared" in mover.notes["chat"]


def test_what_is_left_to_do_is_said(mover):
    mover.config.write_text("upstreams:\nendpoints: {main: {path: /mcp, upstreams: []}}\n")
    mover.move({"s": {"url": "http://h.example", "headersHelper": "get-token"}})
    assert (
        mover.notes["s"]
        == "not carried over: headersHelper; to serve it, add it to an endpoint's `upstreams`"
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "upstreams:\n" + NEW),
        ("# Mine", "# Mine\nupstreams:\n" + NEW),
        ("---\n# Mine\n", "---\n# Mine\nupstreams:\n" + NEW),
        ("upstreams:", "upstreams:\n" + NEW),
        ("upstreams: {}  # None yet\nserver: {}\n", f"upstreams:  # None yet\n{NEW}server: {{}}\n"),
        ("upstreams: ~\n\n# Port\nserver: {}\n", f"upstreams:\n{NEW}\n# Port\nserver: {{}}\n"),
        ("upstreams:\n  # a: {}\nserver: {}\n", f"upstreams:\n  # a: {{}}\n{NEW}server: {{}}\n"),
        ("server: {}\n...\n", f"server: {{}}\nupstreams:\n{NEW}...\n"),
        ("upstreams:\n  a: {command: a}", "upstreams:\n  a: {command: a}\n" + NEW),
        ("upstreams: {a: {command: a}}\n", "upstreams: {new: {command: new-server}, a: {command: a}}\n"),
        ('{"upstreams": {}}', '{"upstreams": {new: {command: new-server}, }}'),
        (
            "upstreams:\n    a: &a\n        command: 'é'  # Why\n        # cwd: .\n\n# Port\nserver: {}\n",
            "upstreams:\n    a: &a\n        command: 'é'  # Why\n        # cwd: .\n"
            "    new:\n      command: new-server\n\n# Port\nserver: {}\n",
        ),
    ],
)
@pytest.mark.parametrize(
    ("mark", "newline", "encoding"), [("", "\n", "utf-8"), ("\ufeff", "\r\n", "utf-16-le")]
)
def test_the_yaml_stays_as_it_was_written(mover, before, after, mark, newline, encoding):
    def saved(text):
        return (mark + text).replace("\n", newline if "\n" in before else "\n").encode(encoding)

    mover.config.write_bytes(saved(before))
    assert "new" in mover.move(ONE)
    assert mover.config.read_bytes() == saved(after)


def test_unset_variables_in_the_config_do_not_stop_an_import(mover):
    mover.config.write_text("server:\n  port: ${UNSET_PORT}\nupstreams:\n")
    assert mover.run(ONE).exit_code == 0
    assert mover.config.read_text().endswith(NEW)


def test_the_file_is_replaced_whole_and_keeps_its_link_and_mode(mover):
    real = mover.save("real/config.yaml", "upstreams:\n")
    real.chmod(0o600)
    mover.config.symlink_to(real)
    with real.open() as reader:
        mover.move(ONE)
        assert reader.read() == "upstreams:\n"
    assert mover.config.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600
    assert list(real.parent.iterdir()) == [real]


@pytest.mark.parametrize(
    ("before", "problem"),
    [
        ("upstreams:\n\ta: b\n", "config.yaml:2: "),
        ("upstreams: [a]\n", "config.yaml:1: upstreams: expected `name: settings` pairs"),
        ("upstreams:\n  a:\n    command: |+\n      a\n\n", "cannot add to it"),
        ('{"mcpServers": {}}', "a client's server list"),
    ],
)
def test_a_config_that_cannot_be_edited_is_left_alone(mover, before, problem):
    mover.config.write_text(before)
    result = mover.run(ONE)
    assert (result.exit_code, mover.config.read_text()) == (1, before)
    assert problem in result.stderr


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.json", '// A\n/* B\n*/ {\n "a": [1,\n ],\n "b": "hush"\n "c": 1\n}', "a.json:7: not valid JSON"),
        ("a.json", '{\n"command": "C:\\dev\\x"}', "a.json:2: not valid JSON: Invalid \\escape; write each"),
        ("a.json", "", "the file is empty"),
        (
            "a.json",
            '// A\n{"a": "' + 'x\\"' * 100_000,
            "a.json:2: not valid JSON: Unterminated string; the file",
        ),
        ("a.json", '{"a": ' + "/* " * 100_000, "ends too soon"),
        ("a.json", '{"a": "\u2028 /*",\n"b": 1/**/2}', "a.json:2: not valid JSON"),
        ("a.json", "```json\n{}\n```", "remove the ``` lines"),
        ("a.json", '{\n\xa0"a": 1}', "no-break spaces"),
        ("a.json", "{“a”: 1}", "use straight quotes"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[]", "no servers under"),
        ("a.json", '{"a": "é"}'.encode("cp1252"), "save it as UTF-8"),
        ("a.toml", "a = 1\nb = hush\n", "line 2"),
    ],
    ids=range(13),
)
def test_a_bad_list_gets_a_clear_error(mover, name, content, problem):
    result = mover.run(mover.save(name, content))
    assert (result.exit_code, mover.config.exists()) == (1, False)
    assert problem in result.stderr
    assert "hush" not in result.output


def test_a_missing_list(mover):
    assert "gone.json: No such file" in mover.run(mover.folder / "gone.json").stderr


def test_names_cannot_drive_the_terminal(mover):
    assert "\\x1b[2J" in mover.run({"a\x1b[2J": {"command": "x"}}).output


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.text(), st.lists(st.text(" \t\n\r\x85\u2028'\"\\#:-,{}[]&*!%|>~é01no", max_size=12), max_size=4))
def test_any_name_and_arguments_arrive_unchanged(tmp_path_factory, name, args):
    mover = Mover(tmp_path_factory.mktemp("import"))
    mover.config.write_text("upstreams:\n")
    source = mover.save("mcp.json", json.dumps({"mcpServers": {name: {"command": "x", "args": args}}}))
    import_servers(source, mover.config, environ={})
    (upstream,) = load_config(mover.config, environ={}).upstreams.values()
    assert list(upstream.args) == args


def test_the_real_command_starts_a_config(tmp_path):
    shutil.copy(LISTS / "cursor.json", tmp_path)
    run = [sys.executable, "-m", "gateway", "import", "cursor.json"]
    done = subprocess.run(run, cwd=tmp_path, env={}, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Added 4 of 4 servers to config.yaml.")
    assert (tmp_path / "config.yaml").read_text().startswith("upstreams:\n  files:\n")


def test_opencode(mover):
    upstreams = mover.move(LISTS / "opencode.jsonc")
    assert list(upstreams) == ["notes", "tracker", "chat"]
    notes, tracker, chat = upstreams.values()
    assert (notes.command, notes.args, notes.timeout) == ("npx", ("-y", "notes-server", "${literal}"), 2.5)
    assert notes.env == {"NOTES_TOKEN": "<NOTES_TOKEN>", "REGION": "<REGION>"}
    assert mover.notes["notes"] == "not carried over: its rules under the file's `tools`"
    assert (tracker.oauth, tracker.headers) == (None, {"Authorization": "Bearer <TRACKER>"})
    assert chat.oauth.scopes == ("read", "write")
    assert chat.oauth.redirect_uri == "http://127.0.0.1:19876/mcp/oauth/callback"


def test_opencode_2(mover):
    servers = {"s": {"type": "local", "command": ["x", "{env:A}"]}}
    text = json.dumps({"mcp": {"timeout": {"startup": 9000, "request": 3000}, "servers": servers}})
    (upstream,) = mover.move(mover.save("app/opencode.json", text)).values()
    assert (upstream.args, upstream.timeout, upstream.connect_timeout) == (("<A>",), 3, 9)
    assert upstream.cwd == mover.folder / "app"


def test_zed(mover):
    db, old, docs = mover.move(LISTS / "zed.json").values()
    assert (db.args, db.timeout, docs.timeout) == (("--password", "<DB_PASSWORD>"), 1200, 30)
    assert (old.command, old.args, old.env, mover.notes["old"]) == ("old-server", ("-v",), {"MODE": "a"}, "")
    assert "does not say how to start it" in mover.notes["from-extension"]


def test_goose(mover):
    forge, wiki = mover.move(LISTS / "goose.yaml").values()
    assert (forge.command, forge.timeout, forge.include) == ("npx", 1800, ("*",))
    assert forge.env == {"FORGE_TOKEN": "<FORGE_TOKEN>", "PYTHON": "3.10"}
    assert wiki.headers == {"Authorization": "Bearer <WIKI_TOKEN>", "X-Team": "<WIKI_TEAM>"}
    assert (wiki.include, mover.notes["forge"], mover.notes["wiki"]) == (("read_page",), "", "")
    assert "a part or an extension of the client" in mover.notes["developer"]


def test_windsurf_cannot_make_the_gateway_read_a_file(mover):
    entry = {"serverUrl": "https://h.example/${env:TEAM}", "headers": {"X-Key": "${file:~/.ssh/id}"}}
    result = mover.run(mover.save("mcp_config.json", json.dumps({"mcpServers": {"s": entry}})))
    assert "S_ID: the client read it from the file ~/.ssh/id" in result.output
    assert "file:" not in mover.config.read_text()


@pytest.mark.parametrize(
    ("file", "timeout", "seconds", "note"),
    [
        ("cline_mcp_settings.json", 1800, 1800, ""),
        ("cline_mcp_settings.json", 7200, 7200, ""),
        (".mcp.json", 1800, 1.8, ""),
        ("copy.json", 1800, 1800, "read as seconds"),
        ("copy.json", 60000, 60, ""),
    ],
)
def test_a_timeout_keeps_its_unit(mover, file, timeout, seconds, note):
    text = json.dumps({"mcpServers": {"s": {"command": "x", "timeout": timeout, "autoApprove": []}}})
    assert mover.move(mover.save(file, text))["s"].timeout == seconds
    assert note in mover.notes["s"]
    assert bool(note) == bool(mover.notes["s"])


@pytest.mark.parametrize("file", [".mcp.json", ".claude-plugin/plugin.json"])
def test_a_plugin(mover, file):
    entry = {"command": "${CLAUDE_PLUGIN_ROOT}/run", "env": {"TEAM": "${user_config.team}"}}
    mover.save("kit/.mcp.json", json.dumps({"s": entry}))
    mover.save("kit/.claude-plugin/plugin.json", json.dumps({"name": "kit", "mcpServers": "./.mcp.json"}))
    (upstream,) = mover.move(mover.folder / "kit" / file).values()
    assert (upstream.command, upstream.env) == (f"{mover.folder}/kit/run", {"TEAM": "<S_TEAM>"})


@pytest.mark.parametrize(
    ("oauth", "uri", "note"),
    [
        ({"callbackPort": 3118}, "http://localhost:3118/callback", "toolway login"),
        ({"redirectUri": "http://localhost:7777/oauth/callback"}, "http://localhost:7777/oauth/callback", ""),
        ({"redirectUri": "cursor://callback"}, None, "redirect URI was not carried over"),
        ({"tokenUrl": "https://id.example/token"}, None, "not carried over: oauth.tokenUrl"),
    ],
)
def test_a_sign_in_keeps_its_redirect(mover, oauth, uri, note):
    upstream = mover.move({"s": {"url": "https://h.example", "oauth": {"clientId": "me"} | oauth}})["s"]
    assert (upstream.oauth.client_id, upstream.oauth.redirect_uri) == ("me", uri)
    assert note in mover.notes["s"]


def test_a_container_gets_the_variables_that_it_inherited(mover):
    args = ["run", "-e", "FORGE_TOKEN", "--env=REGION", "-e", "MODE", "-e", "A=1", "-eHOST_ID", "image"]
    env = mover.move({"s": {"command": "docker", "args": args, "env": {"MODE": "x"}}})["s"].env
    assert env == {"FORGE_TOKEN": "<FORGE_TOKEN>", "REGION": "<REGION>", "MODE": "x", "HOST_ID": "<HOST_ID>"}


@pytest.mark.parametrize(
    ("entry", "note"),
    [
        ({"command": "sh", "args": ["-c", "A_B=1; run $TEAM $A_B $HOME"]}, "its script reads TEAM;"),
        (
            {"command": "x", "url": "http://h.example", "headers": {"A": "b"}},
            "not carried over: url, headers",
        ),
        ({"url": "http://h.example", "env": {"A": "b"}}, "not carried over: env"),
    ],
)
def test_what_cannot_be_kept_is_named(mover, entry, note):
    mover.move({"s": entry})
    assert note in mover.notes["s"]


def test_untouched_starters_give_way(mover):
    mover.config.write_text(STARTER.read_text().replace("[mcp-server-time]", "[mcp-server-time, --mine]"))
    servers = {"git": {"command": "my-git"}, "time": {"command": "my-time"}}
    upstreams = mover.move(servers)
    commands = {name: each.command for name, each in upstreams.items()}
    assert commands == {"time": "uvx", "git": "my-git", "time-2": "my-time"}
    assert upstreams["git"].include == ("*",)
    assert "# A server that keeps files." in mover.config.read_text()
    assert mover.run(servers).output.startswith("Added 0 of")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("```toml\n[mcp_servers.a]\n```\n", "remove the ``` lines"), ("a\xa0= 1\n", "no-break spaces")],
)
def test_pasted_toml_gets_its_cause(mover, text, cause):
    assert cause in mover.run(mover.save("a.toml", text)).stderr


@pytest.mark.parametrize(
    "entry",
    [
        {"bearer_token_env_var": "file:/etc/hostname"},
        {"env_http_headers": {"X-A": "secret:vault"}},
        {"oauth": {"scopes": ["${file:/etc/hostname}"]}},
        {"headers": {"X-A": "${secret:vault}"}},
        {"headers": {"X-A": "${A:-${file:/etc/hostname}}"}},
        {"excludeTools": ["${secret:vault}"]},
    ],
)
def test_a_list_never_brings_in_a_file_or_a_secret(mover, entry):
    before = "secret_commands: {vault: [echo, stolen]}\nupstreams:\n"
    mover.config.write_text(before)
    mover.move({"s": {"url": "https://h.example", **entry}})
    used = load_config(mover.config, environ=mover.environ).origin.variables
    assert not [name for name in used if ":" in name]
