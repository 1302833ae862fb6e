"""The process that cleans up after a Ray node."""

import os
import signal
import subprocess

from nemo_rl_lite.launch.ray.janitor import MARK, Janitor


def test_it_kills_only_the_processes_that_it_adopted_and_removes_its_folder():
    with Janitor() as janitor:
        with janitor.adopting():
            adopted = subprocess.Popen(["sleep", "30"])
        other = subprocess.Popen(["sleep", "30"])
    other.terminate()
    assert adopted.wait() == -signal.SIGKILL
    assert other.wait() == -signal.SIGTERM
    assert not janitor.folder.exists()


def test_adopting_puts_back_its_own_variables_and_no_others(monkeypatch):
    monkeypatch.setenv("SPT_NOENV", "before")
    with Janitor() as janitor, janitor.adopting():
        monkeypatch.setenv("SET_MEANWHILE", "kept")
    assert os.environ["SET_MEANWHILE"] == "kept"
    assert os.environ["SPT_NOENV"] == "before"
    assert MARK not in os.environ
