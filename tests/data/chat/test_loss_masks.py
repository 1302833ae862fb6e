"""Which tokens of a conversation are trained."""

import json
import random

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    TAGGED_TEMPLATE,
    assistant,
    call,
    preview,
    tool,
    trained,
    user,
)

TOOLS = [tool("weather", "city"), tool("clock", "zone")]


def tool_result(content):
    return {"role": "tool", "content": content}


def random_conversation(rng):
    pieces = ["the", " weather", "Paris", " ", "\n", "\n\n", "é", "🙂", "<", ">", "1", "assistant", "\u2028", "{{ x }}"]
    pieces += ["<|im_end|>", "<|im_start|>assistant\n", "<think>", "</think>"]  # a message may quote the markup

    def words(least=1, pieces=pieces):
        text = "".join(rng.choices(pieces, k=rng.randint(least, 6)))
        return text if text.strip() or not least else "x"

    messages = [{"role": "system", "content": words(0)}] * (rng.random() < 0.3)
    messages += [assistant("Hello")] * (rng.random() < 0.1)
    for _ in range(rng.randint(1, 4)):
        messages += [user(words(0)) for _ in range(rng.choice([1, 1, 2]))]
        for _ in range(rng.choice([0, 0, 1, 2])):
            calls = [call("weather", {"city": words()}) for _ in range(rng.randint(1, 2))]
            messages += [assistant(words(0), tool_calls=calls), *(tool_result(words(0, pieces[:-4])) for _ in calls)]
        messages += [assistant(words(), reasoning_content=words(0)) for _ in range(rng.choice([1, 1, 1, 2]))]
    # After a further question the template drops the last reply's reasoning, which is trained all the same.
    return messages + [user(words()), assistant(words()), user(words())] * (rng.random() < 0.2)


def test_reasoning_and_tools_give_the_conversation_rendered_once(load_rows, reference):
    calls = [call("weather", {"city": "Paris"}), call("clock", {"zone": "CET"})]
    messages = [
        user("Weather?"),
        assistant("", reasoning_content="dropped", tool_calls=calls),
        tool_result("warm"),
        tool_result("noon"),
        assistant("Warm.", reasoning_content="dropped"),
        user("Sure?"),
        assistant("Yes.", reasoning_content="kept"),
    ]
    prepared = load_rows([{"messages": messages, "tools": TOOLS}])
    assert prepared.train.sample(0).tokens.tolist() == reference.apply_chat_template(messages, TOOLS)["input_ids"]
    assert trained(prepared) == [
        "".join(f"<call>{json.dumps(each['function'])}</call>" for each in calls) + "<|im_end|>",
        "Warm.<|im_end|>",
        "<think>kept</think>Yes.<|im_end|>",
    ]


def test_both_ends_of_turn_are_trained_though_they_are_the_pad_token(load_rows, reference):
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    rows = [{"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}]
    prepared = load_rows(rows, tokenizer={"chat_template": template})
    assert reference.pad_token == "</s>"
    assert trained(prepared) == ["b</s>", "d</s>"]
    assert prepared.train.lengths.tolist() == [len(prepared.train.sample(0).tokens)]


@pytest.mark.parametrize("seed", range(3))
def test_random_conversations_get_the_mask_that_generation_tags_give(load_rows, reference, seed):
    rng = random.Random(seed)
    conversations = [random_conversation(rng) for _ in range(300)]
    rows = [{"messages": messages, "tools": TOOLS} for messages in conversations]
    got = preview(load_rows(rows, data={"rows_hold_markers": True}).train)
    for messages, (tokens, mask) in zip(conversations, got, strict=True):
        tagged = reference.apply_chat_template(
            messages, TOOLS, chat_template=TAGGED_TEMPLATE, return_assistant_tokens_mask=True
        )
        assert (tokens, mask) == (tagged["input_ids"], tagged["assistant_masks"]), messages


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (assistant("<b>old</b>"), "<b>old</b><|im_end|>"),
        (assistant("new", reasoning_content="why"), "why</think>new<|im_end|>"),
    ],
)
def test_what_the_generation_prompt_fills_in_is_not_trained(load_rows, reply, expected):
    rows = [{"messages": [user("a"), reply]}]
    assert trained(load_rows(rows, tokenizer={"chat_template_kwargs": {"opening": "<think>"}})) == [expected]
    assert trained(load_rows([rows[0] | {"chat_template_kwargs": {"opening": "<think>"}}])) == [expected]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{{ m.role }}: {{ m.content }}\n", "cannot be masked: it writes no special token"),
        ("{{ m.content | length }}{{ m.content }}</s>", "cannot be masked: what it writes around"),
        (
            "{{ m.content if m.role != 'assistant' or 'trial' in m.content }}</s>",
            "cannot be masked: it leaves out a reply",
        ),
        ("{{ m.content }}</s>", "leaves out this row's tool calls"),
        ("{{ m.content if m.role != 'tool' }}</s>", "leaves out message 5, whose role is tool"),
        ("{{ raise_exception('No tools') if m.role == 'tool' else m.content }}</s>", "template failed: No tools"),
        ("{{ m.role }}", "does not write the user's message"),
    ],
)
def test_a_template_that_cannot_be_masked_is_refused(load_rows, body, cause):
    messages = [user("a"), assistant("b"), user("c"), assistant("", tool_calls=[call("weather", {})]), tool_result("d")]
    messages = messages[:2] if "cannot be masked" in cause else messages
    template = "{% for m in messages %}" + body + "{% endfor %}"
    with pytest.raises(UserError, match=cause):
        load_rows([{"messages": messages}], tokenizer={"chat_template": template})
