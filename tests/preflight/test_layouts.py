"""A run that does not fit is told settings that do."""

import json
import re

import pytest

from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.preflight import memory
from tests.jobs import MEGATRON, plan_for
from tests.shapes import SHAPES, config

CONFIGS = SHAPES | {"llama-70b": config("llama", (128256, 8192, 28672, 80, 64, 8), 131072)}
NODE = {"device": "cuda", "workers": 8, "dry_run": True, "length": 4096}


@pytest.fixture
def plan_of(tmp_path):
    def plan(name, *settings):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
        return plan_for(tmp_path, NODE, *settings)

    return plan


def advice(plan_of, name, settings):
    with pytest.raises(SettingsError) as refused:
        plan_of(name, settings)
    [mistake] = refused.value.mistakes
    return mistake.rule, {key: json.loads(value) for key, value in re.findall(r"(\S+)=(\S+)", mistake.fix)}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Qwen/Qwen3-8B", {"cluster.gpu_memory_gib": 32}),
        ("Qwen/Qwen3-8B", {"length": 32768, "divisor": 1}),
        ("Qwen/Qwen3-8B", {"tp": 2, "budget": 10**6}),
        ("Qwen/Qwen3-30B-A3B", {"cluster.num_nodes": 2}),
        ("llama-70b", {f"{MEGATRON}.peft.enabled": True}),
    ],
    ids=str,
)
def test_where_the_gpus_suffice_the_advice_fits_on_them(plan_of, name, settings):
    _, changes = advice(plan_of, name, settings)
    assert not any(key.startswith("cluster.") for key in changes)
    assert plan_of(name, settings, changes)


@pytest.mark.parametrize("name", ["llama-70b", "Qwen/Qwen3-235B-A22B", "deepseek-ai/DeepSeek-V3"])
def test_where_they_do_not_the_advice_is_the_fewest_that_do(plan_of, name):
    rule, changes = advice(plan_of, name, {})
    plan = plan_of(name, changes)
    assert f"at least {plan.layout.world_size} GPUs" in rule
    one_node_less = {"cluster.num_nodes": changes["cluster.num_nodes"] - 1}
    assert advice(plan_of, name, one_node_less)[0].endswith(f"at least {plan.layout.world_size} GPUs.")
    assert (plan.layout.ep > 1) == bool(plan.model.experts)


def test_where_nothing_fits_it_says_so(plan_of):
    rule, changes = advice(plan_of, "llama-70b", {"cluster.gpu_memory_gib": 2.5})
    assert "No layout was found" in rule
    assert not changes


def test_the_keys_that_cp_gathers_for_its_backward_pass_are_counted(plan_of):
    """Latent attention has keys and values for every head, which for a long row outweigh all else in that pass."""
    layout = {"tp": 8, "sp": True, "pp": 8, "ep": 32, "recompute": True, "cluster.num_nodes": 128}
    short = plan_of("deepseek-ai/DeepSeek-V3", layout, {"cp": 4, "length": 16384, "budget": 16384})
    long = plan_of("deepseek-ai/DeepSeek-V3", layout, {"cp": 16, "length": 65536, "budget": 65536})
    growth = memory.training_bytes(long)["activations"] - memory.training_bytes(short)["activations"]
    keys_and_values = (65536 - 16384) * 2 * 16 * 192
    assert growth > keys_and_values * (2 + 4)  # in bfloat16, with their gradients in float32
