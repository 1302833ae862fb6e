"""Whole runs of models with experts, under PP and EP."""

from dataclasses import replace

import pytest
import torch

from nemo_rl_lite.cli import main
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.planning.layout import Layout
from tests.jobs import GRPO, MOE_LAYOUTS, assert_same_run, pairings, plan_for, stop_after
from tests.tiny import MOE_FAMILIES, load_hf, weights_in

# Three prompts on two or four ranks, of which some end early.
RUN = GRPO | {"kl": 0.1, "policy.generation.max_new_tokens": 9, "policy.generation.stop_strings": list("aeiou012")}


@pytest.fixture
def one_rank_run(baseline):
    return lambda family: baseline(RUN, family=family)


@pytest.mark.parametrize(("family", "layout"), pairings(MOE_FAMILIES, list(MOE_LAYOUTS)[1:], ["dp*cp*ep"]))
def test_grpo_is_the_same_run_in_every_layout(job, models, one_rank_run, family, layout):
    job = replace(job, model=models(family)).run(RUN, MOE_LAYOUTS[layout])
    assert_same_run(job, one_rank_run(family))
    for line in job.lines():
        assert line["train/logprob_error"] < 1e-4
        assert line["train/routing_mismatch"] == 0
        assert line["train/expert_imbalance"] > 1


@pytest.mark.parametrize(
    "family", ["qwen2", "deepseek_v3", "gpt_oss", pytest.param("qwen3_moe", marks=pytest.mark.exhaustive)]
)
def test_a_checkpoint_of_pp_2_and_ep_2_exports_and_resumes_on_one_rank(job, models, one_rank_run, family, tmp_path):
    job = replace(job, model=models(family))
    stop_after(job, 1, RUN, {"pp": 2, "ep": 2 if family in MOE_FAMILIES else 1})
    assert_same_run(job.run(RUN), one_rank_run(family))
    assert main(["export", str(job.folder / "checkpoints/step_2"), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(job.folder / "hf"), atol=0, rtol=0)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_in_bfloat16_sampler_and_trainer_stay_close(job, models, family):
    one_step = {"grpo.max_num_steps": 1}
    [line] = replace(job, model=models(family)).run(RUN, one_step, precision="bfloat16", ep=2).lines()
    assert line["train/logprob_error"] < 0.1
    assert line["train/routing_mismatch"] < 0.2
    assert load_hf(job.folder / "hf", dtype="auto").dtype == torch.bfloat16


def test_stages_may_be_uneven():
    assert list(map(len, Layout(pp=8).stages(61))) == [7, 8, 8, 8, 8, 8, 7, 7]


@pytest.mark.parametrize(
    ("family", "settings", "rule"),
    [
        ("qwen3_moe", {"ep": 3}, "divide the model's 4 experts"),
        ("qwen3_moe", {"ep": 4, "workers": 2}, r"not a multiple of lcm\(TP x CP, EP\) = 4"),
        ("qwen3_moe", {"tp": 2}, "needs it under TP"),
        ("qwen2", {"ep": 2}, "has no experts"),
        ("qwen2", {"pp": 3}, "has 2 layers"),
    ],
    ids=str,
)
def test_a_layout_that_does_not_fit_is_refused(models, family, settings, rule):
    with pytest.raises(SettingsError, match=rule):
        plan_for(models(family), settings)
