"""Preference pairs, in the shapes that TRL, NeMo-RL and public datasets give them."""

import json

import numpy as np
import pandas as pd
import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import assistant, notes_of, runs, user

QUESTION = "What is the weather in Paris?"
GOOD = "It is warm."
BAD = "It is 3"
PAIR = {"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}
WHOLE = {"chosen": [user(QUESTION), assistant(GOOD)], "rejected": [user(QUESTION), assistant(BAD)]}
RANKED = [{"rank": 1, "completion": [assistant(BAD)]}, {"rank": 0, "completion": [assistant(GOOD)]}]
SHAPES = {
    "strings": PAIR,
    "messages": {"prompt": [user(QUESTION)], "chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]},
    "implied": WHOLE,
    "ultrafeedback": {"prompt": QUESTION, **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 8.5},
    "nemo": {"context": [user(QUESTION)], "completions": RANKED},
    "orca": {"system": "", "question": QUESTION, "chosen": GOOD, "rejected": BAD},
    "alpaca": {"instruction": QUESTION, "input": "", "chosen": GOOD, "rejected": BAD},
    "llama-factory": {
        "conversations": [{"from": "human", "value": QUESTION}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "chosen again as messages": {"messages": WHOLE["chosen"], "chosen": GOOD, "rejected": [assistant(BAD)]},
}


def sides(prepared, index=0):
    """Each side's text, with its trained parts in brackets."""
    texts = []
    for sample in prepared.train.pair(index, group=0):
        pieces = runs(lambda ids: prepared.tokenizer.decode([ids], False)[0], sample.tokens, sample.mask)
        texts.append("".join(f"[{text}]" if is_trained else text for is_trained, text in pieces))
    return texts


def chat(reply, earlier=""):
    return f"<s>{earlier}<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n[{reply}<|im_end|>]\n"


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_pair_however_it_is_saved(load, load_rows, tmp_path, shape):
    table = pd.DataFrame([SHAPES[shape]])
    table.to_csv(tmp_path / "rows.csv", index=False)
    table.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.json").write_text(json.dumps([SHAPES[shape]], indent=2), encoding="utf-8-sig")
    loaded = [load(tmp_path / f"rows.{suffix}", algorithm="dpo") for suffix in ("csv", "parquet", "json")]
    for prepared in [load_rows([SHAPES[shape]], algorithm="dpo"), *loaded]:
        assert sides(prepared) == [chat(GOOD), chat(BAD)]
        assert not prepared.warnings
        chosen, rejected = prepared.train.pair(0, group=7)
        assert chosen.group == rejected.group == 7
        assert chosen.prompt_length == rejected.prompt_length == chosen.mask.argmax()


def test_earlier_turns_are_not_trained_and_the_settings_name_columns(load_rows):
    earlier = [user("Hi"), assistant("Hello")]
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    rows = [{key: earlier + turns for key, turns in WHOLE.items()}, PAIR | {"history": [["Hi", "Hello"]]}]
    prepared = load_rows(rows, algorithm="dpo")
    assert sides(prepared, 0) == sides(prepared, 1) == [chat(GOOD, text), chat(BAD, text)]
    row = {"q": QUESTION, "a": GOOD, "b": BAD}
    for chosen, rejected in ("ab", "ba"):  # the cache must tell them apart
        prepared = load_rows([row], algorithm="dpo", input_key="q", chosen_key=chosen, rejected_key=rejected)
        assert sides(prepared) == [chat(row[chosen]), chat(row[rejected])]


def test_two_texts_without_a_prompt_are_trained_from_where_they_part(load_rows):
    rows = [
        {"chosen": "Human: Hi Assistant: warm", "rejected": "Human: Hi Assistant: 3"},
        {"chosen": "a", "rejected": "b"},
    ]
    prepared = load_rows(rows, algorithm="dpo")
    assert sides(prepared) == ["<s>Human: Hi Assistant:[ warm</s>]", "<s>Human: Hi Assistant:[ 3</s>]"]
    assert sides(prepared, 1) == ["<s>[a</s>]", "<s>[b</s>]"]
    assert "the two sides are plain text" in notes_of(prepared)


def test_a_reward_model_gets_the_templates_own_tokens_and_reads_the_last_that_is_not_padding(load_rows, reference):
    chosen, _ = load_rows([PAIR], algorithm="rm").train.pair(0, group=0)
    assert chosen.tokens[:-1].tolist() == reference.apply_chat_template(WHOLE["chosen"])["input_ids"]
    assert np.flatnonzero(chosen.mask).tolist() == [chosen.length - 1]
    chosen, _ = load_rows([PAIR], algorithm="rm", tokenizer={"chat_template": "none"}).train.pair(0, group=0)
    assert chosen.tokens[:-1].tolist() == reference(QUESTION + GOOD)["input_ids"]  # its EOS is its padding too


@pytest.mark.parametrize("algorithm", ["dpo", "rm"])
def test_pairs_that_teach_nothing_or_do_not_fit_are_dropped_and_counted(load_rows, algorithm):
    rows = [
        PAIR,
        PAIR | {"rejected": GOOD},
        PAIR | {"rejected": GOOD + " "},  # the template trims it
        PAIR | {"rejected": None},
        PAIR | {"chosen": " "},
        PAIR | {"prompt": ""},
        PAIR | {"rejected": "x" * 100},
        {"context": [user(QUESTION)], "completions": [entry | {"rank": 0} for entry in RANKED]},
    ]
    prepared = load_rows(rows, algorithm=algorithm, max_length=60)
    assert (len(prepared.train), prepared.train.dropped) == (1, 7)
    assert notes_of(prepared).splitlines() == [
        "dropped, too long for policy.max_total_sequence_length=60 (1 row)",
        "dropped, with no prompt (1 row)",
        "dropped, with no reply to train on (2 rows)",
        "dropped, with the same reply twice (2 rows)",
        "dropped, with two replies of the same rank (1 row)",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": QUESTION, "completion": GOOD}, "No columns hold a preference pair.*chosen_key"),
        ({"context": [user(QUESTION)], "completions": RANKED * 2}, "has 4 entries"),
        ({"context": [user(QUESTION)], "completions": [{"completion": GOOD}] * 2}, "a number as its rank"),
        (WHOLE | {"rejected": BAD}, "One side of the pair is a whole conversation"),
        (WHOLE | {"prompt": "Something else"}, "prompt is in neither"),
        (PAIR | {"prompt": [user(QUESTION), assistant("Well")]}, "ends with a turn of the assistant's"),
        (PAIR | {"images": ["a.png"]}, "only text can be trained"),
        (PAIR | {"weight": 0.5}, "all rows weigh alike"),
        (PAIR | {"context": "Paris is in Texas."}, "which the model would not see"),
    ],
    ids=str,
)
def test_a_row_that_would_be_misread_is_refused_with_its_line(load_rows, row, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        load_rows([PAIR, row], algorithm="dpo")


def test_what_may_be_a_mistake_gets_a_warning(load_rows):
    repeated = PAIR | {"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}
    other_question = WHOLE | {"rejected": [user("Why?"), assistant(BAD)]}
    warnings = load_rows([repeated, other_question, PAIR | {"margin": 2}], algorithm="rm").warnings
    for part in ("both replies begin with the prompt", "no prompt in common", "'margin' is not used"):
        assert any(part in warning for warning in warnings)
