"""Rewards as they are written for verl, with arguments, and async."""

import time

import numpy as np
import pytest

from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.rewards.calls import TrainerState
from tests.data.fixtures import write_jsonl
from tests.jobs import GRPO, REWARDS
from tests.rollouts import scoring, script_the_model


def test_verl_s_functions_score_verl_s_rows(job, tmp_path, monkeypatch):
    script_the_model(monkeypatch, lambda episode: "#### 9<|im_end|>")
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": "Half of 18?"}],
            "reward_model": {"style": "rule", "ground_truth": truth},
            "extra_info": {"level": level},
        }
        for truth, level in (("9", 0), ("8", 20), ("#### 9", 40))
    ]
    settings = {
        "data.train.data_path": str(write_jsonl(tmp_path / "verl.jsonl", rows)),
        "data.shuffle": False,
        "env.rewards": [f"{REWARDS}:compute_score{kind}" for kind in ("", "_async", "_batched")],
        "env.reward_kwargs": {"compute_score": {"bonus": 0.5}},
        "logger.num_samples_per_step": 12,
        "grpo.max_num_steps": 1,
    }
    samples = job.run(GRPO, settings).lines("samples.jsonl")[::4]
    assert [list(sample["rewards"].values()) for sample in samples] == [[1.5, 1, 0], [20.5, 0, 0], [41.5, 1, 4]]
    assert samples[0]["extras"] == {"acc": True, "pred": "sums: #### 9"}
    assert job.lines()[0]["train/logged/acc"] == pytest.approx(2 / 3)


def test_arguments_go_to_a_function_and_to_a_class():
    kwargs = {"longer_than": {"limit": 1}, "LongerThan": {"limit": 2}}
    config = EnvConfig(rewards=[f"{REWARDS}:{name}" for name in kwargs], reward_kwargs=kwargs)
    with scoring(config, print) as score:
        scores = score([{"completions": ["a", "ab", "abc"], "limit": [9] * 3}], TrainerState())
    assert scores.total.tolist() == [[0, 1, 2]]


def test_arguments_go_to_one_of_trl_s_reward_factories(tmp_path):
    """The module is loaded from its file, since importing all of `trl` takes seconds in each process."""
    from tests.data.trl_templates import FOLDER

    name = "get_soft_overlong_punishment"
    kwargs = {name: {"max_completion_len": 4, "soft_punish_cache": 2}}
    config = EnvConfig(rewards=[f"{FOLDER.parent}/rewards/other_rewards.py:{name}"], reward_kwargs=kwargs)
    with scoring(config, print) as score:
        scores = score([{"completions": ["a", "b"], "completion_ids": [[1], [1, 2, 3]]}], TrainerState())
    assert scores.total.tolist() == [[0, -0.5]]


@pytest.mark.parametrize(("limit", "groups", "most"), [(None, 32, 32), (3, 6, 3)])
def test_async_calls_run_side_by_side_up_to_the_limit(limit, groups, most):
    with scoring(EnvConfig(rewards=[f"{REWARDS}:slow_judge"], max_concurrency=limit), print) as score:
        score([{"completions": ["warm up"]}], TrainerState())
        started = time.monotonic()
        scores = score([{"completions": ["a"]}] * groups, TrainerState())
        assert time.monotonic() - started < 3
    assert scores.total.max() == most


@pytest.mark.parametrize("fault", ["hang", "exit"])
def test_an_async_call_that_hangs_or_dies_costs_only_its_own_group(fault):
    with scoring(EnvConfig(rewards=[f"{REWARDS}:slow_judge"], timeout_seconds=1.5), print) as score:
        scores = score([{"completions": [text]} for text in (fault, "a", "b")], TrainerState())
    assert np.isnan(scores.total).ravel().tolist() == [True, False, False]
