"""A column or flag with a known meaning is used, or named as left out, or the row is refused."""

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    ONE_ROW,
    assistant,
    notes_of,
    preview,
    prompt_of,
    trained,
    user,
)


def test_a_column_can_switch_thinking_off(load_with_template):
    prepared = load_with_template(
        "qwen3", [ONE_ROW | {"enable_thinking": flag} for flag in (False, True)], algorithm="grpo"
    )
    assert ["</think>" in prompt_of(prepared, index) for index in range(2)] == [True, False]


def test_other_fields_of_a_message_and_other_columns_are_named(load_rows):
    prepared = load_rows(
        [{"messages": [user("a") | {"name": "Ann"}, assistant("b")], "id": 7}], data={"leave_out": ["x"]}
    )
    report = prepared.reports["train"][0]
    assert (report.used, report.unused) == (["messages"], ["id"])
    assert "does not write the 'name' of user messages (1 row)" in notes_of(prepared)
    assert prepared.warnings == ["data.leave_out has 'x', which no row has"]


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        (
            {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
            [user("a"), assistant("b"), user("c"), assistant("d")],
        ),
        ({"instruction": "a", "context": "b", "response": "c"}, [user("a\n\nb"), assistant("c")]),
        (
            {"system_prompt": "s", "question": "a", "response": "b"},
            [{"role": "system", "content": "s"}, user("a"), assistant("b")],
        ),
        ({"input": "a", "output": "b", "reasoning": "off"}, [user("a"), assistant("b")]),
        ({"problem": "a", "solution": "b", "answer": "1"}, [user("a"), assistant("b")]),
        ({"problem": "a", "generated_solution": "b", "expected_answer": "1"}, [user("a"), assistant("b")]),
        ({"question": "a? x, y", "choices": ["x", "y"], "answer": "x"}, [user("a? x, y"), assistant("x")]),
        (
            {"messages": [user("a"), assistant("b", loss=False), user("c"), assistant("d", masked=False)]},
            [user("a"), assistant("b", weight=0), user("c"), assistant("d")],
        ),
        (
            {
                "messages": [
                    user("a"),
                    assistant([{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "b"}]),
                ]
            },
            [user("a"), assistant("b", reasoning_content="t")],
        ),
    ],
)
def test_a_column_or_flag_with_a_known_meaning_is_used(load_rows, row, turns):
    got, expected = preview(load_rows([row, {"messages": turns}]).train)
    assert got == expected


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"choices": ["8", "nine"]}, r"'choices', which the model would not see.*\{choices\}"),
        ({"choices": {"text": ["nine"], "label": ["A"]}}, r"\{choices.text\} or \{choices.label\}"),
        ({"context": "A passage."}, "'context', which the model would not see"),
        ({"images": ["a.png"]}, "'images', and only text can be trained"),
        ({"weight": 0.5}, "all rows weigh alike"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "trained whole or not at all"),
    ],
)
def test_a_column_or_flag_that_cannot_be_used_is_refused(load_rows, more, cause):
    with pytest.raises(UserError, match=cause):
        load_rows([ONE_ROW | more])
    assert len(load_rows([ONE_ROW | more], data={"leave_out": ["choices", "context", "images", "weight"]}).train) == 1


def test_a_reply_that_is_labelled_as_bad_is_not_trained(load_rows):
    prepared = load_rows([{"prompt": "a", "completion": word, "label": word == "good"} for word in ("bad", "good")])
    assert trained(prepared) == ["good<|im_end|>"]
    assert prepared.train.dropped == 1
    assert "label" in prepared.warnings[0]
