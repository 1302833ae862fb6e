import gc
import os
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest
import xdist

from nemo_rl_lite.preflight import hardware
from nemo_rl_lite.preflight.hardware import local_gpus
from tests.shared import SharedFolders

os.environ.update(HF_HUB_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process that a test starts compiles the package again
os.environ["OMP_NUM_THREADS"] = "1"  # on tiny models, further threads only wait for each other
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a real worker takes every core all the same, and its threads would spin
gc.set_threshold(100_000)  # by default, importing torch and transformers sets off hundreds of collections
with suppress(OSError):  # there are more processes than cores, and each that wakes would evict another from its cache
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not local_gpus():
            item.add_marker(pytest.mark.skip(reason="There is no NVIDIA GPU."))


def pytest_collection_finish():
    gc.freeze()  # later collections skip all that the test modules have imported


@pytest.fixture(scope="session")
def shared(request, tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    root = (own.parent if xdist.is_xdist_worker(request) else own) / "shared"
    root.mkdir(exist_ok=True)
    return SharedFolders(root)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(shared):
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME  # models stay where they are
    os.environ["XDG_CACHE_HOME"] = str(shared.root / "cache")


@pytest.fixture(scope="session", autouse=True)
def plain_oracles():
    """Where flash-linear-attention is installed, transformers would call its GPU kernels on CPU too."""
    if find_spec("fla"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "fla", None)
            for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
                import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.fixture(scope="session")
def models(shared):
    """From a name in `tiny.MODELS`, that model's folder."""
    from tests.tiny import save_tiny_model

    return lambda name: shared.made_once(name, partial(save_tiny_model, name))


@pytest.fixture(scope="session")
def model(models):
    return models("qwen2")


@pytest.fixture(scope="session")
def rows(shared):
    from tests.tiny import save_rows

    return shared.made_once("rows", lambda folder: save_rows(folder / "rows.jsonl", 10)) / "rows.jsonl"


@pytest.fixture(scope="session")
def pairs(shared):
    from tests.tiny import save_pairs

    return shared.made_once("pairs", lambda folder: save_pairs(folder / "pairs.jsonl", 8)) / "pairs.jsonl"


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
def baseline(models, rows, shared):
    """From settings, a finished job that all tests share. Ask for it before patching anything, and only read it."""
    from tests.jobs import Job, dotted

    def run_once(*settings, family="qwen2"):
        job_in = partial(Job, models(family), rows)
        key = family, sorted(dotted(*settings).items())
        return job_in(shared.made_once(key, lambda folder: job_in(folder).run(*settings)))

    return run_once
