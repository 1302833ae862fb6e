"""The Triton kernels, in the interpreter against PyTorch, and compiled for Hopper."""

import pytest

from tests.any_model import save_any_model
from tests.jobs import MEGATRON, plan_for
from tests.tiny import save_tiny_model
from tests.worker.direct import in_a_fork

MODELS = {
    # One layer has a window, and both have sinks and biases.
    "gpt_oss": {"num_hidden_layers": 2, "num_attention_heads": 6, "head_dim": 24, "sliding_window": 3},
    "qwen3_moe": {"num_hidden_layers": 1, "num_experts": 6, "num_experts_per_tok": 3},
    "deepseek_v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 9, "n_group": 3},
    "qwen3_5": {"num_hidden_layers": 2, "linear_num_value_heads": 4, "linear_num_key_heads": 2},
    "nemotron_h": {"hybrid_override_pattern": "M*M", "mamba_num_heads": 2, "n_groups": 1, "mamba_head_dim": 40},
}


def interpreted(check, *arguments):
    in_a_fork(f"tests.worker.kernels.interpret:{check}", *arguments, TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("family", "lora"),
    [("gpt_oss", False), ("qwen3_moe", True), ("deepseek_v3", False), ("qwen3_5", False), ("nemotron_h", False)],
)
def test_a_worker_trains_and_samples_with_the_kernels_as_with_pytorch(family, lora, tmp_path):
    model = save_tiny_model(family, tmp_path / "model", **MODELS[family])
    plan = plan_for(model, {f"{MEGATRON}.peft.enabled": lora}, length=600)
    interpreted("check_worker", plan, f"file://{tmp_path}/rendezvous")


@pytest.mark.parametrize("model_type", ["gemma2", "gemma4_text"])
def test_the_kernels_take_a_soft_cap_and_layers_of_several_shapes(model_type, tmp_path):
    changes = {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 0,
    }
    plan = plan_for(save_any_model(model_type, tmp_path / "model", **changes), length=64)
    assert plan.packs
    interpreted("check_transformers_modules", plan, f"file://{tmp_path}/rendezvous")


def test_the_kernels_leave_the_state_of_a_sequence_that_has_ended(tmp_path):
    model = save_tiny_model("nemotron_h", tmp_path / "model", **MODELS["nemotron_h"])
    interpreted("check_frozen_states", plan_for(model), f"file://{tmp_path}/rendezvous")


@pytest.mark.parametrize("setting", [{}, {"top_k": 5}, {"top_p": 0.9}, {"top_k": 40, "top_p": 0.5}], ids=str)
def test_the_kernels_for_logits_match_pytorch(setting):
    interpreted("check_logits", setting)


def test_every_kernel_compiles_for_hopper(tmp_path):
    in_a_fork("tests.worker.kernels.compile_for_hopper:compile_all", TRITON_CACHE_DIR=str(tmp_path))
