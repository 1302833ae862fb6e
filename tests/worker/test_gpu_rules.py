"""The GPU path on fake CUDA tensors: one device, the operators' real signatures, and no host wait inside a graph."""

import traceback
from functools import partial

import pytest
import torch

from nemo_rl_lite.protocol.types import SamplingParams
from tests.jobs import MEGATRON, plan_for
from tests.ranks import FORKS
from tests.tiny import FAMILIES, MOE_FAMILIES, VOCAB, random_samples, save_tiny_model

SIZES = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16}
ROUTERS = {"policy.router_replay.enabled": True, f"{MEGATRON}.moe_aux_loss_coeff": 0.01}
TRUNCATED = SamplingParams(300, 0.7, 50, 0.9)


def in_a_fork(function, plan):
    ours, theirs = FORKS.Pipe()
    process = FORKS.Process(target=_report, args=(theirs, function, plan), daemon=True)
    process.start()
    theirs.close()
    error, result = ours.recv()
    process.join()
    assert not error, error
    return result


def _report(pipe, function, plan):
    try:
        pipe.send((None, function(plan)))
    except Exception:
        pipe.send((traceback.format_exc(), None))


def decode_and_train(plan, trains=True):
    """The operators and kernels of a decode step, and those of a microbatch."""
    from megatron.core import parallel_state

    from nemo_rl_lite.planning.packing import pack, to_segments
    from nemo_rl_lite.worker.generation.decode import Decoder
    from nemo_rl_lite.worker.generation.model_runner import ModelRunner
    from nemo_rl_lite.worker.megatron.model import run_stage
    from nemo_rl_lite.worker.megatron.stage import MegatronStage
    from nemo_rl_lite.worker.ops.attention import PackedAttentionContext
    from nemo_rl_lite.worker.ops.device import to_device
    from nemo_rl_lite.worker.ops.head import Head
    from tests.worker.fake_gpu import Operators, fake_gpu

    with fake_gpu(plan) as (model, rope, launches):
        decoder = Decoder(ModelRunner(plan, MegatronStage(model.eval()), rope), 8, TRUNCATED)
        decoder.load([], [])
        decoder.compute()  # as before a capture
        with Operators(launches, in_graph=True):
            decoder.compute()
        decoding = set(launches)
        if not trains:
            return decoding

        batch = pack(to_segments(random_samples()), plan.padding, window=plan.model.sliding_window)
        with Operators(launches):
            context = PackedAttentionContext(batch, rope, plan, None)
            hidden, weight = run_stage(model.train(), to_device(batch.tokens, "cuda"), context)
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
            head = Head(weight, SamplingParams(VOCAB), parallel_state.get_tensor_model_parallel_group(), 64)
            trained = hidden[to_device(batch.trained_at, "cuda")]
            head.logprobs_and_gradient(trained, to_device(batch.targets[:, None], "cuda"), lambda _, x: x)
            # `backward()` does not run on fake tensors, so attention's own is called directly.
            q, k = (hidden.new_zeros(len(hidden), heads, 16) for heads in (4, 2))
            for spans in filter(None, (context.full, context.windowed)):
                out, lse = spans.forward(q, k, k, None)
                assert [one.shape for one in spans.backward(out, q, k, k, out, lse)] == [q.shape, k.shape, k.shape]
        return decoding, set(launches)


@pytest.mark.parametrize(
    ("family", "lora"), [*((one, False) for one in FAMILIES + MOE_FAMILIES), ("qwen3", True), ("deepseek_v3", True)]
)
def test_the_decode_step_and_the_training_forward_keep_to_them(tmp_path, family, lora):
    settings = {f"{MEGATRON}.peft.enabled": lora, "policy.kernels.transformer_engine": False, "dry_run": True}
    settings |= ROUTERS if family in MOE_FAMILIES else {}
    plan = plan_for(save_tiny_model(family, tmp_path, **SIZES), settings, device="cuda", workers=1)
    assert plan.uses_graphs
    decoding, training = in_a_fork(decode_and_train, plan)
    assert {"_attend_to_suffixes", "_swiglu", "_find_min_logit", "_sample_tokens"} <= decoding
    assert {"_flash_attention_forward", "_flash_attention_backward", "_rotate", "_into_gradient"} <= training
    assert ("_product" in decoding) == ("_grouped_mm" in training) == (family in MOE_FAMILIES)


@pytest.mark.parametrize(
    ("family", "layout", "collective"),
    [
        ("mistral", {"tp": 2}, "allreduce_"),
        ("deepseek_v3", {"tp": 2, "sp": True, "ep": 4, "workers": 4}, "_reduce_scatter_base_"),
        ("qwen3_moe", {"pp": 3, "ep": 2} | ROUTERS, "_allgather_base_"),
    ],
    ids=str,
)
def test_the_decode_step_keeps_to_them_with_collectives_in_its_graph(tmp_path, family, layout, collective):
    settings = {"policy.kernels.transformer_engine": False, "dry_run": True}
    plan = plan_for(save_tiny_model(family, tmp_path, **SIZES), settings, layout, device="cuda")
    assert plan.uses_graphs
    assert collective in in_a_fork(partial(decode_and_train, trains=False), plan)
