"""LoRA against `peft`."""

import numpy as np
import pytest
import torch

from nemo_rl_lite.cli import main
from tests.jobs import GRPO, MEGATRON, STEADY, assert_same_run, plan_for, stop_after
from tests.ranks import policy_for
from tests.tiny import hf_logprobs, load_hf, random_samples, weights_in
from tests.worker.probes import NLL, gradients

LORA = {f"{MEGATRON}.peft.enabled": True, f"{MEGATRON}.peft.dim": 4}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2", {}),
        ("llama", {"tp": 2}),
        ("qwen2", {"pp": 2, "recompute": True}),
        ("qwen3", {"tp": 2, "sp": True, "cp": 2, "recompute": True}),
        ("mistral", {"tp": 2, "sp": True}),
    ],
    ids=str,
)
def test_peft_gives_our_log_probs_and_gradients_from_the_export(models, family, layout, tmp_path):
    from peft import PeftModel

    samples, base = random_samples(), load_hf(models(family))
    with policy_for(plan_for(models(family), LORA, STEADY, layout, {"policy.max_grad_norm": None})) as policy:
        policy.train_step(samples, NLL, 1e-2)
        policy.export_hf(tmp_path / "hf")
        logprobs, reference = policy.logprobs(samples), policy.logprobs(samples, reference=True)
        norm, ours = policy.train_step(samples, NLL, 0).grad_norm, gradients(policy)
    adapted = PeftModel.from_pretrained(load_hf(models(family)), tmp_path / "hf/adapter", is_trainable=True)
    for model, expected in ((base, reference), (adapted, logprobs), (load_hf(tmp_path / "hf"), logprobs)):
        for sample, own in zip(samples, expected, strict=True):
            np.testing.assert_allclose(own[sample.mask], hf_logprobs(model, sample).detach(), atol=1e-4)
    assert np.abs(logprobs[0] - reference[0]).max() > 0.01
    (-torch.cat([hf_logprobs(adapted, sample) for sample in samples]).mean()).backward()
    theirs = {name.replace(".default", ""): one.grad for name, one in adapted.named_parameters() if one.requires_grad}
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert norm == pytest.approx(torch.nn.utils.get_total_norm(theirs.values()).item(), rel=1e-4)


def test_grpo_resumes_in_another_layout_and_its_checkpoint_exports(job, tmp_path):
    settings = GRPO | LORA | {"kl": 0.1, "grpo.max_num_steps": 3, "lr": 1e-3}
    stop_after(job, 2, settings, {"tp": 2, "sp": True, "cp": 2})
    assert_same_run(job.run(settings), job.named("whole").run(settings))
    assert job.lines()[0]["train/kl"] == 0 < job.lines()[-1]["train/kl"]
    assert main(["export", str(job.folder / "checkpoints/step_3"), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(job.folder / "hf"))
