"""Settings from the command line and from recipes reach the schema as they were meant."""

import shutil

import pytest
import yaml

from nemo_rl_lite.cli import main
from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.driver.run import run
from nemo_rl_lite.preflight.schema import parse_settings
from tests.jobs import GRPO, MEGATRON


def composed(*overrides, config_dir=None):
    composer = Composer(config_dir)
    settings, mistakes = parse_settings(composer.settings(composer.points(overrides, sweep=False)[0]))
    assert not mistakes
    return settings


@pytest.mark.parametrize(("given", "divisor"), [(None, 16), (f"${{mul:${{{MEGATRON}.context_parallel_size}},8}}", 32)])
def test_cfg_job_resolve_prints_the_divisor(capsys, given, divisor):
    own = [f"policy.make_sequence_length_divisible_by={given}"] if given else []
    assert main(["parallel=tp2_cp4", *own, "--cfg", "job", "--resolve"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["policy"]["make_sequence_length_divisible_by"] == divisor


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
