"""``toolway init``."""

from pathlib import Path

from gateway.cli import options

STARTER = Path(__file__).with_name("starter.yaml")


def command(path: options.ConfigPath = options.DEFAULT_CONFIG) -> None:
    """Write a starter config. An existing file is never overwritten."""
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        with path.open("xb") as file:
            file.write(STARTER.read_bytes())
    except FileExistsError:
        options.fail(f"{path} already exists; it was left as it is.")
    except OSError as error:
        options.fail(f"Cannot write {path}: {error.strerror}")
    print(f"Wrote {path}. List your servers in it, then run: toolway serve{options.config_flag(path)}")
