"""What rewards, tools and `samples.jsonl` read of a completion."""

import json

import numpy as np
import pytest

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.data.cache.store import Cache
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.data.tokenization.tokenizer import load_tokenizer
from nemo_rl_lite.replies import Reply, parse
from tests.data.fixtures import TEMPLATE, assistant, save_model, user, write_jsonl
from tests.data.trl_templates import TEMPLATES
from tests.jobs import GRPO, REWARDS, Job
from tests.rollouts import script_the_model
from tests.tiny import save_tiny_model

CHAT = ("<|im_start|>", "<|im_end|>")
HARMONY = ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>", "<|call|>", "<|constrain|>")
HALVE = {"name": "halve", "arguments": {"number": 18}}
CALL = f"<tool_call>{json.dumps(HALVE)}</tool_call>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 9\n", Reply(None, "9", [])),
        ("a</think> 9", Reply("a", "9", [])),
        ("<think>a 9", Reply("a 9", "", [])),
        (f"<think>{CALL}</think>No.", Reply(CALL, "No.", [])),
        (f"First: {CALL}\n{CALL}", Reply(None, "First:", [HALVE, HALVE])),
        ('<tool_call>{"name": "halve", "arguments": "{\\"number\\": 18}"}</tool_call>', Reply(None, "", [HALVE])),
        ('<tool_call>{"name": "halve", "argu', Reply(None, '<tool_call>{"name": "halve", "argu', [])),
        (
            '<|channel|>commentary to=functions.halve <|constrain|>json<|message|>{"number":18}<|call|>',
            Reply(None, "", [HALVE]),
        ),
        (
            '<|tool_calls_section_begin|><|tool_call_begin|>functions.halve:0<|tool_call_argument_begin|>{"number": 18}'
            "<|tool_call_end|><|tool_calls_section_end|>",
            Reply(None, "", [HALVE]),
        ),
        (
            f"<function=write>\n<parameter=text>\n{json.dumps(HALVE)}!\n</parameter>\n</function>",
            Reply(None, "", [{"name": "write", "arguments": {"text": f"{json.dumps(HALVE)}!"}}]),
        ),
    ],
)
def test_each_format_splits_into_reasoning_answer_and_calls(text, expected):
    assert parse(text) == expected


def read(folder, prompt, completion):
    settings = Settings()
    tokenizer = load_tokenizer(settings.policy.tokenizer, str(folder), Cache(settings.data))
    tokens = tokenizer.backend.encode(completion, add_special_tokens=False).ids
    return CompletionReader(tokenizer).texts([tokens], [np.array(Encoder(tokenizer).prompt(Row(prompt)))])[0]


def test_reasoning_is_unfinished_if_the_prompt_opened_it_and_nothing_closes_it(tmp_path):
    save_model(tmp_path / "plain")
    save_model(tmp_path / "opens", template=TEMPLATE.replace("default('')", "default('<think>')"))
    assert read(tmp_path / "opens", "a", "It is 4") == "<think>It is 4"
    assert read(tmp_path / "opens", "a", "So.</think>4") == "So.</think>4"
    assert read(tmp_path / "plain", [user("a"), assistant("<think>Well,")], " 4") == "<think> 4"
    assert read(tmp_path / "plain", "Do not write <think>", "4") == "4"


def test_a_format_that_is_not_known_is_read_by_the_tokenizers_response_template(tmp_path):
    save_model(tmp_path, template=TEMPLATE.replace("<think>", "((").replace("</think>", "))"))
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {"close": "<|im_end|>"}}
    described = {"response_template": {"start_anchor": "<|im_start|>assistant\n", "fields": fields}}
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | described))
    assert parse(read(tmp_path, "a", "((try 1))9<|im_end|>")) == Reply("try 1", "9", [])


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """A run in which the model says `turns`, one after another."""

    def run(template, tokens, turns, settings):
        model = save_tiny_model("qwen2", tmp_path / "model")
        save_model(model, template=template, text="", tokens=tokens)
        script_the_model(monkeypatch, lambda episode: turns[len(episode.turns)])
        rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Half of 18?", "answer": 9.0}])
        sizes = {"grpo.max_num_steps": 1, "grpo.num_prompts_per_step": 1, "policy.generation.max_new_tokens": 2048}
        rewards = {"env.rewards": ["format", "exact_match", "math"]}
        return Job(model, rows, tmp_path / "run").run(GRPO, sizes, rewards, settings, length=2048)

    return run


def test_rewards_tell_reasoning_from_the_answer_though_its_tags_are_special(scripted):
    job = scripted(TEMPLATE, (*CHAT, "<think>", "</think>"), ["<think>try 1</think>9<|im_end|>"], {})
    sample = job.lines("samples.jsonl")[0]
    assert (sample["completion"], sample["reward"]) == ("<think>try 1</think>9", 3)
    assert sample["parsed"] == {"reasoning": "try 1", "answer": "9", "tool_calls": []}


def test_a_harmony_model_calls_a_tool_and_is_graded_on_its_final_channel(scripted):
    reasoning = "<|channel|>analysis<|message|>Not 8.<|end|><|start|>assistant"
    turns = [
        reasoning + '<|channel|>commentary to=functions.halve <|constrain|>json<|message|>{"number":18}<|call|>',
        reasoning + "<|channel|>final<|message|>9<|return|>",
    ]
    job = scripted(
        TEMPLATES["gptoss"], HARMONY, turns, {"env.tools": [f"{REWARDS}:halve"], "grpo.max_rollout_turns": 3}
    )
    sample = job.lines("samples.jsonl")[0]
    assert [turn["content"] for turn in sample["completion"][1:]] == ["9.0", "<think>Not 8.</think>9"]
    assert sample["reward"] == 3
    assert job.lines()[0]["train/tool_calls"] == 1
