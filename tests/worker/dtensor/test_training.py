"""Precision, adapters, memory, and models that bring their own code."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_lite.driver.export import export
from nemo_rl_lite.errors import SettingsError, UserError
from nemo_rl_lite.preflight.memory import training_bytes
from nemo_rl_lite.preflight.weight_files import unread_tensors
from nemo_rl_lite.protocol.types import StopCriteria
from tests.any_model import load_any_model, save_any_model
from tests.data.fixtures import save_model
from tests.jobs import DTENSOR, SFT, Job, assert_same_run, plan_for
from tests.ranks import policy_for
from tests.tiny import VOCAB, random_samples, save_tiny_model, weights_in
from tests.worker.direct import in_a_fork
from tests.worker.probes import NLL, assert_hf_gives
from tests.worker.sampling import as_samples, logprobs_of, make_requests, tokens_of, trainer_logprobs

TRUSTED = {"policy.trust_remote_code": True}


def test_in_bfloat16_updates_too_small_for_it_add_up_in_the_master_weights(models, tmp_path):
    def norm_weights(worker):
        return worker.backend.sharded.rows("model.norm.weight").clone()

    samples = random_samples()
    with policy_for(plan_for(models("llama"), DTENSOR, precision="bfloat16", workers=2, budget=48)) as policy:
        before = torch.cat(policy.workers.apply(norm_weights))
        policy.train_step(samples, NLL, 1e-5)
        change = torch.cat(policy.workers.apply(norm_weights)) - before
        requests = make_requests(new_tokens=5)
        completions = policy.sample(requests)
        errors = logprobs_of(completions) - trainer_logprobs(policy, as_samples(requests, completions))
        policy.export_hf(tmp_path / "hf")
    torch.testing.assert_close(change.abs(), torch.full_like(change, 1e-5), atol=1e-6, rtol=0)
    assert np.abs(errors).mean() < 0.02
    assert {tensor.dtype for tensor in weights_in(tmp_path / "hf").values()} == {torch.bfloat16}


def test_peft_and_transformers_give_our_logprobs_from_an_export_with_adapters(tmp_path):
    from peft import PeftModel

    folder = save_any_model("gpt2", tmp_path / "model")
    save_model(folder)
    samples = random_samples()
    with policy_for(plan_for(folder, {"policy.lora.enabled": True}, length=96)) as policy:
        policy.train_step(samples, NLL, 1e-2)
        trained = policy.logprobs(samples)
        assert_hf_gives(load_any_model(folder), samples, policy.logprobs(samples, reference=True))
        policy.export_hf(tmp_path / "hf")
    assert_hf_gives(load_any_model(tmp_path / "hf"), samples, trained)
    assert_hf_gives(
        PeftModel.from_pretrained(load_any_model(folder), tmp_path / "hf/adapter").base_model.model, samples, trained
    )


def test_the_plain_sampler_draws_the_paged_one_s_tokens_and_stops_where_it_does(model):
    requests = make_requests()
    results = []
    for uses_spans in (True, False):
        with policy_for(plan_for(model, DTENSOR, {"policy.dtensor_cfg.span_attention": uses_spans})) as policy:
            stops = StopCriteria(frozenset(range(20)), ("e",), policy.tokenizer.backend)
            results.append(policy.sample(requests, stops))
    paged, plain = results
    assert tokens_of(plain) == tokens_of(paged)
    assert [one.stopped for one in plain] == [one.stopped for one in paged]
    assert len({len(one.tokens) for one in plain}) > 3


def most_loaded_at_once(plan, rendezvous):
    """Returns the most numbers of the weights that the first of four ranks holds while it loads, and at the end."""
    from unittest.mock import patch

    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from nemo_rl_lite.worker.dtensor import backend, fsdp

    held = []
    shard = fsdp.ShardedModel._shard

    def count(sharded):
        parameters = [getattr(one, "_local_tensor", one) for one in sharded.model.skeleton.parameters()]
        held.append(sum(parameter.numel() for parameter in parameters if not parameter.is_meta))

    def count_and_shard(sharded, *arguments, **options):
        count(sharded)
        shard(sharded, *arguments, **options)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    with patch.object(backend.process, "join"), patch.object(fsdp.ShardedModel, "_shard", count_and_shard):
        count(backend.DTensorBackend(replace(plan, trains=False), 0, rendezvous, Path(plan.model_name)).sharded)
    return max(held), held[-1]


def test_no_rank_holds_the_whole_model_while_it_loads(tmp_path):
    plan = plan_for(save_tiny_model("wide", tmp_path, num_hidden_layers=8), DTENSOR, workers=4)
    peak, end = in_a_fork(f"{__name__}:most_loaded_at_once", plan, "")
    assert end == pytest.approx(plan.model.parameters / 4, rel=0.02)
    assert peak < 0.36 * plan.model.parameters


@pytest.mark.parametrize("recompute", [False, True])
def test_the_estimate_is_above_what_a_microbatch_saves_and_near_it(tmp_path, recompute):
    def watch(worker):
        worker.saved = {}

        def record(tensor):
            if 512 in tensor.shape:
                worker.saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor).__enter__()

    folder = save_tiny_model("wide", tmp_path, num_hidden_layers=8, intermediate_size=640)
    plan = plan_for(folder, DTENSOR, length=512, budget=512, dtensor_recompute=recompute)
    with policy_for(plan) as policy:
        policy.workers.apply(watch)
        policy.train_step(random_samples(lone=(512,), groups=()), NLL, 0)
        [saved] = policy.workers.apply(lambda worker: sum(worker.saved.values()))
    # Recompute holds one layer's activations beside the layers' inputs, and the hooks do not see those.
    assert saved < training_bytes(plan)["activations"] < (5 if recompute else 1.2) * saved


def test_missing_weights_are_refused_and_unknown_ones_are_named_and_carried_over(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    weights = weights_in(model) | {"model.mtp.steps": torch.arange(3)}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()  # some publishers store a tied head too
    save_file(weights, folder / "model.safetensors")
    plan = plan_for(folder, DTENSOR)
    assert "no place for 1 of the stored tensors, such as model.mtp.steps" in next(unread_tensors(plan, folder))
    with policy_for(plan) as policy:
        policy.export_hf(tmp_path / "hf")
    torch.testing.assert_close(weights_in(tmp_path / "hf"), weights)

    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with policy_for(plan) as policy, pytest.raises(UserError, match=r"have no model.layers.1.mlp.up_proj.weight"):
        policy.logprobs(random_samples())


@pytest.fixture
def remote_model(tmp_path, monkeypatch):
    from tests.worker.dtensor import remote_model

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "model"
    torch.manual_seed(0)
    remote_model.ToyForCausalLM(remote_model.ToyConfig(vocab_size=VOCAB)).save_pretrained(folder)
    shutil.copy(remote_model.__file__, folder)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "remote_model.ToyConfig", "AutoModelForCausalLM": "remote_model.ToyForCausalLM"}
    save_model(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_remote_code_runs_only_when_allowed_and_ranks_may_use_different_experts(remote_model, rows, tmp_path):
    job = Job(remote_model, rows, tmp_path / "run")
    with pytest.raises(SettingsError, match=r"runs only with policy.trust_remote_code=true"):
        job.plan(SFT)
    assert not (tmp_path / "modules").exists()

    job.run(SFT, TRUSTED, workers=2)
    assert_same_run(job, job.named("alone").run(SFT, TRUSTED))
    assert (job.folder / "hf/remote_model.py").is_file()
    export(job.folder / "checkpoints/step_2", tmp_path / "export")
    torch.testing.assert_close(weights_in(tmp_path / "export"), weights_in(job.folder / "hf"), atol=0, rtol=0)


def test_remote_code_that_trains_its_experts_only_in_training_mode_is_refused(remote_model):
    config = json.loads((remote_model / "config.json").read_text())
    (remote_model / "config.json").write_text(json.dumps(config | {"infers_without_gradient": True}))
    with pytest.raises(SettingsError, match=r"experts.* no gradient in evaluation mode"):
        plan_for(remote_model, TRUSTED)
