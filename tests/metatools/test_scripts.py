"""Scripts: what they can do, what they are told when they fail, and what they cannot get past."""

import asyncio
import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.metatools.scripts.source import MODULES
from tests.metatools.rig import JSON_VALUES, KEYWORD, block, data, read, reply, rigged, seeded
from tests.metatools.test_results import IMAGE, SHAPES, WARNING
from tests.support.client import envelope
from tests.support.mock import READ_ONLY, text, tool
from tests.support.running import eventually
from tests.support.teams import callers, keys

LITERAL = [{"a": 'it\'s \\ "é"\n', "b": [None, True, -1.5e-07]}]


def run(rig, script, limit=65536):
    return rig.call("execute_tools", {"script": script}, limit)


def value(rig, script):
    answer = run(rig, script)
    assert answer["ok"], answer
    return answer["value"]


def as_code(call):
    return f"await call({call['name']!r}, {call['arguments']!r})"


async def script(client, source, name="execute_tools", **meta):
    return envelope(await client.call(name, {"script": source}, **meta))


def ran(answer):
    return [(each["name"], each["outcome"]) for each in answer["ran"]]


def test_the_answer_holds_the_value_what_was_printed_and_the_number_of_calls(rig):
    run(
        rig, 'words = [await up__echo(text=w) for w in "ab"]\nprint(*words, sep="+")\nreturn {"words": words}'
    )
    assert rig.text == '{"ok":true,"value":{"words":["a","b"]},"printed":"a+b\\n","calls":2}'


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        *SHAPES,
        (reply('{"id": 7}'), {"id": 7}),
        (reply("[not JSON"), "[not JSON"),
        (reply("42"), "42"),
        (data({"content": '\ufeff{"id": 7}'}), {"id": 7}),
        (data({"status": "failed"}), {"status": "failed"}),
        (data({"id": 2**70, "n": 0.1}), {"id": 2**70, "n": 0.1}),
    ],
)
def test_a_call_gives_the_data_that_a_select_sees(rig, call, expected):
    assert value(rig, as_code(call)) == rig.value({**call, "select": "@"}) == expected


@seeded(25)
@given(st.dictionaries(st.text(max_size=3), JSON_VALUES, min_size=2, max_size=3))
def test_any_json_passes_through_a_script_unchanged(rig, sent):
    rig.mock.handlers["touch"] = lambda params, emit: asyncio.sleep(0, text(sent))
    assert value(rig, "found = await up__touch()\nawait up__recall(found)\nfound") == sent
    assert rig.calls[-1]["arguments"] == sent


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", None),
        ("1 + 1", 2),
        ("x = 1", None),
        ("result = [1]", [1]),
        ("```python\nreturn 1\n```", 1),
        ("\n    x = 1\n    return x\n", 1),
        ("x = 1\r\nreturn x\r\n", 1),
        ("for n in range(9):\n    if n == 3:\n        return n", 3),
        ("async def main():\n    return await up__echo(text='a')\nasyncio.run(main())", "a"),
        ("async def main():\n    return 1\nif __name__ == '__main__':\n    asyncio.run(main())", 1),
        ("await up__echo({'text': 'a'}), await call('up__echo', text='b')", ["a", "b"]),
        ("[await call('up__' + name, {'text': 'a'}) for name in ['echo']]", ["a"]),
        ("await asyncio.gather(*(up__echo(text=w) for w in 'ab'))", ["a", "b"]),
        ("(await call_raw('up__echo', {'text': '[1.0]'}))['content'][0]['text']", "[1.0]"),
        ("next(n for n in [1, 2] if n > 1), next((n for n in []), 'none')", [2, "none"]),
        ("d = {'a': 1, 'b': 2}\nmax(d, key=d.get)", "b"),
        ("sorted(['b', 'A'], key=str.lower), list(map(str.strip, [' a']))", [["A", "b"], ["a"]]),
        ("str.split('a b c', maxsplit=1)", ["a", "b c"]),
        ("[(lambda id: id + 1)(id=id) for id in [1]], [(lambda id=id: id)() for id in [1]]", [[2], [1]]),
        ("list(filter(re.compile('a').match, ['a', 'b']))", ["a"]),
        ("d, l, x = {'a': 1, 'b': 2}, [1, 2, 3], 0\ndel d['a'], l[0], l[1:], x\nd, l", [{"b": 2}, [2]]),
        ("from operator import itemgetter\nsorted([{'n': 2}, {'n': 1}], key=itemgetter('n'))[0]", {"n": 1}),
        ("import operator\noperator.itemgetter(1, 0)('ab')", ["b", "a"]),
        ("from collections import Counter, OrderedDict\nOrderedDict(Counter('aab'))", {"a": 2, "b": 1}),
        ("re.sub('[ab]', lambda m: m.group().upper(), 'abc'), re.sub('(a)', r'\\1\\1', 'a')", ["ABc", "aa"]),
        ("{1}, {'a': 1}.keys(), datetime.date(2020, 1, 2), float('nan')", [[1], ["a"], "2020-01-02", None]),
        ("len = type = json = list = 1\nprint(len)\nawait up__echo(text='a')", "a"),
        ("total = 0\ndef add():\n    global total\n    total += 1\nadd()\ntotal", 1),
        ("await asyncio.gather(asyncio.sleep(0.001), asyncio.sleep(0))\ntime.sleep(0.001)", None),
        ("import io\nlist(csv.reader(io.StringIO('a,\"b\\nc\"\\r\\nd\\n')))", [["a", "b\nc"], ["d"]]),
        ("import urllib.parse\nurllib.parse.quote('a b/é')", "a%20b/%C3%A9"),
        (f"import ast\nast.literal_eval({repr(LITERAL)!r})", LITERAL),
        (f"import {', '.join(MODULES)}", None),
    ],
)
def test_the_python_that_models_write_works(rig, source, expected):
    assert value(rig, source) == expected


ROWS = """\
import collections, csv, datetime, functools, itertools, json, re, statistics
rows = [{"id": n, "type": "ab"[n % 2], "sum": n * 1.5, "tags": ["x"] * n, "name": f"Zoë {n}"} for n in (3, 1, 2)]
ids = [3, 1, 2]
"""  # noqa: E501
LIKE_PYTHON = """
[id for id in ids], {id: type for id, type in zip(ids, "abc")}, [[id for _ in "a"] for id in ids if id > 1]
sum(id for id in ids), [(lambda id: id + 1)(id) for id in ids], [max for max in [max(ids)]]
[r for r in rows if (sum := r["sum"]) > 2 and sum < 4]
sorted(rows, key=lambda r: (r["type"], -r["id"]), reverse=True), min(rows, key=lambda r: r["sum"])
{k: [r["id"] for r in g] for k, g in itertools.groupby(sorted(rows, key=str), key=lambda r: r["type"])}
collections.Counter(t for r in rows for t in r["type"]).most_common(), list(itertools.chain(ids, ids))[::-2]
[f"{r['name']:>8}|{r['sum']:06.2f}|{r['id']:,}|{r['tags']!r}|{r['sum'] / 7:.0%}" for r in rows]
round(2.5), round(0.125, 2), -7 // 2, -7 % 3, 7 / 2, 2**70, divmod(7, -2), int(" 12 "), float("1e3"), 0.1 + 0.2
statistics.mean(ids), statistics.median(ids + [9]), functools.reduce(lambda a, b: a * b, ids)
" a  b ".split(), "a,b,,".split(",", 2), "a\\r\\nb".splitlines(), "ßé".upper(), "a-b".rpartition("-"), "o'a b".title()
re.findall(r"(\\w)(\\d)?", "é1 b"), re.split(r"(,)", "a,b"), re.search(r"(?P<n>\\d+)$", "é 12").groupdict()
re.sub(r"^a", "b", "a\\na", flags=re.M), re.match("b", "ab"), re.search("b", "éb").span(), re.sub("a", "$1", "aa", count=1)
json.dumps(rows[1]), json.dumps(rows[1], indent=2, sort_keys=True, ensure_ascii=False), str(rows[1])
list(csv.DictReader(['a,b', '"1,2",é'])), list(enumerate(reversed(ids), 1)), [*range(5, 0, -2)]
str(datetime.datetime.fromisoformat("2020-02-28T23:00:00+00:00") + datetime.timedelta(days=1, hours=2))
sorted({1, 2} ^ {2, 3}), rows[0] | {"id": 0}, any(r["tags"] for r in rows), all([]), 1 < 2 < 2, None or 0
"""  # noqa: E501


@pytest.mark.parametrize("line", LIKE_PYTHON.strip().split("\n"), ids=lambda line: line[:20])
def test_a_script_gives_what_python_gives(rig, line):
    exec(f"{ROWS}result = {line}", names := {})
    assert value(rig, ROWS + line) == json.loads(json.dumps(names["result"]))


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("return (1", "SyntaxError"),
        ("const x = 1", "A script is Python."),
        ("await up__ecko(text='a')", "Did you mean: up__echo"),
        ("await call('up__ecko')", "Did you mean: up__echo"),
        ("await search_tools(query='a')", "call it directly"),
        ("print(totl)", "The name totl is not defined."),
        ("x = true", "Write True."),
        ("up__echo(text='a')\npass", "Write await before it."),
        ("async def save(): pass\nsave()\npass", "Write await before it."),
        ("any(await up__echo(text=w) for w in 'ab')", "Use a for loop"),
        ("any(up__echo(text=w) for w in 'ab')", "Use a for loop"),
        ("import pandas", "The modules are asyncio, base64"),
        ("import requests", "call a tool for those"),
        ("open('a.txt')", "call a tool for those"),
        ("eval('1')", "Write the code itself"),
        ("asyncio.Semaphore(2)", "gathered calls are queued for you"),
        ("class Missing(Exception): pass", "Raise ValueError"),
        ("def numbers(): yield 1", "Append to a list"),
        ("items = [1, 2]; del items[::2]", "Build a new list"),
        ("async def main(): pass", "return await main()"),
        ("_toolway_host_call(1)", "are reserved"),
        ("def _toolway_finish(value): return value", "are reserved"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(rig, mistake, advice):
    error = run(rig, f"await up__remember(value=1)\n{mistake}")["error"]
    assert error["kind"] == "InvalidInput"
    assert advice in error["message"]
    assert error["line"] in (2, 3)
    assert error["source"] == mistake.split("\n")[error["line"] - 2]
    assert rig.calls == []


@pytest.mark.parametrize(
    ("source", "line", "advice"),
    [
        ("x = {\n  'a': 1,\n  'b': [][0],\n}", 3, "IndexError"),
        ("def f(d):\n\n    # None\n    return d['a']\nf({})", 4, "KeyError"),
        ("r = up__echo(text='a')\nr['a']", 2, "Write await before the call"),
        ("up__echo(text='a')", 1, "a call is used without await"),
        ("json.loads(await up__echo(text='[1]'))", 1, "Leave json.loads out."),
        ("(await up__echo(text='{}')).id", 1, 'Write d["key"]'),
        ("(await up__echo(text='a'))['content']", 1, "This value is a string,"),
        ("ast.literal_eval('[print(1)]')", 1, "not a Python literal"),
        ("await up__echo('a')", 1, "takes its arguments by name"),
        ("\nawait asyncio.gather(up__echo(),\n  up__echo(text=[]))", 3, "Invalid arguments for [up__echo]"),
        ("await call('up__' + 'nope')", 1, "was not found in the catalog"),
        ("\nos.environ", 2, "no files, network or environment"),
        ("pathlib.Path('notes.txt').read_text()", 1, "no files, network or environment"),
        ("\nreturn lambda: 1", 2, "has no JSON form"),
    ],
)
def test_a_failure_gives_its_line_and_what_to_write(rig, source, line, advice):
    error = run(rig, source)["error"]
    assert (error["kind"], error.get("line")) == ("ScriptError", line)
    assert advice in error["message"]


def test_a_failure_lists_the_writes_and_the_next_script_repeats_none(rig):
    order = as_code(reply('{"id": 7}'))
    source = f"for n in range(3):\n    await up__remember(value=n)\norder = {order}"
    answer = run(rig, f"{source}\nprint('so far')\norder['nope']")
    assert (answer["error"]["line"], answer["error"]["source"]) == (5, "order['nope']")
    assert answer["ran"][:3] == [
        {"call": n, "name": "up__remember", "line": 2, "arguments": {"value": n}, "outcome": "ok"}
        for n in range(3)
    ]
    assert (answer["calls"], answer["outline"], answer["printed"]) == (4, {"id": 7}, "so far\n")
    saved = answer["resultId"]
    assert value(rig, f"saved({saved!r}, 3)['id'], await saved({saved!r}, 0)") == [7, "remember ok"]
    assert value(rig, f"(await gateway__read_result(id={saved!r}, call=0))['text']") == "remember ok"
    assert rig.value(read(saved, "id")) == 7
    assert len(rig.calls) == 4


@pytest.mark.parametrize("limit", [256, 400, 1000])
def test_a_failure_accounts_for_its_calls_at_any_limit(rig, limit):
    answer = run(
        rig, "for n in range(30):\n    await up__remember(value=n)\nraise ValueError('é' * 5000)", limit
    )
    assert answer["ran"] in (
        {"ok": 30},
        [{"call": 0, "through": 29, "name": "up__remember", "outcome": "ok"}],
    )
    assert rig.saved_text(answer["resultId"], call=29) == "remember ok"


def test_an_error_raises_and_can_be_caught(rig):
    failing = as_code(reply("No such city.", isError=True))
    answer = run(rig, f"try:\n    {failing}\nexcept Exception as error:\n    return str(error)")
    assert answer == {
        "ok": True,
        "value": "Tool [up__reply] failed: No such city.",
        "calls": 1,
        "failedCalls": 1,
    }
    gathered = f"await asyncio.gather({failing[6:]}, up__echo(text='a'), return_exceptions=True)"
    assert value(rig, f"[isinstance(each, Exception) for each in {gathered}]") == [True, False]
    assert ran(run(rig, failing)) == [("up__reply", "error")]


def test_a_warning_beside_the_data_reaches_the_model(rig):
    rows = as_code(reply(WARNING, structuredContent={"rows": [1], "n": 1}))
    assert run(rig, f"[({rows})['n'] for _ in 'ab']")["notes"] == [{"call": 0, "text": WARNING}]


def test_media_become_attachments_and_can_be_passed_on(rig):
    answer = run(rig, f"(image,) = {as_code(reply(IMAGE))}\nawait up__recall(bytes=image['data'])\nimage")
    assert answer["value"] == {"type": "image", "mimeType": "image/png", "attachment": 1}
    assert rig.attachments == [IMAGE]
    assert rig.calls[-1]["arguments"] == {"bytes": IMAGE["data"]}


@pytest.mark.parametrize("limit", [256, 2000])
def test_a_value_that_does_not_fit_is_saved(rig, limit):
    answer = run(rig, "print('done')\n{'rows': list(range(5000))}", limit)
    assert answer["error"]["kind"] == "OutputLimitExceeded"
    assert rig.value(read(answer["resultId"], "length(rows)")) == 5000
    assert rig.saved_text(answer["resultId"], call=0) == "done\n"


def test_printing_too_much_loses_neither_the_value_nor_the_text(rig):
    answer = run(rig, "for n in range(3000):\n    print('x' * 999)\nreturn 7", 5000)
    assert (answer["ok"], answer["value"], answer["printed"][:3]) == (True, 7, "xxx")
    assert rig.value(read(answer["resultId"], "length(@)")) == 2**20 + len("... (the rest is not kept)")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"script": "1", "calls": [{"name": "up__echo"}]}, "give either calls or script"),
        ({"code": "1"}, "code: unknown key"),
        ({"script": "#" * 200_000}, "script: String should have at most 131072 characters"),
        ({"script": "x = " + "-" * 50_000 + "1"}, "nested too deeply"),
        ({"script": "x = 1\0"}, "null bytes"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_input_that_is_no_script_is_refused(rig, arguments, problem):
    assert problem in rig.call("execute_tools", arguments)["error"]["message"]


def test_a_client_that_sends_every_field_may_leave_the_other_empty(rig):
    assert rig.call("execute_tools", {"script": "1", "calls": []})["value"] == 1
    assert rig.call("execute_tools", {"script": "", "calls": [{"name": "up__echo"}]})["results"]


def test_scripts_share_nothing(rig):
    value(rig, "secret = 1")
    assert "'secret' is not defined" in run(rig, "if False:\n    secret = 2\nsecret")["error"]["message"]


def test_a_name_with_a_hyphen_is_written_with_an_underscore(tmp_path):
    with rigged(tmp_path, [tool("get-sum")], prefix="my-server") as rig:
        assert (
            value(rig, "await my_server__get_sum(), await call('my-server__get-sum')") == ["get-sum ok"] * 2
        )
        assert "write _ for -" in run(rig, "await my-server__get-sum()")["error"]["message"]


class Crowd:
    """Makes `touch` wait until this many calls run at once, and notes the most that ever did."""

    def __init__(self, mock, size):
        self.size, self.now, self.most, self.full = size, 0, 0, asyncio.Event()
        mock.handlers["touch"] = self.touch

    async def touch(self, params, emit):
        self.now += 1
        self.most = max(self.most, self.now)
        if self.now == self.size:
            self.full.set()
        await self.full.wait()
        self.now -= 1
        return text(str(params["arguments"]["n"]))


@pytest.mark.parametrize(
    ("key", "server", "size"),
    [({}, {}, 8), ({"limits": {"concurrent_calls": 3}}, {}, 3), ({}, {"limits": {"concurrent_calls": 2}}, 2)],
)
async def test_gathered_calls_run_side_by_side_and_queue_behind_each_limit(
    serve, upstream, key, server, size
):
    crowd = Crowd(mock := await upstream(), size)
    gateway = await serve(upstreams={"up": {"url": mock.url, **server}}, auth=keys(ann=key))
    (ann,) = await callers(gateway, "ann")
    answer = await script(ann, "await asyncio.gather(*[up__touch(n=n) for n in range(20)])")
    assert answer == {"ok": True, "value": [str(n) for n in range(20)], "calls": 20}
    assert crowd.most == size


async def test_after_a_failed_gather_running_calls_are_recorded_and_queued_ones_never_start(serve, upstream):
    mock = await upstream()
    gateway = await serve(upstreams={"up": {"url": mock.url}})
    client, failing = await gateway.client(), as_code(reply("No.", isError=True))[6:]
    running = asyncio.create_task(
        script(client, f"await asyncio.gather({failing}, *[up__hold() for _ in range(11)])")
    )
    workers = gateway.gateway.script_workers
    await eventually(lambda: mock.ran.count("hold") == 7 and not workers.in_use)
    assert not running.done()
    await client.run("up__release")

    answer = await running
    assert ran(answer) == [("up__reply", "error")] + [("up__hold", "ok")] * 7
    assert (answer["notRun"], mock.ran.count("hold")) == (4, 7)


def test_a_call_that_is_never_awaited_is_not_passed_over_in_silence(rig):
    answer = run(rig, "writes = [up__remember(value=n) for n in range(3)]\nreturn 'done'")
    assert "the call on line 1 did not run" in answer["error"]["message"]
    assert rig.calls == []


def test_calls_that_the_script_started_and_left_end_before_it_answers(rig):
    source = "tasks = [asyncio.create_task(up__remember(value=n)) for n in range(20)]\nawait tasks[0]"
    assert run(rig, source)["calls"] == len(rig.calls) == 20


async def test_cancelling_a_script_cancels_its_calls_and_frees_its_worker(serve, upstream):
    mock = await upstream()
    gateway = await serve(upstreams={"up": {"url": mock.url}})
    running = asyncio.create_task(
        script(await gateway.client(), "await asyncio.gather(up__hold(), up__hold())\nawait up__recall()")
    )
    await eventually(lambda: mock.ran == ["hold"] * 2)
    running.cancel()
    await eventually(lambda: [each.outcome for each in gateway.gateway.activity.recent] == ["cancelled"] * 2)
    await eventually(lambda: not gateway.gateway.script_workers.in_use)
    assert mock.ran == ["hold"] * 2


async def test_a_script_outlives_its_request_and_is_collected(serve, upstream):
    mock = await upstream()
    client = await (await serve(upstreams={"up": {"url": mock.url}}, tool_search={"wait": "50ms"})).client()
    first = await script(client, "word = await up__echo(text='a')\nawait up__hold()\nword * 2")
    assert first["error"]["kind"] == "StillRunning"
    await eventually(lambda: "hold" in mock.ran)
    mock.gates[None].set()

    async def answer_of(ask):
        answer = await ask()
        while answer.get("error", {}).get("kind") == "StillRunning":
            answer = await client.execute(read(answer["resultId"]))
        return answer

    assert await answer_of(lambda: client.execute(read(first["resultId"]))) == {
        "ok": True,
        "value": "aa",
        "calls": 2,
    }
    assert (await answer_of(lambda: script(client, f"saved({first['resultId']!r}, 0)")))["value"] == "a"


@pytest.mark.parametrize(
    "ending", ["deep", "[deep, 10**5000]", "{(1, 2): 3}", "float('inf')", "time.sleep(float('nan'))"]
)
def test_no_value_is_so_odd_that_the_calls_go_unreported(rig, ending):
    source = f"{as_code(reply(IMAGE))}\ndeep = []\nfor _ in range(900):\n    deep = [deep]\n{ending}"
    assert run(rig, source)["calls"] == 1


async def test_the_user_is_asked_about_one_call_at_a_time_and_a_no_stops_the_rest(serve, upstream, version):
    mock, asked = await upstream(), []

    async def answer(method, params):
        asked.append((params["message"], len(mock.ran)))
        return {"action": "accept" if len(asked) < 3 else "decline"}

    gateway = await serve(upstreams={"up": {"url": mock.url, "confirm": ["remember"]}})
    client = await gateway.client(version, answer=answer)
    failed = await script(client, "await asyncio.gather(*[up__remember(value=n) for n in range(5)])")
    assert asked == [(f'Run up__remember with {{"value":{n}}}?', n) for n in range(3)]
    assert [outcome for _, outcome in ran(failed)] == ["ok", "ok", "not run"]
    assert failed["notRun"] == 2


async def test_an_upstreams_question_and_progress_reach_the_client(serve, upstream, version, era):
    async def answer(method, params):
        return {"action": "accept", "content": {"name": "Ann"}}

    client = await (await serve(upstreams={"up": {"url": (await upstream(era)).url}})).client(
        version, answer=answer
    )
    done = await script(
        client, "await up__progress()\nawait up__progress()\nawait up__ask()", progressToken=1
    )
    assert "Ann" in json.dumps(done["value"])
    updates = [each["params"] for each in client.notifications if each["method"] == "notifications/progress"]
    assert [each["message"] for each in updates if "message" in each] == ["step 1", "step 2"] * 2
    assert (values := [each["progress"] for each in updates]) == sorted(set(values))


async def test_policy_rates_and_the_audit_log_hold_for_each_call(serve, upstream):
    mock = await upstream(tools=[tool("look", **READ_ONLY), tool("write"), tool("delete")])
    auth = keys(ann={"deny": ["up/delete"], "limits": {"calls_per_minute": 2}})
    gateway = await serve(upstreams={"up": {"url": mock.url}}, auth=auth, tool_search={"read_tools": True})
    (ann,) = await callers(gateway, "ann")

    for source in ("await up__delete()", "await call('up__' + 'delete')"):
        assert "was not found in the catalog" in (await script(ann, source))["error"]["message"]
    for source in ("await up__look()\nawait up__write()", "await call('up__' + 'write')"):
        assert "is not read-only" in (await script(ann, source, "read_tools"))["error"]["message"]
    limited = await script(ann, "while True:\n    await up__write()")
    assert "at the limit of 2 calls a minute" in limited["error"]["message"]
    assert mock.ran == ["write"] * 2
    outcomes = [each.outcome for each in gateway.gateway.activity.recent]
    assert (outcomes.count("ok"), outcomes.count("refused")) == (2, 5)


async def test_another_callers_saved_result_is_not_there(serve, upstream):
    gateway = await serve(upstreams={"up": {"url": (await upstream()).url}}, auth=keys("ann", "bob"))
    ann, bob = await callers(gateway, "ann", "bob")
    saved = (await script(ann, "await up__echo(text='mine')\n1 / 0"))["resultId"]
    assert (await script(ann, f"saved({saved!r}, 0)"))["value"] == "mine"
    assert "was never yours" in (await script(bob, f"saved({saved!r}, 0)"))["error"]["message"]


DOUBLED = "huge = ['x' * 100]\nfor _ in range(30):\n    huge = [huge, huge]\n"


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("while True:\n    try:\n        while True: pass\n    except BaseException: pass", "s of CPU"),
        ("while True:\n    print('x' * 1000)", "s of CPU"),
        ("'x' * 10**10", "MemoryError"),
        (DOUBLED + "huge", "MemoryError"),
        (DOUBLED + "await up__recall(value=huge)", "MemoryError"),
        ("'x' * 2**24", "the returned value may be at most 16777216 characters"),
        ("await up__recall(value='x' * 2**24)", "a call's arguments may be at most 16777216 characters"),
        ("await asyncio.gather(*[up__recall(value='x' * 10**7) for _ in range(7)])", "Gather fewer"),
        ("await asyncio.gather(*[up__recall() for _ in range(201)])", "A script may make 200 calls."),
        ("def f(): return f()\nf()", "RecursionError"),
        ("time.sleep(10**9)", "A script may take 900 s."),
        ("await asyncio.sleep(10**9)", "A script may take 900 s."),
        (
            "if False:\n    f = 1\nwhile True:\n    try: f(1)\n    except BaseException: pass",
            "'f' is not defined",
        ),
    ],
    ids=lambda each: each[-25:],
)
def test_the_limits_hold_and_the_next_script_runs(rig, monkeypatch, source, problem):
    if "CPU" in problem:
        monkeypatch.setattr("gateway.metatools.scripts.workers.MAX_CPU_SECONDS", 0.1)
    monkeypatch.setattr(
        "gateway.metatools.scripts.workers.MAX_MEMORY_BYTES", 2**24 if "huge" in source else 2**28
    )
    assert problem in run(rig, source)["error"]["message"]
    assert rig.calls == []
    assert value(rig, "1") == 1


async def test_the_limits_on_calls_and_time_cannot_be_caught(serve, upstream):
    mock, endless = await upstream(), "while True:\n    try: await {}\n    except BaseException: pass"
    config = {"upstreams": {"up": {"url": mock.url}}}
    client = await (await serve({**config, "tool_search": {"max_tool_calls": 2}})).client()
    assert (await script(client, endless.format("up__recall()")))["calls"] == len(mock.ran) == 16
    client = await (await serve({**config, "tool_search": {"script_timeout": "50ms"}})).client()
    assert (
        "A script may take 0.05 s."
        in (await script(client, endless.format("asyncio.sleep(0.01)")))["error"]["message"]
    )


def test_megabytes_of_records_go_in_as_text(rig):
    async def records(params, emit):
        return {"content": [block(json.dumps([{"id": n, "name": f"row {n}"} for n in range(100_000)]))]}

    rig.mock.handlers["touch"] = records
    assert value(rig, "sum(row['id'] for row in await up__touch())") == sum(range(100_000))


def worker_pids():
    children = [
        pid for each in Path("/proc/self/task").glob("*/children") for pid in each.read_text().split()
    ]
    return {int(pid) for pid in children if Path(f"/proc/{pid}/comm").read_text() == "monty\n"}


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="It reads Linux's /proc.")
async def test_workers_start_on_first_use_yield_the_cpu_and_go_when_idle(serve, upstream, monkeypatch):
    monkeypatch.setattr("gateway.metatools.scripts.workers.IDLE_SECONDS", 0.01)
    others, mock = worker_pids(), await upstream()
    gateway = await serve(upstreams={"up": {"url": mock.url}}, tool_search=KEYWORD)
    client = await gateway.client()
    await client.run("up__echo")
    assert worker_pids() <= others

    spinning = asyncio.create_task(script(client, "await up__recall()\nwhile True: pass"))
    await eventually(lambda: "recall" in mock.ran)
    (pid,) = worker_pids() - others
    assert {
        os.getpriority(os.PRIO_PROCESS, int(each.name)) for each in Path(f"/proc/{pid}/task").iterdir()
    } == {10}
    assert Path(f"/proc/{pid}/environ").read_bytes() == b""
    assert await client.run("up__echo", {"text": "still here"}) == "still here"
    assert (await script(client, "1"))["value"] == 1
    assert not spinning.done()
    spinning.cancel()
    await eventually(lambda: not Path(f"/proc/{pid}").exists())
    await eventually(lambda: not gateway.gateway.script_workers.in_use and worker_pids() <= others)
    assert (await script(client, "2"))["value"] == 2


async def test_one_caller_cannot_take_all_the_workers(serve, upstream, monkeypatch):
    monkeypatch.setattr("gateway.metatools.scripts.workers.MAX_WORKERS", 4)
    mock = await upstream()
    ann, bob = await callers(
        await serve(upstreams={"up": {"url": mock.url}}, auth=keys("ann", "bob")), "ann", "bob"
    )
    held = asyncio.gather(*(script(ann, "await up__hold()") for _ in range(2)))
    await eventually(lambda: mock.ran == ["hold"] * 2)
    assert "Retry in 1 s." in (await script(ann, "1"))["error"]["message"]
    assert (await script(bob, "1"))["ok"]
    await ann.run("up__release")
    assert all(each["ok"] for each in await held)


async def test_scripts_can_be_switched_off(serve, upstream):
    config = {"upstreams": {"up": {"url": (await upstream()).url}}}
    tools = await (await (await serve(config)).client()).tools()
    assert "script" in tools["execute_tools"]["inputSchema"]["properties"]
    assert len(json.dumps(list(tools.values()), separators=(",", ":"))) < 3000

    client = await (await serve({**config, "tool_search": {"scripts": False}})).client()
    definition = (await client.tools())["execute_tools"]
    assert "script" not in json.dumps(definition).replace("description", "")
    assert definition["inputSchema"]["required"] == ["calls"]
    assert "script: unknown key" in (await script(client, "1"))["error"]["message"]
