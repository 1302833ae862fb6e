import os
import pty
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from nemo_rl_lite.data import prepare
from nemo_rl_lite.data.cache import store as cache
from nemo_rl_lite.errors import UserError
from tests.data.fixtures import TEMPLATE, numbered, preview, save_model, write_jsonl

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


@pytest.fixture
def builds(monkeypatch):
    """The sources that get tokenised."""
    built, build_rows = [], prepare.build_rows

    def counted(folder, job, records):
        built.append(job.source.path)
        return build_rows(folder, job, records)

    monkeypatch.setattr(prepare, "build_rows", counted)
    return built


@pytest.fixture
def start_job(request, tokenizer_folder, load_rows):
    load_rows(numbered(1))  # puts the tokenizer in the cache

    def start(file, stderr=subprocess.PIPE):
        command = [sys.executable, "-c", JOB, str(file), str(tokenizer_folder)]
        job = subprocess.Popen(command, cwd=request.config.rootpath, stdout=subprocess.PIPE, stderr=stderr, text=True)
        request.addfinalizer(job.kill)
        return job

    return start


def test_d7_data_template_and_tokenizer_rebuild_and_a_learning_rate_does_not(load, tmp_path, builds):
    file, template, model = write_jsonl(tmp_path / "a.jsonl", numbered(3)), tmp_path / "t.jinja", tmp_path / "model"
    template.write_text(TEMPLATE)
    save_model(model)

    def run(lr=1e-5):
        policy = {"tokenizer": {"chat_template": str(template)}, "megatron_cfg": {"optimizer": {"lr": lr}}}
        rows = load(file, model=model, top={"policy": policy}).train
        return len(builds), rows.fingerprint, str(preview(rows))

    seen, stat = [run()], file.stat()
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


def test_d8_jobs_on_a_cold_cache_survive_the_writer_being_killed(load, tmp_path, start_job):
    file = write_jsonl(tmp_path / "a.jsonl", numbered(12_000))
    writer, deadline = start_job(file), time.monotonic() + 60
    while not any(bin.stat().st_size for bin in tmp_path.glob("cache/*/*/*.draft-*/tokens.bin")):
        assert writer.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)
    others = [start_job(file) for _ in range(3)]
    writer.kill()
    assert writer.communicate(timeout=60)[0] == ""  # the pipe closes only once its workers are gone too
    results = [job.communicate(timeout=120) for job in others]
    expected = ["12000", cache.digest(preview(load(file).train))]
    assert [(out.split()[:2], err) for out, err in results] == [(expected, "")] * 3
    assert sorted(out.split()[2:] for out, _ in results) == [[], [], ["transformers"]]  # one built; none needed torch
    assert not list(tmp_path.glob("cache/*/*/*.draft-*"))


def test_rows_built_in_parallel_are_in_file_order_and_nothing_is_forked(load_rows, monkeypatch):
    monkeypatch.setattr("nemo_rl_lite.data.build._FEW_CHUNKS", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("A fork copies the locks that other threads hold."))
    rows = load_rows([row | {"pad": "a" * 2000} for row in numbered(1000)], algorithm="grpo").train
    assert [rows.prompt(index).content for index in range(len(rows))] == [row["question"] for row in numbered(1000)]


def test_a_terminal_gets_a_progress_bar(tmp_path, start_job, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    job, shown = start_job(write_jsonl(tmp_path / "[red].jsonl", numbered(5)), stderr=terminal), b""
    os.close(terminal)
    with suppress(OSError):  # how a terminal says that the other end has closed
        while piece := os.read(screen, 4096):
            shown += piece
    os.close(screen)
    assert job.communicate()[0].startswith("5 ") and b"Tokenising [red].jsonl" in shown


@pytest.mark.parametrize("layout", ["one source", "blend", "per split"])
def test_d9_a_fast_load_reads_no_source(load, tmp_path, builds, monkeypatch, no_barrier, layout):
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
    file, build_rows = write_jsonl(tmp_path / "a.jsonl", numbered(3)), prepare.build_rows
    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while they were read"):
        patch.setattr(prepare, "build_rows", lambda *given: write_jsonl(file, numbered(5)) and build_rows(*given))
        load(file)
    assert len(load(write_jsonl(file, numbered(3))).train) == 3


def test_an_entry_that_is_cut_short_is_rebuilt_and_said(load_rows, tmp_path):
    load_rows(numbered(3), data={"cache_dir": str(tmp_path / "mine")})
    [tokens] = tmp_path.glob("mine/*/*/tokens.bin")
    tokens.write_bytes((whole := tokens.read_bytes())[:-4])
    [warning] = load_rows(numbered(3), data={"cache_dir": str(tmp_path / "mine")}).warnings
    assert "was damaged" in warning and tokens.read_bytes() == whole
