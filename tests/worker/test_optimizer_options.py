"""An optimizer in host memory, weight decay on every parameter, and LoRA's first values."""

from dataclasses import replace

import pytest
import torch

from nemo_rl_lite.models.hf_writer import first_adapter
from nemo_rl_lite.preflight.memory import stages_of
from nemo_rl_lite.worker.ops import adamw
from tests.jobs import DTENSOR, FOUR_STEPS, MEGATRON, SFT, assert_same_run, plan_for, stop_after
from tests.tiny import weights_in

OFFLOAD = {f"{MEGATRON}.optimizer.optimizer_cpu_offload": True}


def test_a_run_with_the_moments_in_host_memory_is_the_same_and_resumes_without(job, baseline):
    overlap = {f"{MEGATRON}.distributed_data_parallel_config.overlap_param_gather": True, "workers": 2}
    stop_after(job, 3, FOUR_STEPS, OFFLOAD, overlap)
    assert_same_run(job.run(FOUR_STEPS), baseline(FOUR_STEPS))


def test_an_update_in_pieces_is_pytorchs(model, monkeypatch):
    monkeypatch.setattr(adamw, "OFFLOAD_PIECE_NUMBERS", 7)
    ours, theirs = torch.ones(30), torch.ones(30)
    optimizer = torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.2)
    moments = {name: adamw.host_zeros_like(ours) for name in ("exp_avg", "exp_avg_sq")}
    for update in range(3):
        ours.grad = theirs.grad = torch.randn(30, generator=torch.Generator().manual_seed(update))
        adamw.update_in_pieces(ours, moments, update, plan_for(model).settings.policy.optimizer, 0.1, 0.2)
        optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_the_estimate_moves_the_moments_to_the_host(model):
    def stage(settings):
        plan = plan_for(model, settings, device="cuda", dry_run=True, workers=1)
        return stages_of(replace(plan, model=replace(plan.model, vocab_size=2**24)))[0]

    plain, offloaded = stage({}), stage(OFFLOAD)
    saved = plain.training()["optimizer"] - offloaded.training()["optimizer"]
    assert saved == pytest.approx(offloaded.host()["offload"], rel=0.05)
    assert offloaded.host()["offload"] == plain.training()["optimizer"] * 2 // 3


@pytest.mark.parametrize("backend", [{}, DTENSOR], ids=["megatron", "dtensor"])
def test_norms_and_biases_can_decay_too(job, backend):
    only_decay = {f"{MEGATRON}.optimizer.adam_eps": 1e9, f"{MEGATRON}.optimizer.weight_decay": 10.0}
    job.run(SFT, backend, only_decay, {"policy.optimizer.decay_norms_and_biases": True, "sft.max_num_steps": 1})
    expected = {name: 0.9 * weight for name, weight in weights_in(job.model).items()}
    torch.testing.assert_close(weights_in(job.folder / "hf"), expected)


def test_xaviers_adapters_have_his_variance():
    assert first_adapter("w", (100, 700), 0, "xavier").std() == pytest.approx((2 / 800) ** 0.5, rel=0.02)
