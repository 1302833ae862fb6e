"""Prompt files and system prompt files."""

import pytest

from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.errors import SettingsError
from tests.data.fixtures import (
    ONE_ROW,
    assistant,
    plan_for,
    prompt_of,
    user,
    write_jsonl,
)


def test_prompt_files_wrap_the_question_of_each_source(tokenizer_folder, tmp_path):
    texts = {"cot": "Solve: {}\nUse \\boxed{{}}.", "choice": "{}\n{choices}", "system": "Be brief."}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    rows = [{"problem": "{x}?", "expected_answer": "1"}, {"messages": [user("a"), assistant("b"), user("c")]}]
    paths = [
        write_jsonl(tmp_path / "a.jsonl", rows),
        write_jsonl(tmp_path / "b.jsonl", [ONE_ROW | {"choices": [8, 9]}]),
    ]
    default = {"prompt_file": str(tmp_path / "cot"), "system_prompt_file": str(tmp_path / "system")}
    own = {"prompt_file": [None, str(tmp_path / "choice")], "system_prompt_file": [None, "none"]}
    plan = plan_for(paths, tokenizer_folder, algorithm="grpo", data={"default": default}, **own)
    prepared = prepare(plan)
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nSolve: {x}?\nUse \\boxed{}.<" in prompt_of(prepared)
    assert [turn["content"] for turn in prepared.train.prompt(1).content] == ["Solve: a\nUse \\boxed{}.", "b", "c"]
    assert prepared.train.prompt(2).content == "Half of 18?\n8\n9"
    assert "brief" not in prompt_of(prepared, 2)
    (tmp_path / "cot").write_text("Changed: {}")
    changed = prepare(plan)
    assert "Changed: {x}?" in prompt_of(changed)
    assert changed.train.fingerprint != prepared.train.fingerprint


@pytest.mark.parametrize(
    ("text", "cause"),
    [("No place", "has 0"), ("{} {}", "has 2"), ("{}\\boxed{}", "would be filled in"), ('{} as {"a": 1}', "twice")],
)
def test_a_prompt_file_with_no_one_place_for_the_question_is_refused(load_rows, tmp_path, text, cause):
    (tmp_path / "prompt.txt").write_text(text)
    with pytest.raises(SettingsError, match=cause):
        load_rows([ONE_ROW], data={"default": {"prompt_file": str(tmp_path / "prompt.txt")}})
