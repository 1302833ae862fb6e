"""Translates the model, its backend, its routers and LoRA."""

from nemo_rl_lite.config.policy import DTENSOR_BACKEND, MEGATRON_BACKEND
from nemo_rl_lite.conversion.draft import Draft

MEGATRON = "policy.megatron_cfg"
DTENSOR = "policy.dtensor_cfg"
DIVISOR = "policy.make_sequence_length_divisible_by"
MICROBATCH = "policy.sequence_packing.train_mb_tokens"
DEEPSEEK_PLACEHOLDER = "docs/guides/deepseek.md"
DEEPSEEK = "deepseek-ai/DeepSeek-V3"


def translate(draft: Draft) -> None:
    _translate_names(draft)
    _translate_backend(draft)
    _translate_routers(draft)
    _translate_lora(draft)
    draft.set(DIVISOR, draft.get(DIVISOR))
    if draft.config.is_typed(MICROBATCH):
        draft.set(MICROBATCH, draft.get(MICROBATCH))

    fp8_format = "e4m3" if draft.get(f"{MEGATRON}.fp8_cfg.fp8_recipe") in ("blockwise", "mxfp8") else "hybrid"
    if draft.get(f"{MEGATRON}.fp8_cfg.fp8", fp8_format) != fp8_format:
        draft.refuse(f"{MEGATRON}.fp8_cfg.fp8", f"With this FP8 recipe the format is {fp8_format}.")
    if draft.get(f"{MEGATRON}.fp8_cfg.enabled") and draft.get(f"{MEGATRON}.first_last_layers_bf16"):
        draft.refuse(f"{MEGATRON}.first_last_layers_bf16", "With FP8, all layers train in FP8.")
    has_mtp_loss = draft.get(f"{MEGATRON}.mtp_num_layers") and draft.get(f"{MEGATRON}.mtp_loss_scaling_factor", 1)
    if has_mtp_loss and not draft.get(f"{MEGATRON}.mtp_detach_heads"):
        draft.refuse(f"{MEGATRON}.mtp_loss_scaling_factor", "There is no loss for multi-token prediction.")
    elif has_mtp_loss:
        draft.warn("The heads for multi-token prediction are not trained. The rest of the model learns the same.")
    if limit := draft.get("policy.hf_config_overrides.max_position_embeddings"):
        draft.warn(f"The model's own config.json sets its longest sequence, and not max_position_embeddings={limit}.")


def has_experts(draft: Draft) -> bool:
    """Whether the layout shows that the model has some. If not, it still may."""
    return draft.number(f"{MEGATRON}.expert_model_parallel_size", 1) > 1


def _translate_names(draft: Draft) -> None:
    name = draft.get("policy.model_name")
    draft.set("policy.model_name", name)
    if str(name).endswith(DEEPSEEK_PLACEHOLDER):
        draft.set("policy.model_name", DEEPSEEK)
        draft.remarks.append(f"policy.model_name is a placeholder, and becomes {DEEPSEEK}, which loads as it is.")
    for model in ("policy", "env.reward_model"):
        key = f"{model}.tokenizer.name"
        own_names = [draft.get(f"{model}.model_name")]
        if not draft.config.is_typed(key):  # the file's tokenizer goes with the file's model
            own_names.append(draft.config.written.get(f"{model}.model_name"))
        if draft.get(key) not in own_names:
            draft.set(key, draft.get(key))


def _translate_backend(draft: Draft) -> None:
    if not draft.get(f"{DTENSOR}.enabled"):
        return
    if draft.get(f"{MEGATRON}.enabled"):
        draft.refuse(f"{DTENSOR}.enabled", f"{MEGATRON}.enabled is true too. Turn one of the two off.")
    ep = draft.number(f"{DTENSOR}.expert_parallel_size", 1)
    if draft.get("policy.dequantize_base_checkpoint"):
        _move_to_megatron(draft, ep)
        return
    draft.set(f"{DTENSOR}.enabled", True)
    for key in (f"{DTENSOR}.expert_parallel_size", f"{DTENSOR}.pipeline_parallel_size"):
        if draft.number(key, 1) > 1:
            draft.remarks.append(f"{key}={draft.get(key)} gives way to FSDP. Only Megatron has EP and PP here.")
    if ep > 1 and not any(key.endswith(".router_aux_loss_coef") for key in draft.config.values):
        draft.warn("There is no balancing loss. NeMo-RL adds one if the model's config has router_aux_loss_coef.")


def _move_to_megatron(draft: Draft, ep: int) -> None:
    for name in ("tp", "cp", "sp", "recompute"):
        draft.set(getattr(MEGATRON_BACKEND, name), draft.settings.pop(getattr(DTENSOR_BACKEND, name), None))
    draft.set(f"{MEGATRON}.expert_model_parallel_size", ep)
    draft.set("policy.optimizer.optimizer_cpu_offload", draft.settings.pop(f"{DTENSOR}.cpu_offload", None))
    if ep > 1 and draft.number(DTENSOR_BACKEND.tp, 1) > 1:
        draft.set(MEGATRON_BACKEND.sp, True)  # experts need it
    draft.remarks.append("The run takes the Megatron backend in the same layout, as only that reads quantised weights.")


def _translate_routers(draft: Draft) -> None:
    if draft.get(f"{MEGATRON}.freeze_moe_router"):
        draft.set(f"{MEGATRON}.freeze_moe_router", has_experts(draft) or "if_any")
    balancing = f"{MEGATRON}.moe_router_load_balancing_type"
    coefficient = f"{MEGATRON}.moe_aux_loss_coeff"
    weight = draft.get(coefficient, draft.get(f"{MEGATRON}.model_overrides.moe_aux_loss_coeff"))
    kind = draft.get(balancing, "none" if weight is None else "seq_aux_loss")
    lacking = {}
    if kind in ("aux_loss", "seq_aux_loss") and weight is not None:
        draft.set(coefficient, weight)
        if weight and kind == "aux_loss":
            draft.warn("The routers' balancing loss is taken within each sample, and not over a microbatch.")
    elif kind != "none":
        lacking[balancing] = f"Experts are balanced only by a loss whose weight you give. Set {coefficient}, or none."
    rate = f"{MEGATRON}.moe_router_bias_update_rate"
    if draft.get(rate):
        lacking[rate] = "The routers' biases are not updated. Set it to 0 to keep them as they are."
    if has_experts(draft):
        for key, why in lacking.items():
            draft.refuse(key, why)
    elif lacking:
        draft.refused_with_experts = lacking
        draft.remarks.append(f"Left out, which is right only for a model without experts: {', '.join(lacking)}.")


def _translate_lora(draft: Draft) -> None:
    for section, init_key in ((f"{MEGATRON}.peft", "lora_A_init_method"), (f"{DTENSOR}.lora_cfg", "lora_A_init")):
        if not draft.get(f"{section}.enabled"):
            continue
        for name in ("enabled", "dim", "alpha"):
            draft.set(f"policy.lora.{name}", draft.get(f"{section}.{name}"))
        method = draft.get(f"{section}.{init_key}", "xavier")
        draft.set("policy.lora.lora_A_init_method", "kaiming" if method == "uniform" else method)
        excluded = draft.get(f"{section}.exclude_modules")
        is_left_out_anyway = excluded == ["*out_proj*"] and "nemotron" in str(draft.get("policy.model_name")).lower()
        if excluded and not is_left_out_anyway:
            draft.refuse(f"{section}.exclude_modules", "LoRA adapts every projection.")
        draft.warn("LoRA adapts the layers' projections, and not the output head, which NeMo-RL may adapt too.")
        if has_experts(draft) and draft.get(f"{section}.share_expert_adapters", True):
            draft.warn("Each expert has its own adapters, as with share_expert_adapters=false.")
