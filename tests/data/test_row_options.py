"""Repeats, a held-out share for each source, a lower limit for rows, and further columns."""

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import ONE_ROW, assistant, notes_of, numbered, prompts, text_of, trained, user, write_jsonl


def test_each_source_has_its_own_held_out_share_and_repeats(load, tmp_path):
    a, b, c = (write_jsonl(tmp_path / f"{name}.jsonl", numbered(4, name)) for name in "abc")
    data = {"validation": {"data_path": str(c), "repeat": 2}, "validate_on_both": True}
    prepared = load([a, b], algorithm="grpo", data=data, split_validation_size=[0.25, None], repeat=[2, None])
    held_out, *own = prompts(prepared.validation)
    assert own == ["c0", "c1", "c2", "c3"] * 2
    kept = [f"a{index}" for index in range(4) if f"a{index}" != held_out]
    assert prompts(prepared.train) == [*kept, *kept, "b0", "b1", "b2", "b3"]
    assert len(kept) == 3


def test_rows_over_the_lower_limit_are_dropped_under_its_name(load_rows):
    rows = [ONE_ROW, ONE_ROW | {"question": "long " * 50}]
    assert len(load_rows(rows, algorithm="grpo").train) == 2
    prepared = load_rows(rows, algorithm="grpo", data={"max_input_seq_length": 60})
    assert len(prepared.train) == 1
    assert "data.max_input_seq_length=60" in notes_of(prepared)


def test_a_named_column_is_the_system_prompt(load_rows):
    row = {"context": "Paris", "question": "Where?", "answers": {"text": ["here", "there"]}}
    prepared = load_rows([row], input_key="question", output_key="answers.text.0", system_key="context")
    assert text_of(prepared).startswith("<s><|im_start|>system\nParis<|im_end|>")
    with pytest.raises(UserError, match=r"no 'passage' \(data.train.system_key\)"):
        load_rows([ONE_ROW], system_key="passage")


def test_another_framing_is_not_served_from_the_cache_and_gives_other_rows(load_rows):
    plain = load_rows([ONE_ROW], tokenizer={"chat_template": "none"})
    bare = load_rows([ONE_ROW], tokenizer={"chat_template": "none"}, data={"add_bos": False, "add_eos": False})
    assert (text_of(plain), text_of(bare)) == ("<s>Half of 18?9</s>", "Half of 18?9")
    assert plain.train.fingerprint != bare.train.fingerprint


def test_eos_is_not_added_twice(load_rows):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '</s>\n' }}{% endfor %}"
    rows = [{"messages": [user("a"), assistant("b")]}]
    prepared = load_rows(rows, tokenizer={"chat_template": template}, data={"add_eos": True})
    assert text_of(prepared).endswith("b</s>\n")
    assert trained(prepared)[0].endswith("b</s>")


def test_the_sign_of_a_preference_says_which_response_is_chosen(load_rows):
    row = {"context": [user("a")], "response1": "one", "response2": "two"}
    prepared = load_rows([row | {"overall_preference": value} for value in (-2, 0, 1)], algorithm="dpo")
    chosen = [prepared.train.pair(index, 0)[0] for index in range(len(prepared.train))]
    texts = prepared.tokenizer.decode([sample.tokens[sample.mask] for sample in chosen], True)
    assert texts == ["one", "two"]
    assert "no preference" in notes_of(prepared)
