import pytest

from tests.jobs import Job
from tests.launch.running import HELD


@pytest.fixture(scope="session")
def unbroken(model, rows, tmp_path_factory):
    """On one rank."""
    return Job(model, rows, tmp_path_factory.mktemp("unbroken")).run(HELD)


@pytest.fixture
def hold(tmp_path, monkeypatch):
    """A run with `HELD` stands still in step 3 until this file is removed."""
    monkeypatch.setenv("HOLD", str(tmp_path / "hold"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hold").touch()
    return tmp_path / "hold"
