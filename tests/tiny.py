"""Tiny random models, rows for them, and Hugging Face's results on the same."""

from copy import deepcopy

import numpy as np
import torch

from nemo_rl_lite.protocol.types import Sample
from tests.data.fixtures import save_model, write_jsonl

VOCAB = 333  # more than the tokenizer has, and odd
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
MODELS = {
    "llama": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_theta": 100.0, **YARN}}),
    "mistral": ("mistral", {"sliding_window": 11, "num_key_value_heads": 1}),
}
FAMILIES = list(MODELS)
EXPERTS = {"num_hidden_layers": 3, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 8, "qk_rope_head_dim": 6, "v_head_dim": 8}
ROUTING = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 2,
    "moe_intermediate_size": 16,
}
MODELS |= {
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "norm_topk_prob": True}),
    "deepseek_v3": (
        "deepseek_v3",
        EXPERTS
        | LATENT
        | ROUTING
        | {"num_hidden_layers": 5, "num_key_value_heads": 4}
        | {"rope_parameters": {"rope_theta": 100.0, "mscale": 1.3, "mscale_all_dim": 0.7, **YARN}},
    ),
    "gpt_oss": (
        "gpt_oss",
        EXPERTS | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 7, "intermediate_size": 64},
    ),
}
MOE_FAMILIES = [name for name in MODELS if name not in FAMILIES]
MAMBA = {"mamba_num_heads": 12, "n_groups": 4, "mamba_head_dim": 6, "ssm_state_size": 8, "chunk_size": 16}
# transformers clamps the time step at this, and NVIDIA's own code does not.
MAMBA |= {"head_dim": 8, "time_step_min": 1e-9}
NEMOTRON_EXPERTS = {
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 24,
    "routed_scaling_factor": 2.5,
}
DELTA = {"linear_num_value_heads": 12, "linear_num_key_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
DELTA |= {"head_dim": 16, "num_hidden_layers": 3, "full_attention_interval": 2}
# With the usual epsilon, a head that has read almost nothing is scaled up so far that rounding shows in the gradients.
DELTA |= {"rms_norm_eps": 1e-3}
DELTA_EXPERTS = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24}
HALF_ROPE = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
HYBRIDS = {
    "qwen3_5_moe": DELTA | DELTA_EXPERTS | {"rope_parameters": HALF_ROPE | {"rope_type": "default"}},
    "qwen3_5": DELTA | {"tie_word_embeddings": True, "rope_parameters": HALF_ROPE | YARN},
    "qwen3_next": DELTA | DELTA_EXPERTS | {"mlp_only_layers": [1]},
}
MODELS |= {name: (name, values) for name, values in HYBRIDS.items()}
MODELS["nemotron_h"] = "nemotron_h", MAMBA | {"hybrid_override_pattern": "M-M*-"}
MODELS["nemotron_moe"] = "nemotron_h", MAMBA | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*EM"}
DENSE_HYBRIDS = ["nemotron_h", "qwen3_5"]
MOE_HYBRIDS = ["qwen3_5_moe", "nemotron_moe", "qwen3_next"]
WRAPPERS = ("qwen3_5", "qwen3_5_moe")
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "num_position_embeddings": 4}
MODELS["wide"] = "qwen3", {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}


def save_tiny_model(name, folder, **changes):
    from transformers import AutoConfig

    family, config_values = MODELS[name]
    common = {"vocab_size": VOCAB, "num_hidden_layers": 2, "max_position_embeddings": 4096, "pad_token_id": None}
    values = deepcopy(common | SHAPE | config_values | changes | {"bos_token_id": 0, "eos_token_id": 1})
    if family in WRAPPERS:
        vision = VISION | {"patch_size": 2, "out_hidden_size": values["hidden_size"]}
        values = {
            "text_config": values,
            "vision_config": vision,
            "tie_word_embeddings": "tie_word_embeddings" in values,
        }
    config = AutoConfig.for_model(family, **values)
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    for parameter_name, parameter in model.named_parameters():  # biases and norms too, so that a mix-up shows
        parameter.data.normal_(float("norm" in parameter_name), 0.8 * parameter.shape[-1] ** -0.5)
        if family == "gpt_oss" and "gate_up_proj_bias" in parameter_name:
            parameter.data[:, ::5] *= 100  # so that the clamp acts
        if family in HYBRIDS and "norm" in parameter_name and "linear_attn" not in parameter_name:
            parameter.data -= 1  # these multiply by 1 plus their weight
        if parameter_name.endswith("A_log"):
            parameter.data -= torch.linspace(0, 5, len(parameter))  # so that some heads remember a whole sample
    for parameter_name, buffer in model.named_buffers():
        if "correction_bias" in parameter_name:
            buffer.normal_(0, 0.1)
    model.save_pretrained(folder, save_original_format=family not in WRAPPERS)  # as their publishers store them
    save_model(folder)
    return folder


def save_classifier(model_type, folder, tokenizer=None, **changes):
    """Saves a reward model of any type. `tokenizer` has the arguments of `save_model`."""
    from transformers import AutoConfig, AutoModelForSequenceClassification

    values = SHAPE | {"vocab_size": VOCAB, "num_hidden_layers": 2, "num_labels": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(model_type, **values | {"initializer_range": 0.2} | changes)
    torch.manual_seed(1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    save_model(folder, **tokenizer or {})
    return folder


def load_classifier(folder, **options):
    from transformers import AutoModelForSequenceClassification

    options |= {"dtype": torch.float32, "output_loading_info": True}
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model


def save_rows(file, count):
    rows = []
    for number in range(count):
        terms = "1 + " * (number % 5)
        rows.append({"question": f"What is {terms}{number}?", "answer": f"It is {number**3}"})
    return write_jsonl(file, rows)


def save_pairs(file, count):
    rows = []
    for number in range(count):
        question = f"What is {'1 + ' * (number % 5)}{number}?"
        rejected = "It is warm and the sky is clear"[: 3 + 4 * number] if number % 2 else "No"
        rows.append({"prompt": question, "chosen": f"It is {number**3}", "rejected": rejected})
    return write_jsonl(file, rows)


def random_samples(seed=0, lone=(5, 18, 41), groups=((19, (3, 9, 1)), (1, (4, 2)))):
    """`lone` are the lengths of samples with holes in their masks. A group is (prompt length, completion lengths)."""
    random = np.random.default_rng(seed)
    samples = []
    for length in lone:
        mask = (random.random(length) < 0.6) & (np.arange(length) > 0)
        samples.append(Sample(random.integers(VOCAB, size=length), mask | (np.arange(length) == length - 1)))
    for group, (length, completions) in enumerate(groups):
        prompt = random.integers(VOCAB, size=length)
        for more in completions:
            tokens = np.r_[prompt, random.integers(VOCAB, size=more)]
            samples.append(Sample(tokens, np.arange(len(tokens)) >= length, group, length))
    return samples


def load_hf(folder, **options):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return _auto_class(config).from_pretrained(folder, **{"dtype": torch.float32, **options})


def _auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if config.model_type in WRAPPERS else AutoModelForCausalLM


def hf_logprobs(model, sample, temperature=1.0, vocab=VOCAB):
    """Returns the log-probs of the trained tokens, with the sample on its own."""
    tokens = torch.as_tensor(sample.tokens, dtype=torch.int64)
    logprobs = (model(tokens[None]).logits[0, :-1, :vocab] / temperature).log_softmax(-1)
    mask = torch.from_numpy(sample.mask[1:])
    return logprobs[mask].gather(1, tokens[1:][mask][:, None])[:, 0]


def weights_in(folder):
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")
