"""Builds Megatron-core's HybridModel, from Transformer Engine's layers or from Megatron's own."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron import moe
from nemo_rl_lite.worker.megatron.layers import Attention, AttentionContext, CoreAttention, LayerClasses
from nemo_rl_lite.worker.megatron.mla import LatentAttention
from nemo_rl_lite.worker.ops.matmul import accumulate_product


def run_stage(model: torch.nn.Module, tokens: Tensor, context: AttentionContext) -> Any:
    """The next stage's input. On the last: the hidden states, of own tokens under SP, and own rows of the head."""

    def finish(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: object) -> Any:
        head = output_layer.weight if output_weight is None else output_weight
        ensure_params_ready([head])  # the layer's own forward hook never runs
        return hidden_states[:, 0], head

    return model(tokens[None], None, None, packed_seq_params=context, output_processor=finish)


def run_all_stages(plan: Plan, model: Any, tokens: Tensor, context: AttentionContext) -> tuple[Tensor, Tensor] | None:
    """For prompts. A stage is free for the next batch once it has sent this one on. Only the last has a result."""
    group = parallel_state.get_pipeline_model_parallel_group()
    if not model.pre_process:
        shape = len(tokens) // plan.layout.sequence_shards, 1, plan.model.hidden_size
        model.set_input_tensor(received := tokens.new_empty(shape, dtype=model.config.params_dtype))
        dist.recv(received, group=group, group_src=group.rank() - 1)
    result = run_stage(model, tokens, context)
    if model.post_process:
        return result
    dist.send(result.contiguous(), group=group, group_dst=group.rank() + 1)
    return None


def build_model(plan: Plan) -> HybridModel:
    """With its weights allocated and not yet set."""
    shape, stages = plan.model, plan.layout.stages(plan.model.layers)
    with torch.device(plan.device):
        model = HybridModel(
            _config(plan),
            _stack(plan),
            plan.layout.padded_vocab_size(shape.vocab_size),
            plan.max_length,
            "|".join("".join("*E" if shape.has_experts(layer) else "*-" for layer in stage) for stage in stages),
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=shape.tied_head,
            position_embedding_type="none",  # Megatron's RoPE ignores positions; the Attender applies ours
        )
    for module in model.modules():
        # Megatron's own switch for this also covers the output layer, where it needs APEX.
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = not plan.uses_lora
        elif isinstance(module, tensor_parallel.ColumnParallelLinear | tensor_parallel.RowParallelLinear):
            module.gradient_accumulation_fusion = module is not getattr(model, "output_layer", None)
    tensor_parallel.layers.fused_weight_gradient_mlp_cuda = _InPlaceWeightGradient
    return model


def _config(plan: Plan) -> TransformerConfig:
    shape, layout, settings = plan.model, plan.layout, plan.settings.policy.megatron_cfg
    # The switch is named for Transformer Engine, but makes Megatron call the activation in `LayerClasses`.
    options: dict[str, Any] = {"activation_func": F.silu, "use_te_activation_func": True}
    if shape.experts:
        options |= moe.config_options(shape.experts, plan.groups_experts_in_engine)
    if settings.activation_checkpointing:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
    if settings.fp8_cfg.enabled:
        recipe = settings.fp8_cfg.fp8_recipe
        options |= {"fp8": "hybrid" if recipe in ("tensorwise", "delayed") else "e4m3", "fp8_recipe": recipe}
    return TransformerConfig(
        num_layers=2 * shape.layers,  # attention and MLP count as a layer each
        hidden_size=shape.hidden_size,
        ffn_hidden_size=shape.mlp_size or None,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=shape.norm_epsilon,
        qk_layernorm=shape.qk_norm,
        add_qkv_bias=shape.qkv_bias,
        add_bias_linear=shape.other_biases,
        gated_linear_unit=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        use_cpu_initialization=plan.device == "cpu",
        bf16=plan.precision == "bfloat16",
        params_dtype=getattr(torch, plan.precision),
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.sp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=1,
        pipeline_model_parallel_size=layout.pp,
        pipeline_dtype=getattr(torch, plan.precision),
        variable_seq_lengths=layout.pp > 1,
        batch_p2p_sync=False,
        calculate_per_token_loss=True,  # so that Megatron sums gradients and averages nothing
        **options,
    )


def _stack(plan: Plan) -> ModuleSpec:
    parts = LayerClasses.of(plan)
    head_norm = parts.norm if plan.model.qk_norm else None
    slots = SelfAttentionSubmodules(
        linear_qkv=parts.normed_column,
        core_attention=partial(CoreAttention, plan),
        linear_proj=parts.row,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    norm, attention = parts.pre_norm, ModuleSpec(Attention, {"attn_mask_type": AttnMaskType.causal}, slots)
    if plan.model.latent:
        norm, attention = parts.norm, ModuleSpec(LatentAttention, {"plan": plan})
    linears = MLPSubmodules(linear_fc1=parts.normed_column, linear_fc2=parts.row, activation_func=parts.activation)
    mlp, add = partial(MLP.as_mlp_submodule, submodules=linears), get_bias_dropout_add

    def layer(**submodules: Any) -> ModuleSpec:
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**submodules))

    layers = HybridStackSubmodules(
        attention_layer=layer(input_layernorm=norm, self_attention=attention, self_attn_bda=add),
        mlp_layer=layer(pre_mlp_layernorm=parts.pre_norm, mlp=mlp, mlp_bda=add),
        final_norm=parts.norm,
    )
    if plan.model.experts:
        experts = moe.moe_builder(plan, parts)
        layers.moe_layer = layer(pre_mlp_layernorm=parts.norm, mlp=experts, mlp_bda=add)
    return ModuleSpec(HybridStack, submodules=layers)


class _InPlaceWeightGradient:
    """Stands in for APEX's extension, which Megatron's own layers call to add to a weight's gradient in place."""

    @staticmethod
    def wgrad_gemm_accum_fp32(inputs: Tensor, output_gradient: Tensor, total: Tensor) -> None:
        accumulate_product(total, output_gradient.T, inputs)
