"""Which rows a run gets: folders, globs, blends, the validation split and the length limit."""

from collections import Counter

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import assistant, numbered, trained, user, write_jsonl


def prompts(rows):
    return [rows.prompt(index).content for index in range(len(rows))]


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_d6_overlong_rows_are_dropped_and_counted(load_rows, algorithm):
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


def test_token_ids_beyond_the_models_vocabulary_are_refused(load_rows):
    with pytest.raises(UserError, match=r"token id \d+, and the vocabulary .* has 100 tokens"):
        load_rows(numbered(1), vocab_size=100)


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
    datasets.DatasetDict(splits).save_to_disk(folder := str(tmp_path / "saved"))
    prepared = load(folder, algorithm="grpo", data={"validation": {"data_path": folder, "split": "test"}})
    assert (prompts(prepared.train), prompts(prepared.validation)) == (["train0"], ["test0"])
    with pytest.raises(UserError, match="split 'validation'; its splits are: train, test"):
        load(folder, data={"validation": {"data_path": folder}})


def test_the_validation_split_is_seeded_and_leaves_file_order(load_rows):
    def split(seed, count=50):
        return load_rows(numbered(count), algorithm="grpo", split_validation_size=0.2, top={"seed": seed})

    first, everything = split(1), [row["question"] for row in numbered(50)]
    held = prompts(first.validation)
    assert len(held) == 10
    assert prompts(first.train) == [prompt for prompt in everything if prompt not in held]
    assert prompts(split(1).validation) == held != prompts(split(2).validation)
    assert split(1).train.fingerprint == first.train.fingerprint != split(2).train.fingerprint
    assert len(split(1, count=2).validation) == 1
    with pytest.raises(UserError, match="at least two rows"):
        split(1, count=1)


def test_a_blend_follows_its_weights_and_holds_no_validation_row(load, tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", numbered(count, name)) for name, count in [("a", 20), ("b", 105)]]

    def blend(seed=0, weights=(3, 1)):
        return load(files, algorithm="grpo", weights=list(weights), split_validation_size=0.2, top={"seed": seed})

    prepared = blend()
    got = prompts(prepared.train)
    assert len(got) == 100
    assert all(Counter(prompt[0] for prompt in got[i : i + 4]) == {"a": 3, "b": 1} for i in range(0, 100, 4))
    repeats = [count for prompt, count in Counter(got).items() if prompt[0] == "a"]
    assert max(repeats) - min(repeats) <= 1
    assert not set(got) & set(prompts(prepared.validation))
    assert prepared.train.lengths.tolist() == [len(prepared.train.prompt(i).tokens) for i in range(100)]
    assert prompts(blend().train) == got != prompts(blend(seed=1).train)
    with pytest.raises(UserError, match=r"Source 2 .* weight is too small"):
        blend(weights=(1, 1e-6))
