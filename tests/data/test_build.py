"""Encoding a source: the length limit, dropped rows, worker processes and the progress bar."""

import os
import pty
import random
import subprocess
import sys
from contextlib import suppress

import pandas
import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    ONE_ROW,
    assistant,
    numbered,
    preview,
    trained,
    user,
    write_jsonl,
)
from tests.jobs import ROOT


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_row_with_a_null_reply_or_prompt_is_dropped_and_counted(load, tmp_path, name):
    frame = pandas.DataFrame([ONE_ROW | {"answer": None}, ONE_ROW, ONE_ROW | {"question": None}])
    writers = {"a.jsonl": lambda file: frame.to_json(file, orient="records", lines=True), "a.parquet": frame.to_parquet}
    writers.get(name, frame.to_csv)(tmp_path / name)
    for keys in ({}, {"input_key": "question", "output_key": "answer"}):
        prepared = load(tmp_path / name, **keys)
        assert (len(prepared.train), prepared.train.dropped) == (1, 2)


def test_a_row_of_millions_of_characters_is_dropped_in_little_memory(tokenizer_folder, tmp_path):
    huge = "a b " * 1_975_000
    file = write_jsonl(
        tmp_path / "a.jsonl", [ONE_ROW | {"answer": huge}, ONE_ROW | {"question": huge}, {"text": huge}, ONE_ROW]
    )
    script = f"""import re
from nemo_rl_lite.data.prepare import prepare
from tests.data.fixtures import plan_for
rows = prepare(plan_for({str(file)!r}, {str(tokenizer_folder)!r})).train
print(len(rows), rows.dropped, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT, check=True).stdout
    kept, dropped, kilobytes = map(int, output.split())
    assert (kept, dropped) == (1, 3)
    assert kilobytes < 1_500_000


def test_a_long_row_is_cut_to_the_tokens_of_the_whole(load_rows):
    words = random.Random(0).choices(["the", " weather", " Paris", "\n\n", "é"], k=30_000)
    rows = [ONE_ROW | {"answer": "".join(words)}, {"text": "".join(words)}]
    cut, whole = (load_rows(rows, max_length=length, data={"overlong_rows": "cut"}).train for length in (50, 10**6))
    assert preview(cut) == [(tokens[:50], mask[:50]) for tokens, mask in preview(whole)]


def test_rows_built_in_parallel_are_in_file_order_and_nothing_is_forked(load_rows, monkeypatch):
    monkeypatch.setattr("nemo_rl_lite.data.build._FEW_CHUNKS", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("A fork copies the locks that other threads hold."))
    rows = load_rows([row | {"pad": "a" * 2000} for row in numbered(1000)], algorithm="grpo").train
    assert [rows.prompt(index).content for index in range(len(rows))] == [row["question"] for row in numbered(1000)]


def test_a_terminal_gets_a_progress_bar(tmp_path, start_job, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    job = start_job(write_jsonl(tmp_path / "[red].jsonl", numbered(5)), stderr=terminal)
    shown = b""
    os.close(terminal)
    with suppress(OSError):  # how a terminal says that the other end has closed
        while piece := os.read(screen, 4096):
            shown += piece
    os.close(screen)
    assert job.communicate()[0].startswith("5 ")
    assert b"Tokenising [red].jsonl" in shown


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_overlong_rows_are_dropped_and_counted(load_rows, algorithm):
    long = {"question": "?1" * 45, "answer": "a"}
    rows = load_rows([long, *numbered(2)], algorithm=algorithm, max_length=32).train
    assert (len(rows), rows.dropped) == (2, 1)
    with pytest.raises(UserError, match=r"No row .* is left.* 1 too long for policy.max_total_sequence_length=32"):
        load_rows([long], algorithm=algorithm, max_length=32)


def test_a_sample_may_fill_the_limit_and_a_prompt_must_leave_one_token(load_rows):
    for algorithm, spare in [("sft", 0), ("grpo", 1)]:
        limit = int(load_rows(numbered(1), algorithm=algorithm).train.lengths[0]) + spare
        assert len(load_rows(numbered(1), algorithm=algorithm, max_length=limit).train) == 1
        with pytest.raises(UserError, match="too long"):
            load_rows(numbered(1), algorithm=algorithm, max_length=limit - 1)


def test_overlong_rows_are_cut_on_request_if_a_trained_token_is_left(load_rows):
    rows = [{"question": "a", "answer": "?1" * 45}, {"question": "?1" * 45, "answer": "a"}]
    prepared = load_rows(rows, max_length=32, data={"overlong_rows": "cut"})
    assert (prepared.train.lengths.tolist(), prepared.train.dropped) == ([32], 1)
    assert ("?1" * 45).startswith(trained(prepared)[0])


def test_rows_with_nothing_to_train_are_dropped_and_counted(load_rows):
    empty = [{"messages": [user("a")]}, {"messages": [user("a"), assistant(" ")]}, {"question": "a", "answer": ""}]
    rows = load_rows([*empty, {"messages": []}, {"question": "", "answer": "a"}, *numbered(1)]).train
    assert (len(rows), rows.dropped) == (1, 5)
