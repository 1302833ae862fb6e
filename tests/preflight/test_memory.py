"""The plan's estimate against the peak of the tensors that a worker really holds."""

import ctypes
import gc

import numpy as np
import pytest
import torch

from nemo_rl_lite.preflight import memory
from nemo_rl_lite.protocol.types import Request, StopCriteria
from tests.jobs import DTENSOR, GRPO, plan_for
from tests.ranks import policy_for
from tests.tiny import random_samples, save_tiny_model
from tests.worker.probes import NLL

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "vocab_size": 8192}
RECURRENT = {
    "qwen3_5": {"linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "nemotron_h": {"mamba_num_heads": 16, "n_groups": 2, "mamba_head_dim": 32, "ssm_state_size": 64},
}


def start_counting(worker):
    worker.sampler.release()
    if worker.plan.device == "cuda":
        return torch.cuda.reset_peak_memory_stats()
    storages = [one.untyped_storage() for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
    storages = [storage for storage in storages if storage.device.type != "meta"]
    worker.held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    # Without this flag the allocator's total misses what gloo's threads free, and grows with each collective.
    ctypes.c_bool.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_report_cpu_memory_usage").value = True
    # `torch.profiler.profile` would record every operator as well, which takes longer than running them.
    config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
    activities = {torch.profiler.ProfilerActivity.CPU}
    torch.autograd._prepare_profiler(config, activities)
    torch.autograd._enable_profiler(config, activities, {torch._C._profiler.RecordScope.USER_SCOPE})


def allocations(events):
    """The time, the allocator's total, and the change to it."""
    for event in events:
        if event.name == "[memory]":
            yield event.start_time_ns, event.extra_fields.total_allocated, event.extra_fields.alloc_size
        yield from allocations(event.children)


def peak(worker):
    if worker.plan.device == "cuda":
        return torch.cuda.max_memory_allocated()
    events = torch.autograd._disable_profiler().experimental_event_tree()
    first, *rest = sorted(allocations(events))
    return worker.held + max(total for _, total, _ in rest) - (first[1] - first[2])


def measured(policy, work):
    policy.workers.apply(start_counting)
    work()
    return max(policy.workers.apply(peak))


@pytest.mark.parametrize(
    ("name", "layout", "prompts"),
    [
        ("llama", {"kl": 0.1}, 4),
        ("llama", {"kl": 0.1}, 40),
        ("qwen3", {"tp": 2, "sp": True}, 4),
        ("qwen2", {"cp": 2, "recompute": True}, 4),
        ("qwen3_moe", {"pp": 2, "ep": 2}, 4),
        ("qwen3_5", {}, 4),
        ("nemotron_h", {}, 4),
        ("llama", DTENSOR | {"kl": 0.1, "workers": 2}, 4),
        pytest.param("qwen3", DTENSOR | {"dtensor_tp": 2, "dtensor_recompute": True}, 4, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_the_estimate_is_within_15_percent(tmp_path, name, layout, prompts):
    model = save_tiny_model(
        name, tmp_path, **SHAPE, **RECURRENT.get(name, {"num_hidden_layers": 4}), moe_intermediate_size=384
    )
    plan = plan_for(model, GRPO, {"grpo.num_prompts_per_step": prompts}, layout, length=257, budget=1024)
    requests = [Request(at // 4, np.arange(251), 6, at) for at in range(4 * prompts)]
    samples = random_samples(lone=[257] * max(8 * plan.layout.dp, prompts), groups=())  # two microbatches or more
    with policy_for(plan) as policy:
        policy.train_step(samples[:1], NLL, 0)
        sampling = measured(policy, lambda: policy.sample(requests, StopCriteria()))
        training = measured(policy, lambda: policy.train_step(samples, NLL, 0))
    ratios = sum(memory.sampling_bytes(plan).values()) / sampling, sum(memory.training_bytes(plan).values()) / training
    print(f"estimate over peak: sampling {ratios[0]:.3f}, training {ratios[1]:.3f}")
    assert ratios == pytest.approx((1, 1), abs=0.15)
