"""Every part of a row is in its tokens, or is named as left out, or the row is refused."""

import json
import random
import re
import subprocess
import sys

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.errors import SettingsError, UserError
from tests.data.fixtures import (
    assistant,
    call,
    numbered,
    plan_for,
    preview,
    save_model,
    text_of,
    tool,
    trained,
    user,
    write_jsonl,
)
from tests.data.test_trl_templates import FOLDER, MARKUP, result
from tests.jobs import ROOT

SUM = {"question": "Half of 18?", "answer": "9"}
EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
GLM = """{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}
{%- elif m.role == 'tool' %}<|observation|>{{ m.content }}
{%- else %}<|assistant|>{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}
{%- endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"""


def prompt_of(prepared, index=0):
    return prepared.tokenizer.decode([prepared.train.prompt(index).tokens], False)[0]


def notes_of(prepared):
    return "\n".join(prepared.reports["train"][0].lines(are_warnings=False))


@pytest.fixture
def under(load_rows, tmp_path):
    """Rows under one of the templates that trl ships."""

    def load(name, rows, **options):
        text = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
        save_model(tmp_path / name, template=text, text="", tokens=sorted(set(re.findall(MARKUP, text))))
        return load_rows(rows, model=tmp_path / name, **options)

    return load


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_r1_distill", f"Twice nine.\n</think>\n\n9{EOS}"),
        ("deepseekv3_v2", f"<think>\nTwice nine.\n</think>\n\n9{EOS}"),
        ("qwen3_8", "Twice nine.\n</think>\n\n9<|im_end|>"),
        ("qwen2_5", "<think>\nTwice nine.\n</think>\n\n9<|im_end|>"),
    ],
)
def test_the_last_reply_trains_whole_as_the_model_would_write_it(under, name, expected):
    rows = [
        SUM | {"answer": "<think>\nTwice nine.\n</think>\n\n9"},
        SUM | {"reasoning": "Twice nine."},
        {"messages": [user(SUM["question"]), assistant("9", thinking="Twice nine.")]},
    ]
    prepared, prompt = under(name, rows), prompt_of(under(name, [SUM], algorithm="grpo"))
    assert [text_of(prepared, index).rstrip() for index in range(3)] == [prompt + expected] * 3
    assert [trained(prepared, index) for index in range(3)] == [[expected]] * 3


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize(
    "reply", ["<think>one</think>two<think>three</think>four", "one <think> two </think> three four"]
)
def test_a_reply_that_has_further_tags_loses_nothing(under, name, reply):
    [text] = trained(under(name, [SUM | {"answer": reply}]))
    assert all(word in text for word in ("one", "two", "three", "four"))


def test_earlier_reasoning_that_the_template_drops_is_named(under):
    turns = [user("a"), assistant("b", reasoning_content="early"), user("c"), assistant("d", reasoning_content="late")]
    prepared = under("qwen3", [{"messages": turns}])
    assert "early" not in text_of(prepared) and "reasoning of earlier turns, as it does at inference" in notes_of(
        prepared
    )


def test_a_column_can_switch_thinking_off(under):
    prepared = under("qwen3", [SUM | {"enable_thinking": flag} for flag in (False, True)], algorithm="grpo")
    assert ["</think>" in prompt_of(prepared, index) for index in range(2)] == [True, False]


def test_a_developer_message_is_written_as_a_system_message(under):
    turns = [{"role": "developer", "content": "In Welsh."}, user("Thank me."), assistant("Diolch.")]
    prepared = under("qwen3", [{"messages": turns}], algorithm="grpo")
    assert "system\nIn Welsh." in prompt_of(prepared) and "developer message is written as" in notes_of(prepared)


def test_harmony_gets_two_calls_to_one_function_with_their_reasoning_and_preamble(under):
    calls = [call("weather", {"city": "Oban"}), call("weather", {"city": "Lima"}, "call00002")]
    results = [result("weather", "hot", "call00002"), result("weather", "wet")]
    turns = [user("Where?"), assistant("Looking.", reasoning="Both.", tool_calls=calls), *results, assistant("Lima.")]
    prepared = under("gptoss", [{"messages": turns}])
    first, second, _ = trained(prepared)
    assert first.startswith(
        "<|channel|>analysis<|message|>Both.<|end|><|start|>assistant<|channel|>commentary<|message|>Looking."
    )
    assert first.endswith('{"city": "Oban"}<|call|>') and second.endswith('{"city": "Lima"}<|call|>')
    assert text_of(prepared).index("wet") < text_of(prepared).index('{"city": "Lima"}') < text_of(prepared).index("hot")


@pytest.mark.parametrize(
    ("name", "row", "field", "opt_out"),
    [
        ("llama3", SUM | {"tools": [tool("weather", "city")]}, "the tools", "tools"),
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
def test_what_has_no_equivalent_is_refused_with_a_fix_that_works(under, name, row, field, opt_out):
    with pytest.raises(UserError, match=rf"leaves out .*{field}.*{name}.*data.leave_out=\[{opt_out}\]"):
        under(name, [row])
    prepared = under(name, [row], data={"leave_out": [opt_out]})
    assert f"'{opt_out}' is left out" in notes_of(prepared) and not prepared.warnings


def test_a_template_that_cuts_a_text_short_is_refused(load_rows):
    template = "{% for m in messages %}{{ m.content.split('.')[0] }}</s>{% endfor %}"
    with pytest.raises(UserError, match="leaves out the text of message 1"):
        load_rows([{"prompt": "One. Two"}], algorithm="grpo", tokenizer={"chat_template": template})


def test_other_fields_of_a_message_and_other_columns_are_named(load_rows):
    prepared = load_rows(
        [{"messages": [user("a") | {"name": "Ann"}, assistant("b")], "id": 7}], data={"leave_out": ["x"]}
    )
    account = prepared.reports["train"][0]
    assert (account.used, account.unused) == (["messages"], ["id"])
    assert "does not write the 'name' of user messages (1 row)" in notes_of(prepared)
    assert prepared.warnings == ["data.leave_out has 'x', which no row has"]


def test_the_opening_of_the_next_turn_is_trained_and_stops_where_nothing_else_ends_a_reply(load_rows, tmp_path):
    save_model(tmp_path / "model", template=GLM, tokens=("<|user|>", "<|assistant|>", "<|observation|>"))
    called = [user("Tide?"), assistant("", tool_calls=[call("tide", {"port": "Oban"})])]
    rows = [{"messages": [*called, result("tide", "06:10"), assistant("At six.")]}, {"messages": called}]
    prepared = load_rows(rows, model=tmp_path / "model")
    first, last = trained(prepared)
    assert first.endswith("</call><|observation|>") and last == "At six.<|user|>" and trained(prepared, 1) == [first]
    stops = map(prepared.tokenizer.backend.id_to_token, prepared.tokenizer.stop_token_ids)
    assert set(stops) == {"</s>", "<|user|>", "<|observation|>"}


def test_a_lone_call_is_closed_under_a_template_that_closes_only_several(under):
    [text] = trained(under("deepseekv3_v3", [{"messages": [user("a"), assistant("", tool_calls=[call("f", {})])]}]))
    assert text.endswith(f"calls\u2581end\uff5c>{EOS}")


@pytest.mark.parametrize(("setting", "ends"), [(None, 1), (False, 1), (True, 3)])
def test_a_marker_in_a_row_stays_text_unless_rows_hold_markers(load_rows, setting, ends):
    reply = "Close it with </s> or <|im_end|> now"
    turns = [user("a"), assistant("", tool_calls=[call("f", {})]), result("f", "<|im_start|>x</s>"), assistant(reply)]
    prepared = load_rows([{"prompt": turns[:3], "completion": turns[3:]}], data={"rows_hold_markers": setting})
    sample, stops = prepared.train.sample(0), prepared.tokenizer.stop_token_ids
    assert trained(prepared) == [f"{reply}<|im_end|>"] and "<|im_start|>x</s>" in text_of(prepared)
    assert sum(token in stops for token in sample.tokens[sample.mask]) == ends
    assert prepared.tokenizer.eos_token_id not in sample.tokens[~sample.mask]
    said = notes_of(prepared) + "\n".join(prepared.warnings)
    assert "</s> in a row" in said and "</s> in a tool's result stays text (1 row)" in said


def test_reasoning_tags_that_are_special_stay_tokens(load_rows, tmp_path):
    save_model(tmp_path / "model", tokens=("<|im_start|>", "<|im_end|>", "<think>", "</think>"))
    prepared = load_rows([SUM | {"answer": "<think>a</think>9"}], model=tmp_path / "model")
    assert prepared.tokenizer.backend.token_to_id("</think>") in prepared.train.sample(0).tokens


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
        load_rows([SUM | more])
    assert len(load_rows([SUM | more], data={"leave_out": ["choices", "context", "images", "weight"]}).train) == 1


def test_a_list_of_replies_is_refused_with_a_fix_that_works(load_rows):
    squad = [{"question": "Where?", "answers": {"text": ["Paris", "in Paris"]}}]
    with pytest.raises(UserError, match=r"give answers.text.0 as"):
        load_rows(squad, output_key="answers.text")
    assert len(load_rows(squad, output_key="answers.text.0").train) == 1


def test_a_reply_that_is_labelled_as_bad_is_not_trained(load_rows):
    prepared = load_rows([{"prompt": "a", "completion": word, "label": word == "good"} for word in ("bad", "good")])
    assert trained(prepared) == ["good<|im_end|>"] and prepared.train.dropped == 1 and "label" in prepared.warnings[0]


def test_rows_that_come_tokenised_are_trained_as_labelled(load_rows):
    row = {"input_ids": [0, 9, 8, 7, 1], "labels": [-100, -100, 8, 7, 1]}
    padded = {
        "input_ids": [*row["input_ids"], 1],
        "attention_mask": [1] * 5 + [0],
        "completion_mask": [0, 0, 1, 1, 1, 1],
    }
    prepared = load_rows([row, row | {"text": "other"}, padded])
    assert preview(prepared.train) == [(row["input_ids"], [False, False, True, True, True])] * 3
    assert "may be another's (1 row)" in prepared.warnings[0]
    with pytest.raises(UserError, match="not shifted"):
        load_rows([row | {"labels": [-100, 8, 7, 1, -100]}])


@pytest.mark.parametrize(
    ("name", "opening", "end"),
    [
        ("qwen2_5", "So: ", "assistant\nSo: "),
        ("qwen3", "<think>\nSo", "assistant\n<think>\nSo"),
        ("deepseek_r1_distill", "<think>\nSo", "\uff5c><think>\nSo"),
        ("gptoss", "So", "assistant<|channel|>final<|message|>So"),
    ],
)
def test_sampling_continues_a_prompt_that_starts_the_reply(under, name, opening, end):
    rows = [
        {"prompt": [user("a"), assistant(opening)], "answer": "9"},
        {"messages": [user("a"), assistant(opening, prefix=True)], "answer": "9"},
    ]
    prepared = under(name, rows, algorithm="grpo")
    assert prompt_of(prepared).endswith(end) and prompt_of(prepared, 1) == prompt_of(prepared)


def test_a_solution_beside_an_answer_never_gets_into_the_prompt(load_rows):
    rows = [{"messages": [user("a"), assistant("It is 9")], "answer": "9"}]
    for keys in ({}, {"input_key": "messages"}):
        prepared = load_rows(rows, algorithm="grpo", **keys)
        assert "9" not in prompt_of(prepared) and "last turn is left out" in prepared.warnings[0]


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
    assert "user\na<" in prompt_of(prepared) and prepared.train.prompt(0).columns["answer"] == "12"


@pytest.mark.parametrize("path", ["data", "data/**/*.*"])
@pytest.mark.parametrize(
    ("read", "left_out", "warns"),
    [
        (["data.jsonl"], ["test.jsonl"], False),
        (["training.jsonl"], ["testing.jsonl"], False),
        (["train_test_split/train/0.jsonl"], ["train_test_split/test/0.jsonl"], False),
        (["train.jsonl"], ["extra.jsonl", "test.jsonl"], True),
        (["extra.jsonl", "train.jsonl"], [], False),
        (["train.json"], ["train.jsonl"], True),
    ],
)
def test_a_held_out_file_is_never_trained_and_those_left_out_are_named(load, tmp_path, path, read, left_out, warns):
    for name in (*read, *left_out):
        write_jsonl(tmp_path / "data" / name, [{"text": name}])
    prepared = load(tmp_path / path)
    assert [trained(prepared, index) for index in range(len(prepared.train))] == [[f"{name}</s>"] for name in read]
    assert prepared.reports["train"][0].files == [str(tmp_path / "data" / name) for name in read]
    said = notes_of(prepared) + "".join(prepared.warnings)
    assert all(name.removeprefix("train_test_split/") in said for name in left_out) and bool(prepared.warnings) == warns


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_row_with_a_null_reply_or_prompt_is_dropped_and_counted(load, tmp_path, name):
    frame = pandas.DataFrame([SUM | {"answer": None}, SUM, SUM | {"question": None}])
    writers = {"a.jsonl": lambda file: frame.to_json(file, orient="records", lines=True), "a.parquet": frame.to_parquet}
    writers.get(name, frame.to_csv)(tmp_path / name)
    for keys in ({}, {"input_key": "question", "output_key": "answer"}):
        prepared = load(tmp_path / name, **keys)
        assert (len(prepared.train), prepared.train.dropped) == (1, 2)


@pytest.mark.parametrize("layout", ["columns", "index", "split", "table", "wrapped", "lists"])
def test_a_file_that_is_one_object_around_its_rows(load, load_rows, tmp_path, layout):
    frame = pandas.DataFrame(rows := numbered(12))
    own = {"wrapped": {"version": "1", "data": rows}, "lists": frame.to_dict("list")}
    (tmp_path / "a.json").write_text(json.dumps(own[layout]) if layout in own else frame.to_json(orient=layout))
    assert preview(load(tmp_path / "a.json").train) == preview(load_rows(rows).train)


def test_a_file_with_several_splits_in_one_object_is_refused(load, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"train": [SUM], "test": [SUM]}))
    with pytest.raises(UserError, match=r"rows under each of \['train', 'test'\]"):
        load(tmp_path / "a.json")


def test_a_quote_in_a_tsv_file_is_text_or_quoting_and_never_swallows_rows(load, load_rows, tmp_path):
    rows = [('"Hi," he said', "a"), ('"open', "b"), ("c", '5" tall'), ("two\nlines", "d")]
    lines = ["question\tanswer", *("\t".join(row) for row in rows[:3]), '"two\nlines"\td']
    (tmp_path / "a.tsv").write_text("\n".join(lines))
    assert preview(load(tmp_path / "a.tsv").train) == preview(
        load_rows([dict(zip(SUM, r, strict=True)) for r in rows]).train
    )
    (tmp_path / "b.tsv").write_text('question\tanswer\n"open\ta\nb\tc\nit is 5"\td\n')
    with pytest.raises(UserError, match=r"line 2: .*2 more lines that look like rows"):
        load(tmp_path / "b.tsv")


def test_a_number_is_trained_as_it_was_written_and_rewards_get_a_float(load, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "Price?", "answer": 1.50}')
    assert trained(load(tmp_path / "a.jsonl")) == ["1.50<|im_end|>"]
    assert type(load(tmp_path / "a.jsonl", algorithm="grpo").train.prompt(0).columns["answer"]) is float


def test_a_row_of_millions_of_characters_is_dropped_in_little_memory(tokenizer_folder, tmp_path):
    huge = "a b " * 1_975_000
    file = write_jsonl(tmp_path / "a.jsonl", [SUM | {"answer": huge}, SUM | {"question": huge}, {"text": huge}, SUM])
    script = f"""import re
from nemo_rl_lite.data.prepare import prepare
from tests.data.fixtures import plan_for
rows = prepare(plan_for({str(file)!r}, {str(tokenizer_folder)!r})).train
print(len(rows), rows.dropped, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT, check=True).stdout
    kept, dropped, kilobytes = map(int, said.split())
    assert (kept, dropped) == (1, 3) and kilobytes < 1_500_000


def test_a_long_row_is_cut_to_the_tokens_of_the_whole(load_rows):
    words = random.Random(0).choices(["the", " weather", " Paris", "\n\n", "é"], k=30_000)
    rows = [SUM | {"answer": "".join(words)}, {"text": "".join(words)}]
    cut, whole = (load_rows(rows, max_length=length, data={"overlong_rows": "cut"}).train for length in (50, 10**6))
    assert preview(cut) == [(tokens[:50], mask[:50]) for tokens, mask in preview(whole)]


def test_prompt_files_wrap_the_question_of_each_source(tokenizer_folder, tmp_path):
    texts = {"cot": "Solve: {}\nUse \\boxed{{}}.", "choice": "{}\n{choices}", "system": "Be brief."}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    rows = [{"problem": "{x}?", "expected_answer": "1"}, {"messages": [user("a"), assistant("b"), user("c")]}]
    paths = [write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", [SUM | {"choices": [8, 9]}])]
    default = {"prompt_file": str(tmp_path / "cot"), "system_prompt_file": str(tmp_path / "system")}
    own = {"prompt_file": [None, str(tmp_path / "choice")], "system_prompt_file": [None, "none"]}
    plan = plan_for(paths, tokenizer_folder, algorithm="grpo", data={"default": default}, **own)
    prepared = prepare(plan)
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nSolve: {x}?\nUse \\boxed{}.<" in prompt_of(prepared)
    assert [turn["content"] for turn in prepared.train.prompt(1).content] == ["Solve: a\nUse \\boxed{}.", "b", "c"]
    assert prepared.train.prompt(2).content == "Half of 18?\n8\n9" and "brief" not in prompt_of(prepared, 2)
    (tmp_path / "cot").write_text("Changed: {}")
    changed = prepare(plan)
    assert "Changed: {x}?" in prompt_of(changed) and changed.train.fingerprint != prepared.train.fingerprint


@pytest.mark.parametrize(
    ("text", "cause"),
    [("No place", "has 0"), ("{} {}", "has 2"), ("{}\\boxed{}", "would be filled in"), ('{} as {"a": 1}', "twice")],
)
def test_a_prompt_file_with_no_one_place_for_the_question_is_refused(load_rows, tmp_path, text, cause):
    (tmp_path / "prompt.txt").write_text(text)
    with pytest.raises(SettingsError, match=cause):
        load_rows([SUM], data={"default": {"prompt_file": str(tmp_path / "prompt.txt")}})
