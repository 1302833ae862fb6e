"""Training's edge cases: idle ranks, padding, uneven microbatches, and updates that must change nothing."""

import numpy as np
import pytest
import torch

from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.protocol.types import Request, Sample
from tests.jobs import MEGATRON, SFT, assert_same_run, plan_for
from tests.ranks import policy_for
from tests.tiny import VOCAB, random_samples, save_rows, weights_in
from tests.worker.probes import NLL, UNCLIPPED, assert_same_gradients, gradients, hf_gradients, hf_step
from tests.worker.sampling import tokens_of


def make_sample(prompt_length, reply_length, seed=0):
    tokens = np.random.default_rng(seed).integers(1, VOCAB, size=prompt_length + reply_length)
    return Sample(tokens, np.arange(len(tokens)) >= prompt_length)


def assert_step_is_hugging_faces(policy, samples):
    hf_model, loss = hf_step(policy.plan.model_name, samples)
    assert policy.train_step(samples, NLL, 0).metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert_same_gradients(gradients(policy), hf_gradients(hf_model))


@pytest.mark.parametrize("dp", [2, 4])
def test_ranks_without_samples_still_take_part_and_each_sample_counts_once(model, dp):
    with policy_for(plan_for(model, UNCLIPPED, workers=dp)) as policy:
        assert_step_is_hugging_faces(policy, [make_sample(2, 3, seed) for seed in range(3)])


@pytest.mark.parametrize("layout", [{}, {"budget": 16}, {"workers": 2}, {"cp": 2}], ids=str)
def test_the_loss_is_a_mean_over_tokens(model, layout):
    def given_loss_with_nll_gradient(logprobs, values):
        return values["loss"] - logprobs + logprobs.detach(), {}

    samples = [make_sample(12, 1).with_values(loss=4), make_sample(3, 9).with_values(loss=1)]
    hf_model, _ = hf_step(model, samples)
    with policy_for(plan_for(model, layout, UNCLIPPED)) as policy:
        assert policy.train_step(samples, given_loss_with_nll_gradient, 0).metrics["loss"] == pytest.approx(1.3)
        assert_same_gradients(gradients(policy), hf_gradients(hf_model))


def test_cp_ranks_without_targets_and_a_nan_in_the_padding_change_nothing(models):
    def put_nan_in_padding(worker):
        """The 32nd token is padding, and with CP=4 it is among the first rank's last four."""

        def hook(module, inputs, hidden):
            return hidden.index_fill(0, torch.tensor([7]), torch.nan) if worker.rank == 0 else hidden

        worker.backend.model.decoder.register_forward_hook(hook)

    with policy_for(plan_for(models("llama"), UNCLIPPED, cp=4)) as policy:
        policy.workers.apply(put_nan_in_padding)
        assert_step_is_hugging_faces(policy, [make_sample(30, 2)])


def test_validation_counts_each_row_once_and_leaves_training_alone(job, tmp_path):
    batch = {"policy.train_global_batch_size": 8, "workers": 2}
    rows = {"data.validation.data_path": str(save_rows(tmp_path / "held_out.jsonl", 11))}
    job.run(SFT, batch, rows, {"sft.val_at_start": True, "sft.val_period": 1})
    held_out = prepare(job.plan(SFT, rows)).validation
    assert len(held_out) == 11
    _, loss = hf_step(job.model, [held_out.sample(index) for index in range(11)])
    assert job.lines()[0] == {"step": 0, "val/loss": pytest.approx(loss, abs=1e-5)}

    without = job.named("without").run(SFT, batch)
    steps = job.results()[1:]
    for line in steps:
        line.pop("val/loss", None)
    assert steps == without.results()
    torch.testing.assert_close(weights_in(job.folder / "hf"), weights_in(without.folder / "hf"), atol=0, rtol=0)


def test_a_packed_sample_does_not_see_its_neighbour(one_rank_policy):
    second = make_sample(1, 9, seed=2)
    [alone] = one_rank_policy.logprobs([second])
    for seed in (0, 1):
        first, packed = one_rank_policy.logprobs([make_sample(1, 14, seed), second])
        np.testing.assert_allclose(packed, alone, atol=1e-5)
        assert packed[0] == 0
        assert np.count_nonzero(first) == 14


def test_values_that_only_some_samples_have_are_refused(one_rank_policy):
    sample = one_rank_policy.encode("a", "b")
    with pytest.raises(ValueError, match="only some have bonus"):
        one_rank_policy.train_step([sample, sample.with_values(bonus=1)], NLL, 0)


def test_a_bfloat16_step_at_rate_zero_changes_no_weight(model, tmp_path):
    with policy_for(plan_for(model, precision="bfloat16", workers=2)) as policy:
        assert policy.train_step(random_samples(), NLL, 0).grad_norm > 0
        policy.export_hf(tmp_path / "hf")
    expected = {name: weight.bfloat16() for name, weight in weights_in(model).items()}
    torch.testing.assert_close(weights_in(tmp_path / "hf"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_an_overlapped_param_gather_gives_the_same_losses_samples_and_weights(models, family, tmp_path):
    def run(overlap):
        setting = {f"{MEGATRON}.distributed_data_parallel_config.overlap_param_gather": overlap}
        with policy_for(plan_for(models(family), setting, workers=2)) as policy:
            losses = [policy.train_step(random_samples(), NLL, 0.1).metrics["loss"] for _ in range(2)]
            completions = policy.sample([Request(0, np.arange(5), 8, seed) for seed in range(4)])
            policy.train_step(random_samples(), NLL, 0.1)
            policy.export_hf(tmp_path / "hf")
        return losses, tokens_of(completions), weights_in(tmp_path / "hf")

    torch.testing.assert_close(run(overlap=False), run(overlap=True), atol=0, rtol=0)


def test_the_microbatch_size_changes_no_result(job):
    assert_same_run(job.run(SFT, budget=16), job.named("large").run(SFT))


def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_update_on_all(model, tmp_path):
    def scaled_loss(logprobs, values):
        return -logprobs * values["scale"], {}

    samples = [make_sample(2, 9).with_values(scale=1), make_sample(2, 9).with_values(scale=np.inf)]
    with policy_for(plan_for(model, workers=2)) as policy:
        assert not np.isfinite(policy.train_step(samples, scaled_loss, 0.1).grad_norm)
        policy.export_hf(tmp_path / "hf")
        assert np.isfinite(policy.train_step(samples[:1], scaled_loss, 0.1).grad_norm)
    torch.testing.assert_close(weights_in(tmp_path / "hf"), weights_in(model), atol=0, rtol=0)
