"""YAML as people save and type it."""

import pytest

from gateway.config import ConfigError, load_config
from gateway.config.document import MAX_FILE_BYTES

SAMPLE = """\
upstreams:
  files:  # Local
    command: npx
    args: [-y, "Grüße"]
    description: |
      Two
      lines
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_marks_and_line_ends_change_nothing(load, encoding, newline):
    files = load(SAMPLE.replace("\n", newline).encode(encoding)).upstreams["files"]
    assert (files.args, files.description) == (("-y", "Grüße"), "Two\nlines\n")


@pytest.mark.parametrize(
    "typed",
    ["3.10", "0755", "1e3", "1_000", "0x1F", "12:30", "no", "On", "TRUE", "null", "~", "2024-13-45", "="],
)
def test_an_unquoted_value_arrives_as_typed(load, typed):
    config = load(f"""
        upstreams:
          a:
            command: x
            args:
              - {typed}
            env:
              V: {typed}
          b:
            url: http://h
            headers:
              V: {typed}
    """)
    a, b = config.upstreams.values()
    assert (a.args, a.env, b.headers) == ((typed,), {"V": typed}, {"V": typed})


def test_names_that_yaml_would_convert_stay_names(load):
    config = load("upstreams: {on: {command: x, env: {1: a}}, 007: {command: x}}")
    assert (list(config.upstreams), config.upstreams["on"].env) == (["on", "007"], {"1": "a"})


def test_a_no_break_space_is_kept_only_where_it_is_meant(load, problems):
    a = load("upstreams: {a: {command: x, description: 5\xa0km, args: ['a\xa0b']}}").upstreams["a"]
    assert (a.description, a.args) == ("5\xa0km", ("a\xa0b",))
    assert "no-break space" in problems("upstreams: {a: {url: 'http://h', headers: {A: 'Bearer\xa0b'}}}")


def test_anchors_and_merges(load):
    config = load("""
        x-first: &first {command: first, timeout: 1m, args: &args [1.50]}
        x-second: &second {command: second, lazy: yes}
        upstreams:
          a:
            timeout: 5
            <<: [*first, *second]
          b: {command: b, args: *args}
    """)
    a, b = config.upstreams.values()
    assert (a.command, a.timeout, a.lazy, b.args) == ("first", 5, True, ("1.50",))


def test_a_key_left_blank_takes_its_default(load):
    config = load("server:\nupstreams:\n  a:\n    command: x\n    args:\n    env:\n    exclude:\n")
    assert (config.server.port, config.upstreams["a"].args) == (8000, ())
    assert load("upstreams:\n").upstreams == {}


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("upstreams:\n  a:\n    command: x\n    include:\n", "4: upstreams.a.include"),
        ("upstreams:\nauth:\n", "2: auth"),
        ("upstreams:\nauth:\n  keys:\n    a:\n      key: k\n      allow:\n", "6: auth.keys.a.allow"),
        ("upstreams:\nauth:\n  keys:\n    a: k\n    b:\n", "5: auth.keys.b"),
        ("upstreams:\nendpoints:\n  a:\n    path: /a\n    upstreams:\n", "5: endpoints.a.upstreams"),
        ("auth:\n  jwt:\n    rules:\n      - scope:\n", "4: auth.jwt.rules.0.scope"),
        ("auth:\n  jwt:\n    rules:\n      - claims:\n          team:\n", "5: auth.jwt.rules.0.claims.team"),
        ("upstreams:\n  a:\n", "2: upstreams.a"),
    ],
)
def test_a_blank_that_would_widen_access_or_lose_an_entry_is_an_error(problems, text, key):
    assert problems(text) == f"{key}: has no value; give it one, or remove the key"


def test_a_repeated_key_names_both_lines(problems):
    text = "upstreams:\n  a: {command: x}\n  b: {command: x}\n  a: {command: y}\n"
    assert problems(text) == "4: upstreams.a: repeated key, first on line 2; remove one"


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("\targs: [hush]", "indent with spaces"),
        ("    args: [${HUSH}]", "put quotes around"),
        ("    args: [@scope/hush]", "put quotes around"),
        ("    include: [*]", "put quotes around"),
        ("    include: [*_hush]", "put quotes around"),
        ('    cwd: "C:\\Users\\hush"', "single quotes"),
        ("    description: note: hush", "put quotes around"),
        ("    description: !hush", "put quotes around"),
        ("    description: {hush}", "quotes around"),
        ("    description: {{hush}}", "put quotes around"),
        ('    description: "hush', "close the quote or the bracket"),
        ("    args: [hush", "close the quote or the bracket"),
        ("    args: [hush\n    cwd: .", "close the quote or the bracket"),
        ("   args: [hush]", "check the indentation"),
        ("    args [hush]\n    cwd: .", "a colon and a space"),
        ("```", "remove the ``` lines"),
        ("    exclude: a,\xa0b", "no-break spaces"),
        ("\xa0\xa0b: {command: x}", "no-break spaces"),
        ("    cwd:\xa0hush\n    lazy: true", "no-break spaces"),
        ("---\nhush: 1", "remove the ---"),
    ],
)
def test_a_syntax_error_gives_the_line_and_the_fix_but_not_the_text(problems, line, fix):
    problem = problems(f"upstreams:\n  a:\n    command: x\n{line}\n".encode())
    assert problem.startswith("4: ")
    assert fix in problem
    assert "hush" not in problem.lower()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "1: upstreams: is required"),
        (b"- a\n", "1: expected `key: value` pairs"),
        (b'{"mcpServers": {"a": {"command": "${input:x}"}}}', "`toolway import "),
        ("upstreams: {}\n# é\n".encode("cp1252"), "save the file as UTF-8"),
        (b"upstreams: &a {a: *a}", "an anchor refers to itself"),
        (b"upstreams: &a {<<: *a}", "an anchor refers to itself"),
        (b"upstreams: {<<: text}", "<< needs a mapping"),
        (b"upstreams:\n" + b"- " * 2000, "nested too deeply"),
        (b"#" * (MAX_FILE_BYTES + 1), "larger than"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_config(problems, content, problem):
    assert problem in problems(content)


@pytest.mark.parametrize("template", ["[{0}, {0}]", "{{<<: [{0}, {0}]}}"])
def test_anchors_cannot_multiply_without_bound(problems, template):
    levels = [f"x-{n}: &a{n} {template.format(f'*a{n - 1}')}" for n in range(1, 60)]
    assert "values once its anchors" in problems("\n".join(["x-0: &a0 {a: b}", *levels, "upstreams: *a59"]))


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(ConfigError, match="no such file; `toolway init` writes one"):
        load_config(tmp_path / "config.yaml")
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config(tmp_path)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("&Xk29fq", "leading &"),
        ("&Xk29:fq", "leading &"),
        ("&correct horse battery", "leading &"),
        ("!Xk29fq", "leading !"),
        ("!!Xk29fq", "leading !"),
        ("! Xk29fq", "leading !"),
        ("#Xk29fq", "leading #"),
        ("|", "leading |"),
        (">2", "leading >"),
        ('"C:\\temp\\new"', "Windows path in single quotes"),
    ],
)
def test_a_value_that_yaml_would_change_is_an_error(problems, typed, cause):
    error = problems(f"upstreams:\n  a:\n    command: x\n    env:\n      A: {typed}\n")
    assert error.startswith("5: upstreams.a.env.A: ")
    assert cause in error
    assert "Xk29" not in error


def test_a_folder_or_a_list_that_yaml_would_change_is_an_error(problems):
    assert 'write "~"' in problems("upstreams: {a: {command: x, cwd: ~}}")
    assert "indent the items" in problems("upstreams:\n  a:\n    command: x\n    args:\n    - a\n      - b\n")


def test_anchors_tags_and_comments_that_are_meant_still_work(load):
    text = "upstreams:\n  a:\n    command: &c x\n    cwd:  # Later\n    args: [*c, !!str 1, 'C:\\temp']\n"
    assert load(text).upstreams["a"].args == ("x", "1", "C:\\temp")
