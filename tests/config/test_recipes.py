"""Every shipped recipe passes a dry run against its model's shape, with no network."""

import json
import re
import socket
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl_lite.cli import main
from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.planning.layout import Layout, Padding
from nemo_rl_lite.planning.packing import pack, to_segments
from nemo_rl_lite.protocol.types import Sample
from tests.shapes import save_shape

RECIPES = Composer().files("recipe")
DIVISORS = {
    "dapo-deepseek-v3-64n8g": 64,
    "distillation-qwen3-8b": 2,
    "distillation-smollm2-135m": 1,
    "dpo-qwen3-8b": 2,
    "dpo-smollm2-135m": 1,
    "grpo-deepseek-v3-32n4g": 16,
    "grpo-deepseek-v3-32n8g": 64,
    "grpo-gemma3-27b-8n8g": 8,
    "grpo-glm4.7-flash-4n8g": 1,
    "grpo-gpt-oss-20b-8n4g": 2,
    "grpo-gpt-oss-20b-8n8g": 4,
    "grpo-llama3.1-8b": 2,
    "grpo-nano-v2-12b-1n8g": 8,
    "grpo-qwen2.5-1.5b": 1,
    "grpo-qwen3-235b-16n8g": 8,
    "grpo-qwen3-30b-4n8g": 64,
    "grpo-qwen3-30b-async-4n8g": 2,
    "grpo-qwen3-8b": 2,
    "grpo-qwen3-8b-async-2n8g": 2,
    "grpo-qwen3-8b-32k": 16,
    "grpo-qwen3.5-9b-1n8g": 4,
    "grpo-qwen3.5-35b-2n8g": 8,
    "quickstart": 1,
    "rm-qwen3-8b": 2,
    "rm-smollm2-135m": 1,
    "sft-llama3.1-8b": 2,
    "sft-qwen2.5-1.5b": 1,
    "sft-qwen3-8b": 2,
    "sft-qwen3-8b-32k": 16,
}
pytestmark = pytest.mark.xdist_group("recipes")


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A dry run of local files needs no network."))


@pytest.fixture(scope="module")
def dry_run(rows, pairs, tmp_path_factory):
    """From a recipe and overrides, the content of `plan.json`."""
    model_folder = cache(lambda name: save_shape(name, tmp_path_factory.mktemp("model")))

    @cache
    def plan_of(recipe, *overrides):
        settings = Composer().settings([f"+recipe={recipe}"])
        model = model_folder(settings["policy"]["model_name"])
        data = pairs if settings["algorithm"] in ("dpo", "rm") else rows
        folder = tmp_path_factory.mktemp("dry_run")
        local = [f"policy.model_name={model}", f"data.train.data_path={data}", f"output_dir={folder}"]
        if teacher := settings["teacher"]["model_name"]:
            local.append(f"teacher.model_name={model if teacher.startswith('outputs/') else model_folder(teacher)}")
        assert main([f"+recipe={recipe}", "dry_run=true", *local, *overrides]) == 0
        return json.loads((folder / "plan.json").read_text())

    return plan_of


def layout_in(plan):
    return Layout(
        tp=plan["tensor_model_parallel_size"],
        cp=plan["context_parallel_size"],
        dp=plan["data_parallel_size"],
        sp=plan["sequence_parallel"],
        pp=plan["pipeline_model_parallel_size"],
        ep=plan["expert_model_parallel_size"],
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_and_derives_its_divisor(dry_run, recipe):
    plan = dry_run(recipe)
    assert "divisible_by" not in RECIPES[recipe].read_text()
    assert plan["make_sequence_length_divisible_by"] == DIVISORS[recipe]
    assert 0 < sum(plan["memory_bytes"]["training"].values()) < 0.86 * plan["sized_for"]["device_memory"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_megatron_can_split_a_recipe_s_sequences_and_gives_each_cp_rank_our_tokens(dry_run, recipe, monkeypatch):
    from megatron.core.tensor_parallel.mappings import _split_along_first_dim as split_for_sp
    from megatron.core.utils import _get_batch_on_this_cp_rank_per_sequence_balancing as split_for_cp

    plan = dry_run(recipe)
    layout = layout_in(plan)
    divisor = plan["make_sequence_length_divisible_by"]
    padding = Padding(divisor, plan["microbatch_multiple"])
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: group.size())
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: group.rank())
    for length in (2, 131, plan["max_total_sequence_length"] - 1):
        sample = Sample(np.arange(1, length + 1), np.arange(length) > 0)
        inputs = torch.arange(1, length)
        padded = torch.nn.functional.pad(inputs, (0, -len(inputs) % divisor))
        for cp_rank in range(layout.cp):
            expected = split_for_cp({"tokens": padded[None]}, process_group(layout.cp, cp_rank))["tokens"][0]
            tokens = torch.as_tensor(pack(to_segments([sample]), padding, layout.cp, cp_rank).tokens)
            assert tokens[: len(expected)].tolist() == expected.tolist()
            if layout.sp:  # Megatron asserts that they divide evenly
                split_for_sp(expected, process_group(layout.tp, 0))
                split_for_sp(tokens, process_group(layout.tp, 0))


def process_group(size, rank):
    return SimpleNamespace(size=lambda: size, rank=lambda: rank)


@pytest.mark.parametrize(
    ("recipe", "billions", "max_length", "expected"),
    [
        ("grpo-deepseek-v3-32n4g", 671, 16384, Layout(tp=4, cp=2, dp=4, sp=True, pp=4, ep=16)),
        ("grpo-deepseek-v3-32n8g", 671, 16384, Layout(tp=8, cp=4, dp=1, sp=True, pp=8, ep=32)),
        ("dapo-deepseek-v3-64n8g", 671, 1536, Layout(tp=8, cp=4, dp=2, sp=True, pp=8, ep=32)),
        ("grpo-gpt-oss-20b-8n4g", 20.9, 4096, Layout(tp=2, cp=1, dp=16, sp=True, pp=1, ep=4)),
        ("grpo-gpt-oss-20b-8n8g", 20.9, 4096, Layout(tp=4, cp=1, dp=16, sp=True, pp=1, ep=8)),
        ("grpo-qwen3-235b-16n8g", 235, 8192, Layout(tp=2, cp=2, dp=4, sp=True, pp=8, ep=16)),
        ("grpo-qwen3-30b-4n8g", 30.5, 40960, Layout(tp=4, cp=8, dp=1, sp=True, pp=1, ep=8)),
        ("grpo-gemma3-27b-8n8g", 27.0, 16384, Layout(tp=8, cp=1, dp=8, sp=True)),
        ("grpo-glm4.7-flash-4n8g", 29.9, 10240, Layout(tp=4, cp=1, dp=8)),
        ("grpo-nano-v2-12b-1n8g", 12.3, 512, Layout(tp=8, cp=1, dp=1, sp=True)),
        ("grpo-qwen3.5-35b-2n8g", 34.66, 4096, Layout(tp=2, cp=2, dp=4, sp=True, ep=16)),
    ],
)
def test_the_layouts_that_broke_in_nemo_rl_fill_their_nodes_with_megatron_s_groups(
    dry_run, recipe, billions, max_length, expected
):
    from megatron.core.parallel_state import RankGenerator

    plan = dry_run(recipe)
    layout = layout_in(plan)
    assert layout == expected and plan["max_total_sequence_length"] == max_length
    assert plan["parameters"] == pytest.approx(billions * 1e9, rel=0.003)
    nodes, gpus_per_node = map(int, re.search(r"(\d+)n(\d+)g$", recipe).groups())
    assert plan["world_size"] == nodes * gpus_per_node
    assert layout.stage_size % layout.ep == 0

    groups = RankGenerator(tp=layout.tp, ep=1, dp=layout.dp, pp=layout.pp, cp=layout.cp, order="tp-cp-ep-dp-pp")
    assert groups.world_size == plan["world_size"]
    assert [sorted(layout.ranks_of_dp(rank)) for rank in range(layout.dp)] == groups.get_ranks("tp-cp-pp")
    assert [sorted(layout.ranks_of_replica(index)) for index in range(layout.replicas)] == groups.get_ranks("tp-pp")


def test_an_8b_model_with_a_kl_term_fits_one_node_and_a_smaller_gpu_is_told_what_to_change(dry_run, capsys):
    plan = dry_run("grpo-qwen3-8b")
    assert plan["data_parallel_size"] == 4 and "gradients" not in plan["memory_bytes"]["sampling"]
    with pytest.raises(AssertionError):
        dry_run("grpo-qwen3-8b", "cluster.gpu_memory_gib=32")
    fix = capsys.readouterr().err.partition("Fix: ")[2].split()
    assert dry_run("grpo-qwen3-8b", "cluster.gpu_memory_gib=32", *fix)["world_size"] == 8


def test_a_save_s_host_memory_is_in_the_plan_and_in_the_job_s_request(dry_run, capsys):
    host = dry_run("grpo-qwen3-8b", "cluster=slurm")["host_memory_bytes"]
    assert host == pytest.approx({"checkpoint": 98.3e9, "reference": 16.4e9}, rel=0.01)
    shown = capsys.readouterr().out
    assert "GiB a node (checkpoint 91.5" in shown
    assert int(re.search(r"#SBATCH --mem=(\d+)G", shown)[1]) * 2**30 > sum(host.values())
    dry_run("grpo-qwen3-8b", "cluster=slurm", 'cluster.slurm.sbatch_options=["--mem-per-gpu=99G"]')
    assert "--mem=" not in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["grpo-gemma3-27b-8n8g", "grpo-glm4.7-flash-4n8g"])
def test_the_probe_passes_a_model_of_full_size_without_its_weights(dry_run, recipe):
    plan = dry_run(recipe)
    assert plan["backend"] == "dtensor" and "passed the probe" in plan["backend_notes"][1]


def test_a_hybrid_s_plan_counts_its_states_and_says_if_its_kernels_are_missing(dry_run, capsys):
    plan = dry_run("grpo-nano-v2-12b-1n8g", "policy.generation.recurrent_states=100")
    assert plan["memory_bytes"]["sampling"]["states"] == pytest.approx(100 * 28 * 128 * 80 * 128 * 4 / 8, rel=0.04)
    assert ("Install the extra `hybrid`" in capsys.readouterr().out) == (find_spec("fla") is None)
    assert dry_run("grpo-nano-v2-12b-1n8g")["recurrent_states"] > 32 * 16 + 32


@pytest.mark.parametrize(
    ("recipe", "trainers", "samplers"), [("grpo-qwen3-8b-async-2n8g", 8, 8), ("grpo-qwen3-30b-async-4n8g", 16, 4)]
)
def test_an_asynchronous_recipe_s_plan_has_both_pools_and_their_memory(dry_run, recipe, trainers, samplers):
    plan = dry_run(recipe)
    assert (plan["world_size"], plan["samplers"]["count"]) == (trainers, samplers)
    sampling = plan["memory_bytes"]["sampling"]
    assert sampling["optimizer"] == sampling["gradients"] == 0 and sampling["KV cache"] > sampling["weights"]
    assert sum(sampling.values()) < 0.86 * plan["sized_for"]["device_memory"]
    assert "KV cache" not in plan["memory_bytes"]["training"]


def test_help_says_what_each_needs(capsys):
    assert main(["--help"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert all("Needs" in lines[recipe] or "Runs anywhere" in lines[recipe] for recipe in RECIPES)
