"""Gitea, Kubernetes, FastAPI and GitHub's published file, none of which we wrote."""

import base64
import json
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.bench.packages import Package
from tests.openapi.rig import GITHUB, GITHUB_OPENAPI, service_of
from tests.support.client import text_of
from tests.support.gitea import ADMIN, Gitea
from tests.support.kubernetes import kubernetes
from tests.support.programs import started
from tests.support.running import free_port

pytestmark = pytest.mark.external

FASTAPI = Package("pypi", "fastapi", "0.163.2", ("uvicorn==0.58.0", "python-multipart==0.0.37"))
METHODS = {"get", "put", "post", "delete", "options", "head", "patch", "trace"}


@pytest.fixture(scope="module")
def gitea():
    with Gitea() as running:
        yield running


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


async def found(client, query, name):
    """The published name, once the default answer of a search has named it."""
    assert name in json.dumps(await client.search(query)), query
    return name


def bodies(answer):
    assert answer["ok"], answer
    return [result["structuredContent"].get("body") for result in answer["results"]]


async def test_work_in_gitea(gitea, serve, http):
    headers = {"Authorization": f"token {gitea.token(ADMIN)}"}
    upstream = {"openapi": f"{gitea.url}/swagger.v1.json", "url": gitea.url, "headers": headers}
    client = await (await serve(upstreams={"gitea": upstream})).client()
    create_repository = await found(client, "create a repository", "gitea__createCurrentUserRepo")
    create_file = await found(client, "create a file in a repository", "gitea__repoCreateFile")
    create_issue = await found(client, "create an issue", "gitea__issueCreateIssue")
    attach = await found(client, "upload an attachment to an issue", "gitea__issueCreateIssueAttachment")
    list_issues = await found(client, "list a repository's issues", "gitea__issueListIssues")

    repository, data = {"owner": ADMIN, "repo": "demo"}, bytes(range(256))
    file = {**repository, "filepath": "docs/a b&é.md"}
    upload = {"filename": "data.zip", "base64": base64.b64encode(data).decode()}
    answer = await client.execute(
        (create_repository, {"body": {"name": "demo", "auto_init": True}}),
        (create_file, {**file, "body": {"content": base64.b64encode(b"Hello").decode()}}),
        *((create_issue, {**repository, "body": {"title": title}}) for title in ("one", "two", "three")),
        (attach, {**repository, "index": 1, "body": {"attachment": upload}}),
        (list_issues, {**repository, "limit": 2}),
        (list_issues, {**repository, "limit": 2, "page": 2}),
    )
    _, created, *_, attachment, first, second = bodies(answer)
    assert created["content"]["path"] == "docs/a b&é.md"
    assert sorted(issue["title"] for issue in first + second) == ["one", "three", "two"]
    pages = [result["structuredContent"] for result in answer["results"][-2:]]
    assert "page=2" in pages[0]["next"]
    assert "next" not in pages[1]
    async with http.get(attachment["browser_download_url"], headers=headers) as download:
        assert await download.read() == data
    assert await client.run("gitea__repoGetRawFile", file) == "Hello"
    assert "already exists" in await client.run(create_repository, {"body": {"name": "demo"}})


@pytest.mark.parametrize("path", ["/openapi/v2", "/openapi/v3/api/v1"])
async def test_work_in_kubernetes(cluster, serve, path):
    upstream = {
        "openapi": cluster.url + path,
        "url": cluster.url,
        "ca_file": str(cluster.ca_file),
        "headers": {"Authorization": f"Bearer {cluster.token}"},
    }
    client = await (await serve(upstreams={"k8s": upstream})).client()
    create, patch, delete, read = [
        await found(client, f"{verb} a ConfigMap", f"k8s__{verb}CoreV1NamespacedConfigMap")
        for verb in ("create", "patch", "delete", "read")
    ]
    named = {"namespace": "default", "name": "demo"}
    json_patch = [{"op": "remove", "path": "/data/a"}]
    answer = await client.execute(
        (create, {"namespace": "default", "body": {"metadata": {"name": "demo"}, "data": {"a": "1"}}}),
        (patch, {**named, "body": {"data": {"b": "2"}}}),
        (patch, {**named, "body": json_patch, "content_type": "application/json-patch+json"}),
        (delete, named),
    )
    *versions, deleted = bodies(answer)
    assert [each["data"] for each in versions] == [{"a": "1"}, {"a": "1", "b": "2"}, {"b": "2"}]
    assert deleted["status"] == "Success"
    assert 'configmaps \\"demo\\" not found' in await client.run(read, named)
    # Kubernetes decodes a slash before it routes, so this would list the secrets.
    assert "not sent" in await client.run("k8s__readCoreV1Namespace", {"name": "default/secrets"})


async def test_a_kubernetes_watch_is_cut(cluster, serve):
    upstream = {
        "openapi": f"{cluster.url}/openapi/v3/api/v1",
        "url": cluster.url,
        "ca_file": str(cluster.ca_file),
        "headers": {"Authorization": f"Bearer {cluster.token}"},
        "timeout": 2,
    }
    client = await (await serve(upstreams={"k8s": upstream})).client()
    text = text_of(
        (await client.execute(("k8s__listCoreV1Namespace", {"watch": True, "resourceVersion": "0"})))[
            "results"
        ][0]
    )
    assert '"type":"ADDED"' in text
    assert "still going on after 2 s" in text


@pytest.mark.parametrize("name", ["github", "kubernetes", "gitea"])
async def test_every_operation_converts_or_is_named_and_search_can_show_it(name, request, connect):
    if name == "github":
        GITHUB_OPENAPI.install()
        data = GITHUB.read_bytes()
    elif name == "kubernetes":
        data = request.getfixturevalue("cluster").get("/openapi/v2")
    else:
        with build_opener(ProxyHandler({})).open(
            f"{request.getfixturevalue('gitea').url}/swagger.v1.json"
        ) as got:
            data = got.read()
    file, service = json.loads(data), service_of(data)
    ids = {
        each["operationId"] for item in file["paths"].values() for key, each in item.items() if key in METHODS
    }
    assert service.operations.keys() | service.skipped.keys() == ids
    assert len(service.operations) >= 0.99 * len(ids)

    client, shown = await connect(file), []
    while True:
        answer = await client.search(offset=len(shown), limit=50, detail="full")
        assert answer["ok"], answer
        shown += [tool["name"] for tool in answer["tools"] if "inputSchema" in tool]
        if not answer["hasMore"]:
            break
    assert len(set(shown)) == len(service.operations)


async def test_a_service_whose_file_fastapi_writes_in_openapi_3_1(serve, tmp_path):
    FASTAPI.install()
    port = free_port()
    command = [FASTAPI.program("python"), Path(__file__).with_name("fastapi_server.py"), port]
    with started(command, port, tmp_path / "server.log") as process:
        try:
            url = f"http://127.0.0.1:{port}"
            client = await (
                await serve(upstreams={"f": {"openapi": f"{url}/openapi.json", "url": url}})
            ).client()
            tree = {"name": "a", "children": [{"name": None, "children": []}]}
            given = {"file_path": "a/b c", "tag": ["x,y", "z"], "x-trace": "t 1", "theme": "dark"}
            files = [{"filename": "a.txt", "text": "é"}, {"filename": "b", "base64": "AP8="}]
            answer = await client.execute(
                ("f__plant", {**given, "body": tree}),
                ("f__upload", {"body": {"files": files, "cover": "c", "note": "a\r\nb", "count": 2}}),
                ("f__sign_in", {"body": {"user": "a&b=c +"}}),
            )
        finally:
            process.kill()
    assert bodies(answer) == [
        [*given.values(), tree],
        [[["a.txt", "c3a9"], ["b", "00ff"], ["cover", "63"]], "a\r\nb", 2],
        "a&b=c +",
    ]
