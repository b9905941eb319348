"""Authorization servers that need more than the specification says, played as their documents describe."""

from tests.oauth.authority import CLIENT


async def test_params_go_with_the_authorization_and_every_token_request(site, skip_ahead):
    site.up["oauth"] = {"params": {"access_type": "offline", "audience": "https://api.example"}}
    await site.login()
    skip_ahead(4000)
    assert await site.failure() is None
    sent = [(each["access_type"], each["audience"]) for each in site.authority.asked + site.authority.forms]
    assert sent == [("offline", "https://api.example")] * 3


async def test_an_empty_param_leaves_out_the_resource_that_entra_refuses(site):
    site.up["oauth"] = {"params": {"resource": ""}}
    assert await site.login() == 0
    assert ["resource" in each for each in site.authority.asked + site.authority.forms] == [False, False]


async def test_a_server_that_does_not_advertise_pkce_is_used_only_if_the_operator_chose_it(site, capsys):
    site.authority.metadata_changes = {"code_challenge_methods_supported": None}
    assert await site.login() == 1
    assert "if it supports that, name it in `oauth.issuer`" in capsys.readouterr().err
    site.up["oauth"] = CLIENT
    assert await site.login() == 0
    assert site.authority.asked[0]["code_challenge_method"] == "S256"


async def test_metadata_that_names_another_issuer_needs_the_operators_word(site, capsys, skip_ahead):
    other = "https://tenant.example"
    site.authority.metadata_changes = {
        "issuer": other,
        "authorization_response_iss_parameter_supported": True,
    }
    site.authority.answer_changes = {"iss": other}
    assert await site.login() == 1
    assert "if you trust the first of these, name it in `oauth.issuer`" in capsys.readouterr().err
    site.up["oauth"] = {"issuer": site.authority.url}
    assert await site.login() == 0
    skip_ahead(4000)
    assert await site.failure() is None

    site.authority.metadata_changes = {}  # A server that goes by its own name must also answer with it.
    assert await site.login() == 1
