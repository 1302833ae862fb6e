"""LoRA against `peft`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils import get_total_norm

from nemo_rl_lite.cli import main
from tests.jobs import GRPO, MEGATRON, STEADY, assert_same_run, plan_for, stop_after
from tests.ranks import policy_for
from tests.tiny import load_hf, random_samples, weights_in
from tests.worker.probes import NLL, UNCLIPPED, assert_hf_gives, assert_same_gradients, gradients, hf_loss
from tests.worker.sampling import assert_trainer_agrees, make_requests

LORA = {f"{MEGATRON}.peft.enabled": True, f"{MEGATRON}.peft.dim": 4}


def train_and_check_export(policy, samples, folder):
    """Makes an update, checks the log-probs of the base, adapted and merged models, and returns peft's gradients."""
    from peft import PeftModel

    policy.train_step(samples, NLL, 1e-2)
    policy.export_hf(folder)
    logprobs = policy.logprobs(samples)
    reference = policy.logprobs(samples, reference=True)
    assert np.abs(logprobs[0] - reference[0]).max() > 0.01
    base = load_hf(policy.plan.model_name)
    assert_hf_gives(base, samples, reference)
    merged = load_hf(folder)
    assert_hf_gives(merged, samples, logprobs)
    changed = {name for name, weight in merged.named_parameters() if not weight.equal(base.get_parameter(name))}
    projections = {name for name, _ in base.named_parameters() if "_proj" in name and "bias" not in name}
    assert changed == {name for name in projections if "mixer.out_proj" not in name}  # which peft refuses
    adapted = PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)
    assert_hf_gives(adapted, samples, logprobs)
    hf_loss(adapted, samples).backward()
    trained = [(name, parameter) for name, parameter in adapted.named_parameters() if parameter.requires_grad]
    prefix = f".{policy.plan.model.names.prefix}layers."
    return {name.replace(".default", "").replace(".model.layers.", prefix): tensor.grad for name, tensor in trained}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2", {}),
        ("llama", {"tp": 2}),
        ("qwen2", {"pp": 2, "recompute": True}),
        ("qwen3", {"tp": 2, "sp": True, "cp": 2, "recompute": True}),
        ("mistral", {"tp": 2, "sp": True}),
        ("qwen3_5", {"tp": 2, "sp": True, "cp": 2}),
        ("nemotron_h", {"tp": 2, "recompute": True}),
    ],
    ids=str,
)
def test_peft_gives_our_logprobs_and_gradients_from_the_export(models, family, layout, tmp_path):
    samples = random_samples()
    with policy_for(plan_for(models(family), LORA, STEADY, layout, UNCLIPPED)) as policy:
        expected = train_and_check_export(policy, samples, tmp_path / "hf")
        update = policy.train_step(samples, NLL, 0)
        assert_same_gradients(gradients(policy), expected)
    assert update.grad_norm == pytest.approx(get_total_norm(expected.values()).item(), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", {"ep": 2}),
        ("deepseek_v3", {"tp": 2, "sp": True, "recompute": True}),
        ("gpt_oss", {"pp": 2}),
        ("qwen3_5_moe", {"ep": 2}),
        ("nemotron_moe", {}),
        ("qwen3_next", {"tp": 2, "sp": True}),
    ],
    ids=str,
)
def test_peft_gives_our_logprobs_and_gradients_with_adapters_on_experts(models, family, layout, tmp_path):
    def norm_of_a(by_name, module):
        return get_total_norm([gradient for name, gradient in by_name.items() if module in name and "lora_A" in name])

    samples = random_samples()
    requests = make_requests(new_tokens=5)
    with policy_for(plan_for(models(family), LORA, STEADY, layout, UNCLIPPED)) as policy:
        expected = train_and_check_export(policy, samples, tmp_path / "hf")
        assert_trainer_agrees(policy, requests, policy.sample(requests))
        policy.train_step(samples, NLL, 0)
        ours = gradients(policy)
    # peft stacks the experts' adapters in its own way, so the gradients of A are compared by their norm.
    for module in (".experts.", "o_proj", "q_"):
        torch.testing.assert_close(norm_of_a(ours, module), norm_of_a(expected, module), rtol=1e-4, atol=0)


def test_grpo_resumes_in_another_layout_and_its_checkpoint_exports(job, tmp_path):
    settings = GRPO | LORA | {"kl": 0.1, "grpo.max_num_steps": 3, "lr": 1e-3}
    stop_after(job, 2, settings, {"tp": 2, "sp": True, "cp": 2})
    assert_same_run(job.run(settings), job.named("whole").run(settings))
    assert job.lines()[0]["train/kl"] == 0 < job.lines()[-1]["train/kl"]
    assert main(["export", str(job.folder / "checkpoints/step_3"), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(job.folder / "hf"))


def test_adapters_on_experts_resume_in_another_layout_and_their_checkpoint_exports(job, models, tmp_path):
    job = replace(job, model=models("gpt_oss"))
    settings = GRPO | LORA | {"lr": 1e-3}
    stop_after(job, 1, settings, {"tp": 2, "sp": True, "ep": 2})
    assert_same_run(job.run(settings), job.named("whole").run(settings))
    assert main(["export", str(job.folder / "checkpoints/step_2"), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(job.folder / "hf"))
    assert json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())["target_parameters"]
