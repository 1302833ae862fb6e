"""Mistakes show together, early, and with a way out. Holds P4 and R7."""

import re
import shutil
import sys
from dataclasses import replace

import pytest
import yaml

from nemo_rl_lite.cli import main
from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.driver.run import prepared, run
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.preflight.schema import parse_settings
from tests.data.fixtures import write_jsonl
from tests.jobs import GRPO, MEGATRON, REWARDS, SFT, finished
from tests.worker.test_parity import changed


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
    assert "5 mistakes in the settings" in error and error.count("Fix: ") == 5 and "Traceback" not in error
    assert not re.search(r"\| +(ray|torch|transformers)$", error, re.MULTILINE)


def test_p4_a_wrong_divisor_is_told_the_right_one_and_its_source(refusal):
    assert "a multiple of 16 = 2 x CP 2 x TP 4 (SP on)" in refusal(SFT, tp=4, sp=True, cp=2, divisor=4)


def test_r7_an_added_key_is_not_dropped(refusal):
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


def test_an_unsupported_architecture_is_named(refusal, model, tmp_path):
    folder = changed(model, tmp_path, model_type="gemma3")
    assert "'gemma3' is not supported" in refusal(SFT, {"policy.model_name": str(folder)})


@pytest.mark.parametrize(("given", "divisor"), [(None, 16), (f"${{mul:${{{MEGATRON}.context_parallel_size}},8}}", 32)])
def test_cfg_job_resolve_prints_the_divisor(capsys, given, divisor):
    own = [f"policy.make_sequence_length_divisible_by={given}"] if given else []
    assert main(["parallel=tp2_cp4", *own, "--cfg", "job", "--resolve"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["policy"]["make_sequence_length_divisible_by"] == divisor


@pytest.mark.parametrize(("time", "seconds"), [("10", 150), ("10:40", 160), ("0:20:00", 300), ("1-0", 600)])
def test_a_short_slurm_job_is_not_stopped_at_its_start(job, capsys, time, seconds):
    assert main(job.arguments(SFT, {"cluster": "slurm", "cluster.slurm.time": time}, dry_run=True)) == 0
    assert f"--signal=B:USR1@{seconds}\n" in capsys.readouterr().out


def test_a_time_that_yaml_has_read_as_a_number_is_refused(refusal, tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/own.yaml").write_text(
        "# @package _global_\ncheckpointing:\n  checkpoint_must_save_by: 1:00:00:00"
    )
    assert "must be in quotes" in refusal(SFT, more=["+recipe=own", f"--config-dir={tmp_path}"])


def test_a_dry_run_needs_no_weights_and_shows_the_plan(job, model, tmp_path, capsys):
    (changed(model, tmp_path) / "model.safetensors").unlink()
    settings = {"policy.model_name": str(tmp_path / "model"), "device": "cuda", "dry_run": True}
    assert main(job.arguments(SFT, settings, cp=2, length=28)) == 0
    shown = capsys.readouterr().out
    assert "sequences to 4 = 2 x CP 2" in shown and "⟦It is 0<|im_end|>⟧" in shown and "GiB a worker" in shown
    assert re.search(r"[1-9] dropped", shown) and re.search(r"\d% of the first step's tokens", shown)
    assert job.lines("preview.jsonl") and not job.lines()


def composed(*overrides, config_dir=None):
    composer = Composer(config_dir)
    settings, mistakes = parse_settings(composer.settings(composer.points(overrides, sweep=False)[0]))
    assert not mistakes
    return settings


def test_a_newline_in_a_stop_string_is_one_and_latex_stays():
    settings = composed(r"""policy.generation.stop_strings=["\n\n",'\nUser:',"\\boxed","\text"]""")
    assert settings.policy.generation.stop_strings[:2] == ["\n\n", "\nUser:"]
    assert settings.policy.generation.stop_strings[2:] == [r"\\boxed", r"\text"]


def test_a_tilde_in_a_recipe_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("# @package _global_\noutput_dir: ~/x\npolicy: {model_name: ~/m}")
    settings = composed("+recipe=mine", config_dir=tmp_path)
    assert (settings.output_dir, settings.policy.model_name) == (str(tmp_path / "x"), str(tmp_path / "m"))


def test_the_settings_that_a_run_writes_load_again_as_they_were(job, tmp_path):
    plan = job.plan(GRPO, {"dry_run": True, "policy.generation.stop_strings": ["${x}", "\\${y}", "a\\b"]}, divisor=1)
    run(plan, None)
    (tmp_path / "recipe").mkdir()
    shutil.copy(job.folder / "config.yaml", tmp_path / "recipe/again.yaml")
    assert composed("+recipe=again", config_dir=tmp_path) == plan.settings


def test_the_training_data_may_be_a_list_of_sources(tmp_path):
    sources = "[{data_path: a.jsonl, prompt_file: p.txt}, {data_path: b.jsonl, input_key: q}]"
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(f"# @package _global_\ndata:\n  train: {sources}")
    for given in (["+recipe=mine"], ["data=gsm8k", f"data.train={sources}"]):
        train = composed(*given, "data.train.weights=[1,2]", config_dir=tmp_path).data.train
        assert (train.data_path, train.weights, train.subset) == (["a.jsonl", "b.jsonl"], [1, 2], None)
        assert (train.prompt_file, train.input_key) == (["p.txt", None], [None, "q"])


def test_as_many_new_tokens_as_the_total_length_means_as_many_as_fit(job):
    job.run(GRPO, {"policy.generation.max_new_tokens": 48, "grpo.max_num_steps": 1}, length=48)
    assert 6 < job.lines()[0]["train/completion_length"] < 48


def test_the_summary_names_every_column(job, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "a", "answer": "b</s>", "level": 3}])
    replace(job, rows=rows).run(SFT, dry_run=True)
    said = capsys.readouterr()
    assert "columns used: answer, question; not used: level" in said.out
    assert "Warning: " in said.err and "</s> in a row stays text" in said.err


@pytest.mark.parametrize(("distance", "is_trained"), [(1, True), (0.136, True), (0.014, False), (0, False)])
def test_lora_warns_if_it_cannot_teach_the_end_of_a_turn(job, tmp_path, capsys, distance, is_trained):
    """The distances from unused tokens include those of SmolLM2-135M's instruct model and of its base."""
    from safetensors.torch import load_file, save_file

    model = shutil.copytree(job.model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    end, aside = head[3], head[-1] / head[-1].norm()  # 3 is <|im_end|>
    head[-20:] = end + distance * end.norm() * aside
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with prepared(replace(job, model=model).plan(SFT, {f"{MEGATRON}.peft.enabled": True})):
        assert ("<|im_end|>, which ends a turn, is untrained" in capsys.readouterr().err) != is_trained
