"""Builds Megatron-core's HybridModel, from Transformer Engine's layers or from Megatron's own."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from nemo_rl_lite.models.architecture import Block
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron import compat, moe
from nemo_rl_lite.worker.megatron.layers import Attention, CoreAttention, LayerClasses
from nemo_rl_lite.worker.megatron.mla import LatentAttention
from nemo_rl_lite.worker.megatron.recurrent import RecurrentMixer
from nemo_rl_lite.worker.ops.attention_context import AttentionContext

SYMBOLS = {Block.ATTENTION: "*", Block.RECURRENT: "G", Block.MLP: "-", Block.EXPERTS: "E"}
"""Mamba takes the gated delta net's place too, where Megatron expects a layer like attention's."""


def run_stage(model: torch.nn.Module, tokens: Tensor, context: AttentionContext) -> Any:
    """Runs this pipeline stage, and returns the next one's input.

    The last stage returns the hidden states, of this rank's tokens under SP, and this rank's shard of the output head.
    """

    def skip_head(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: object) -> Any:
        head = output_layer.weight if output_weight is None else output_weight
        ensure_params_ready([head])  # the layer's own forward hook never runs
        return hidden_states[:, 0], head

    carrier = compat.ContextCarrier(context)
    return model(
        tokens[None], position_ids=None, attention_mask=None, packed_seq_params=carrier, output_processor=skip_head
    )


def build_model(plan: Plan) -> HybridModel:
    """Returns this rank's stage of the model, with its weights allocated and not yet set."""
    with torch.device(plan.device):
        model = HybridModel(
            config=_config(plan),
            hybrid_stack_spec=_stack_spec(plan),
            vocab_size=plan.layout.padded_vocab_size(plan.model.vocab_size),
            max_sequence_length=plan.max_length,
            hybrid_layer_pattern=_layer_pattern(plan),
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=plan.model.tied_head,
            position_embedding_type="none",  # Megatron's RoPE ignores positions; the attention context applies ours
        )
        if plan.model.score_head and model.post_process:
            dtype = getattr(torch, plan.precision)
            model.output_layer = torch.nn.Linear(plan.model.hidden_size, 1, bias=False, dtype=dtype)  # type: ignore[assignment]
    compat.accumulate_weight_gradients_in_place(model, plan.uses_lora)
    return model


def _layer_pattern(plan: Plan) -> str:
    """Returns the blocks in Megatron's notation, in which "|" ends a stage."""
    stages = []
    for layers in plan.layout.stages(plan.model.layers):
        stages.append("".join(SYMBOLS[block] for layer in layers for block in plan.model.blocks[layer]))
    return "|".join(stages)


def _config(plan: Plan) -> TransformerConfig:
    architecture = plan.model
    layout = plan.layout
    settings = plan.settings.policy.megatron_cfg
    options: dict[str, Any] = {"activation_func": F.silu, **compat.CUSTOM_ACTIVATION_OPTIONS}
    if architecture.experts:
        options |= moe.config_options(architecture.experts, plan.groups_experts_in_engine)
    if settings.activation_checkpointing:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform"}
        options["recompute_num_layers"] = architecture.blocks_per_layer
    if settings.fp8_cfg.enabled:
        recipe = settings.fp8_cfg.fp8_recipe
        options |= {"fp8": "hybrid" if recipe in ("tensorwise", "delayed") else "e4m3", "fp8_recipe": recipe}
    return TransformerConfig(
        num_layers=architecture.blocks_per_layer * architecture.layers,
        hidden_size=architecture.hidden_size,
        ffn_hidden_size=architecture.mlp_size or None,
        num_attention_heads=architecture.heads,
        num_query_groups=architecture.kv_heads,
        kv_channels=architecture.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=architecture.norm_epsilon,
        layernorm_zero_centered_gamma=architecture.zero_centered_norms,
        qk_layernorm=architecture.qk_norm,
        attention_output_gate=architecture.output_gate,
        add_qkv_bias=architecture.qkv_bias,
        add_bias_linear=architecture.other_biases,
        gated_linear_unit=architecture.gated_mlp,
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


def _stack_spec(plan: Plan) -> ModuleSpec:
    classes = LayerClasses.of(plan)
    dense_mlp = MLPSubmodules(
        linear_fc1=classes.normed_column_linear, linear_fc2=classes.row_linear, activation_func=classes.activation
    )
    layers = HybridStackSubmodules(
        attention_layer=_attention_layer_spec(plan, classes),
        mlp_layer=_mlp_layer_spec(classes.pre_norm, partial(MLP.as_mlp_submodule, submodules=dense_mlp)),
        final_norm=classes.norm,
    )
    if plan.model.experts:
        layers.moe_layer = _mlp_layer_spec(classes.norm, moe.moe_builder(plan, classes))
    if plan.model.recurrent:
        layers.gdn_layer = _mixer_layer_spec(classes.pre_norm, ModuleSpec(RecurrentMixer, params={"plan": plan}))
    return ModuleSpec(HybridStack, submodules=layers)


def _attention_layer_spec(plan: Plan, classes: LayerClasses) -> ModuleSpec:
    if plan.model.latent:
        norm = classes.norm
        attention = ModuleSpec(LatentAttention, params={"plan": plan})
    else:
        norm = classes.pre_norm
        qk_norm = classes.norm if plan.model.qk_norm else None
        submodules = SelfAttentionSubmodules(
            linear_qkv=classes.normed_column_linear,
            core_attention=partial(CoreAttention, plan),
            linear_proj=classes.row_linear,
            q_layernorm=qk_norm,
            k_layernorm=qk_norm,
        )
        attention = ModuleSpec(Attention, params={"attn_mask_type": AttnMaskType.causal}, submodules=submodules)
    return _mixer_layer_spec(norm, attention)


def _mixer_layer_spec(norm: Any, mixer: ModuleSpec) -> ModuleSpec:
    layer = TransformerLayerSubmodules(input_layernorm=norm, self_attention=mixer, self_attn_bda=get_bias_dropout_add)
    return ModuleSpec(TransformerLayer, submodules=layer)


def _mlp_layer_spec(norm: Any, mlp: Any) -> ModuleSpec:
    layer = TransformerLayerSubmodules(pre_mlp_layernorm=norm, mlp=mlp, mlp_bda=get_bias_dropout_add)
    return ModuleSpec(TransformerLayer, submodules=layer)
