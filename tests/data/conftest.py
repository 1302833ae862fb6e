import pytest

from nemo_rl_lite.data.prepare import prepare
from tests.data.fixtures import plan_for, save_model, write_jsonl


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
