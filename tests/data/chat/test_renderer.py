"""Every part of a conversation is in its tokens, or is named as left out, or the row is refused."""

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    ONE_ROW,
    assistant,
    call,
    notes_of,
    prompt_of,
    result,
    save_model,
    text_of,
    tool,
    trained,
    user,
)

DEEPSEEK_EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
GLM_TEMPLATE = """{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}
{%- elif m.role == 'tool' %}<|observation|>{{ m.content }}
{%- else %}<|assistant|>{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}
{%- endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_r1_distill", f"Twice nine.\n</think>\n\n9{DEEPSEEK_EOS}"),
        ("deepseekv3_v2", f"<think>\nTwice nine.\n</think>\n\n9{DEEPSEEK_EOS}"),
        ("qwen3_8", "Twice nine.\n</think>\n\n9<|im_end|>"),
        ("qwen2_5", "<think>\nTwice nine.\n</think>\n\n9<|im_end|>"),
    ],
)
def test_the_last_reply_trains_whole_as_the_model_would_write_it(load_with_template, name, expected):
    rows = [
        ONE_ROW | {"answer": "<think>\nTwice nine.\n</think>\n\n9"},
        ONE_ROW | {"reasoning": "Twice nine."},
        {"messages": [user(ONE_ROW["question"]), assistant("9", thinking="Twice nine.")]},
    ]
    prepared = load_with_template(name, rows)
    prompt = prompt_of(load_with_template(name, [ONE_ROW], algorithm="grpo"))
    assert [text_of(prepared, index).rstrip() for index in range(3)] == [prompt + expected] * 3
    assert [trained(prepared, index) for index in range(3)] == [[expected]] * 3


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize(
    "reply", ["<think>one</think>two<think>three</think>four", "one <think> two </think> three four"]
)
def test_a_reply_that_has_further_tags_loses_nothing(load_with_template, name, reply):
    [text] = trained(load_with_template(name, [ONE_ROW | {"answer": reply}]))
    assert all(word in text for word in ("one", "two", "three", "four"))


def test_earlier_reasoning_that_the_template_drops_is_named(load_with_template):
    turns = [user("a"), assistant("b", reasoning_content="early"), user("c"), assistant("d", reasoning_content="late")]
    prepared = load_with_template("qwen3", [{"messages": turns}])
    assert "early" not in text_of(prepared)
    assert "reasoning of earlier turns, as it does at inference" in notes_of(prepared)


def test_a_developer_message_is_written_as_a_system_message(load_with_template):
    turns = [{"role": "developer", "content": "In Welsh."}, user("Thank me."), assistant("Diolch.")]
    prepared = load_with_template("qwen3", [{"messages": turns}], algorithm="grpo")
    assert "system\nIn Welsh." in prompt_of(prepared)
    assert "developer message is written as" in notes_of(prepared)


def test_harmony_gets_two_calls_to_one_function_with_their_reasoning_and_preamble(load_with_template):
    calls = [call("weather", {"city": "Oban"}), call("weather", {"city": "Lima"}, "call00002")]
    results = [result("weather", "hot", "call00002"), result("weather", "wet")]
    turns = [user("Where?"), assistant("Looking.", reasoning="Both.", tool_calls=calls), *results, assistant("Lima.")]
    prepared = load_with_template("gptoss", [{"messages": turns}])
    first, second, _ = trained(prepared)
    assert first.startswith(
        "<|channel|>analysis<|message|>Both.<|end|><|start|>assistant<|channel|>commentary<|message|>Looking."
    )
    assert first.endswith('{"city": "Oban"}<|call|>')
    assert second.endswith('{"city": "Lima"}<|call|>')
    assert text_of(prepared).index("wet") < text_of(prepared).index('{"city": "Lima"}') < text_of(prepared).index("hot")


@pytest.mark.parametrize(
    ("name", "row", "field", "opt_out"),
    [
        ("llama3", ONE_ROW | {"tools": [tool("weather", "city")]}, "the tools", "tools"),
        (
            "llama3_1",
            {"messages": [user("a"), assistant("Looking.", tool_calls=[call("weather", {"city": "Oban"})])]},
            "the text beside the tool calls of message 2",
            "text_beside_calls",
        ),
        (
            "qwen3",
            {"messages": [user("a") | {"functions": "f(x)"}, assistant("b")]},
            "'functions' of message 1",
            "functions",
        ),
    ],
)
def test_what_has_no_equivalent_is_refused_with_a_fix_that_works(load_with_template, name, row, field, opt_out):
    with pytest.raises(UserError, match=rf"leaves out .*{field}.*{name}.*data.leave_out=\[{opt_out}\]"):
        load_with_template(name, [row])
    prepared = load_with_template(name, [row], data={"leave_out": [opt_out]})
    assert f"'{opt_out}' is left out" in notes_of(prepared)
    assert not prepared.warnings


def test_a_template_that_cuts_a_text_short_is_refused(load_rows):
    template = "{% for m in messages %}{{ m.content.split('.')[0] }}</s>{% endfor %}"
    with pytest.raises(UserError, match="leaves out the text of message 1"):
        load_rows([{"prompt": "One. Two"}], algorithm="grpo", tokenizer={"chat_template": template})


def test_the_opening_of_the_next_turn_is_trained_and_stops_where_nothing_else_ends_a_reply(load_rows, tmp_path):
    save_model(tmp_path / "model", template=GLM_TEMPLATE, tokens=("<|user|>", "<|assistant|>", "<|observation|>"))
    called = [user("Tide?"), assistant("", tool_calls=[call("tide", {"port": "Oban"})])]
    rows = [{"messages": [*called, result("tide", "06:10"), assistant("At six.")]}, {"messages": called}]
    prepared = load_rows(rows, model=tmp_path / "model")
    first, last = trained(prepared)
    assert first.endswith("</call><|observation|>")
    assert last == "At six.<|user|>"
    assert trained(prepared, 1) == [first]
    stops = map(prepared.tokenizer.backend.id_to_token, prepared.tokenizer.stop_token_ids)
    assert set(stops) == {"</s>", "<|user|>", "<|observation|>"}


def test_a_lone_call_is_closed_under_a_template_that_closes_only_several(load_with_template):
    [text] = trained(
        load_with_template("deepseekv3_v3", [{"messages": [user("a"), assistant("", tool_calls=[call("f", {})])]}])
    )
    assert text.endswith(f"calls\u2581end\uff5c>{DEEPSEEK_EOS}")


@pytest.mark.parametrize(
    ("name", "opening", "end"),
    [
        ("qwen2_5", "So: ", "assistant\nSo: "),
        ("qwen3", "<think>\nSo", "assistant\n<think>\nSo"),
        ("deepseek_r1_distill", "<think>\nSo", "\uff5c><think>\nSo"),
        ("gptoss", "So", "assistant<|channel|>final<|message|>So"),
    ],
)
def test_sampling_continues_a_prompt_that_starts_the_reply(load_with_template, name, opening, end):
    rows = [
        {"prompt": [user("a"), assistant(opening)], "answer": "9"},
        {"messages": [user("a"), assistant(opening, prefix=True)], "answer": "9"},
    ]
    prepared = load_with_template(name, rows, algorithm="grpo")
    assert prompt_of(prepared).endswith(end)
    assert prompt_of(prepared, 1) == prompt_of(prepared)
