import json
import random

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    TAGGED_TEMPLATE,
    assistant,
    call,
    preview,
    save_model,
    text_of,
    tool,
    trained,
    user,
    write_jsonl,
)

TOOLS = [tool("weather", "city"), tool("clock", "zone")]


def result(content):
    return {"role": "tool", "content": content}


def test_d1_reasoning_and_tools_give_the_conversation_rendered_once(load_rows, reference):
    calls = [call("weather", {"city": "Paris"}), call("clock", {"zone": "CET"})]
    messages = [
        user("Weather?"),
        assistant("", reasoning_content="dropped", tool_calls=calls),
        result("warm"),
        result("noon"),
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


def test_d2_both_ends_of_turn_are_trained_though_they_are_the_pad_token(load_rows, reference):
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    rows = [{"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}]
    prepared = load_rows(rows, tokenizer={"chat_template": template})
    assert reference.pad_token == "</s>"
    assert trained(prepared) == ["b</s>", "d</s>"]
    assert prepared.train.lengths.tolist() == [len(prepared.train.sample(0).tokens)]


@pytest.mark.parametrize("template", [None, "none"])
def test_d3_one_bos_and_one_prompt_in_sft_rollout_and_validation(load, tmp_path, template):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": "What is the wea", "answer": "ther"}])
    options = {"tokenizer": {"chat_template": template}, "data": {"validation": {"data_path": str(file)}}}
    sft, grpo = load(file, **options), load(file, algorithm="grpo", **options)
    prompt = grpo.train.prompt(0).tokens.tolist()
    assert prompt[0] == 0 and prompt.count(0) == 1
    assert grpo.validation.prompt(0).tokens.tolist() == prompt
    for sample in (sft.train.sample(0), sft.validation.sample(0)):
        assert sample.tokens[: sample.mask.argmax()].tolist() == prompt


def test_d4_arguments_as_an_object_or_as_a_string(load_rows):
    forms = [({"city": "Zürich"}, TOOLS), ('{"city":"Z\\u00fcrich"}', json.dumps(TOOLS))]
    rows = [{"messages": [user("a"), assistant(None, tool_calls=[call("weather", a)])], "tools": t} for a, t in forms]
    prepared = load_rows(rows)
    first, second = preview(prepared.train)
    assert first == second
    assert json.dumps(TOOLS) in text_of(prepared)


def test_g5_turns_inside_a_few_shot_prompt_are_not_trained(load_rows):
    shots = [user("1+1?"), assistant("2"), user("1+2?")]
    assert trained(load_rows([{"prompt": shots, "completion": [assistant("3")]}])) == ["3<|im_end|>"]
    prepared = load_rows([{"messages": [*shots, assistant("3")]}], algorithm="grpo")
    prompt = prepared.train.prompt(0)
    assert (prompt.content, prompt.columns) == (shots, {"answer": "3"})
    assert prepared.tokenizer.decode([prompt.tokens], False)[0].endswith("1+2?<|im_end|>\n<|im_start|>assistant\n")


def test_g8_stop_tokens_come_from_tokenizer_model_and_template(load_rows, tmp_path):
    save_model(tmp_path / "model", stop_ids=[1, 9])
    (tmp_path / "model" / "config.json").write_text('{"model_type": "llama", "eos_token_id": 11}')
    tokenizer = load_rows([{"text": "a"}], model=tmp_path / "model").tokenizer
    assert tokenizer.stop_token_ids == {1, 9, 11, tokenizer.backend.token_to_id("<|im_end|>")}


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
            messages += [assistant(words(0), tool_calls=calls), *(result(words(0, pieces[:-4])) for _ in calls)]
        messages += [assistant(words(), reasoning_content=words(0)) for _ in range(rng.choice([1, 1, 1, 2]))]
    # After a further question the template drops the last reply's reasoning, which is trained all the same.
    return messages + [user(words()), assistant(words()), user(words())] * (rng.random() < 0.2)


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


def test_a_turn_of_weight_zero_is_not_trained(load_rows):
    rows = [{"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1)]}]
    assert trained(load_rows(rows)) == ["d<|im_end|>"]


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
    messages = [user("a"), assistant("b"), user("c"), assistant("", tool_calls=[call("weather", {})]), result("d")]
    messages = messages[:2] if "cannot be masked" in cause else messages
    template = "{% for m in messages %}" + body + "{% endfor %}"
    with pytest.raises(UserError, match=cause):
        load_rows([{"messages": messages}], tokenizer={"chat_template": template})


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


def test_a_variable_that_the_template_does_not_read_is_refused(load_rows):
    with pytest.raises(UserError, match="'enable_thinking', which no chat template here reads"):
        load_rows([{"text": "a"}], tokenizer={"chat_template_kwargs": {"enable_thinking": False}})


def test_the_saved_tokenizer_has_the_template_in_use(load_rows, tmp_path, reference):
    from transformers import AutoTokenizer

    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    for setting, expected in [(None, reference.chat_template), (template, template), ("none", None)]:
        tokenizer = load_rows([{"text": "a"}], tokenizer={"chat_template": setting}).tokenizer
        tokenizer.save(tmp_path / "hf")
        saved = AutoTokenizer.from_pretrained(tmp_path / "hf")
        assert saved.chat_template == expected
        assert saved.encode("the weather") == reference.encode("the weather")
        assert tokenizer.vocab_size == len(saved)


def test_a_model_without_a_tokenizer_is_refused(load_rows, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(UserError, match=r"policy\.tokenizer\.name"):
        load_rows([{"text": "a"}], model=tmp_path / "model")
