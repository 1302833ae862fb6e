"""Hugging Face is the oracle, in every layout. Holds L6."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_, get_total_norm

from nemo_rl_lite.errors import UserError
from tests.jobs import LAYOUTS, MEGATRON, MOE_LAYOUTS, STEADY, pairings, plan_for
from tests.ranks import policy_for
from tests.tiny import FAMILIES, MOE_FAMILIES, hf_logprobs, load_hf, random_samples, weights_in
from tests.worker.probes import NLL, gradients, hf_gradients, hf_step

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
]


@pytest.mark.parametrize(("family", "layout"), CASES, ids=str)
def test_loss_gradients_and_export_match(models, family, layout, tmp_path):
    samples, settings = random_samples(), {"policy.max_grad_norm": None, f"{MEGATRON}.optimizer.weight_decay": 0.1}
    expected, loss = hf_step(models(family), samples)
    with policy_for(plan_for(models(family), layout, STEADY, settings, budget=96, length=96)) as policy:
        for sample, ours in zip(samples, policy.logprobs(samples), strict=True):
            np.testing.assert_allclose(ours[sample.mask], hf_logprobs(expected, sample).detach(), atol=1e-4)
        update = policy.train_step(samples, NLL, 1e-2)
        torch.testing.assert_close(gradients(policy), hf_gradients(expected), atol=1e-5, rtol=1e-4)
        policy.export_hf(tmp_path / "hf")
    assert update.metrics["loss"] == pytest.approx(loss, abs=1e-4)
    assert update.grad_norm == pytest.approx(get_total_norm(hf_gradients(expected).values()).item(), rel=1e-4)

    decays = {one: 0.1 * (one.ndim > 1 and "bias" not in name) for name, one in expected.named_parameters()}
    groups = [{"params": [one], "weight_decay": decay} for one, decay in decays.items()]
    torch.optim.AdamW(groups, lr=1e-2, eps=1e-3).step()
    torch.testing.assert_close(load_hf(tmp_path / "hf").state_dict(), expected.state_dict(), atol=1e-4, rtol=0)
    assert weights_in(tmp_path / "hf").keys() == weights_in(models(family)).keys()


def test_gradients_are_clipped_to_the_norm(model):
    expected, _ = hf_step(model, random_samples())
    norm = clip_grad_norm_(expected.parameters(), 0.01).item()
    with policy_for(plan_for(model, {"policy.max_grad_norm": 0.01}, tp=2, workers=4)) as policy:
        assert policy.train_step(random_samples(), NLL, 0).grad_norm == pytest.approx(norm, rel=1e-4)
        torch.testing.assert_close(gradients(policy), hf_gradients(expected), atol=1e-7, rtol=1e-4)


def changed(model, folder, **config):
    shutil.copytree(model, folder / "model")
    file = folder / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return file.parent


def test_l6_an_unknown_rope_type_is_refused(model, tmp_path):
    with pytest.raises(UserError, match="RoPE type 'longrope' is not supported"):
        plan_for(changed(model, tmp_path, rope_parameters={"rope_type": "longrope"}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"intermediate_size": 64}, "gate_proj.weight .* has shape"),
        ({"tie_word_embeddings": True}, "ties the output head, but the weights hold another"),
        ({"num_hidden_layers": 1}, "hold model.layers.1"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_refused(models, tmp_path, config, message):
    with (
        pytest.raises(UserError, match=message),
        policy_for(plan_for(changed(models("llama"), tmp_path, **config))) as p,
    ):
        p.logprobs(random_samples())
