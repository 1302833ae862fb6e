"""Translates the inference engine's keys into those of the built-in sampler."""

from nemo_rl_lite.conversion.draft import Draft
from nemo_rl_lite.conversion.nemo_config import ENGINE_SECTIONS
from nemo_rl_lite.conversion.policy import has_experts

GENERATION = "policy.generation"
ENGINE_KEYS = {
    "tensor": (
        *("vllm_cfg.tensor_parallel_size", "trtllm_cfg.tensor_parallel_size", "sglang_cfg.tp_size"),
        "mcore_generation_config.tensor_model_parallel_size",
    ),
    "pipeline": ("vllm_cfg.pipeline_parallel_size", "mcore_generation_config.pipeline_model_parallel_size"),
    "expert": ("vllm_cfg.expert_parallel_size", "mcore_generation_config.expert_model_parallel_size"),
}


def translate(draft: Draft) -> None:
    of_engines = (
        f"{GENERATION}.{name}.max_model_len" for name in ("vllm_cfg", "mcore_generation_config", "trtllm_cfg")
    )
    limits = map(draft.number, ("policy.max_total_sequence_length", *of_engines))
    draft.set("policy.max_total_sequence_length", min(filter(None, limits), default=None))
    if not draft.config.samples:
        return
    if str(draft.get(f"{GENERATION}.backend", "vllm")) not in ENGINE_SECTIONS:
        draft.refuse(f"{GENERATION}.backend", f"The known engines are {', '.join(ENGINE_SECTIONS)}.")
    _translate_distributions(draft)
    _translate_layout(draft)
    for name in ("vllm_cfg.precision", "trtllm_cfg.precision", "vllm_cfg.kv_cache_dtype"):
        if str(draft.get(f"{GENERATION}.{name}")).startswith("fp8"):
            draft.warn(f"{GENERATION}.{name} asks for FP8, and sampling keeps the trainer's more exact precision.")


def _translate_distributions(draft: Draft) -> None:
    top_k = max(0, draft.number(f"{GENERATION}.top_k", 0))
    draft.set(f"{GENERATION}.top_k", top_k or None)
    val_top_k = max(0, draft.number(f"{GENERATION}.val_top_k", 0))
    if draft.has(f"{GENERATION}.val_top_k") and val_top_k != top_k:
        draft.set(f"{GENERATION}.val_top_k", val_top_k)
    for name in ("temperature", "top_p"):
        value = draft.get(f"{GENERATION}.val_{name}")
        if value == 0 and name == "temperature" and draft.get("grpo.async_grpo.enabled"):
            draft.refuse(f"{GENERATION}.val_temperature", "In asynchronous RL, validation samples as training does.")
        elif value == 0 and name == "temperature":
            draft.set(f"{GENERATION}.val_top_k", 1)
        elif value != draft.get(f"{GENERATION}.{name}", 1.0):
            draft.set(f"{GENERATION}.val_{name}", value)


def _translate_layout(draft: Draft) -> None:
    keys = {kind: [f"{GENERATION}.{name}" for name in names] for kind, names in ENGINE_KEYS.items()}
    if draft.get(f"{GENERATION}.colocated.enabled", True):
        draft.not_needed += [key for its_keys in keys.values() for key in its_keys if draft.has(key)]
        return
    sizes = {kind: max(draft.number(key, 1) for key in its_keys) for kind, its_keys in keys.items()}
    if has_experts(draft):  # an engine's TP splits the experts too, and ours does not
        sizes["expert"] = max(sizes["expert"], sizes["tensor"])
    for kind, size in sizes.items():
        draft.set(f"{GENERATION}.{kind}_parallel_size", size)
    resources = f"{GENERATION}.colocated.resources"
    draft.set(f"{resources}.gpus_per_node", draft.get(f"{resources}.gpus_per_node"))
    if draft.number("cluster.num_nodes", 1) > 1:
        draft.set(f"{resources}.num_nodes", draft.get(f"{resources}.num_nodes"))
