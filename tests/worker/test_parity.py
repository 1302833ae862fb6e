"""One update against Hugging Face's, for every family and in every layout."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_, get_total_norm

from tests.jobs import LAYOUTS, MEGATRON, MOE_LAYOUTS, STEADY, pairings, plan_for
from tests.ranks import policy_for
from tests.tiny import (
    DENSE_HYBRIDS,
    FAMILIES,
    MOE_FAMILIES,
    MOE_HYBRIDS,
    hf_logprobs,
    load_hf,
    random_samples,
    weights_in,
)
from tests.worker.probes import NLL, UNCLIPPED, assert_same_gradients, gradients, hf_gradients, hf_step

WEIGHT_DECAY = 0.1
CASES = [
    ("llama", {"tp": 2}),
    ("qwen3", {"tp": 4, "sp": True}),
    ("qwen2", {"recompute": True, "cp": 2, "tp": 2, "sp": True}),
    ("llama", {"recompute": True, "cp": 2, "workers": 4, "data.pad_to_max_length": True}),
    ("qwen2", {"divisor": 6}),
    ("qwen2", {"pp": 2, "workers": 4}),
    ("llama", {"pp": 2, "tp": 2, "recompute": True}),
    *pairings(FAMILIES, LAYOUTS.values(), [LAYOUTS[name] for name in ("one", "tp*cp")]),
    *pairings(MOE_FAMILIES, MOE_LAYOUTS.values(), [MOE_LAYOUTS[name] for name in ("one", "pp*tp*ep", "dp*cp*ep")]),
    *pairings(DENSE_HYBRIDS, LAYOUTS.values(), [LAYOUTS[name] for name in ("one", "tp*cp")]),
    *pairings(MOE_HYBRIDS, MOE_LAYOUTS.values(), [MOE_LAYOUTS[name] for name in ("one", "pp*tp*ep", "dp*cp*ep")]),
    ("qwen3_5", {"tp": 4}),
    ("nemotron_h", {"pp": 2, "recompute": True, "divisor": 6}),
]


@dataclass(frozen=True)
class HFUpdate:
    """What Hugging Face's model and PyTorch's AdamW make of `random_samples()`."""

    logprobs: list
    loss: float
    gradients: dict
    new_weights: dict


@cache
def hf_update(folder):
    model = load_hf(folder)
    logprobs = [hf_logprobs(model, sample) for sample in random_samples()]
    loss = -torch.cat(logprobs).mean()
    loss.backward()
    groups = []
    for name, parameter in model.named_parameters():
        decays = parameter.ndim > 1 and "bias" not in name
        groups.append({"params": [parameter], "weight_decay": WEIGHT_DECAY if decays else 0})
    torch.optim.AdamW(groups, lr=1e-2, eps=1e-3).step()
    return HFUpdate([tensor.detach() for tensor in logprobs], loss.item(), hf_gradients(model), model.state_dict())


@pytest.mark.parametrize(("family", "layout"), CASES, ids=str)
def test_logprobs_loss_gradients_and_export_match(models, family, layout, tmp_path):
    samples = random_samples()
    expected = hf_update(models(family))
    settings = STEADY | UNCLIPPED | {f"{MEGATRON}.optimizer.weight_decay": WEIGHT_DECAY}
    with policy_for(plan_for(models(family), layout, settings, budget=96, length=96)) as policy:
        for sample, ours, theirs in zip(samples, policy.logprobs(samples), expected.logprobs, strict=True):
            np.testing.assert_allclose(ours[sample.mask], theirs, atol=1e-4)
        update = policy.train_step(samples, NLL, 1e-2)
        assert_same_gradients(gradients(policy), expected.gradients)
        policy.export_hf(tmp_path / "hf")
    assert update.metrics["loss"] == pytest.approx(expected.loss, abs=1e-4)
    assert update.grad_norm == pytest.approx(get_total_norm(expected.gradients.values()).item(), rel=1e-4)
    torch.testing.assert_close(load_hf(tmp_path / "hf").state_dict(), expected.new_weights, atol=1e-4, rtol=0)
    assert weights_in(tmp_path / "hf").keys() == weights_in(models(family)).keys()


def test_gradients_are_clipped_to_the_norm(model):
    hf_model, _ = hf_step(model, random_samples())
    norm = clip_grad_norm_(hf_model.parameters(), 0.01).item()
    with policy_for(plan_for(model, {"policy.max_grad_norm": 0.01}, tp=2, workers=4)) as policy:
        assert policy.train_step(random_samples(), NLL, 0).grad_norm == pytest.approx(norm, rel=1e-4)
        torch.testing.assert_close(gradients(policy), hf_gradients(hf_model), atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("budget", [48, 256], ids=["few tokens", "many tokens"])
def test_matrices_large_enough_for_onednn_match(models, budget):
    expected = hf_update(models("wide"))
    with policy_for(plan_for(models("wide"), UNCLIPPED, budget=budget)) as policy:
        assert policy.train_step(random_samples(), NLL, 0).metrics["loss"] == pytest.approx(expected.loss, abs=1e-4)
        assert_same_gradients(gradients(policy), expected.gradients)
