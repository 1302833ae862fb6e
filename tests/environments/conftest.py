from dataclasses import replace

import pytest

from nemo_rl_lite.driver.tracking import lines
from tests.data.fixtures import write_jsonl


@pytest.fixture
def job_with(job, tmp_path):
    """From rows, a job that trains on them."""
    return lambda rows: replace(job, rows=write_jsonl(tmp_path / "rows.jsonl", rows))


@pytest.fixture
def events(tmp_path):
    """The `settings` that make an environment log, and a function that reads its events of one kind."""
    file = tmp_path / "events.jsonl"

    def read(kind=None):
        return [event for event in lines.read(file) if kind in (None, event["event"])]

    read.settings = {"env.environment_kwargs": {"log": str(file)}}
    return read
