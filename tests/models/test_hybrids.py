"""The files of models with recurrent layers: as publishers and as transformers store them, and on their way back."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_lite.cli import main
from nemo_rl_lite.data.tokenization.tokenizer_files import model_stop_ids
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.models.families import read_architecture, transformers_config
from tests.data.fixtures import save_model
from tests.jobs import GRPO, MEGATRON, ROOT, SFT, assert_same_run, plan_for, stop_after
from tests.ranks import policy_for
from tests.tiny import load_hf, random_samples, save_tiny_model, weights_in
from tests.worker.probes import assert_hf_gives
from tests.worker.test_weights import changed

REAL_CONFIGS = ROOT.parent / "shared/data/model_configs"
MTP = {
    "mtp.fc.weight": torch.ones(2, 3, dtype=torch.float16),
    "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.ones(3),
}


def causal_lm(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def published(models, tmp_path_factory):
    """Qwen3.5 with all that its repository holds beside the language model."""
    folder = shutil.copytree(models("qwen3_5_moe"), tmp_path_factory.mktemp("published") / "model")
    save_file(weights_in(folder) | MTP, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return folder


@pytest.mark.parametrize("lora", [False, True])
def test_both_exports_carry_the_vision_tower_and_mtp_unchanged(job, published, tmp_path, lora):
    settings = SFT | {f"{MEGATRON}.peft.enabled": lora, "precision": "bfloat16", "sft.max_num_steps": 1}
    job = replace(job, model=published).run(settings)
    assert main(["export", str(job.folder / "checkpoints/step_1"), str(tmp_path / "out")]) == 0
    original = weights_in(published)
    exported = weights_in(job.folder / "hf")
    torch.testing.assert_close(weights_in(tmp_path / "out"), exported, atol=0, rtol=0)
    assert exported.keys() == original.keys()
    carried = [name for name in original if name.startswith(("mtp.", "model.visual."))]
    assert len(carried) > len(MTP)
    for name in carried:
        torch.testing.assert_close(exported[name], original[name], atol=0, rtol=0)
    assert exported["model.language_model.layers.0.linear_attn.A_log"].dtype == torch.float32
    for folder in (job.folder / "hf", tmp_path / "out"):
        assert (folder / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
        assert causal_lm(folder).dtype == load_hf(folder, dtype="auto").dtype == torch.bfloat16


def test_peft_refuses_to_load_a_wrappers_adapters_onto_its_bare_language_model(published, tmp_path):
    from peft import PeftModel

    with policy_for(plan_for(published, {f"{MEGATRON}.peft.enabled": True})) as policy:
        policy.export_hf(tmp_path / "hf")
    with pytest.raises(ValueError, match="target"):
        PeftModel.from_pretrained(causal_lm(published), tmp_path / "hf/adapter")


@pytest.mark.parametrize(
    ("family", "load", "original_format"),
    [
        ("qwen3_5_moe", load_hf, True),
        ("qwen3_5_moe", causal_lm, True),
        ("qwen3_5", causal_lm, False),
        ("nemotron_h", causal_lm, False),
    ],
)
def test_a_model_that_transformers_has_loaded_and_saved_again_is_read(models, family, load, original_format, tmp_path):
    oracle = load(models(family))
    oracle.save_pretrained(tmp_path / "saved", save_original_format=original_format)
    save_model(tmp_path / "saved")
    samples = random_samples(groups=())
    with policy_for(plan_for(tmp_path / "saved")) as policy:
        logprobs = policy.logprobs(samples)
        policy.export_hf(tmp_path / "hf")
    assert_hf_gives(oracle, samples, logprobs)
    assert_hf_gives(load(tmp_path / "hf"), samples, logprobs)


def test_nemotrons_time_step_has_no_floor_as_in_nvidias_own_code(models, tmp_path):
    samples = random_samples(groups=())
    with policy_for(plan_for(changed(models("nemotron_h"), tmp_path, time_step_min=0.7))) as policy:
        assert_hf_gives(load_hf(models("nemotron_h")), samples, policy.logprobs(samples))


@pytest.mark.parametrize(
    ("family", "first_layout", "precision"),
    [("nemotron_moe", {"tp": 2, "sp": True, "ep": 2}, "float32"), ("qwen3_next", {"workers": 2}, "bfloat16")],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(job, models, family, first_layout, precision):
    """In float32 it resumes in another layout. In bfloat16, some parameters are in float32 beside the others."""
    job = replace(job, model=models(family))
    settings = GRPO | {"kl": 0.1, "precision": precision} | (first_layout if precision == "bfloat16" else {})
    stop_after(job, 1, settings, first_layout)
    assert_same_run(job.run(settings), job.named("whole").run(settings))
    assert all(line["train/logprob_error"] < (1e-4 if precision == "float32" else 0.1) for line in job.lines())


@pytest.mark.parametrize(
    ("family", "shape", "layout"),
    [
        ("nemotron_h", {"n_groups": 8, "mamba_num_heads": 16, "num_key_value_heads": 8}, {"tp": 8, "sp": True}),
        ("qwen3_5", {"num_key_value_heads": 4}, {"tp": 4, "sp": True, "recompute": True}),
        pytest.param(
            "qwen3_5_moe",
            {"num_experts": 16},
            {"tp": 2, "sp": True, "cp": 2, "ep": 16, "recompute": True},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["nano-v2-12b", "qwen3.5-9b", "qwen3.5-35b"],
)
def test_a_recipes_layout_gives_the_run_of_one_rank(job, family, shape, layout, tmp_path):
    job = replace(job, model=save_tiny_model(family, tmp_path / "model", num_attention_heads=8, **shape))
    settings = GRPO | {"grpo.max_num_steps": 1, "checkpointing.enabled": False}
    assert_same_run(job.run(settings, layout), job.named("one").run(settings))


@pytest.mark.parametrize(
    ("family", "config", "settings", "rule"),
    [
        ("nemotron_h", {"n_groups": 3}, {"tp": 2}, "divide the model's 3 Mamba groups"),
        ("qwen3_5", {}, {"tp": 2, "cp": 4}, "the 6 heads of a recurrent layer(.|\n)*context_parallel_size=3"),
        ("nemotron_h", {"time_step_limit": [0, 0.1]}, {}, "time_step_limit"),
        ("nemotron_h", {"layers_block_type": ["mamba", "conv"]}, {}, "unknown type 'conv'"),
        ("nemotron_moe", {"moe_latent_size": 8}, {}, "moe_latent_size=8"),
        ("qwen2", {}, {"policy.generation.recurrent_states": 9}, "no recurrent layers"),
    ],
    ids=str,
)
def test_what_megatron_would_not_compute_rightly_is_refused(models, tmp_path, family, config, settings, rule):
    with pytest.raises(SettingsError, match=rule):
        plan_for(changed(models(family), tmp_path, **config), settings, {"policy.dtensor_cfg.enabled": False})


@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="The published configs are not here.")
@pytest.mark.parametrize(
    "name", ["Qwen--Qwen3.5-27B", "Qwen--Qwen3.5-35B-A3B", "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"]
)
def test_a_published_config_gives_transformers_number_of_parameters_and_its_stop_token(name, tmp_path):
    from transformers import AutoModelForCausalLM

    file = shutil.copy(REAL_CONFIGS / f"{name}.json", tmp_path / "config.json")
    config = transformers_config(file, json.loads(file.read_text())["model_type"])
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    matrices = [tensor for name, tensor in parameters if min(tensor.shape[-2:]) > 1 and tensor.ndim > 1]
    assert read_architecture(file).parameters == sum(matrix.numel() for matrix in matrices)
    assert model_stop_ids(tmp_path) == [config.get_text_config().eos_token_id]
