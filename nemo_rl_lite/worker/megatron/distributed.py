"""Makes this process one of Megatron's ranks."""

import os
from datetime import timedelta

from megatron.core import parallel_state, tensor_parallel

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron import cpu_patches
from nemo_rl_lite.worker.ops import process


def join(plan: Plan, rank: int, rendezvous: str) -> None:
    if plan.device == "cpu":
        cpu_patches.install()
    elif plan.layout.tp > 1:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # starts a collective before its matmul
    process.join(plan, rank, rendezvous)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=plan.layout.tp,
        pipeline_model_parallel_size=plan.layout.pp,
        context_parallel_size=plan.layout.cp,
        expert_model_parallel_size=plan.layout.ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=process.TIMEOUT // timedelta(minutes=1),
    )
    # Nothing here is random. The usual tracker would swap the generator's seed under SP, which a graph cannot hold.
    tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)
