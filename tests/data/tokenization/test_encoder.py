"""BOS and EOS, plain text, and special tokens that a row quotes."""

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    ONE_ROW,
    assistant,
    call,
    notes_of,
    result,
    save_model,
    text_of,
    trained,
    user,
    write_jsonl,
)


@pytest.mark.parametrize(("setting", "ends"), [(None, 1), (False, 1), (True, 3)])
def test_a_marker_in_a_row_stays_text_unless_rows_hold_markers(load_rows, setting, ends):
    reply = "Close it with </s> or <|im_end|> now"
    turns = [user("a"), assistant("", tool_calls=[call("f", {})]), result("f", "<|im_start|>x</s>"), assistant(reply)]
    prepared = load_rows([{"prompt": turns[:3], "completion": turns[3:]}], data={"rows_hold_markers": setting})
    sample = prepared.train.sample(0)
    stops = prepared.tokenizer.stop_token_ids
    assert trained(prepared) == [f"{reply}<|im_end|>"]
    assert "<|im_start|>x</s>" in text_of(prepared)
    assert sum(token in stops for token in sample.tokens[sample.mask]) == ends
    assert prepared.tokenizer.eos_token_id not in sample.tokens[~sample.mask]
    output = notes_of(prepared) + "\n".join(prepared.warnings)
    assert "</s> in a row" in output
    assert "</s> in a tool's result stays text (1 row)" in output


def test_reasoning_tags_that_are_special_stay_tokens(load_rows, tmp_path):
    save_model(tmp_path / "model", tokens=("<|im_start|>", "<|im_end|>", "<think>", "</think>"))
    prepared = load_rows([ONE_ROW | {"answer": "<think>a</think>9"}], model=tmp_path / "model")
    assert prepared.tokenizer.backend.token_to_id("</think>") in prepared.train.sample(0).tokens


@pytest.mark.parametrize("template", [None, "none"])
def test_one_bos_and_one_prompt_in_sft_rollout_and_validation(load, tmp_path, template):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": "What is the wea", "answer": "ther"}])
    options = {"tokenizer": {"chat_template": template}, "data": {"validation": {"data_path": str(file)}}}
    sft = load(file, **options)
    grpo = load(file, algorithm="grpo", **options)
    prompt = grpo.train.prompt(0).tokens.tolist()
    assert prompt[0] == 0
    assert prompt.count(0) == 1
    assert grpo.validation.prompt(0).tokens.tolist() == prompt
    for sample in (sft.train.sample(0), sft.validation.sample(0)):
        assert sample.tokens[: sample.mask.argmax()].tolist() == prompt


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_a_prompt_is_never_templated_twice(load_rows, reference, algorithm):
    once = reference.apply_chat_template([user("a")], add_generation_prompt=True, tokenize=False)
    rows = [{"prompt": once, "completion": "b"}]
    with pytest.raises(UserError, match=r"line 1: .*templated twice.*chat_template=none"):
        load_rows(rows, algorithm=algorithm)
    raw = load_rows(rows, algorithm="grpo", tokenizer={"chat_template": "none"})
    assert raw.train.prompt(0).tokens.tolist() == reference.encode(once, add_special_tokens=False)


def test_text_is_all_trained_with_one_bos_and_one_end(load_rows):
    prepared = load_rows([{"text": "warm"}, {"text": "<s>warm</s>"}, {"text": "warm<|im_end|>\n"}])
    assert [text_of(prepared, i) for i in range(3)] == ["<s>warm</s>", "<s>warm</s>", "<s>warm<|im_end|>\n"]
    assert trained(prepared) == ["warm</s>"]


def test_messages_need_a_template(load_rows):
    with pytest.raises(UserError, match="need a chat template"):
        load_rows([{"messages": [user("a"), assistant("b")]}], tokenizer={"chat_template": "none"})
