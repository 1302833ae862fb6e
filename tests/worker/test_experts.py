"""Whole runs under PP and EP, quantised weights, and what is logged of routing."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_lite.cli import main
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.models import hf_writer
from nemo_rl_lite.planning.layout import Layout
from tests.jobs import GRPO, MOE_LAYOUTS, Job, assert_same_run, pairings, plan_for, stop_after
from tests.ranks import policy_for
from tests.tiny import MOE_FAMILIES, load_hf, random_samples, save_tiny_model, weights_in
from tests.worker.generation.test_sampling import as_samples, assert_trainer_agrees, requests
from tests.worker.probes import NLL
from tests.worker.test_parity import changed

# Three prompts on two or four ranks, of which some end early.
RUN = GRPO | {"kl": 0.1, "policy.generation.max_new_tokens": 9, "policy.generation.stop_strings": list("aeiou012")}


@pytest.fixture(scope="module")
def one_rank(models, rows, tmp_path_factory):
    return cache(lambda family: Job(models(family), rows, tmp_path_factory.mktemp("one_rank")).run(RUN))


@pytest.mark.parametrize(("family", "layout"), pairings(MOE_FAMILIES, list(MOE_LAYOUTS)[1:], ["pp*tp*ep", "dp*cp*ep"]))
def test_grpo_is_the_same_run_in_every_layout(job, models, one_rank, family, layout):
    job = replace(job, model=models(family)).run(RUN, MOE_LAYOUTS[layout])
    assert_same_run(job, one_rank(family))
    for line in job.lines():
        assert line["train/logprob_error"] < 1e-4 and line["train/routing_mismatch"] == 0
        assert line["train/expert_imbalance"] > 1


@pytest.mark.parametrize("family", [*MOE_FAMILIES, "qwen2"])
def test_a_checkpoint_of_pp_2_and_ep_2_exports_and_resumes_on_one_rank(job, models, one_rank, family, tmp_path):
    job, layout = replace(job, model=models(family)), {"pp": 2, "ep": 1 + (family in MOE_FAMILIES)}
    stop_after(job, 1, RUN, layout)
    assert_same_run(job.run(RUN), one_rank(family))
    assert main(["export", str(job.folder / "checkpoints/step_2"), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(job.folder / "hf"), atol=0, rtol=0)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_in_bfloat16_sampler_and_trainer_stay_close(job, models, family):
    line = replace(job, model=models(family)).run(RUN, precision="bfloat16", ep=2).lines()[0]
    assert line["train/logprob_error"] < 0.1 and line["train/routing_mismatch"] < 0.2
    assert load_hf(job.folder / "hf", dtype="auto").dtype == torch.bfloat16


def test_the_load_is_hugging_face_s_and_padding_goes_to_no_expert(models):
    samples, oracle, loads = random_samples(), load_hf(models("qwen3_moe")), torch.zeros(3, 4)
    for sample in samples:
        layers = oracle(torch.tensor(sample.tokens[None, :-1]), output_router_logits=True).router_logits
        loads += torch.stack([logits.topk(2).indices.flatten().bincount(minlength=4) for logits in layers])

    def watch(worker):
        worker.sent = []
        worker.backend.model.decoder.layers[1].mlp.experts.register_forward_hook(
            lambda _, x, __: worker.sent.append(len(x[0]))
        )

    with policy_for(plan_for(models("qwen3_moe"), divisor=64, ep=2)) as policy:
        assert policy.train_step(samples, NLL, 0).expert_imbalance == pytest.approx(
            (loads.amax(1) / loads.mean(1)).mean()
        )
        policy.workers.apply(watch)
        policy.logprobs(samples[:1])
        assert sum(policy.workers.apply(lambda worker: sum(worker.sent))) == 2 * (len(samples[0].tokens) - 1)


def test_a_router_that_has_moved_since_sampling_shows_as_mismatch(models):
    def turn_routers(worker):
        for name, parameter in worker.backend.model.named_parameters():
            if "router" in name:
                parameter.data.neg_()

    with policy_for(plan_for(models("qwen3_moe"), pp=2)) as policy:
        completions = policy.sample(asked := requests())
        samples = [
            one.with_values(sampler_routes=np.r_[np.zeros(one.prompt_length), got.routes])
            for one, got in zip(as_samples(asked, completions), completions, strict=True)
        ]
        policy.workers.apply(turn_routers)
        assert policy.train_step(samples, NLL, 0).metrics["routing_mismatch"] > 0.8


@pytest.mark.parametrize("changes", [{}, {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 20}], ids=str)
def test_the_latent_cache_holds_one_short_vector_a_token(tmp_path, changes):
    from tests.tiny import hf_logprobs

    model, [sample] = save_tiny_model("deepseek_v3", tmp_path, **changes), random_samples(lone=[30], groups=())
    with policy_for(plan_for(model)) as policy:
        completions = policy.sample(requests())
        assert policy.workers.apply(lambda worker: worker.sampler.kv_cache.data[:, :, 0].shape) == [(5, 1, 1, 10 + 6)]
        assert_trainer_agrees(policy, requests(), completions)
        expected = hf_logprobs(load_hf(model), sample).detach()
        np.testing.assert_allclose(policy.logprobs([sample])[0][sample.mask], expected, atol=1e-4)


def imported(model, tmp_path, weights, **config):
    """What comes out again when these weights go in."""
    folder = changed(model, tmp_path, **config)
    save_file(weights, folder / "model.safetensors")
    with policy_for(plan_for(folder, tp=2, sp=True, ep=2)) as policy:
        policy.export_hf(tmp_path / "hf")
    assert "quantization_config" not in json.loads((tmp_path / "hf/config.json").read_text())
    return weights_in(tmp_path / "hf")


def test_block_fp8_is_imported_with_its_partial_blocks_and_without_its_extra_layer(models, tmp_path):
    expected = weights_in(models("deepseek_v3"))
    stored = expected | {"model.layers.5.eh_proj.weight": torch.zeros(2, 2)}
    for name, weight in expected.items():
        if "_proj" in name:
            scales = torch.rand(*(-(-side // 12) for side in weight.shape))
            stored[name], stored[f"{name}_scale_inv"] = (9 * weight).to(torch.float8_e4m3fn), scales
            expected[name] = stored[name].float() * scales.kron(torch.ones(12, 12))[: len(weight), : weight.shape[1]]
    quantised = {"quant_method": "fp8", "weight_block_size": [12, 12]}
    torch.testing.assert_close(
        imported(models("deepseek_v3"), tmp_path, stored, quantization_config=quantised), expected
    )


def test_mxfp4_is_imported_as_transformers_reads_it(models, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    expected = weights_in(models("gpt_oss"))
    stored = dict(expected)
    for name in [name for name in expected if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_blocks"], stored[f"{name}_scales"] = (
            blocks,
            torch.randint(120, 130, blocks.shape[:3], dtype=torch.uint8),
        )
        expected[name] = convert_moe_packed_tensors(blocks, stored[f"{name}_scales"], dtype=torch.float32)
    ours = imported(models("gpt_oss"), tmp_path, stored, quantization_config={"quant_method": "mxfp4"})
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def test_an_export_holds_one_tensor_at_a_time_and_may_take_several_files(model, tmp_path, monkeypatch):
    import weakref

    def tensors():
        earlier = []
        for name, tensor in weights_in(model).items():
            assert sum(one() is not None for one in earlier) <= 1
            earlier.append(weakref.ref(copy := tensor.clone()))
            yield name, copy

    monkeypatch.setattr(hf_writer, "FILE_TENSORS", 10)
    hf_writer.write_weights(plan_for(model).model, tensors(), tmp_path)
    shutil.copy(model / "config.json", tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    torch.testing.assert_close(load_hf(tmp_path).state_dict(), load_hf(model).state_dict(), atol=0, rtol=0)


def test_stages_may_be_uneven():
    assert list(map(len, Layout(pp=8).stages(61))) == [7, 8, 8, 8, 8, 8, 7, 7]


@pytest.mark.parametrize(
    ("family", "settings", "rule"),
    [
        ("qwen3_moe", {"ep": 3}, "divide the model's 4 experts"),
        ("qwen3_moe", {"ep": 4, "workers": 2}, r"not a multiple of lcm\(TP x CP, EP\) = 4"),
        ("qwen3_moe", {"tp": 2}, "needs it under TP"),
        ("qwen2", {"ep": 2}, "has no experts"),
        ("qwen2", {"pp": 3}, "has 2 layers"),
    ],
    ids=str,
)
def test_a_layout_that_does_not_fit_is_refused(models, family, settings, rule):
    with pytest.raises(SettingsError, match=rule):
        plan_for(models(family), settings)


def test_nemotron_is_refused_by_name(model, tmp_path):
    with pytest.raises(SettingsError, match=r"Nemotron-Nano-v2 .* Mamba"):
        plan_for(changed(model, tmp_path, model_type="nemotron_h"))
