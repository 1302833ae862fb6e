import subprocess
import sys
from functools import cache

import pytest

from nemo_rl_lite.data.prepare import prepare
from tests.data.fixtures import numbered, plan_for, save_model, write_jsonl
from tests.data.trl_templates import TEMPLATES, markup_of

JOB = """
import sys
from nemo_rl_lite.data import build
from nemo_rl_lite.data.cache.store import digest
from nemo_rl_lite.data.prepare import prepare
from tests.data.fixtures import plan_for, preview
build._FEW_CHUNKS = 1
rows = prepare(plan_for(*sys.argv[1:])).train
print(len(rows), digest(preview(rows)), *sorted({"torch", "megatron", "transformers"} & set(sys.modules)))
"""


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_model(folder)
    return folder


@pytest.fixture(scope="session")
def reference(tokenizer_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_folder)


@pytest.fixture
def load(tokenizer_folder):
    return lambda path, model=tokenizer_folder, **options: prepare(plan_for(path, model, **options))


@pytest.fixture
def load_rows(load, tmp_path):
    return lambda rows, **options: load(write_jsonl(tmp_path / "rows.jsonl", rows), **options)


@pytest.fixture(scope="session")
def trl_tokenizers(tmp_path_factory):
    """From the name of one of TRL's templates, a folder with a tokenizer for it."""

    @cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        save_model(folder, template=TEMPLATES[name], text="", tokens=markup_of(name))
        return folder

    return folder_of


@pytest.fixture(scope="session")
def markup_model(tmp_path_factory):
    """A folder whose tokenizer has single bytes, and a token for each piece of markup in any of TRL's templates."""
    folder = tmp_path_factory.mktemp("markup")
    save_model(folder, text="", tokens=markup_of(*TEMPLATES))
    return folder


@pytest.fixture
def load_with_template(load_rows, trl_tokenizers):
    return lambda name, rows, **options: load_rows(rows, model=trl_tokenizers(name), **options)


@pytest.fixture
def no_barrier(monkeypatch):
    """A process group is up, and waiting for it fails the test."""
    import torch.distributed as dist

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "barrier", lambda *_, **__: pytest.fail("The data waited at a barrier."))
    if dist.is_initialized():
        yield
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.fixture
def start_job(request, tokenizer_folder, load_rows):
    """Starts a process that prepares a file, and prints its rows' count and hash and its slow imports."""
    load_rows(numbered(1))  # puts the tokenizer in the cache

    def start(file, stderr=subprocess.PIPE):
        command = [sys.executable, "-c", JOB, str(file), str(tokenizer_folder)]
        job = subprocess.Popen(command, cwd=request.config.rootpath, stdout=subprocess.PIPE, stderr=stderr, text=True)
        request.addfinalizer(job.kill)
        return job

    return start
