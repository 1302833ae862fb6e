"""A loss that asks the output head for the log-probs of further tokens, as top-k distillation does."""

from functools import cache

import numpy as np
import pytest
import torch

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.losses import sample_means
from nemo_rl_lite.protocol.types import SamplingParams
from tests.jobs import plan_for
from tests.ranks import policy_for
from tests.tiny import VOCAB, load_hf, random_samples
from tests.worker.probes import UNCLIPPED, assert_same_gradients, gradients, hf_gradients

SAMPLING = SamplingParams(VOCAB, temperature=0.7)


class Distillation:
    """The cross-entropy with a teacher's weights for its candidates, plus the target's own."""

    candidates = "teacher_ids"
    tokenwise = True

    def __call__(self, logprobs, values):
        candidate_logprobs = values["candidate_logprobs"]
        losses = -(values["teacher_weights"] * candidate_logprobs).sum(1) - 0.5 * logprobs
        return losses, {"error": (candidate_logprobs - values["expected"]).abs().sum(1)}


class SquaredDistillation(Distillation):
    """Couples a sample's tokens, so the trainer needs all their log-probs before any gradient."""

    tokenwise = False

    def __call__(self, logprobs, values):
        losses, metrics = super().__call__(logprobs, values)
        return 0.1 * sample_means(losses, values["sample"]) ** 2, metrics


class SmallChunksPlan(Plan):
    head_chunk_tokens = 7


def with_teacher(sample, random, k=4):
    ids = random.integers(VOCAB, size=(sample.length, k))
    ids[::2, :1] = sample.tokens[::2, None]  # a candidate may be the target
    ids[::3, 1:2] = ids[::3, 2:3]  # or come twice
    return sample.with_values(teacher_ids=ids, teacher_weights=random.random(ids.shape))


@cache
def hugging_face_step(folder, loss_class):
    """Returns samples that carry Hugging Face's log-probs of their candidates, and its loss and gradients."""
    model = load_hf(folder)
    random = np.random.default_rng(0)
    samples = []
    losses = []
    for plain in random_samples():
        sample = with_teacher(plain, random)
        tokens = torch.from_numpy(sample.tokens)
        logprobs = (model(tokens[None]).logits[0] / SAMPLING.temperature).log_softmax(1).roll(1, 0)
        of_candidates = logprobs.gather(1, torch.from_numpy(sample.values["teacher_ids"]).long())
        sample = sample.with_values(expected=of_candidates.detach().numpy())
        values = {name: torch.from_numpy(value[sample.mask]) for name, value in sample.values.items()}
        values["candidate_logprobs"] = of_candidates[sample.mask]
        values["sample"] = torch.zeros(sample.trained_tokens, dtype=torch.int64)
        losses.append(loss_class()(logprobs.gather(1, tokens[:, None])[sample.mask, 0], values)[0])
        samples.append(sample)
    loss = torch.cat(losses).mean()
    loss.backward()
    return samples, loss.item(), hf_gradients(model)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen2", {}), ("llama", {"tp": 2}), ("llama", {"cp": 2}), ("qwen2", {"tp": 2, "sp": True, "cp": 2})],
    ids=str,
)
def test_the_candidates_logprobs_and_gradients_are_hugging_faces(models, family, layout):
    plan = plan_for(models(family), layout, UNCLIPPED, budget=96, length=96)
    with policy_for(SmallChunksPlan(**vars(plan))) as policy:
        for loss_class in (Distillation, SquaredDistillation):
            samples, loss, expected = hugging_face_step(models(family), loss_class)
            metrics = policy.train_step(samples, loss_class(), 0, SAMPLING).metrics
            assert metrics["error"] < 1e-5
            assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
            assert_same_gradients(gradients(policy), expected)


def test_an_empty_set_of_candidates_leaves_the_targets_loss(one_rank_policy):
    random = np.random.default_rng(0)
    samples = [with_teacher(sample, random, k=0) for sample in random_samples()]
    samples = [sample.with_values(expected=sample.values["teacher_weights"]) for sample in samples]
    logprobs = np.concatenate(one_rank_policy.logprobs(samples))
    update = one_rank_policy.train_step(samples, Distillation(), 0)
    assert update.metrics["loss"] == pytest.approx(-0.5 * logprobs[logprobs != 0].mean())


@pytest.mark.parametrize(
    ("ids", "sampling", "message"),
    [
        (None, SAMPLING, r"must be a value of the shape \[tokens, k\]"),
        (np.ones(5), SAMPLING, r"must be a value of the shape \[tokens, k\]"),
        (np.full((5, 2), VOCAB), SAMPLING, f"must hold token ids from 0 to {VOCAB - 1}"),
        (np.full((5, 2), -1), SAMPLING, "must hold token ids"),
        (np.full((5, 2), 0.5), SAMPLING, "must hold token ids"),
        (np.ones((5, 2)), SamplingParams(VOCAB, top_k=3), "a candidate may have no probability"),
    ],
    ids=["missing", "one-dimensional", "too large", "negative", "fractional", "with top-k"],
)
def test_candidates_that_cannot_be_scored_are_refused(one_rank_policy, ids, sampling, message):
    [sample] = random_samples(lone=[5], groups=())
    if ids is not None:
        sample = sample.with_values(teacher_ids=ids)
    with pytest.raises(ValueError, match=message):
        one_rank_policy.train_step([sample], Distillation(), 0, sampling)
