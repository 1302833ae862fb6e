"""The GPU path on fake CUDA tensors: one device, the operators' real signatures, and no host wait inside a graph."""

import os
import sys
from functools import cache

import pytest

from tests.any_model import save_any_model
from tests.jobs import MEGATRON, ROOT, finished, plan_for
from tests.tiny import FAMILIES, MOE_FAMILIES, save_tiny_model
from tests.worker.direct import in_a_fork

SIZES = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16}
ROUTERS = {"policy.router_replay.enabled": True, f"{MEGATRON}.moe_aux_loss_coeff": 0.01}
ON_A_GPU = {"device": "cuda", "policy.kernels.transformer_engine": False, "dry_run": True}

COMPILES_NOTHING = """
import gc
gc.disable()  # it would slow the imports down
import os, sys, torch
from pathlib import Path
import nemo_rl_lite.worker.megatron.backend  # before the tests' own modules turn torch.compile off
from nemo_rl_lite.worker.worker import Worker
from tests.jobs import plan_for
from tests.worker.direct import sample_on, train_on
from tests.worker.sampling import as_samples, make_requests
del os.environ["TORCHDYNAMO_DISABLE"]
model, rendezvous = sys.argv[1:]
worker = Worker(plan_for(model), 0, rendezvous, Path(model))
requests = make_requests()
train_on(worker, as_samples(requests, sample_on(worker, requests)))
assert not torch._dynamo.utils.counters["frames"], torch._dynamo.utils.counters
torch.compile(torch.neg, backend="eager")(torch.ones(1))
assert torch._dynamo.utils.counters["stats"]
os._exit(0)  # an orderly exit takes seconds
"""


@pytest.fixture(scope="module")
def aligned_models(tmp_path_factory):
    """From a family, a model with sizes that the GPU's kernels take."""
    return cache(lambda family: save_tiny_model(family, tmp_path_factory.mktemp(family), **SIZES))


@pytest.mark.parametrize(
    ("family", "lora"),
    [*((family, False) for family in FAMILIES + MOE_FAMILIES), ("qwen3", True), ("deepseek_v3", True)],
)
def test_decoding_and_training_keep_a_gpus_rules_and_use_the_fast_kernels(aligned_models, family, lora):
    is_moe = family in MOE_FAMILIES
    settings = {f"{MEGATRON}.peft.enabled": lora} | (ROUTERS if is_moe else {})
    plan = plan_for(aligned_models(family), ON_A_GPU, settings, workers=1)
    assert plan.uses_graphs
    decoding, chunks, training = in_a_fork("tests.worker.fake_gpu:decode_and_train", plan)
    assert {"_attend_to_suffixes", "_swiglu", "_find_min_logit", "_sample_tokens"} <= decoding
    assert {"_flash_attention_forward", "_flash_attention_backward", "_rotate", "_into_gradient"} <= training
    assert ("_flash_attention_forward" in chunks) == (family != "deepseek_v3")
    assert ("_product" in decoding) == is_moe
    assert ("_grouped_mm" in training) == is_moe


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h"])
def test_recurrent_layers_keep_a_gpus_rules_and_decode_with_their_kernels(aligned_models, family):
    plan = plan_for(aligned_models(family), ON_A_GPU, {"policy.kernels.flash_linear_attention": False}, workers=1)
    assert plan.uses_graphs
    decoding, chunks, training = in_a_fork("tests.worker.fake_gpu:decode_and_train", plan)
    assert {"_convolve", "_update", "_attend_to_suffixes"} <= decoding
    assert {"cumsum", "_flash_attention_forward"} <= chunks & training


@pytest.mark.parametrize(
    ("family", "layout", "collective"),
    [
        ("mistral", {"tp": 2}, "allreduce_"),
        ("deepseek_v3", {"tp": 2, "sp": True, "ep": 4, "workers": 4}, "_reduce_scatter_base_"),
        ("qwen3_moe", {"pp": 3, "ep": 2} | ROUTERS, "_allgather_base_"),
        ("nemotron_moe", {"pp": 2, "tp": 2, "sp": True, "ep": 2}, "_allgather_base_"),
    ],
    ids=str,
)
def test_decoding_keeps_a_gpus_rules_with_collectives_in_its_graph(aligned_models, family, layout, collective):
    plan = plan_for(aligned_models(family), ON_A_GPU, layout)
    assert plan.uses_graphs
    assert collective in in_a_fork("tests.worker.fake_gpu:decode", plan)


@pytest.mark.parametrize(("model_type", "tp", "takes_flash"), [("gemma3", 2, True), ("gemma2", 1, False)])
def test_transformers_modules_keep_a_gpus_rules_where_the_plan_gives_them_a_graph(
    tmp_path, model_type, tp, takes_flash
):
    plan = plan_for(save_any_model(model_type, tmp_path), ON_A_GPU, dtensor_tp=tp, workers=tp, length=96)
    assert plan.uses_graphs
    decoding, chunks = in_a_fork("tests.worker.fake_gpu:decode_and_prefill_on_dtensor", plan)
    assert {"_append", "_attend_to_suffixes", "_sample_tokens"} <= decoding
    assert ("allreduce_" in decoding) == (tp > 1)
    assert ("_flash_attention_forward" in chunks) == takes_flash


def test_with_torch_compile_left_on_nothing_is_compiled(models, tmp_path):
    """Megatron's compiled helpers would compile again for each new shape, and need a C++ compiler."""
    environment = {name: value for name, value in os.environ.items() if name != "TORCHDYNAMO_DISABLE"}
    command = [sys.executable, "-c", COMPILES_NOTHING, models("gpt_oss"), f"file://{tmp_path}/rendezvous"]
    finished(command, cwd=ROOT, env=environment)
