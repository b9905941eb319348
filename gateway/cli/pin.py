"""``toolway pin``."""

import typer

from gateway.app import Gateway
from gateway.catalog.listing import definitions
from gateway.catalog.pins import ABOUT, difference, pin_file, read_pins, write_pins
from gateway.cli import options
from gateway.cli.local import run, try_upstreams
from gateway.config import Config
from gateway.protocol.codec import Json, encode
from gateway.telemetry.logs import configure_logs


def command(
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    key: options.KeyName = None,
    params: options.Params = None,
    as_json: options.AsJson = False,
) -> None:
    """Accept the current tool definitions. From then on, a new or changed tool is withheld until pinned."""
    config = options.load(path)
    configure_logs("error", config.telemetry.log_format)
    report = run(_pin(config, key, options.route_values(params)))
    if as_json:
        print(encode(report).decode())
    else:
        for name, counts in report["pinned"].items():
            print(f"{name}: {counts['tools']} tools pinned, {counts['changed']} of them new or changed")
        for name, why in report["skipped"].items():
            print(options.printable(f"{name} was skipped, and its unpinned tools are withheld: {why}"))
        print(f"The pins are in {pin_file(config)}.")
    raise typer.Exit(int(bool(report["skipped"])))


async def _pin(config: Config, key: str | None, values: dict[str, str]) -> Json:
    pins, pinned = read_pins(config) or {}, {}
    async with Gateway(config) as gateway:
        _, skipped = await try_upstreams(gateway, key, values)
        for instance in gateway.pool.instances():
            if instance.listing is None or instance.listing_is_old:
                skipped[instance.name] = instance.failure or "it did not answer"
                continue
            before, current = pins.get(instance.name, {}), definitions(instance.listing.raw)
            changed = {name: each for name, each in current.items() if difference(before.get(name, []), each)}
            if instance.key:  # Other route values and callers have definitions of their own, which stay.
                pins[instance.name] = before | {
                    name: [*before.get(name, ()), each] for name, each in changed.items()
                }
            else:
                pins[instance.name] = {name: [each] for name, each in current.items()}
            pinned[instance.name] = {
                "tools": len(current.keys() - {ABOUT}),
                "changed": len(changed.keys() - {ABOUT}),
            }
    try:
        write_pins(config, pins)
    except OSError as error:
        options.fail(f"Cannot write {pin_file(config)}: {error.strerror}")
    return {"pinned": pinned, "skipped": skipped}
