"""The fuzzers of the parsers that read a stream or a file.

A fuzzer takes a scratch folder and gives a function. That function makes one input from a source of chance,
and raises if the input is handled wrongly.
"""

import json
import re
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from gateway.config import load_config
from gateway.config.document import ConfigError
from gateway.config.sources import read_env_file
from gateway.importer.importing import import_servers
from gateway.importer.lists import parse_file
from gateway.protocol.framing import Events, Lines, Oversized, without_terminal_noise
from tests.fuzz.mutation import ODD_TEXT, changed_bytes, changed_data, changed_text, places_in
from tests.protocol.test_framing import fed, read_whole

LISTS = Path(__file__).parents[1] / "cli" / "lists"

STREAM = ["data:", "data: ", "event: e", "id: 7", "retry: 5", ":", " ", "\r", "\n", "\r\n", "\n\n", "x", "é"]
NOISE = ["\x1b[2K", "\x1b]0;title\x07", "\x1b[31m", "\r", "Loading...", "\ufeff", " ", "50%\r"]


@asynccontextmanager
async def framing(folder):
    async def case(chance):
        text = "".join(chance.choices([*STREAM, "y" * 30], k=chance.randint(0, 60)))
        data = text.encode()
        cuts = chance.choices(range(len(data) + 1), k=chance.randint(0, 12))
        limit = chance.choice([8, 35, 10_000])

        lines = data.split(b"\n")[:-1]
        for got, line in zip(fed(Lines(limit), data, cuts), lines, strict=True):
            assert type(got) is Oversized if len(line) > limit else (type(got), got) == (bytes, line), data

        parser, (events, last_id) = Events(limit), read_whole(text)
        for got, event in zip(fed(parser, data, cuts), events, strict=True):
            assert (type(got.data) is Oversized) == (len(event.data) > limit), data
            assert limit < 10_000 or (got, parser.last_id) == (event, last_id), data

        message = chance.choice([b'{"id":1,"result":"...\\r"}', b'[{"id":1,"result":"wait..."}]'])
        noise = "".join(chance.choices(NOISE, k=chance.randint(0, 5))).encode()
        assert without_terminal_noise(noise + message) == message, noise
        assert (line := changed_bytes(noise + message, chance)).endswith(without_terminal_noise(line))

    yield case


class EveryVariable(dict):
    """An environment in which whatever a config asks for is set, but for the gateway's own variables."""

    def get(self, name, default=None):
        return default if name.startswith("TOOLWAY_") else "1"


@asynccontextmanager
async def lists(folder):
    """A list is refused with a reason, or gives a config that loads."""
    samples = {path: json.loads(json.dumps(parse_file(path))) for path in sorted(LISTS.iterdir())}
    borrowed = [place for data in samples.values() for place in places_in(data)]
    config = folder / "config.yaml"

    async def case(chance):
        sample = chance.choice(list(samples))
        if chance.random() < 0.25:
            source, content = folder / sample.name, changed_bytes(sample.read_bytes(), chance)
        else:
            source = folder / f"{sample.stem}.json"
            content = json.dumps(changed_data(samples[sample], chance, borrowed)).encode()
        source.write_bytes(content)
        config.unlink(missing_ok=True)
        try:
            report = import_servers(source, config, environ={})
        except ConfigError as error:
            refusal = str(error)
        else:
            added = {each.upstream for each in report.servers if each.enabled}
            assert all(each.upstream or each.notes for each in report.servers)
            if added and not re.search(r"url: ['\"]?\$\{", config.read_text()):
                assert set(load_config(config, environ=EveryVariable()).upstreams) == added
            return
        assert refusal.startswith(str(source)), refusal
        assert not config.exists()

    yield case


@asynccontextmanager
async def env_file(folder):
    """A value is read as written or refused, and a damaged file never gives a name a neighbour's value."""
    path = folder / ".env"
    characters = [each for each in ODD_TEXT if len(each) < 20 and not set(each) & set("'\\\0\r\ud800")]

    async def case(chance):
        values = {name: "".join(chance.choices([*characters, "word"], k=3)) for name in ("A", "B_2", "c")}
        lines = [
            chance.choice(["{}='{}'", "export {}='{}'", "  {} = '{}'  # Why", "# A=1\n\n{}='{}'"]).format(
                *pair
            )
            for pair in values.items()
        ]
        text = "\n".join(lines) + chance.choice(["", "\n"])
        encoding = chance.choice(["utf-8", "utf-8-sig", "utf-16"])
        path.write_text(text, encoding, newline=chance.choice(["\n", "\r\n"]))
        assert read_env_file(path) == values, text

        damaged = changed_text('B=two words\nC="three"\n', chance).encode(errors="surrogatepass")
        path.write_bytes(b"FIRST=value\n" + changed_bytes(damaged, chance))
        assert read_env_file(path)["FIRST"] == "value", path.read_bytes()
        (config := folder / "config.yaml").write_text("upstreams: {a: {command: x, args: ['${B}', '${C}']}}")
        with suppress(ConfigError):
            assert all(load_config(config, environ={}).upstreams["a"].args)

    yield case
