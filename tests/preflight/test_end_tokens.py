"""The warning that LoRA cannot teach a model to stop."""

import shutil
from dataclasses import replace

import pytest

from nemo_rl_lite.driver.run import prepared
from tests.jobs import MEGATRON, SFT


@pytest.mark.parametrize(("distance", "is_trained"), [(1, True), (0.136, True), (0.014, False), (0, False)])
def test_lora_warns_if_it_cannot_teach_the_end_of_a_turn(job, tmp_path, capsys, distance, is_trained):
    """The distances from unused tokens include those of SmolLM2-135M's instruct model and of its base."""
    from safetensors.torch import load_file, save_file

    model = shutil.copytree(job.model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    end = head[3]
    aside = head[-1] / head[-1].norm()  # 3 is <|im_end|>
    head[-20:] = end + distance * end.norm() * aside
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with prepared(replace(job, model=model).plan(SFT, {f"{MEGATRON}.peft.enabled": True})):
        assert ("<|im_end|>, which ends a turn, is untrained" in capsys.readouterr().err) != is_trained
