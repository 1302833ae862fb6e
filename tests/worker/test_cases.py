"""Cases P7 and L1-L7, and what a rank keeps in memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl_lite.protocol.types import Request, Sample
from tests.jobs import MEGATRON, SFT, assert_same_run, plan_for
from tests.ranks import policy_for
from tests.tiny import VOCAB, random_samples, save_rows, weights_in
from tests.worker.probes import NLL, gradients, hf_gradients, hf_step


def row(prompt, reply, seed=0):
    tokens = np.random.default_rng(seed).integers(1, VOCAB, size=prompt + reply)
    return Sample(tokens, np.arange(len(tokens)) >= prompt)


@pytest.mark.parametrize("dp", [2, 4])
def test_p7_ranks_without_rows_still_take_part_and_each_row_counts_once(model, dp):
    samples = [row(2, 3, seed) for seed in range(3)]
    expected, loss = hf_step(model, samples)
    with policy_for(plan_for(model, {"policy.max_grad_norm": None}, workers=dp)) as policy:
        assert policy.train_step(samples, NLL, 0).metrics["loss"] == pytest.approx(loss, abs=1e-5)
        torch.testing.assert_close(gradients(policy), hf_gradients(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("layout", [{}, {"budget": 16}, {"workers": 2}, {"cp": 2}], ids=str)
def test_l1_the_loss_is_a_mean_over_tokens(model, layout):
    def given(logprobs, values):
        return values["loss"] - logprobs + logprobs.detach(), {}

    samples = [row(12, 1).with_values(loss=4), row(3, 9).with_values(loss=1)]
    with policy_for(plan_for(model, layout, {"policy.max_grad_norm": None})) as policy:
        assert policy.train_step(samples, given, 0).metrics["loss"] == pytest.approx(1.3)
        torch.testing.assert_close(gradients(policy), hf_gradients(hf_step(model, samples)[0]), atol=1e-5, rtol=1e-4)


def test_l2_cp_ranks_without_targets_and_a_nan_at_a_pad_change_nothing(models):
    def plant(worker):
        """The 32nd token is padding, and with CP=4 it is among the first rank's last four."""

        def spoil(module, inputs, hidden):
            return hidden.index_fill(0, torch.tensor([7]), torch.nan) if worker.rank == 0 else hidden

        worker.backend.model.decoder.register_forward_hook(spoil)

    samples = [row(30, 2)]
    expected, loss = hf_step(models("llama"), samples)
    with policy_for(plan_for(models("llama"), {"policy.max_grad_norm": None}, cp=4)) as policy:
        policy.workers.apply(plant)
        assert policy.train_step(samples, NLL, 0).metrics["loss"] == pytest.approx(loss, abs=1e-5)
        torch.testing.assert_close(gradients(policy), hf_gradients(expected), atol=1e-5, rtol=1e-4)


def test_l3_validation_counts_each_row_once_and_leaves_training_alone(job, tmp_path):
    from nemo_rl_lite.data.prepare import prepare

    batch = {"policy.train_global_batch_size": 8, "workers": 2}
    rows = {"data.validation.data_path": str(save_rows(tmp_path / "held_out.jsonl", 11))}
    job.run(SFT, batch, rows, {"sft.val_at_start": True, "sft.val_period": 1})
    held_out = prepare(job.plan(SFT, rows)).validation
    assert len(held_out) == 11
    loss = hf_step(job.model, [held_out.sample(index) for index in range(11)])[1]
    assert job.lines()[0] == {"step": 0, "val/loss": pytest.approx(loss, abs=1e-5)}

    without = job.named("without").run(SFT, batch)
    assert [{k: v for k, v in line.items() if k != "val/loss"} for line in job.results()[1:]] == without.results()
    torch.testing.assert_close(weights_in(job.folder / "hf"), weights_in(without.folder / "hf"), atol=0, rtol=0)


def test_l4_a_packed_row_does_not_see_its_neighbour(model):
    second = row(1, 9, seed=2)
    with policy_for(plan_for(model)) as policy:
        [alone] = policy.logprobs([second])
        for seed in (0, 1):
            first, packed = policy.logprobs([row(1, 14, seed), second])
            np.testing.assert_allclose(packed, alone, atol=1e-5)
            assert packed[0] == 0 and np.count_nonzero(first) == 14


def test_l5_a_bfloat16_step_at_rate_zero_changes_no_weight(model, tmp_path):
    with policy_for(plan_for(model, precision="bfloat16", workers=2)) as policy:
        assert policy.train_step(random_samples(), NLL, 0).grad_norm > 0
        policy.export_hf(tmp_path / "hf")
    expected = {name: weight.bfloat16() for name, weight in weights_in(model).items()}
    torch.testing.assert_close(weights_in(tmp_path / "hf"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_l7_an_overlapped_gather_gives_the_same_weights(models, family, tmp_path):
    results = []
    for overlap in (False, True):
        setting = {f"{MEGATRON}.distributed_data_parallel_config.overlap_param_gather": overlap}
        with policy_for(plan_for(models(family), setting, workers=2)) as policy:
            losses = [policy.train_step(random_samples(), NLL, 0.1).metrics["loss"] for _ in range(2)]
            completions = policy.sample([Request(0, np.arange(5), 8, seed) for seed in range(4)])
            policy.train_step(random_samples(), NLL, 0.1)
            policy.export_hf(tmp_path / "hf")
        results.append((losses, [one.tokens.tolist() for one in completions], weights_in(tmp_path / "hf")))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_microbatch_size_changes_no_result(job):
    assert_same_run(job.run(SFT, budget=16), job.named("large").run(SFT))


def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_update_on_all(model, tmp_path):
    def scaled(logprobs, values):
        return -logprobs * values["scale"], {}

    samples = [row(2, 9).with_values(scale=1), row(2, 9).with_values(scale=np.inf)]
    with policy_for(plan_for(model, workers=2)) as policy:
        assert not np.isfinite(policy.train_step(samples, scaled, 0.1).grad_norm)
        policy.export_hf(tmp_path / "hf")
        assert np.isfinite(policy.train_step(samples[:1], scaled, 0.1).grad_norm)
    torch.testing.assert_close(weights_in(tmp_path / "hf"), weights_in(model), atol=0, rtol=0)


def saved_bytes(model, samples, cp):
    def watch(worker):
        weights = {parameter.untyped_storage().data_ptr() for parameter in worker.backend.model.parameters()}
        worker.saved = {}
        for module in worker.backend.model.modules():
            module.gradient_accumulation_fusion = False  # it needs attributes, which these hooks drop

        def note(tensor):
            if (storage := tensor.untyped_storage()).data_ptr() not in weights:
                worker.saved[storage.data_ptr()] = storage.nbytes()
            return tensor

        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor).__enter__()

    with policy_for(plan_for(model, cp=cp, length=2048, budget=4096)) as policy:
        policy.workers.apply(watch)
        policy.train_step(samples, NLL, 0)
        return max(policy.workers.apply(lambda worker: sum(worker.saved.values())))


def test_what_a_rank_saves_for_backward_falls_with_cp_and_holds_the_prompt_once(model):
    samples = random_samples(lone=(), groups=[(1500, [8] * 16)])
    whole = saved_bytes(model, samples, cp=1)
    assert saved_bytes(model, samples, cp=2) < 0.6 * whole
    assert whole < 1.15 * saved_bytes(model, [replace(samples[0], group=None)], cp=1)


def test_gradients_and_the_kv_cache_take_turns_in_memory(model):
    def held(worker):
        [buffer] = worker.backend.optimizer.ddp.buffers
        return buffer.grad_data.untyped_storage().nbytes() > 0, worker.sampler.kv_cache.data.ndim > 1

    with policy_for(plan_for(model)) as policy:
        policy.workers.apply(lambda worker: setattr(type(worker.plan), "frees_gradients", True))  # as on a GPU
        for _ in range(2):
            policy.sample([Request(0, np.arange(5), 2, 0)])
            assert policy.workers.apply(held) == [(False, True)]
            policy.train_step(random_samples(), NLL, 0)
            assert policy.workers.apply(held) == [(True, False)]


def test_freeing_the_gradients_between_updates_changes_nothing(model):
    def norms(between):
        with policy_for(plan_for(model, workers=2)) as policy:
            first = policy.train_step(random_samples(), NLL, 1e-2).grad_norm
            policy.workers.apply(between)
            return first, policy.train_step(random_samples(), NLL, 1e-2).grad_norm

    assert norms(lambda worker: worker.backend.optimizer.free_gradients()) == norms(lambda worker: None)


def test_matrices_large_enough_for_onednn_match_hugging_face(models):
    expected, loss = hf_step(models("wide"), random_samples())
    for budget in (48, 256):  # few rows, and many
        with policy_for(plan_for(models("wide"), {"policy.max_grad_norm": None}, budget=budget)) as policy:
            assert policy.train_step(random_samples(), NLL, 0).metrics["loss"] == pytest.approx(loss, abs=1e-4)
            torch.testing.assert_close(gradients(policy), hf_gradients(expected), atol=1e-5, rtol=1e-4)
