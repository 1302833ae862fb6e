"""Every shipped recipe passes a dry run against its model's shape, with no network."""

import json
import re
import socket

import pytest

from nemo_rl_lite.cli import main
from nemo_rl_lite.config.compose import Composer
from tests.shapes import save_shape

RECIPES = Composer().files("recipe")


@pytest.fixture
def dry_run(job, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A dry run of local files needs no network."))

    def plan_of(recipe, *overrides):
        model = save_shape(Composer().settings([f"+recipe={recipe}"])["policy"]["model_name"], tmp_path / "model")
        local = [f"policy.model_name={model}", f"data.train.data_path={job.rows}", f"output_dir={job.folder}"]
        assert main([f"+recipe={recipe}", "dry_run=true", *local, *overrides]) == 0
        return json.loads((job.folder / "plan.json").read_text())

    return plan_of


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_fits_and_derives_its_divisor(dry_run, recipe):
    plan = dry_run(recipe)
    tp, cp = plan["tensor_model_parallel_size"], plan["context_parallel_size"]
    assert "divisible_by" not in RECIPES[recipe].read_text()
    assert plan["make_sequence_length_divisible_by"] == (2 * cp if cp > 1 else 1) * tp ** plan["sequence_parallel"]
    assert 0 < sum(plan["memory_bytes"]["training"].values()) < 0.86 * plan["sized_for"]["device_memory"]


@pytest.mark.parametrize(
    ("recipe", "billions", "layout", "divisor"),
    [
        ("grpo-deepseek-v3-32n4g", 671, (128, 4, 2, 4, 16, 16384), 16),
        ("grpo-deepseek-v3-32n8g", 671, (256, 8, 4, 8, 32, 16384), 64),
        ("dapo-deepseek-v3-64n8g", 671, (512, 8, 4, 8, 32, 1536), 64),
        ("grpo-gpt-oss-20b-8n4g", 20.9, (32, 2, 1, 1, 4, 4096), 2),
        ("grpo-gpt-oss-20b-8n8g", 20.9, (64, 4, 1, 1, 8, 4096), 4),
        ("grpo-qwen3-235b-16n8g", 235, (128, 2, 2, 8, 16, 8192), 8),
        ("grpo-qwen3-30b-4n8g", 30.5, (32, 4, 8, 1, 8, 40960), 64),
    ],
)
def test_the_layouts_that_broke_in_nemo_rl(dry_run, recipe, billions, layout, divisor):
    plan = dry_run(recipe)
    sizes = [f"{kind}_parallel_size" for kind in ("tensor_model", "context", "pipeline_model", "expert_model")]
    assert tuple(plan[key] for key in ("world_size", *sizes, "max_total_sequence_length")) == layout
    assert plan["make_sequence_length_divisible_by"] == divisor
    assert plan["parameters"] == pytest.approx(billions * 1e9, rel=0.003)


def test_an_8b_model_with_a_kl_term_fits_one_node_and_a_smaller_gpu_is_told_what_to_change(dry_run, capsys):
    plan = dry_run("grpo-qwen3-8b")
    assert plan["data_parallel_size"] == 4 and "gradients" not in plan["memory_bytes"]["sampling"]
    with pytest.raises(AssertionError):
        dry_run("grpo-qwen3-8b", "cluster.gpu_memory_gib=32")
    fix = capsys.readouterr().err.partition("Fix: ")[2].split()
    assert dry_run("grpo-qwen3-8b", "cluster.gpu_memory_gib=32", *fix)["world_size"] == 8


def test_a_saves_host_memory_is_in_the_plan_and_in_the_jobs_request(dry_run, capsys):
    host = dry_run("grpo-qwen3-8b", "cluster=slurm")["host_memory_bytes"]
    assert host == pytest.approx({"checkpoint": 98.3e9, "reference": 16.4e9}, rel=0.01)
    shown = capsys.readouterr().out
    assert "GiB a node (checkpoint 91.5" in shown
    assert int(re.search(r"#SBATCH --mem=(\d+)G", shown)[1]) * 2**30 > sum(host.values())
    dry_run("grpo-qwen3-8b", "cluster=slurm", 'cluster.slurm.sbatch_options=["--mem-per-gpu=99G"]')
    assert "--mem=" not in capsys.readouterr().out


def test_help_says_what_each_needs(capsys):
    assert main(["--help"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert all("Needs" in lines[recipe] or "Runs anywhere" in lines[recipe] for recipe in RECIPES)
