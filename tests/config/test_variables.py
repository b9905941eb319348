import pytest

from gateway.config.variables import fill


def argument(text):
    return f"upstreams:\n  a:\n    command: x\n    args: ['{text}']\n"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${A}", "a"),
        ("${env:A}", "a"),
        ("x${A}y${A}", "xaya"),
        ("${A:-other}", "a"),
        ("${UNSET:-http://h:1}", "http://h:1"),
        ("${UNSET:-}", ""),
        ("${EMPTY:-other}", "other"),
        ("$${A}", "${A}"),
        ("$A $$ $", "$A $$ $"),
        ("${ODD}", "a: [b # ${A} ${route.x}\n"),
    ],
)
def test_expansion(load, text, value):
    config = load(argument(text), A="a", EMPTY="", ODD="a: [b # ${A} ${route.x}\n")
    assert config.upstreams["a"].args == (value,)
    assert config.upstreams["a"].blanks == ()


def test_a_variable_fills_a_value_of_any_type(load):
    text = """
        server: {port: "${PORT}"}
        tool_search: {ranking: "${RANKING}", read_tools: "${ON}"}
        auth: ${AUTH}
        upstreams:
          a: {url: "${URL}", timeout: "${TIME}", exclude: "${GLOB}", oauth: "${ON}"}
    """
    config = load(
        text, PORT="81", RANKING="keyword", ON="true", AUTH="none", URL="http://h", TIME="2m", GLOB="x*"
    )
    a = config.upstreams["a"]
    assert (config.server.port, config.tool_search.ranking, config.tool_search.read_tools) == (
        81,
        "keyword",
        True,
    )
    assert (config.auth, a.url, a.timeout, a.exclude) == ("none", "http://h", 120, ("x*",))
    assert a.oauth.grant == "authorization_code"


def test_every_unset_variable_is_named_with_its_key(problems):
    text = """
        upstreams:
          a:
            url: http://${HOST}/${FOLDER}
            headers:
              Authorization: Bearer ${env:TOKEN}
    """
    where = "set it in the environment or in .env"
    fix = f"{where}, or give a default"
    assert problems(text, TOKEN="").splitlines() == [
        f"3: upstreams.a.url: the variable HOST is not set; {fix}: ${{HOST:-default}}",
        f"3: upstreams.a.url: the variable FOLDER is not set; {fix}: ${{FOLDER:-default}}",
        f"5: upstreams.a.headers.Authorization: the variable TOKEN is empty; {where}",
    ]


@pytest.mark.parametrize(
    "text", ["${A", "${}", "${ A }", "${input:token}", "${A-b}", "${A:-${B}}", "${route.}"]
)
def test_a_malformed_reference_shows_the_right_forms(problems, text):
    assert problems(argument(text), A="a", B="b").startswith("4: upstreams.a.args.0: expected ${NAME} or ")


def test_a_nul_cannot_pose_as_a_route_value(problems):
    assert "cannot hold a NUL" in problems('upstreams: {a: {command: x, args: ["\\0caller.name\\0"]}}')


def test_comments_and_unused_anchors_need_no_variables(load):
    assert load("# ${UNSET}\nx-spare: ${UNSET}\nupstreams:\n").upstreams == {}


@pytest.mark.parametrize("switch", ["false", "No", "off", "0", "${ON:-false}"])
def test_a_disabled_upstream_needs_no_variables(load, switch):
    assert load(f"upstreams:\n  a:\n    url: ${{UNSET}}\n    enabled: {switch}\n").upstreams == {}


def test_route_and_caller_values_wait_for_a_request(load):
    text = argument("${route.org}/${A}/${caller.name}") + "endpoints: {org: {path: '/{org}'}}"
    upstream = load(text, A="a").upstreams["a"]
    assert upstream.blanks == ("caller.name", "route.org")
    assert fill(upstream.args[0], str.upper) == "ROUTE.ORG/a/CALLER.NAME"


def test_an_unset_variable_can_disable_its_own_key_or_upstream_alone(load, problems):
    text = """
        upstreams:
          a: {url: "${A_URL}"}
          b: {command: x}
        auth:
          keys:
            bob: ${BOB_KEY}
    """
    config = load(text, flags={"disable_unset": True})
    assert list(config.upstreams) == ["b"]
    assert config.access.keys["bob"].allow == ()
    assert config.access.keys["bob"].key != load(text, flags={"disable_unset": True}).access.keys["bob"].key
    upstream, key = config.origin.disabled
    assert (upstream[:2], key[:2]) == (("upstream", "a"), ("key", "bob"))
    assert "config.yaml:6: auth.keys.bob: the variable BOB_KEY is not set" in key.reason
    assert "PORT is not set" in problems(
        "upstreams:\nserver:\n  port: ${PORT}", flags={"disable_unset": True}
    )
