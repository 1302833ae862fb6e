"""When the cache is hit, rebuilt or refused."""

import os
import shutil
import sys
import time

import pytest

from nemo_rl_lite.data import prepare
from nemo_rl_lite.data.cache import store as cache
from nemo_rl_lite.errors import UserError
from tests.data.fixtures import TEMPLATE, numbered, preview, save_model, write_jsonl


@pytest.fixture
def builds(monkeypatch):
    """The sources that get tokenised."""
    built = []
    build_rows = prepare.build_rows

    def counted(folder, job, records):
        built.append(job.source.path)
        return build_rows(folder, job, records)

    monkeypatch.setattr(prepare, "build_rows", counted)
    return built


def test_new_data_template_or_tokenizer_rebuilds_and_a_new_learning_rate_does_not(load, tmp_path, builds):
    file = write_jsonl(tmp_path / "a.jsonl", numbered(3))
    template = tmp_path / "t.jinja"
    model = tmp_path / "model"
    template.write_text(TEMPLATE)
    save_model(model)

    def run(lr=1e-5):
        policy = {"tokenizer": {"chat_template": str(template)}, "megatron_cfg": {"optimizer": {"lr": lr}}}
        rows = load(file, model=model, top={"policy": policy}).train
        return len(builds), rows.fingerprint, str(preview(rows))

    seen = [run()]
    stat = file.stat()
    os.utime(write_jsonl(file, numbered(3, "z")), ns=(stat.st_atime_ns, stat.st_mtime_ns))  # same size and time
    seen.append(run())
    template.write_text(TEMPLATE.replace("bos_token", "''"))
    seen.append(run())
    save_model(model, text="other merges")
    seen.append(run())
    assert [count for count, _, _ in seen] == [1, 2, 3, 4]
    assert all(len(set(column)) == 4 for column in zip(*seen, strict=True))
    assert run(lr=0.5) == seen[-1]


def test_moved_files_keep_their_cache_and_a_new_format_version_does_not(load, tmp_path, builds, monkeypatch):
    file = write_jsonl(tmp_path / "a.jsonl", numbered(3))
    assert load(file).train.fingerprint == load(shutil.copy(file, tmp_path / "b.jsonl")).train.fingerprint
    assert len(builds) == 1
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    load(file)
    assert len(builds) == 2


def test_jobs_on_a_cold_cache_survive_the_writer_being_killed(load, tmp_path, start_job):
    file = write_jsonl(tmp_path / "a.jsonl", numbered(12_000))
    writer = start_job(file)
    deadline = time.monotonic() + 60
    while not any(bin.stat().st_size for bin in tmp_path.glob("cache/*/*/*.draft-*/tokens.bin")):
        assert writer.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)
    others = [start_job(file) for _ in range(3)]
    writer.kill()
    assert writer.communicate(timeout=60)[0] == ""  # the pipe closes only once its workers are gone too
    results = [job.communicate(timeout=120) for job in others]
    expected = ["12000", cache.digest(preview(load(file).train))]
    assert [(out.split()[:2], err) for out, err in results] == [(expected, "")] * 3
    assert sorted(out.split()[2:] for out, _ in results) == [[], [], ["transformers"]]  # one built; none needed torch
    assert not list(tmp_path.glob("cache/*/*/*.draft-*"))


@pytest.mark.parametrize("layout", ["one source", "blend", "per split"])
def test_a_fast_load_reads_no_source(load, tmp_path, builds, monkeypatch, no_barrier, layout):
    one, two = (write_jsonl(tmp_path / "data" / f"{name}.jsonl", numbered(9, name)) for name in "ab")
    data = {"validation": {"data_path": str(two)}} if layout == "per split" else {}
    options = {"path": [one, two], "weights": [2, 1]} if layout == "blend" else {"path": one}
    monkeypatch.setattr(sys, "argv", ["train.py", "output_dir=a b$(x)", "data.fast_cache_load=true"])
    command = r"python train.py 'output_dir=a b\$\(x\)' dry_run=true data.fast_cache_load=false$"
    with pytest.raises(UserError, match=command):
        load(**options, data=data | {"fast_cache_load": True})
    slow = load(**options, data=data)
    shutil.rmtree(tmp_path / "data")
    builds.clear()
    monkeypatch.setattr("hashlib.file_digest", lambda *_: pytest.fail("A fast load hashed a file."))
    fast = load(**options, data=data | {"fast_cache_load": True})
    assert not builds
    assert (preview(fast.train), fast.train.fingerprint) == (preview(slow.train), slow.train.fingerprint)
    assert layout != "per split" or preview(fast.validation) == preview(slow.validation)
    with pytest.raises(UserError, match=rf"no cache of .*a\.jsonl(.|\n)*{command}"):
        load(**options, data=data | {"fast_cache_load": True}, max_length=100)


def test_a_file_that_changes_while_it_is_read_is_not_cached(load, tmp_path, monkeypatch):
    file = write_jsonl(tmp_path / "a.jsonl", numbered(3))
    build_rows = prepare.build_rows
    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while they were read"):
        patch.setattr(prepare, "build_rows", lambda *given: write_jsonl(file, numbered(5)) and build_rows(*given))
        load(file)
    assert len(load(write_jsonl(file, numbered(3))).train) == 3


def test_an_entry_that_is_cut_short_is_rebuilt_and_said(load_rows, tmp_path):
    load_rows(numbered(3), data={"cache_dir": str(tmp_path / "mine")})
    [tokens] = tmp_path.glob("mine/*/*/tokens.bin")
    whole = tokens.read_bytes()
    tokens.write_bytes(whole[:-4])
    [warning] = load_rows(numbered(3), data={"cache_dir": str(tmp_path / "mine")}).warnings
    assert "was damaged" in warning
    assert tokens.read_bytes() == whole
