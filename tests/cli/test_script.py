"""`toolway call --script`."""

import json

from tests.support.running import toolway, write_config


async def test_call_runs_a_script_from_a_file_as_an_editor_saved_it(tmp_path, upstream):
    write_config(tmp_path, {"upstreams": {"up": {"url": (await upstream()).url}}})
    script = 'words = [await up__echo(text=w) for w in "aé"]\r\nreturn words\r\n'
    (tmp_path / "task.py").write_bytes(script.encode("utf-8-sig"))
    ran = await toolway("call", "--script", "task.py", "--json", cwd=tmp_path)
    assert (ran.returncode, json.loads(ran.stdout)) == (0, {"ok": True, "value": ["a", "é"], "calls": 2})

    both = await toolway("call", "up__echo", "--script", "task.py", cwd=tmp_path)
    assert both.returncode
    assert "either a tool's name or --script FILE" in both.stderr
