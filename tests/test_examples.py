"""Every example takes a step, as its docs give it but on a tiny model."""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from nemo_rl_lite import api
from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.driver.run import run
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.preflight import make_plan
from tests.data.fixtures import write_jsonl
from tests.jobs import GRPO, MEGATRON, ROOT, finished
from tests.ranks import forked
from tests.rollouts import script_the_model
from tests.tiny import hf_logprobs, load_hf, save_tiny_model

EXAMPLES = ROOT / "examples"


def test_the_custom_reward_scores_every_sample(job):
    line = job.run(GRPO, {"env.rewards": [f"{EXAMPLES}/custom_reward.py:right_and_brief"]}).lines()[0]
    assert line["train/reward_failures"] == 0 and line["train/rewards/right_and_brief"] == line["train/reward"] < 0


def test_the_calculator_is_called_and_only_sampled_tokens_are_trained_across_turns(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(EXAMPLES)
    finished([sys.executable, "examples/calculator/make_data.py"])
    composer = Composer(EXAMPLES / "calculator")

    def run_recipe(recipe, *overrides):
        [point] = composer.points([f"+recipe={recipe}", "cluster.device=cpu", *overrides], sweep=False)
        run(make_plan(composer.settings(point)), forked)

    model = save_tiny_model("qwen3", tmp_path / "model", hidden_size=128, intermediate_size=256, head_dim=32)
    warm_up = ["sft.max_num_steps=60", f"{MEGATRON}.optimizer.lr=6e-3"]
    run_recipe("calculator-warm-up", f"policy.model_name={model}", *warm_up)
    run_recipe("calculator", "grpo.max_num_steps=1", "grpo.max_val_samples=2", "policy.generation.max_new_tokens=96")
    line = job.named("outputs/calculator").lines()[-1]
    assert line["train/tool_calls"] > 0 and line["train/logprob_error"] < 1e-4
    assert line["train/tokens"] == pytest.approx(32 * line["train/completion_length"])


def test_the_guessing_game_takes_a_step_and_validates_on_other_words(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(EXAMPLES)
    finished([sys.executable, "examples/secret_word/make_data.py"])
    train, validation = (
        {word for row in lines.read(Path(f"outputs/secret-word-data/{split}.jsonl")) for word in row["words"]}
        for split in ("train", "validation")
    )
    assert train.isdisjoint(validation)

    script_the_model(
        monkeypatch, lambda episode: episode.prompt.start["row"]["words"][len(episode.turns)] + "<|im_end|>"
    )
    composer = Composer(EXAMPLES / "secret_word")
    small = [
        "grpo.max_num_steps=1",
        "grpo.num_generations_per_prompt=2",
        "grpo.max_val_samples=2",
        "data.shuffle=false",
    ]
    small += [f"policy.model_name={job.model}", "policy.max_total_sequence_length=512", "cluster.device=cpu"]
    [point] = composer.points(["+recipe=secret-word", *small], sweep=False)
    run(make_plan(composer.settings(point)), forked)
    rows = list(lines.read(Path("outputs/secret-word-data/train.jsonl")))[:6]
    expected = np.mean([[1, 0.75, 0.5, 0][row["words"].index(row["secret"])] for row in rows])
    assert job.named("outputs/secret-word").lines()[-1]["train/reward"] == pytest.approx(expected)


def test_dpo_prefers_the_chosen_replies(job, tmp_path):
    pairs = [{"prompt": f"What is {at}?", "chosen": "It is warm", "rejected": f"No {at}"} for at in range(8)]
    settings = [f"policy.model_name={job.model}", f"output_dir={job.folder}", "cluster.device=cpu"]
    options = ["--steps=3", "--lr=1e-2"]
    output = finished(
        [sys.executable, EXAMPLES / "dpo.py", write_jsonl(tmp_path / "pairs.jsonl", pairs), *options, *settings]
    ).stdout
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert losses[0] == pytest.approx(0.6931, abs=1e-3) and losses[-1] < 0.5
    assert load_hf(job.folder / "hf") and len((EXAMPLES / "dpo.py").read_text().splitlines()) < 100


def test_simpo_is_the_api_pages_and_starts_at_the_papers_loss(job, pairs, monkeypatch, capsys):
    script = EXAMPLES / "simpo.py"
    assert script.read_text() in (ROOT / "docs/api.md").read_text()
    monkeypatch.setattr(api, "on_ray", forked)
    settings = [f"policy.model_name={job.model}", f"output_dir={job.folder}", "cluster.device=cpu", "parallel=cp2"]
    monkeypatch.setattr(sys, "argv", [str(script), str(pairs), *settings])
    exec(script.read_text(), {"__name__": "__main__"})

    model = load_hf(job.model)
    train = prepare(replace(job, rows=pairs).plan(algorithm="dpo")).train
    means = torch.tensor([[hf_logprobs(model, one).mean().item() for one in train.pair(row, 0)] for row in range(8)])
    expected = -torch.nn.functional.logsigmoid(2 * (means[:, 0] - means[:, 1]) - 1).mean().item()
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(expected, abs=1e-4)


def test_the_quickstart_s_data_is_what_its_script_makes(tmp_path):
    (tmp_path / "examples").mkdir()
    (tmp_path / "configs/data").mkdir(parents=True)
    script = tmp_path / "examples/make.py"
    script.write_bytes((EXAMPLES / "make_counting_data.py").read_bytes())
    finished([sys.executable, script])
    for folder, split in product(("counting", "counting_pairs"), ("train", "validation")):
        name = f"configs/data/{folder}/{split}.jsonl"
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()
