"""A GPU's rules on a machine that has none.

Fake CUDA tensors have shapes and devices and no values. So mixing devices raises, as does any wait for a value, and
operators check their real signatures. A Triton launch is checked against its kernel's arguments, and does nothing.
"""

import inspect
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import token_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from nemo_rl_lite.models.hf_modules.skeleton import ModelSource, set_tensor
from nemo_rl_lite.planning.packing import pack, to_segments
from nemo_rl_lite.protocol.types import Request, SamplingParams
from nemo_rl_lite.worker.dtensor.groups import Groups
from nemo_rl_lite.worker.dtensor.model import RankModel, skeleton_for
from nemo_rl_lite.worker.dtensor.stage import GatheredStage
from nemo_rl_lite.worker.generation import model_runner
from nemo_rl_lite.worker.generation.chunked_prefill import chunk_batches
from nemo_rl_lite.worker.generation.decode import Decoder
from nemo_rl_lite.worker.generation.model_runner import ModelRunner
from nemo_rl_lite.worker.generation.scheduler import Scheduler
from nemo_rl_lite.worker.megatron.lora import Adapters
from nemo_rl_lite.worker.megatron.model import build_model, run_stage
from nemo_rl_lite.worker.megatron.stage import MegatronStage
from nemo_rl_lite.worker.megatron.weight_map import local_weight_map
from nemo_rl_lite.worker.ops.attention import PackedAttentionContext
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.head import Head, OutputLayer, ScoringHead
from nemo_rl_lite.worker.ops.rope import Rope
from tests.tiny import VOCAB, random_samples


class Operators(TorchDispatchMode):
    """Lists what runs. Inside a graph nothing may touch host memory, which a replay would not read again."""

    def __init__(self, launches, in_graph=False):
        super().__init__()
        self.names = launches
        self.in_graph = in_graph
        launches.clear()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten.addmm.dtype_out:  # torch's fake of this one is broken
            total, left, right, dtype = arguments
            assert (total.shape, total.dtype) == ((left @ right).shape, dtype)
            return options["out"]
        result = operator(*arguments, **options or {})
        tensors = filter(torch.is_tensor, tree_leaves((arguments, options, result)))
        on_host = [tensor for tensor in tensors if not tensor.is_cuda and tensor.ndim]  # a scalar is passed by value
        assert not (self.in_graph and on_host), f"{operator} touches host memory"
        self.names.append(operator.__name__.split(".")[0])
        return result


@contextmanager
def _fake_rank(plan):
    """Makes this process the last rank of `plan`. Gives the list of Triton's launches."""
    launches = []

    def launch(kernel, *arguments, grid, warmup, num_warps=4, num_stages=3, **named):
        given = inspect.signature(kernel.fn).bind(*arguments, **named).arguments
        assert all(value.is_cuda for value in given.values() if torch.is_tensor(value)), kernel
        assert all(type(size) is int and size > 0 for size in grid), (kernel, grid)
        launches.append(kernel.__name__)

    with ExitStack() as stack:
        layout = plan.layout
        dist.init_process_group("fake", store=FakeStore(), rank=layout.world_size - 1, world_size=layout.world_size)
        sizes = {"expert_model_parallel_size": layout.ep, "expert_tensor_parallel_size": 1}
        parallel_state.initialize_model_parallel(layout.tp, layout.pp, **sizes, create_gloo_process_groups=False)
        megatron_random.initialize_rng_tracker(inference_rng_tracker=True)
        for owner, name, replacement in [
            (JITFunction, "run", launch),
            (torch.cuda, "current_device", lambda: "cuda"),
            *((torch.cuda, name, MagicMock()) for name in ("Stream", "current_stream", "stream", "empty_cache")),
            (torch.Tensor, "pin_memory", lambda tensor: tensor),
            (token_dispatcher, "maybe_move_tensor_to_cpu", partial(_made_up_counts, plan.model.experts)),
        ]:
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(torch.no_grad())  # autograd asks the driver for streams
        yield launches


@contextmanager
def fake_gpu(plan):
    """Gives the last rank's Megatron model, its RoPE, and the list of Triton's launches."""
    with _fake_rank(plan) as launches:
        model = build_model(plan)
        for layer in model.modules():
            if hasattr(layer, "token_dispatcher"):  # these lie in host memory, and need values
                dispatcher = layer.token_dispatcher
                order = np.arange(plan.model.experts.count)
                dispatcher.sort_input_by_local_experts = dispatcher.restore_output_by_local_experts = order
        if plan.uses_lora:
            Adapters(plan, model, local_weight_map(plan))
        yield model, Rope(plan, Path(plan.model_name)), launches


def decode(plan):
    """Returns the names of a decode step's operators and kernels."""
    with fake_gpu(plan) as (model, rope, launches):
        return _decode_step(plan, MegatronStage(model.eval()), rope, launches)


def decode_and_train(plan):
    """Also returns those of a chunked prefill, and of a microbatch."""
    with fake_gpu(plan) as (model, rope, launches):
        stage = MegatronStage(model.eval())
        decoding = _decode_step(plan, stage, rope, launches)
        return decoding, _chunked_prefill(plan, stage, rope, launches), _microbatch(plan, model, rope, launches)


def decode_and_prefill_on_dtensor(plan):
    """Returns the names of the operators and kernels of a decode step, and of a chunked prefill."""
    skeleton = skeleton_for(plan, ModelSource(plan.model_name, Path(plan.model_name), False))
    with _fake_rank(plan) as launches:
        groups = Groups.create(plan.layout)
        model = RankModel(plan, skeleton, groups.tp)
        for name, buffer in list(skeleton.named_buffers()):
            set_tensor(skeleton, name, torch.empty(buffer.shape, dtype=buffer.dtype, device="cuda"))
        stage = GatheredStage(model, SimpleNamespace(model=model), groups)
        for name, shard in model.shards.items():
            model.set(name, torch.nn.Parameter(torch.empty(shard.shape, dtype=torch.bfloat16, device="cuda")))
        rope = Rope(plan, Path(plan.model_name))
        return _decode_step(plan, stage, rope, launches), _chunked_prefill(plan, stage, rope, launches)


def _chunked_prefill(plan, stage, rope, launches):
    runner = ModelRunner(plan, stage, rope)
    for cache in runner.caches:
        cache.data = cache.anchor.new_empty(cache.shape)
    scheduler = Scheduler(pages=100, max_sequences=2, table_width=plan.page_table_width, state_slots=plan.state_slots)
    scheduler.add([Request(0, np.arange(40), 9, seed, history=range(20 + seed)) for seed in range(2)])
    scheduler.schedule(1)
    with Operators(launches), patch.object(model_runner, "experts_on_host", lambda chosen, _: np.zeros(chosen.shape)):
        runner.start_states(scheduler.running)
        runner.prefill_chunks(chunk_batches(scheduler.running, plan))
    return set(launches)


def _decode_step(plan, stage, rope, launches):
    decoder = Decoder(ModelRunner(plan, stage, rope), 8, SamplingParams(300, 0.7, 50, 0.9))
    decoder.load([])
    decoder.compute()  # as before a capture
    with Operators(launches, in_graph=True):
        decoder.compute()
    return set(launches)


def _microbatch(plan, model, rope, launches):
    batch = pack(to_segments(random_samples()), plan.padding, window=plan.model.sliding_window)
    with Operators(launches):
        context = PackedAttentionContext(batch, rope, plan, None)
        hidden, weight = run_stage(model.train(), to_device(batch.tokens, "cuda"), context)
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        head = Head(OutputLayer(weight), SamplingParams(VOCAB), parallel_state.get_tensor_model_parallel_group(), 64)
        trained = hidden[to_device(batch.trained_at, "cuda")]
        for ids_per_token in (1, 3):  # the target alone, and with candidates
            ids = to_device(batch.targets[:, None].repeat(ids_per_token, 1), "cuda")
            head.logprobs_and_gradient(trained, ids, lambda _, logprobs: logprobs)
        with_more = replace(head, with_entropy=True, with_untruncated=True)
        with_more.logprobs_and_gradient(trained, ids, lambda _, logprobs: logprobs)
        head.top_logprobs(trained, 3)
        score_weight = weight[:1]
        score_weight.main_grad = weight.main_grad[:1]
        scoring = ScoringHead(OutputLayer(score_weight), head.sampling, head.group, 64)
        scoring.logprobs_and_gradient(trained, ids[:, :1], lambda _, scores: scores)
        # `backward()` does not run on fake tensors, so attention's own is called directly.
        q = hidden.new_zeros(len(hidden), 4, 16)
        k = hidden.new_zeros(len(hidden), 2, 16)
        for attention in filter(None, (context.full, context.windowed)):
            out, lse = attention.forward(q, k, k, None)
            dq, dk, dv = attention.backward(out, q, k, k, out, lse)
            assert (dq.shape, dk.shape, dv.shape) == (q.shape, k.shape, k.shape)
    return set(launches)


def _made_up_counts(experts, tensor, **_):
    """Outside a graph, Megatron's dispatcher does wait to learn how many tokens go to each expert. Here it is one."""
    if not torch.is_tensor(tensor):
        return tensor
    return np.ones(tensor.shape, int) if tensor.ndim else experts.count
