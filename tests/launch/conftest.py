import tempfile
from pathlib import Path

import pytest

from tests.launch.running import HELD


@pytest.fixture(scope="session")
def unbroken(baseline):
    """A run with `HELD` on one rank, which nothing disturbed."""
    return baseline(HELD)


@pytest.fixture
def hold(tmp_path, monkeypatch):
    """A run with `HELD` stands still in step 3 until this file is removed."""
    monkeypatch.setenv("HOLD", str(tmp_path / "hold"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hold").touch()
    return tmp_path / "hold"


@pytest.fixture
def ray_folders(monkeypatch):
    """Gives commands a temporary folder of their own. Returns a function that lists the Ray nodes' folders in it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:  # a longer path would not be used
        monkeypatch.setenv("TMPDIR", temporary)
        yield lambda: list(Path(temporary).glob("nrl*"))
