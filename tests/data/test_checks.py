import subprocess
import sys

import pytest

from nemo_rl_lite.data.checks import check_data, peek_columns
from tests.data.fixtures import TAGGED_TEMPLATE, numbered, settings_for, write_jsonl


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data" / "a.jsonl", [*numbered(2), {"prompt": "a", "output": "b", "level": 3}])
    for name in ("a.txt", "one.bin", "one.idx", "two.bin", "two.idx", "lone.idx"):
        (tmp_path / name).touch()


FILE = "data/a.jsonl"


@pytest.mark.parametrize(
    ("path", "options", "key", "cause"),
    [
        (None, {}, "data.train.data_path", "needed"),
        ([], {}, "data.train.data_path", "needed"),
        ("other/b.jsonl", {}, "data.train.data_path", "no file"),
        ("data/missing", {}, "data.train.data_path", "no file"),
        ("data/*.csv", {}, "data.train.data_path", "matches"),
        ("a.txt", {}, "data.train.data_path", "must end in"),
        ("lone", {}, "data.train.data_path", "lone.bin"),
        (FILE, {"weights": [1, 2]}, "data.train.weights", "one value for each"),
        (FILE, {"input_key": ["a", "b"]}, "data.train.input_key", "one value for each"),
        (FILE, {"subset": "main"}, "data.train.subset", "no effect"),
        ("data/*.jsonl", {"split": "test"}, "data.train.data_path", "named for the split"),
        (FILE, {"split": "test"}, "data.train.split", "no effect"),
        (FILE, {"text_key": "a", "input_key": "b"}, "data.train.text_key", "not both"),
        (FILE, {"data": {"validation": {"split": "test"}}}, "data.validation.split", "no effect"),
        (
            FILE,
            {"split_validation_size": 0.1, "data": {"validation": {"data_path": FILE}}},
            "data.train.split_validation_size",
            "already",
        ),
        (FILE, {"algorithm": "grpo", "data": {"overlong_rows": "cut"}}, "data.overlong_rows", "only SFT"),
        (FILE, {"data": {"cache_dir": "a.txt"}}, "data.cache_dir", "a file"),
        (FILE, {"tokenizer": {"name": "./missing"}}, "policy.tokenizer.name", "no such folder"),
        (FILE, {"tokenizer": {"chat_template": "missing.jinja"}}, "policy.tokenizer.chat_template", "missing.jinja"),
        (FILE, {"tokenizer": {"chat_template": "{% for m in messages %}"}}, "policy.tokenizer.chat_template", "Jinja"),
        (
            FILE,
            {"tokenizer": {"chat_template": "none", "chat_template_kwargs": {"a": 1}}},
            "policy.tokenizer.chat_template_kwargs",
            "no effect",
        ),
        ("one", {"algorithm": "grpo"}, "data.train.data_path", "no prompts"),
        ("one", {"input_key": "a"}, "data.train.input_key", "no effect"),
        (["one", FILE], {}, "data.train.data_path", "only with each other"),
        (
            ["one", "two"],
            {"weights": [1, 2], "split_validation_size": 0.1},
            "data.train.split_validation_size",
            "repeats",
        ),
    ],
)
def test_each_mistake_names_its_key(path, options, key, cause):
    [mistake] = check_data(settings_for(path, **options))
    assert mistake.key == key
    assert cause in mistake.rule


def test_all_mistakes_come_at_once():
    settings = settings_for(["x.csv", "y.csv"], weights=[1], tokenizer={"chat_template": "z.jinja"})
    assert len(check_data(settings)) == 4


def test_sound_settings_have_no_mistakes():
    settings = settings_for([FILE, "data", "openai/gsm8k"], subset=[None, None, "main"], weights=[1, 2, 3])
    assert check_data(settings) == []
    assert check_data(settings_for("one.bin", tokenizer={"chat_template": TAGGED_TEMPLATE})) == []


def test_peeked_columns_are_those_that_rewards_get(load, tmp_path):
    assert (
        peek_columns(settings_for(FILE)) == load(FILE, algorithm="grpo").train.columns == {"answer", "output", "level"}
    )
    (tmp_path / "broken.jsonl").write_text("{")
    assert [peek_columns(settings_for(path)) for path in ("openai/gsm8k", "broken.jsonl", "gone.csv")] == [None] * 3


def test_checks_import_nothing_slow(request):
    script = "import sys, nemo_rl_lite.data.checks; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=request.config.rootpath, capture_output=True, check=True)
    assert not {"torch", "transformers", "datasets", "megatron", "pyarrow"} & set(done.stdout.decode().split())
