"""A GPU's rules on a machine that has none.

Fake CUDA tensors have shapes and devices and no values. So mixing devices raises, as does any wait for a value, and
operators check their real signatures. A Triton launch is checked against its kernel's arguments, and does nothing.
"""

import inspect
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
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

from nemo_rl_lite.worker.megatron.lora import Adapters
from nemo_rl_lite.worker.megatron.model import build_model
from nemo_rl_lite.worker.megatron.weight_map import local_weight_map
from nemo_rl_lite.worker.ops.rope import Rope


class Operators(TorchDispatchMode):
    """Lists what runs. Inside a graph nothing may touch host memory, which a replay would not read again."""

    def __init__(self, launches, in_graph=False):
        super().__init__()
        self.names, self.in_graph = launches, in_graph
        launches.clear()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten.addmm.dtype_out:  # torch's fake of this one is broken
            total, left, right, dtype = arguments
            assert (total.shape, total.dtype) == ((left @ right).shape, dtype)
            return options["out"]
        result = operator(*arguments, **options or {})
        tensors = [one for one in tree_leaves((arguments, options, result)) if isinstance(one, torch.Tensor)]
        on_host = [one for one in tensors if not one.is_cuda and one.ndim]  # a lone number is passed by value
        assert not (self.in_graph and on_host), f"{operator} touches host memory"
        self.names.append(operator.__name__.split(".")[0])
        return result


@contextmanager
def fake_gpu(plan):
    """Makes this process the last rank of `plan`. Gives its model, its RoPE, and the list of Triton's launches."""
    launches = []

    def launch(kernel, *arguments, grid, warmup, num_warps=4, num_stages=3, **named):
        given = inspect.signature(kernel.fn).bind(*arguments, **named).arguments
        assert all(one.is_cuda for one in given.values() if isinstance(one, torch.Tensor)), kernel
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
        model = build_model(plan)
        for layer in model.modules():
            if dispatcher := getattr(layer, "token_dispatcher", None):  # these lie in host memory, and need values
                order = np.arange(plan.model.experts.count)
                dispatcher.sort_input_by_local_experts = dispatcher.restore_output_by_local_experts = order
        if plan.uses_lora:
            Adapters(plan, model, local_weight_map(plan))
        yield model, Rope(plan, Path(plan.model_name)), launches


def _made_up_counts(experts, tensor, **_):
    """Outside a graph, Megatron's dispatcher does wait to learn how many tokens go to each expert. Here it is one."""
    if not torch.is_tensor(tensor):
        return tensor
    return np.ones(tensor.shape, int) if tensor.ndim else experts.count
