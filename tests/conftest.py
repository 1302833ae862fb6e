import gc
import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import pytest

from nemo_rl_lite.preflight import hardware
from nemo_rl_lite.preflight.hardware import local_gpus

os.environ.update(HF_HUB_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process that a test starts compiles the package again
os.environ["OMP_NUM_THREADS"] = "1"  # on tiny models, further threads only wait for each other
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a real worker takes every core all the same, and its threads would spin
gc.set_threshold(100_000)  # by default, importing torch and transformers sets off hundreds of collections


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not local_gpus():
            item.add_marker(pytest.mark.skip(reason="There is no NVIDIA GPU."))


def pytest_collection_finish():
    gc.freeze()  # later collections skip all that the test modules have imported


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME  # models stay where they are
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def plain_oracles():
    """Where flash-linear-attention is installed, transformers would call its GPU kernels on CPU too."""
    if find_spec("fla"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "fla", None)
            for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
                import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """From a name in `tiny.MODELS`, that model's folder."""
    from tests.tiny import save_tiny_model

    return cache(lambda name: save_tiny_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def model(models):
    return models("qwen2")


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    from tests.tiny import save_rows

    return save_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", 10)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    from tests.tiny import save_pairs

    return save_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", 8)


@pytest.fixture
def many_gpus(monkeypatch):
    """Lets a plan ask for eight GPUs. `ranks.py` shares the real ones among the ranks."""
    memory = min(local_gpus().values())
    monkeypatch.setattr(hardware, "local_gpus", lambda: {str(index): memory for index in range(8)})


@pytest.fixture
def job(model, rows, tmp_path):
    from tests.jobs import Job

    return Job(model, rows, tmp_path / "run")


@pytest.fixture(scope="session")
def baseline(model, rows, tmp_path_factory):
    """From settings, a finished job that all tests share. Ask for it before patching anything, and only read it."""
    from tests.jobs import Job, dotted

    jobs = {}

    def run_once(*settings):
        key = repr(sorted(dotted(*settings).items()))
        if key not in jobs:
            jobs[key] = Job(model, rows, tmp_path_factory.mktemp("baseline")).run(*settings)
        return jobs[key]

    return run_once
