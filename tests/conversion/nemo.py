"""Small configs in NeMo-RL's form, and short ways to convert them."""

import yaml

from nemo_rl_lite.config.settings import nested
from nemo_rl_lite.conversion.composer import composer_for
from nemo_rl_lite.preflight.schema import parse_settings

POLICY = {
    "policy.model_name": "some/model",
    "policy.tokenizer.name": "${policy.model_name}",
    "policy.max_total_sequence_length": 128,
    "policy.train_global_batch_size": 8,
    "policy.train_micro_batch_size": 2,
    "policy.max_grad_norm": 1.0,
    "policy.dtensor_cfg.enabled": True,
    "policy.megatron_cfg.enabled": False,
    "policy.optimizer.name": "torch.optim.AdamW",
    "policy.optimizer.kwargs": {"lr": 0.01, "weight_decay": 0.1, "betas": [0.8, 0.9], "eps": 0.001},
    "data.max_input_seq_length": "${policy.max_total_sequence_length}",
}
GRPO = POLICY | {
    "grpo.num_prompts_per_step": 2,
    "grpo.num_generations_per_prompt": 4,
    "grpo.max_num_steps": 1000,
    "grpo.max_num_epochs": 1,
    "grpo.seed": 7,
    "grpo.normalize_rewards": True,
    "grpo.use_leave_one_out_baseline": True,
    "loss_fn.reference_policy_kl_penalty": 0.01,
    "policy.generation.backend": "vllm",
    "policy.generation.max_new_tokens": 6,
    "policy.generation.vllm_cfg.gpu_memory_utilization": 0.5,
    "data.train.dataset_name": "DeepScaler",
    "data.default.env_name": "math",
}
SFT = POLICY | {"sft.max_num_steps": 2, "sft.max_num_epochs": 1, "sft.seed": 7, "data.train.dataset_name": "squad"}
DPO = POLICY | {"dpo.max_num_steps": 1, "dpo.val_micro_batch_size": 1, "data.train.dataset_name": "HelpSteer3"}
MEGATRON = {"policy.dtensor_cfg.enabled": False, "policy.megatron_cfg.enabled": True}


def write(file, *values):
    """Of the dotted keys in `values`, the later win."""
    merged = {}
    for more in values:
        merged |= more
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(yaml.safe_dump(nested(merged)))
    return file


def given_by(file, *overrides):
    composer = composer_for(file, None)
    return composer.settings(composer.points(overrides, sweep=False)[0])


def settings_of(file, *overrides):
    settings, issues = parse_settings(given_by(file, *overrides))
    assert not issues
    return settings
