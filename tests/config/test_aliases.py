"""The optimizer, the schedule and LoRA have two keys each, and the one that is written last holds."""

import pytest

from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.preflight.schema import parse_settings
from tests.jobs import plan_for

KEYS = ["policy.optimizer.lr", "policy.megatron_cfg.optimizer.lr"]
IN_YAML = {KEYS[0]: "policy: {optimizer: {lr: %s}}", KEYS[1]: "policy: {megatron_cfg: {optimizer: {lr: %s}}}"}


def composed(folder, *overrides):
    composer = Composer(folder)
    settings, issues = parse_settings(composer.settings(composer.points(overrides, sweep=False)[0]))
    assert not issues
    return settings


@pytest.mark.parametrize(("first", "second"), [KEYS, KEYS[::-1]])
def test_a_later_file_and_then_the_command_line_win_under_either_key(tmp_path, first, second):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/base.yaml").write_text(f"# @package _global_\n{IN_YAML[first] % 0.1}")
    (tmp_path / "recipe/mine.yaml").write_text(
        f"# @package _global_\ndefaults: [base, _self_]\n{IN_YAML[second] % 0.2}"
    )
    assert [composed(tmp_path, "+recipe=mine").at(key) for key in KEYS] == [0.2, 0.2]
    settings = composed(tmp_path, "+recipe=mine", f"{first}=0.3", f"policy.optimizer.min_lr=${{{second}}}")
    assert [settings.at(key) for key in KEYS] == [0.3, 0.3]
    assert settings.model_dump()["policy"]["megatron_cfg"]["optimizer"]["min_lr"] == 0.3


@pytest.mark.parametrize("key", ["policy.lora.dim", "policy.megatron_cfg.peft.dim"])
@pytest.mark.parametrize("value", [0, 4], ids=["out of range", "with no effect"])
def test_a_mistake_is_reported_once_under_the_key_that_was_typed(model, key, value):
    with pytest.raises(SettingsError) as raised:
        plan_for(model, {key: value})
    assert [issue.key for issue in raised.value.mistakes] == [key]


def test_two_values_for_one_setting_are_refused(model):
    with pytest.raises(SettingsError, match=r"same setting as policy.megatron_cfg.optimizer.lr, which is 0.2"):
        plan_for(model, {KEYS[0]: 0.1, KEYS[1]: 0.2})
