"""The validation split, blends, and the check against the model's vocabulary."""

from collections import Counter

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import numbered, prompts, write_jsonl


def test_token_ids_beyond_the_models_vocabulary_are_refused(load_rows):
    with pytest.raises(UserError, match=r"token id \d+, and the vocabulary .* has 100 tokens"):
        load_rows(numbered(1), vocab_size=100)


def test_the_validation_split_is_seeded_and_leaves_file_order(load_rows):
    def split(seed, count=50):
        return load_rows(numbered(count), algorithm="grpo", split_validation_size=0.2, top={"seed": seed})

    first = split(1)
    everything = [row["question"] for row in numbered(50)]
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
