"""Which files a folder, a glob or a list gives."""

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    notes_of,
    numbered,
    prompts,
    trained,
    write_jsonl,
)


@pytest.mark.parametrize("path", ["data", "data/**/*.*"])
@pytest.mark.parametrize(
    ("read", "left_out", "warns"),
    [
        (["data.jsonl"], ["test.jsonl"], False),
        (["training.jsonl"], ["testing.jsonl"], False),
        (["train_test_split/train/0.jsonl"], ["train_test_split/test/0.jsonl"], False),
        (["train.jsonl"], ["extra.jsonl", "test.jsonl"], True),
        (["extra.jsonl", "train.jsonl"], [], False),
        (["train.json"], ["train.jsonl"], True),
    ],
)
def test_a_held_out_file_is_never_trained_and_those_left_out_are_named(load, tmp_path, path, read, left_out, warns):
    for name in (*read, *left_out):
        write_jsonl(tmp_path / "data" / name, [{"text": name}])
    prepared = load(tmp_path / path)
    assert [trained(prepared, index) for index in range(len(prepared.train))] == [[f"{name}</s>"] for name in read]
    assert prepared.reports["train"][0].files == [str(tmp_path / "data" / name) for name in read]
    output = notes_of(prepared) + "".join(prepared.warnings)
    assert all(name.removeprefix("train_test_split/") in output for name in left_out)
    assert bool(prepared.warnings) == warns


def test_folders_globs_and_lists_keep_file_order(load, tmp_path):
    folder = tmp_path / "my [data]"
    for name in ("b", "a", "sub/c", ".hidden/d"):
        write_jsonl(folder / f"{name}.jsonl", numbered(1, name))
    (folder / "README.md").write_text("Not data")
    assert prompts(load(folder, algorithm="grpo").train) == ["a0", "b0", "sub/c0"]
    assert prompts(load(tmp_path / "my*" / "*.jsonl", algorithm="grpo").train) == ["a0", "b0"]
    assert prompts(load([folder / "b.jsonl", folder / "a.jsonl"], algorithm="grpo").train) == ["b0", "a0"]


def test_a_folder_of_splits_gives_only_the_split(load, tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list(numbered(1, name)) for name in ("train", "test")}
    folder = str(tmp_path / "saved")
    datasets.DatasetDict(splits).save_to_disk(folder)
    prepared = load(folder, algorithm="grpo", data={"validation": {"data_path": folder, "split": "test"}})
    assert (prompts(prepared.train), prompts(prepared.validation)) == (["train0"], ["test0"])
    with pytest.raises(UserError, match="split 'validation'; its splits are: train, test"):
        load(folder, data={"validation": {"data_path": folder}})
