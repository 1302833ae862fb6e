"""Whole runs on a GPU, across features and layouts. Ranks share a GPU where there are too few."""

import math
from dataclasses import replace

import pytest

from nemo_rl_lite.config.policy import KernelsConfig
from nemo_rl_lite.doctor.models import SHAPES, save_models
from nemo_rl_lite.driver.run import run
from tests.jobs import GRPO, MEGATRON, SFT, apart, assert_same_run, lagging, stop_after
from tests.ranks import forked
from tests.tiny import save_classifier, save_model, save_tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("many_gpus")]
GENERATION = "policy.generation"
FP8 = f"{MEGATRON}.fp8_cfg"
ON_GPU = {"device": "cuda", "workers": 1, "lr": 1e-4}
RUN = GRPO | ON_GPU | {f"{GENERATION}.max_new_tokens": 40, "grpo.max_num_steps": 3}
LORA = {f"{MEGATRON}.peft.enabled": True, "kl": 0.1}
NO_ENGINE = {"policy.kernels.transformer_engine": False}
NO_TRITON = {f"policy.kernels.{name}": is_on for name, is_on in KernelsConfig().without_triton()}
ROUTERS = {"policy.router_replay.enabled": True, f"{MEGATRON}.moe_aux_loss_coeff": 0.01}
CASES = {
    "reference model and recompute": ("qwen3", {"kl": 0.1, "recompute": True}),
    "truncated, in two updates": ("qwen3", {f"{GENERATION}.top_p": 0.9, "policy.train_global_batch_size": 6}),
    "LoRA": ("qwen3", LORA),
    "preemption": ("qwen3", {f"{GENERATION}.kv_cache_tokens": 320}),
    "no Triton": ("qwen3_moe", NO_TRITON | NO_ENGINE),
    "FP8 delayed": ("qwen3", {f"{FP8}.enabled": True, f"{FP8}.fp8_recipe": "delayed"}),
    "FP8 blockwise": ("qwen3", {f"{FP8}.enabled": True, f"{FP8}.fp8_recipe": "blockwise"}),
    "late gather": ("qwen3", {"workers": 2, f"{MEGATRON}.distributed_data_parallel_config.overlap_param_gather": True}),
    "TP x CP": ("qwen3", {"tp": 2, "cp": 2, "workers": 4}),
    "experts with LoRA": ("deepseek_v3", LORA | {"recompute": True}),
    "experts with LoRA, no engine": ("gpt_oss", LORA | NO_ENGINE),
    "ranks that hold only padding": ("gpt_oss", {"tp": 2, "sp": True, "ep": 2, "workers": 2, "divisor": 128}),
    "PP x EP with replay": ("qwen3_moe", ROUTERS | {"pp": 2, "ep": 2, "workers": 4}),
    "samplers apart, in flight": ("qwen3", apart(2) | lagging(1, in_flight=True) | {"sampler_tp": 2, "workers": 3}),
    "samplers apart, with LoRA": ("qwen3_moe", apart(2) | lagging(1) | LORA | {"sampler_ep": 2, "workers": 3}),
}


@pytest.fixture
def wide(job, tmp_path):
    """From a family, a job on a model with heads of a real size."""

    def on(family):
        if family in SHAPES:
            save_models([family], tmp_path)
            save_model(tmp_path / family)
        else:
            save_tiny_model(family, tmp_path / family, hidden_size=256, intermediate_size=512, head_dim=64)
        return replace(job, model=tmp_path / family)

    return on


def assert_sampler_and_trainer_agree(job, limit=0.05):
    assert len(job.lines()) == 3
    for line in job.lines():
        assert 0 < line["train/grad_norm"] < math.inf and line["train/logprob_error"] < limit, line


@pytest.mark.parametrize("case", CASES)
def test_grpo_runs(wide, case):
    family, settings = CASES[case]
    assert_sampler_and_trainer_agree(wide(family).run(RUN, settings), 0.2 if "FP8" in case else 0.05)


def test_the_cache_and_the_gradients_take_turns_where_both_do_not_fit(wide):
    job = wide("qwen3")
    run(replace(job.plan(RUN), keeps_cache=False), forked)
    assert_sampler_and_trainer_agree(job)


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral"])
def test_the_other_dense_families_run(wide, family):
    assert_sampler_and_trainer_agree(wide(family).run(RUN))


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_float32_gives_the_cpu_s_run(wide, family):
    job = wide(family)
    settings = RUN | {"precision": "float32"}
    assert_same_run(job.run(settings), job.named("cpu").run(settings, device="cpu"), 1e-3)


@pytest.mark.parametrize("settings", [SFT | ON_GPU | {"sft.max_num_steps": 3}, RUN], ids=["sft", "grpo"])
def test_a_resumed_run_equals_an_unbroken_one(wide, settings):
    job = wide("qwen3")
    stop_after(job, 2, settings)
    assert_same_run(job.run(settings), job.named("unbroken").run(settings), 1e-3)


@pytest.mark.parametrize("algorithm", ["dpo", "rm", "distillation", "grpo"])
def test_pairs_a_teacher_and_a_reward_model_give_the_cpu_s_run(wide, pairs, tmp_path, algorithm):
    job = replace(wide("qwen3"), rows=pairs)
    settings = ON_GPU | {"algorithm": algorithm, f"{algorithm}.max_num_steps": 2, "precision": "float32"}
    if algorithm == "distillation":
        settings |= {"teacher.model_name": str(wide("llama").model), "loss_fn.zero_outside_topk": True}
    if algorithm == "grpo":
        settings |= {"env.reward_model.model_name": str(save_classifier("llama", tmp_path / "reward_model"))}
    if algorithm in ("distillation", "grpo"):
        settings |= {f"{GENERATION}.max_new_tokens": 8}
    in_bfloat16 = job.named("bfloat16").run(settings, precision="bfloat16").lines()
    assert all(0 < line["train/grad_norm"] < math.inf for line in in_bfloat16)
    expected = job.named("cpu").run(settings, device="cpu").lines()
    for line, on_cpu in zip(job.run(settings).lines(), expected, strict=True):
        assert line["train/grad_norm"] == pytest.approx(on_cpu["train/grad_norm"], rel=1e-2)
