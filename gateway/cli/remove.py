"""``toolway remove``."""

from typing import Annotated

import typer

from gateway.cli import options
from gateway.config import ConfigError
from gateway.importer.editing import ConfigFile


def command(
    name: Annotated[str, typer.Argument(help="The upstream's name in the config.")],
    path: options.ConfigPath = options.DEFAULT_CONFIG,
) -> None:
    """Take an upstream out of the config. The rest of the file stays as it was written."""
    try:
        file = ConfigFile(path, must_exist=True)
        if name not in file.upstreams:
            options.no_such("upstream", name, file.upstreams)
        if new := file.problems_after({name: None}):
            options.fail(
                f"{name} was not removed, because other settings name it. Change these first:\n{new}"
            )
        file.change_upstreams({name: None})
    except ConfigError as error:
        options.fail(str(error))
    print(f"Removed {name} from {path}. Its sign-in, pins and variables were left as they are.")
