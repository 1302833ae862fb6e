"""Mistakes in the settings show together, early, and with a fix that works."""

import re
import sys

import pytest
import yaml

from nemo_rl_lite.cli import main
from nemo_rl_lite.errors import SettingsError
from tests.jobs import GRPO, MEGATRON, REWARDS, SFT, finished
from tests.worker.test_weights import changed


@pytest.fixture
def refusal(job, capsys):
    def message(*settings, more=(), **short):
        assert main([*job.arguments(*settings, **short), *more]) == 2
        assert not job.folder.exists()
        return capsys.readouterr().err

    return message


def test_five_mistakes_are_one_message_before_ray_or_torch_is_imported(job):
    wrong = {"grpo.num_prompts": 4, "seed": -1, "data.train.data_path": "/no/such.jsonl", "tp": 3, "length": 10**6}
    command = job.command(GRPO, wrong)
    error = finished([sys.executable, "-X", "importtime", *command[1:]], status=2).stderr
    assert "5 mistakes in the settings" in error
    assert error.count("Fix: ") == 5
    assert "Traceback" not in error
    assert not re.search(r"\| +(ray|torch|transformers)$", error, re.MULTILINE)


def test_a_wrong_divisor_is_told_the_right_one_and_its_source(refusal):
    assert "a multiple of 16 = 2 x CP 2 x TP 4 (SP on)" in refusal(SFT, tp=4, sp=True, cp=2, divisor=4)


def test_an_added_key_is_not_dropped(refusal):
    assert f"did you mean {MEGATRON}.optimizer.lr?" in refusal(SFT, more=[f"+{MEGATRON}.optimizer.lrr=0.1"])


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({"tp": 2, "workers": 3}, "not a multiple of TP x CP"),
        ({"tp": 3}, "divide the model's 4 attention heads"),
        ({"length": 5000}, "at most 4096 tokens"),
        ({"policy.train_global_batch_size": 5}, "divide a step's 12 samples"),
        ({"precision": "bf16"}, "must be 'float32' or 'bfloat16'"),
        ({"policy.generation.top_p": 1.5}, "less than or equal to 1"),
        ({"sft.max_num_steps": 3}, "no effect with algorithm=grpo"),
        ({f"{MEGATRON}.fp8_cfg.enabled": True}, "FP8 needs GPUs"),
        ({"cluster.num_nodes": 2}, "Several nodes need Slurm"),
    ],
    ids=str,
)
def test_the_value_that_a_message_offers_works(job, settings, rule):
    with pytest.raises(SettingsError, match=rule) as refused:
        job.plan(GRPO, settings)
    [mistake] = refused.value.mistakes
    key, value = re.findall(r"([\w.]+)=([\w.]+)", mistake.fix)[-1]
    assert job.plan(GRPO, job.settings(settings) | {key: yaml.safe_load(value)})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env.rewards": ["no_such_module:reward"]}, "No module named 'no_such_module'"),
        ({"env.rewards": [f"{REWARDS}:needs_level"]}, "needs the column 'level'"),
        ({"device": "cuda", "workers": 64}, "This machine shows"),
        ({"policy.model_name": "/no/such/model"}, "There is no folder"),
    ],
    ids=str,
)
def test_what_is_missing_is_named(refusal, settings, cause):
    assert cause in refusal(GRPO, settings)


def test_a_machine_that_a_save_would_overfill_is_refused_before_the_run(refusal, monkeypatch):
    monkeypatch.setattr("nemo_rl_lite.preflight.host_memory.host_memory", lambda: 2**16)
    assert "A save copies" in refusal(SFT)


def test_an_architecture_that_no_backend_has_is_named(refusal, model, tmp_path):
    folder = changed(model, tmp_path, model_type="gemma99")
    assert "has no model type 'gemma99'" in refusal(SFT, {"policy.model_name": str(folder)})


def test_a_time_that_yaml_has_read_as_a_number_is_refused(refusal, tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/own.yaml").write_text(
        "# @package _global_\ncheckpointing:\n  checkpoint_must_save_by: 1:00:00:00"
    )
    assert "must be in quotes" in refusal(SFT, more=["+recipe=own", f"--config-dir={tmp_path}"])


def test_as_many_new_tokens_as_the_total_length_means_as_many_as_fit(job):
    job.run(GRPO, {"policy.generation.max_new_tokens": 48, "grpo.max_num_steps": 1}, length=48)
    assert 6 < job.lines()[0]["train/completion_length"] < 48
