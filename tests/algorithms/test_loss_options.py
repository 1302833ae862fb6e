"""The loss's further options, against their definitions, one token at a time."""

import math

import numpy as np
import pytest
import torch

from nemo_rl_lite.algorithms.ppo_loss import LossFnConfig, PpoLoss

LENGTHS = [5, 1, 9, 4]
KL = {"reference_policy_kl_penalty": 0.3}
CORRECTED = {"use_importance_sampling_correction": True, "truncated_importance_sampling_ratio_min": 0.7}


def kl_term(config, now, reference, sampler):
    difference = reference - now
    limit = config.kl_input_clamp_value or math.inf
    weight = {None: torch.ones(()), "current": (now - now.detach()).exp(), "sampler": (now - sampler).exp()}
    weight = weight[config.kl_importance_ratio]
    if abs(difference) > limit:
        difference = difference.detach().sign() * limit
        weight = weight.detach()
    estimates = {"k1": -difference, "k2": difference * difference / 2, "k3": difference.exp() - 1 - difference}
    term = weight * estimates[config.reference_policy_kl_type]
    most = config.kl_output_clamp_value or math.inf
    return term if abs(term) <= most else term.detach().sign() * most


def importance_weight(config, log_ratios, index):
    weight = math.exp(sum(log_ratios) if config.sequence_level_importance_weights else log_ratios[index])
    low = config.truncated_importance_sampling_ratio_min or 0
    high = config.truncated_importance_sampling_ratio or math.inf
    return {
        "tis": min(max(weight, low), high),
        "icepop": weight * (low <= weight <= high),
        "seq-mask-tis": weight * (low <= math.exp(np.mean(log_ratios)) <= high),
    }[config.truncated_importance_sampling_type]


def by_definition(config, logprobs, values):
    total = 0
    for token, now in enumerate(logprobs):
        own = {name: value[token] for name, value in values.items()}
        ratio = (now - own["old_logprobs"]).exp()
        advantage = own["advantages"]
        loss = max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
        if config.ratio_clip_c and advantage < 0:
            loss = min(loss, -advantage * config.ratio_clip_c)
        if config.use_importance_sampling_correction:
            in_sample = values["sample"] == own["sample"]
            log_ratios = (values["old_logprobs"] - values["sampler_logprobs"])[in_sample].tolist()
            loss = loss * importance_weight(config, log_ratios, int(in_sample[:token].sum()))
        kl = kl_term(config, now, own["reference_logprobs"], own["sampler_logprobs"])
        total = total + loss + config.reference_policy_kl_penalty * kl
    return total


@pytest.mark.parametrize(
    "options",
    [
        {"ratio_clip_c": 1.5},
        *(KL | {"reference_policy_kl_type": kind, "kl_importance_ratio": "current"} for kind in ("k1", "k2", "k3")),
        KL | {"kl_importance_ratio": "sampler", "kl_input_clamp_value": 0.8},
        KL | {"kl_importance_ratio": "current", "kl_output_clamp_value": 0.3},
        *(CORRECTED | {"truncated_importance_sampling_type": kind} for kind in ("tis", "icepop", "seq-mask-tis")),
        CORRECTED | {"truncated_importance_sampling_ratio": None},
        CORRECTED | {"sequence_level_importance_weights": True},
    ],
    ids=str,
)
def test_the_loss_and_its_gradient_follow_the_definition(options):
    config = LossFnConfig(**options)
    for seed in range(5):
        random = torch.Generator().manual_seed(seed)
        sample = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
        logprobs, old, sampler, reference = 0.7 * torch.randn(4, len(sample), generator=random, dtype=torch.float64) - 3
        values = {"old_logprobs": old, "sampler_logprobs": sampler, "reference_logprobs": reference, "sample": sample}
        values |= {"advantages": torch.tensor([1.0, -2, -0.5, 0.3])[sample], "weights": torch.ones(len(sample))}
        logprobs.requires_grad_()
        ours = PpoLoss(config)(logprobs, values)[0].sum()
        expected = by_definition(config, logprobs, values)
        torch.testing.assert_close(ours, expected)
        torch.testing.assert_close(torch.autograd.grad(ours, logprobs), torch.autograd.grad(expected, logprobs))
