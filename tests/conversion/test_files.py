"""Inheritance, interpolations, and telling our recipes from NeMo-RL's configs."""

import pytest
import yaml

from nemo_rl_lite.cli import main
from nemo_rl_lite.config.compose import CONFIGS, Composer
from nemo_rl_lite.errors import UserError
from tests.conversion.nemo import GRPO, given_by, settings_of, write


def test_a_file_inherits_from_its_defaults_and_interpolations_see_what_is_typed(tmp_path):
    write(tmp_path / "base.yaml", GRPO, {"data.train.split": "other", "data.train.dataset_name": "gsm8k"})
    write(tmp_path / "later.yaml", {"grpo.seed": 8, "grpo.num_prompts_per_step": 3})
    child = {
        "defaults": ["../base.yaml", "../later.yaml"],
        "grpo.num_prompts_per_step": 5,
        "policy.train_global_batch_size": "${mul:${grpo.num_prompts_per_step}, ${grpo.num_generations_per_prompt}}",
        "policy.generation.max_new_tokens": "${max:${sub:${policy.max_total_sequence_length}, 28}, ${add:1, 2}}",
        "data": {"_override_": True, "train": {"dataset_name": "gsm8k"}},
    }
    write(tmp_path / "recipes/child.yaml", child)
    file = write(tmp_path / "recipes/grandchild.yaml", {"defaults": "child.yaml"})
    settings = settings_of(file, "grpo.num_generations_per_prompt=6")
    assert (settings.seed, settings.policy.train_global_batch_size) == (8, 30)
    assert settings.policy.generation.max_new_tokens == 100
    assert settings.data.train.split == "train"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"defaults: gone.yaml", "inherits from .*gone.yaml, and there is no such file"),
        (b"defaults: a.yaml", "among its own defaults"),
        (b"grpo: [", "cannot be read"),
        (b"grpo: \xff", "cannot be read"),
        (b"- 1", "holds a list"),
        (b"grpo: {seed: 1}\nsft: {seed: 1}", "has grpo and sft"),
        (b"grpo:\n  seed: ${oc.env:NO_SUCH_VARIABLE}", "(?s)grpo.seed.*NO_SUCH_VARIABLE"),
        (b"grpo: {seed: 1, max_num_steps: many}", "grpo.max_num_steps must be a number"),
    ],
)
def test_a_broken_file_gets_a_message(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        given_by(tmp_path / "a.yaml")


def test_a_file_from_windows_is_the_same(tmp_path):
    file = write(tmp_path / "a.yaml", GRPO)
    expected = settings_of(file)
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert settings_of(file) == expected


def test_a_recipe_of_ours_runs_by_its_path_as_by_its_name():
    composer = Composer()
    by_name = composer.settings(composer.points(["+recipe=dpo-smollm2-135m", "seed=3"], sweep=False)[0])
    assert given_by(CONFIGS / "recipe/dpo-smollm2-135m.yaml", "seed=3") == by_name


def test_what_convert_prints_gives_the_same_settings(tmp_path, capsys):
    template = "{{ '\\${x}' }}{% for m in messages %}{{ m.content }}{% endfor %}"
    file = write(tmp_path / "a.yaml", GRPO, {"policy.tokenizer.chat_template": template})
    typed = ["grpo.seed=3", "policy.kernels.cuda_graphs=false"]
    assert main(["convert", str(file), *typed]) == 0
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["policy"]["tokenizer"].keys() == {"chat_template"}
    (tmp_path / "b.yaml").write_text(printed)
    assert settings_of(tmp_path / "b.yaml", "output_dir=x") == settings_of(file, *typed, "output_dir=x")
    assert main(["convert", str(tmp_path / "b.yaml")]) == 2
    with_groups = settings_of(tmp_path / "b.yaml", "model=smollm2-135m", "data=gsm8k")
    assert "SmolLM2" in with_groups.policy.model_name
    assert (with_groups.data.train.data_path, with_groups.data.train.input_key) == ("openai/gsm8k", None)


def test_a_sweep_converts_each_point(tmp_path, capsys):
    file = write(tmp_path / "a.yaml", GRPO)
    assert main(["--config", str(file), "-m", "policy.optimizer.kwargs.lr=0.1,0.2", "--cfg", "job"]) == 0
    output = capsys.readouterr()
    assert [point["policy"]["optimizer"]["lr"] for point in yaml.safe_load_all(output.out)] == [0.1, 0.2]
    assert output.err.count("is read as a NeMo-RL config") == 1
