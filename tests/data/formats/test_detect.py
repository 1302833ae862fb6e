"""Which column is the prompt, and which the reply or the answer."""

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    assistant,
    preview,
    prompt_of,
    trained,
    user,
    write_jsonl,
)


def test_a_list_of_replies_is_refused_with_a_fix_that_works(load_rows):
    squad = [{"question": "Where?", "answers": {"text": ["Paris", "in Paris"]}}]
    with pytest.raises(UserError, match=r"give answers.text.0 as"):
        load_rows(squad, output_key="answers.text")
    assert len(load_rows(squad, output_key="answers.text.0").train) == 1


def test_a_solution_beside_an_answer_never_gets_into_the_prompt(load_rows):
    rows = [{"messages": [user("a"), assistant("It is 9")], "answer": "9"}]
    for keys in ({}, {"input_key": "messages"}):
        prepared = load_rows(rows, algorithm="grpo", **keys)
        assert "9" not in prompt_of(prepared)
        assert "last turn is left out" in prepared.warnings[0]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt": [user("a")], "reward_model": {"style": "rule", "ground_truth": "12"}}, {}),
        ({"extra": {"q": "a", "all": ["12"]}}, {"input_key": "extra.q", "output_key": "extra.all.0"}),
        ({"problem": "a", "solution": "long", "expected_answer": "12"}, {}),
        ({"problem": "a", "solution": "12"}, {}),
    ],
)
def test_the_answer_is_found_where_datasets_keep_it(load, tmp_path, row, keys):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    prepared = load(tmp_path / "a.parquet", algorithm="grpo", **keys)
    assert "user\na<" in prompt_of(prepared)
    assert prepared.train.prompt(0).columns["answer"] == "12"


def test_an_alpaca_row_equals_its_messages_with_content_in_parts(load_rows):
    parts = [{"type": "text", "text": "Add\n\n"}, {"type": "text", "text": "1 2"}]
    rows = [
        {"instruction": "Add", "input": "1 2", "output": 3, "system": "Be brief"},
        {"messages": [{"role": "system", "content": "Be brief"}, user(parts), assistant("3")]},
    ]
    alpaca, chat = preview(load_rows(rows).train)
    assert alpaca == chat


def test_other_column_names_are_mapped(load, load_rows, tmp_path):
    expected = preview(load_rows([{"question": "q", "answer": "a"}]).train)
    other = tmp_path / "other.csv"
    other.write_text("Problem;Solution;answer\nq;a;wrong\n")
    assert preview(load(other, input_key="problem", output_key="solution").train) == expected
    assert (
        preview(load_rows([{"chat": [user("q"), assistant("a")], "output": "x"}], input_key="chat").train) == expected
    )
    both = load([other, write_jsonl(tmp_path / "b.jsonl", [{"text": "t"}])], text_key=["Solution", None])
    assert [trained(both, 0), trained(both, 1)] == [["a</s>"], ["t</s>"]]
    with pytest.raises(UserError, match=r"line 1: The row has no 'solutoin' \(data.train.output_key\)"):
        load_rows([{"question": "q", "answer": "a"}], output_key="solutoin")


def test_turns_inside_a_few_shot_prompt_are_not_trained(load_rows):
    shots = [user("1+1?"), assistant("2"), user("1+2?")]
    assert trained(load_rows([{"prompt": shots, "completion": [assistant("3")]}])) == ["3<|im_end|>"]
    prepared = load_rows([{"messages": [*shots, assistant("3")]}], algorithm="grpo")
    prompt = prepared.train.prompt(0)
    assert (prompt.content, prompt.columns) == (shots, {"answer": "3"})
    assert prepared.tokenizer.decode([prompt.tokens], False)[0].endswith("1+2?<|im_end|>\n<|im_start|>assistant\n")
