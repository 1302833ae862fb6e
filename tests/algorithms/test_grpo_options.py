"""What GRPO does to rewards and samples between a rollout and its update, and how it validates."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl_lite.algorithms.grpo_config import GrpoConfig
from nemo_rl_lite.driver.step_metrics import StepMetrics
from tests.algorithms.steps import algorithm_for, take_step
from tests.jobs import GRPO, apart, assert_same_run
from tests.tiny import VOCAB, load_hf
from tests.worker.probes import UNCLIPPED, assert_same_gradients, gradients, hf_gradients

OFTEN_STOPS = {"policy.generation.stop_token_ids": list(range(0, VOCAB, 8))}
PLAIN = {"normalize_rewards": False, "num_prompts_per_step": 3, "num_generations_per_prompt": 4}


def centred(rewards):
    return rewards - rewards.mean(1, keepdims=True)


def test_scaling_shaping_whitening_and_filtering_reach_the_update(job):
    with algorithm_for(job.plan(GRPO, OFTEN_STOPS)) as grpo:
        rollouts = grpo.rollouts.sample(1, StepMetrics(grpo.policy.plan.model))
        rewards = rollouts.rewards
        lengths = rollouts.completion_lengths
        truncated = rollouts.truncated
        assert 0 < truncated.mean() < 1
        assert (lengths[truncated] == 6).all()

        def assert_loss(advantages, tokens=lengths, **options):
            """In a step's one update the ratio is 1, so the loss is minus the mean advantage of a token."""
            grpo.config = GrpoConfig(**PLAIN, **options)
            expected = -np.average(advantages, weights=tokens)
            assert take_step(grpo)["train/loss"] == pytest.approx(expected, abs=1e-6)

        scaling = {"enabled": True, "source_max": 0.6, "target_min": -1}
        assert_loss(centred(2 * np.minimum(rewards / 0.6, 1) - 1), reward_scaling=scaling)
        shaping = {"enabled": True, "max_response_length": 4, "overlong_buffer_length": 2}
        assert_loss(centred(rewards - np.maximum(lengths - 2, 0) / 2), reward_shaping=shaping)
        shaping = {"enabled": True, "stop_properly_penalty_coef": 0.25}
        assert_loss(centred(np.where(truncated, rewards / 4, rewards)), reward_shaping=shaping)
        assert_loss(centred(rewards), lengths * ~truncated, overlong_filtering=True)
        per_token = centred(rewards).ravel().repeat(lengths.ravel())
        white = (centred(rewards) - per_token.mean()) / per_token.std()
        assert_loss(white.clip(-0.5, 1), whiten_advantages=True, advantage_clip_low=-0.5, advantage_clip_high=1)


def test_a_step_whose_samples_are_all_filtered_out_has_no_gradient(job):
    settings = {"grpo.overlong_filtering": True, "policy.generation.max_new_tokens": 2, "grpo.max_num_steps": 1}
    [line] = job.run(GRPO, settings, kl=0.1).lines()
    assert (line["train/truncated_share"], line["train/grad_norm"]) == (1, 0)


@pytest.mark.parametrize("layout", [{}, {"tp": 2}], ids=str)
def test_the_untruncated_kl_has_hugging_faces_gradient(job, models, layout):
    settings = {"policy.generation.top_k": 5, "loss_fn.untruncated_kl": True, "loss_fn.reference_policy_kl_type": "k1"}
    settings |= {"policy.generation.temperature": 0.7, "env.rewards": ["format"]}  # which gives no advantage
    job = replace(job, model=models("llama"))
    with algorithm_for(job.plan(GRPO, UNCLIPPED, settings, layout, kl=1.0)) as grpo:
        batch = grpo.rollouts.sample(1, StepMetrics(grpo.policy.plan.model)).batch
        vocab_size = grpo.policy.sampling_distribution.vocab_size
        assert take_step(grpo)["train/kl"] == pytest.approx(0, abs=1e-5)
        ours = gradients(grpo.policy)
    model = load_hf(job.model)
    logprobs = []
    for sample in batch.to_samples():
        tokens = torch.from_numpy(sample.tokens).long()
        every = (model(tokens[None]).logits[0, :, :vocab_size] / 0.7).log_softmax(1).roll(1, 0)
        logprobs.append(every.gather(1, tokens[:, None])[sample.mask, 0])
    torch.cat(logprobs).mean().backward()
    assert_same_gradients(ours, hf_gradients(model))


def test_validation_has_its_own_samples_distribution_and_first_step(job):
    settings = {"data.validation.data_path": str(job.rows), "grpo.max_val_samples": 2, "grpo.val_period": 1}
    settings |= {"grpo.val_start_at": 2, "grpo.val_num_generations_per_prompt": 3, "policy.generation.val_top_k": 1}
    first, second = job.run(GRPO, settings).lines()
    assert "val/reward" not in first
    assert second["val/entropy"] == 0 < second["train/entropy"]
    completions = [line["completion"] for line in job.lines("samples.jsonl") if line["split"] == "validation"]
    assert len(completions) == 6
    assert len(set(completions[:3])) == 1
    assert_same_run(job.named("apart").run(GRPO, settings, apart(), workers=2), job)


def test_dynamic_sampling_takes_larger_batches_and_discards_the_rest(job):
    settings = {"grpo.use_dynamic_sampling": True, "grpo.batch_multiplier": 1.7, "grpo.max_num_steps": None}
    with algorithm_for(job.plan(GRPO, settings)) as grpo:
        assert (len(grpo.loader.batch(1)), grpo.loader.steps) == (5, 2)
        [draw] = grpo._sample(1, StepMetrics(grpo.policy.plan.model))
    assert (len(draw.rollouts.groups), len(draw.kept)) == (5, 3)
