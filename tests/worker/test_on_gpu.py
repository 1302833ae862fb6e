"""What only a GPU can show."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from nemo_rl_lite.doctor.probes import move_cache
from tests.jobs import GRPO, LAYOUTS, MEGATRON, SFT, finished, plan_for
from tests.ranks import policy_for
from tests.tiny import MOE_FAMILIES, random_samples, save_tiny_model
from tests.worker.probes import NLL, UNCLIPPED, gradients, hf_gradients, hf_step
from tests.worker.sampling import as_samples, logprobs_of, make_requests, tokens_of, trainer_logprobs

pytestmark = pytest.mark.gpu
needs_engine = pytest.mark.skipif(not find_spec("transformer_engine"), reason="Transformer Engine is not installed.")


@pytest.mark.parametrize("setting", [{}, {"policy.generation.top_p": 0.9, "policy.generation.top_k": 50}], ids=str)
def test_the_graphed_sampler_gives_the_cpus_samples_also_after_its_cache_has_moved(models, setting):
    def have_graphs(worker):
        return [decoder.graph is not None for [decoder] in worker.sampler._graphed_decoders.values()]

    requests = make_requests(prompt_lengths=(1, 17, 600), group_size=20, new_tokens=40)
    with policy_for(plan_for(models("wide"), setting, length=1024)) as policy:
        expected = policy.sample(requests)
    plan = plan_for(models("wide"), setting, length=1024, device="cuda", precision="float32", workers=1)
    with policy_for(plan) as policy:
        for _ in range(2):
            completions = policy.sample(requests)
            assert tokens_of(completions) == tokens_of(expected)
            np.testing.assert_allclose(logprobs_of(completions), logprobs_of(expected), atol=1e-3)
            policy.workers.apply(move_cache)
        [graphs] = policy.workers.apply(have_graphs)
    assert graphs
    assert all(graphs)


@needs_engine
@pytest.mark.parametrize("groups", [(), ((70, (3, 40, 9)),)], ids=["fused attention", "shared prompt"])
@pytest.mark.parametrize("layout", ["one", "tp+sp", "cp2", "tp*cp"])
def test_transformer_engine_matches_hugging_face_in_bfloat16(models, layout, groups, many_gpus):
    ranks = LAYOUTS[layout].get("tp", 1) * LAYOUTS[layout].get("cp", 1)
    samples = random_samples(groups=groups)
    hf_model, loss = hf_step(models("wide"), samples)
    plan = plan_for(models("wide"), LAYOUTS[layout], UNCLIPPED, device="cuda", workers=ranks)
    assert plan.transformer_engine
    with policy_for(plan) as policy:
        assert policy.train_step(samples, NLL, 0).metrics["loss"] == pytest.approx(loss, rel=2e-2)
        ours = gradients(policy)
    for name, theirs in hf_gradients(hf_model).items():
        assert cosine_similarity(ours[name].flatten(), theirs.flatten(), dim=0) > 0.995, name
        torch.testing.assert_close(ours[name].norm(), theirs.norm(), rtol=3e-2, atol=0)


@needs_engine
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_grouped_experts_match_hugging_face_and_their_sampler(tmp_path, family):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "head_dim": 64}
    mla = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    model = save_tiny_model(family, tmp_path, **sizes, **mla)
    samples = random_samples()
    requests = make_requests()
    hf_model, loss = hf_step(model, samples)
    with policy_for(plan_for(model, UNCLIPPED, device="cuda", workers=1)) as policy:
        assert policy.train_step(samples, NLL, 0).metrics["loss"] == pytest.approx(loss, rel=2e-2)
        ours = gradients(policy)
        completions = policy.sample(requests)
        recomputed = trainer_logprobs(policy, as_samples(requests, completions))
    assert np.abs(recomputed - logprobs_of(completions)).mean() < 0.05
    # Rounding sends a few tokens to other experts, so only the whole gradient is compared.
    theirs = hf_gradients(hf_model)
    our_vector = torch.cat([ours[name].flatten() for name in theirs])
    their_vector = torch.cat([theirs[name].flatten() for name in theirs])
    assert cosine_similarity(our_vector, their_vector, dim=0) > 0.98


@needs_engine
def test_fp8_follows_bfloat16_for_20_steps_and_logs_its_gap_to_the_sampler(job, models):
    common = {"policy.model_name": str(models("wide")), "device": "cuda", "workers": 1, "lr": 1e-4}
    fp8 = {f"{MEGATRON}.fp8_cfg.enabled": True}

    def losses(name, settings):
        run = job.named(name).run(SFT, common, settings, {"sft.max_num_steps": 20})
        return [line["train/loss"] for line in run.lines()]

    bfloat16_losses = losses("bfloat16", {})
    fp8_losses = losses("fp8", fp8)
    assert fp8_losses != bfloat16_losses
    np.testing.assert_allclose(fp8_losses, bfloat16_losses, rtol=0.02)
    assert all(0 < line["train/logprob_error"] < 0.2 for line in job.run(GRPO, common, fp8).lines())


def test_the_quickstart_learns(job):
    finished([*job.command()[:2], "+recipe=quickstart", "cluster.device=cuda", f"output_dir={job.folder}"])
    assert job.lines()[-1]["val/reward"] >= job.lines()[0]["val/reward"] + 0.15
