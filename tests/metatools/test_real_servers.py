"""Everyday tasks on the reference filesystem, git and memory servers."""

import base64
import json
import random
import subprocess

import pytest

from tests.bench.packages import GIT_SERVER
from tests.bench.tasks import NEEDLE, fill, lines_with, servers
from tests.metatools.rig import read, rigged, said

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    fill(folder := tmp_path_factory.mktemp("work").resolve())
    return folder


@pytest.fixture(scope="module")
def rig(tmp_path_factory, folder):
    GIT_SERVER.install()
    home = tmp_path_factory.mktemp("rig")
    real = {name: {"command": command, "args": args} for name, (command, *args) in servers(folder).items()}
    real["memory"]["env"] = {"MEMORY_FILE_PATH": str(home / "memory.jsonl")}
    with rigged(home, [], others=real) as rig:
        yield rig


def reading(path, select=None):
    return "files__read_text_file", {"path": path if isinstance(path, dict) else str(path)}, select


def test_a_1_mb_file_is_read_to_its_end_by_pages(rig, folder):
    saved = rig.execute(reading(folder / "server.log"))["resultId"]
    assert rig.saved_text(saved) == (folder / "server.log").read_text()


def test_one_call_finds_one_line(rig, folder):
    log, line = folder / "server.log", f"013579 {NEEDLE}"
    assert rig.value(reading(log, lines_with(NEEDLE))) == [line]
    found = rig.value(read(rig.execute(reading(log))["resultId"], find=NEEDLE))
    assert found == {"matches": [{"offset": log.read_text().index(line), "text": line}], "nextOffset": None}


def test_one_batch_searches_picks_and_reads(rig, folder):
    search = ("files__search_files", {"path": str(folder), "pattern": "*.md"})
    picked = {"$result": 0, "select": lines_with("meeting-27") + " | [0]"}
    assert rig.value(search, reading(picked)) == {"content": (folder / "meeting-27.md").read_text()}


def test_a_json_file_is_copied_unchanged_and_unseen(rig, folder):
    write = ("files__write_file", {"path": str(folder / "copy.json"), "content": {"$result": 0}})
    assert rig.execute(reading(folder / "orders.json", "length(orders)"), write, limit=1000)["ok"]
    assert (folder / "copy.json").read_bytes() == (folder / "orders.json").read_bytes()


def test_an_image_arrives_once_and_as_an_image(rig, folder):
    (folder / "shot.png").write_bytes(png := random.Random(0).randbytes(300_000))
    assert rig.execute(("files__read_media_file", {"path": str(folder / "shot.png")}), limit=1000)["ok"]
    assert [base64.b64decode(each["data"]) for each in rig.attachments] == [png]


def test_a_large_diff_overflows_without_hiding_the_write_before_it(rig, folder):
    repo = {"repo_path": str(folder)}
    (folder / "new.log").write_bytes((folder / "server.log").read_bytes())
    answer = rig.execute(("git__git_add", {**repo, "files": ["new.log"]}), ("git__git_diff_staged", repo))
    assert [entry["isError"] for entry in answer["results"]] == [False]
    assert answer["lastCallSucceeded"]
    (match,) = rig.value(read(answer["resultId"], find=NEEDLE))["matches"]
    assert match["text"] == f"+013579 {NEEDLE}"
    staged = subprocess.check_output(["git", "diff", "--staged", "--name-only"], cwd=folder, text=True)
    assert staged == "new.log\n"


def test_a_file_becomes_entities_and_a_wrong_shape_is_explained(rig, folder):
    entities = [{"name": f"bin {n}", "entityType": "bin", "observations": [f"holds {n}"]} for n in range(900)]
    (folder / "bins.json").write_text(json.dumps(entities))
    create = ("memory__create_entities", {"entities": {"$result": 0}}, "length(entities)")
    look_up = ("memory__read_graph", {}, "entities[?name == 'bin 77'].observations[]")
    assert rig.value(reading(folder / "bins.json", "length(@)"), create, look_up, limit=1000) == ["holds 77"]
    message = said(
        rig.execute(("memory__create_entities", {"entities": [{"name": "x", "observations": []}]}))
    )
    assert 'entities[0]: "entityType" is a required property. Expected {' in message
