"""The files of a sentence model: which they are, whether they are the right ones, and how they are fetched.

    python -m gateway.search.download FOLDER [MODEL]

The gateway runs this command as a child process. A download in a thread could not be stopped at shutdown,
and would leave the hub's client in memory for good.
"""

import hashlib
import os
import sys
from pathlib import Path

from gateway.config.endpoint import DEFAULT_MODEL

TOKENIZER = "tokenizer.json"
WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")  # The first that exists is used.

_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_DEFAULT_HASHES = [
    "afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1",
    "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
]


def files_in(folder: Path) -> list[Path]:
    """The weights and the tokenizer, or nothing unless both are there."""
    weights = [folder / name for name in WEIGHTS if (folder / name).is_file()]
    return [weights[0], folder / TOKENIZER] if weights and (folder / TOKENIZER).is_file() else []


def hashes(files: list[Path]) -> list[str]:
    def of(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return list(map(of, files))


def is_complete(folder: Path, name: str) -> bool:
    """Whether a download has left this model in the folder. The default one must match its pinned hashes."""
    files = files_in(folder)
    return bool(files) and (name != DEFAULT_MODEL or hashes(files) == _DEFAULT_HASHES)


def download(folder: Path, name: str = DEFAULT_MODEL) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch(file: str) -> None:
        revision = _DEFAULT_REVISION if name == DEFAULT_MODEL else None
        (folder / file).unlink(missing_ok=True)  # It may be damaged.
        hf_hub_download(name, file, revision=revision, local_dir=folder)

    fetch(TOKENIZER)
    for weights in WEIGHTS:
        try:
            fetch(weights)
            break
        except RemoteEntryNotFoundError:
            continue
    else:
        raise ValueError(f"it has none of {', '.join(WEIGHTS)}")
    if not is_complete(folder, name):
        raise ValueError("its files do not have the hashes that this version of Toolway pins")


if __name__ == "__main__":
    # The files are small, so plain HTTPS serves as well as the hub's own transfer protocol.
    for switch in "TELEMETRY", "PROGRESS_BARS", "XET":
        os.environ[f"HF_HUB_DISABLE_{switch}"] = "1"
    try:
        download(Path(sys.argv[1]), *sys.argv[2:])
    except Exception as error:  # noqa: BLE001  The gateway logs this one line.
        sys.exit(" ".join(str(error).split()))
