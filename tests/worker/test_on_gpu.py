"""What only a GPU can show."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from tests.jobs import GRPO, LAYOUTS, MEGATRON, SFT, finished, plan_for
from tests.ranks import policy_for
from tests.tiny import MOE_FAMILIES, random_samples, save_tiny_model
from tests.worker.generation.test_sampling import as_samples, requests
from tests.worker.probes import NLL, gradients, hf_gradients, hf_step

pytestmark = pytest.mark.gpu
needs_engine = pytest.mark.skipif(not find_spec("transformer_engine"), reason="Transformer Engine is not installed.")


@needs_engine
@pytest.mark.parametrize("groups", [(), ((70, (3, 40, 9)),)], ids=["fused attention", "shared prompt"])
@pytest.mark.parametrize("layout", ["one", "tp+sp", "cp2", "tp*cp"])
def test_transformer_engine_matches_hugging_face_in_bfloat16(models, layout, groups, many_gpus):
    ranks = LAYOUTS[layout].get("tp", 1) * LAYOUTS[layout].get("cp", 1)
    samples = random_samples(groups=groups)
    expected, loss = hf_step(models("wide"), samples)
    plan = plan_for(models("wide"), LAYOUTS[layout], {"policy.max_grad_norm": None}, device="cuda", workers=ranks)
    assert plan.transformer_engine
    with policy_for(plan) as policy:
        assert policy.train_step(samples, NLL, 0).metrics["loss"] == pytest.approx(loss, rel=2e-2)
        ours = gradients(policy)
    for name, theirs in hf_gradients(expected).items():
        assert cosine_similarity(ours[name].flatten(), theirs.flatten(), dim=0) > 0.995, name
        torch.testing.assert_close(ours[name].norm(), theirs.norm(), rtol=3e-2, atol=0)


@needs_engine
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_grouped_experts_match_hugging_face_and_their_sampler(tmp_path, family):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "head_dim": 64}
    latent = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    model, samples = save_tiny_model(family, tmp_path, **sizes, **latent), random_samples()
    expected, loss = hf_step(model, samples)
    with policy_for(plan_for(model, {"policy.max_grad_norm": None}, device="cuda", workers=1)) as policy:
        assert policy.train_step(samples, NLL, 0).metrics["loss"] == pytest.approx(loss, rel=2e-2)
        ours, theirs, completions = gradients(policy), hf_gradients(expected), policy.sample(requests())
        rows = as_samples(requests(), completions)
        again = np.concatenate(
            [x[row.mask] for row, x in zip(rows, policy.logprobs(rows, policy.sampling_distribution), strict=True)]
        )
    assert np.abs(again - np.concatenate([one.logprobs for one in completions])).mean() < 0.05
    # Rounding sends a few tokens to other experts, so only the whole gradient is compared.
    assert (
        cosine_similarity(*(torch.cat([some[name].flatten() for name in theirs]) for some in (ours, theirs)), dim=0)
        > 0.98
    )


@needs_engine
def test_fp8_follows_bfloat16_for_20_steps_and_logs_its_gap_to_the_sampler(job, models):
    common = {"policy.model_name": str(models("wide")), "device": "cuda", "workers": 1, "lr": 1e-4}
    fp8 = {f"{MEGATRON}.fp8_cfg.enabled": True}
    runs = [job.named(str(at)).run(SFT, common, own, {"sft.max_num_steps": 20}) for at, own in enumerate(({}, fp8))]
    plain, narrow = ([line["train/loss"] for line in run.lines()] for run in runs)
    assert plain != narrow
    np.testing.assert_allclose(narrow, plain, rtol=0.02)
    assert all(0 < line["train/logprob_error"] < 0.2 for line in job.run(GRPO, common, fp8).lines())


def test_the_quickstart_learns(job):
    finished([*job.command()[:2], "+recipe=quickstart", "cluster.device=cuda", f"output_dir={job.folder}"])
    assert job.lines()[-1]["val/reward"] >= job.lines()[0]["val/reward"] + 0.15
