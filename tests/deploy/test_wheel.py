"""The wheel. Every other test runs from the checkout, and so would not miss a file that it lacks."""

import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.programs import output_of

pytestmark = pytest.mark.external

ROOT = Path(__file__).parents[2]


def test_it_holds_every_file_of_the_package(tmp_path):
    output_of(find_uv_bin(), "build", "--system-certs", "--wheel", "--out-dir", tmp_path, ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [path for path in ROOT.glob("gateway/**/*") if path.is_file() and path.suffix != ".pyc"]
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    assert {"gateway/cli/starter.yaml", "gateway/signin/account.css"} <= packed
