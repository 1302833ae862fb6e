"""Every private name and side effect of megatron-core 0.21 that we rely on with GPUs too.

`tests/worker/test_compat.py` checks each. What only a CPU needs is in `cpu_patches.py`.
"""

from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import torch as strategies
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from nemo_rl_lite.worker.ops.attention_context import AttentionContext
from nemo_rl_lite.worker.ops.matmul import accumulate_product

CUSTOM_ACTIVATION_OPTIONS = {"use_te_activation_func": True}
"""This switch is named for Transformer Engine, but makes Megatron's MLPs call the activation module in their spec."""


class ContextCarrier(PackedSeqParams):
    """Carries an `AttentionContext` through the model as its `packed_seq_params`.

    Megatron hands that argument to every attention module, MoE layer and router, also under recompute. It acts only on
    the format, which takes the batch dimension off queries, keys and values. With every other field left None it
    applies no RoPE of its own and keeps its CP group.
    """

    def __init__(self, context: AttentionContext) -> None:
        super().__init__(qkv_format="thd")
        self.context = context


def unrouted_padding_options(expert_count: int) -> dict[str, float]:
    """Returns the options with which the dispatcher lets padding go to no expert.

    It does so with any capacity set. Only Megatron's own router would drop tokens by it, and ours drops none.
    """
    return {"moe_expert_capacity_factor": float(expert_count)}


def accumulate_weight_gradients_in_place(model: Any, uses_lora: bool) -> None:
    """Makes the linear layers add to `main_grad`. Megatron's own switch for it needs APEX for the output layer."""
    for module in model.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):  # Transformer Engine's
            module.fuse_wgrad_accumulation = not uses_lora
        elif isinstance(module, tensor_parallel.ColumnParallelLinear | tensor_parallel.RowParallelLinear):
            module.gradient_accumulation_fusion = module is not getattr(model, "output_layer", None)
    tensor_parallel.layers.fused_weight_gradient_mlp_cuda = _InPlaceWeightGradient


class _InPlaceWeightGradient:
    """Stands in for APEX's extension, which Megatron's own layers call to add to a weight's gradient in place."""

    @staticmethod
    def wgrad_gemm_accum_fp32(inputs: Tensor, output_gradient: Tensor, total: Tensor) -> None:
        accumulate_product(total, output_gradient.T, inputs)


def global_buffers() -> list[Tensor]:
    """Returns the scratch tensors of Megatron's layers, which it replaces when a larger microbatch comes."""
    return list(parallel_state.get_global_memory_buffer().buffer.values())


def main_param_shard(optimizer: Any, parameter: Tensor) -> tuple[int, Tensor] | None:
    """Returns where a distributed optimizer's shard starts in the flattened parameter, and its float32 weights."""
    if parameter not in optimizer.model_param_gbuf_map:
        return None
    group, index = optimizer.model_param_group_index_map[parameter]
    start = optimizer._get_model_param_range_map(parameter)["param"].start
    return start, optimizer.optimizer.param_groups[group]["params"][index]


def copy_main_params_to_model(optimizer: Any) -> None:
    optimizer._copy_main_params_to_model_params()


class DeferredSave(strategies.TorchDistSaveShardedStrategy):
    """Stops a save before the writing, and keeps in `state_dict` what `torch.distributed.checkpoint` should write.

    Megatron's own background writer needs a further package, and a GPU.
    """

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: object) -> None:
        by_key, *_ = strategies._replace_state_dict_keys_with_sharded_keys(
            sharded_state_dict, keep_only_main_replica=True
        )
        self.state_dict = strategies.mcore_to_pyt_state_dict(by_key, is_loading=False)

    @staticmethod
    def planner() -> Any:
        return strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
