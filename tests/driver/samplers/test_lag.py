"""Sampling that runs ahead of training."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from nemo_rl_lite.algorithms.grpo import Grpo
from nemo_rl_lite.driver.rollout.episode import VERSIONS
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.errors import RunError
from tests.data.fixtures import write_jsonl
from tests.jobs import DTENSOR, EVERY_STEP, GRPO, REWARDS, Job, apart, assert_same_run, lagging, stop_after
from tests.rollouts import playing
from tests.tiny import hf_logprobs, load_hf

ALL_SAMPLES = {"logger.num_samples_per_step": 1000}
FIXED = GRPO | ALL_SAMPLES | apart() | lagging(2) | {"grpo.max_num_steps": 5}
WAITING = playing("WaitsForSteps") | {"grpo.num_prompts_per_step": 1, "grpo.max_num_steps": None}


def waiting_job(model, folder, steps_by_row):
    """Returns a job for `WAITING`. A row's episodes take their second turn once the run has logged so many steps."""
    metrics = folder / "run" / lines.METRICS
    rows = [{"prompt": f"Row {row}", "steps": steps, "metrics": str(metrics)} for row, steps in enumerate(steps_by_row)]
    return Job(model, write_jsonl(folder / "rows.jsonl", rows), metrics.parent)


def watch_training(monkeypatch, folder):
    """Returns a list that gets each step's batch. The weights before that step are exported to `folder`."""
    batches = []
    train = Grpo._train

    def watched(grpo, batch, *rest):
        grpo.policy.export_hf(folder / str(len(batches)))
        batches.append(batch)
        train(grpo, batch, *rest)

    monkeypatch.setattr(Grpo, "_train", watched)
    return batches


def trained_logprobs(folder, samples):
    model = load_hf(folder)
    vocab = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    with torch.no_grad():
        return [hf_logprobs(model, sample, vocab=vocab).numpy() for sample in samples]


def values_of(samples, name):
    return np.concatenate([sample.values[name][sample.mask] for sample in samples])


def test_a_fixed_lag_samples_with_exactly_that_version_and_the_loss_corrects_for_it(job, tmp_path, monkeypatch):
    batches = watch_training(monkeypatch, tmp_path)
    job.run(FIXED)
    assert [line["train/trajectory_age_max"] for line in job.lines()] == [0, 1, 2, 2, 2]
    for now, (batch, line) in enumerate(zip(batches, job.lines(), strict=True)):
        samples = batch.to_samples()
        version = max(0, now - 2)
        assert set(values_of(samples, VERSIONS)) == {version}
        assert line["train/trajectory_age_mean"] == now - version
        sampled = np.concatenate(trained_logprobs(tmp_path / str(version), samples))
        np.testing.assert_allclose(values_of(samples, "sampler_logprobs"), sampled, atol=1e-4)
        weights = np.exp(np.concatenate(trained_logprobs(tmp_path / str(now), samples)) - sampled).clip(max=2)
        assert (np.abs(weights - 1).max() > 0.1) == (now > 0)
        assert line["train/loss"] == pytest.approx(-(weights * values_of(samples, "advantages")).mean(), abs=1e-4)


def test_a_lag_of_0_gives_the_colocated_run(job, baseline):
    job.run(GRPO, apart(), lagging(0))
    ages = {"train/trajectory_age_mean": 0, "train/trajectory_age_max": 0}
    for ours, theirs in zip(job.results(), baseline(GRPO).results(), strict=True):
        assert ours == pytest.approx(theirs | ages, abs=1e-4)


def test_a_fixed_lag_gives_the_same_run_when_it_is_stopped_extended_and_moved_to_other_layouts(job, baseline):
    unbroken = baseline(FIXED)
    stop_after(job, 1, FIXED, apart(2), {"tp": 2})
    job.run(FIXED, apart(2), DTENSOR, {"grpo.max_num_steps": 3}, sampler_tp=2)
    assert_same_run(job.run(FIXED), unbroken)


def test_a_fixed_lag_resumes_exactly_with_episodes_experts_dynamic_sampling_and_validation(models, rows, tmp_path):
    settings = playing("Echo", length=256) | apart() | lagging(1) | {"policy.router_replay.enabled": True}
    settings |= {"grpo.max_num_steps": 3, "grpo.use_dynamic_sampling": True, "grpo.num_generations_per_prompt": 2}
    settings |= {"data.validation.data_path": str(rows), "grpo.val_period": 1, "grpo.max_val_samples": 2}
    job = Job(models("qwen3_moe"), rows, tmp_path / "run")
    stop_after(job, 1, settings)
    assert_same_run(job.run(settings), job.named("unbroken").run(settings))
    assert all("time/weight_update" in line for line in job.lines())  # although each validation makes the update


def test_after_a_reward_has_failed_a_resume_samples_again_and_says_so(job, tmp_path, capsys):
    settings = FIXED | {
        "env.rewards": [f"{REWARDS}:down_from_step_2"],
        "env.reward_kwargs.down_from_step_2.outage": str(tmp_path / "outage"),
    }
    (tmp_path / "outage").touch()
    with pytest.raises(RunError, match="the run cannot learn from it"):
        job.run(settings)
    (tmp_path / "outage").unlink()
    job.run(settings)
    assert "will differ from an unbroken one" in capsys.readouterr().err
    assert [line["train/reward_failures"] for line in job.lines()] == [0, 12, 12, 0, 0]


def test_a_batch_past_the_end_that_fails_does_not_end_the_run(job, tmp_path, capsys):
    (tmp_path / "outage").touch()
    settings = (
        FIXED | EVERY_STEP | lagging(4) | {"env.rewards": [f"{REWARDS}:down_from_step_2"], "grpo.max_num_steps": 2}
    )
    job.run(settings, {"env.reward_kwargs.down_from_step_2.outage": str(tmp_path / "outage")})
    assert capsys.readouterr().err.count("only a longer run needs has failed") == 1
    assert job.checkpoints() == ["step_1", "step_2"] and (job.folder / "hf").is_dir()


def test_in_flight_a_slow_episode_goes_on_under_new_weights_and_is_waited_for(model, tmp_path, monkeypatch):
    """The third batch's episodes cannot end before step 2 has, which a fixed lag would never let it."""
    job = waiting_job(model, tmp_path, steps_by_row=[0, 0, 2, 0])
    batches = watch_training(monkeypatch, tmp_path)
    job.run(WAITING, apart(), lagging(2, in_flight=True))
    assert [line["row"] for line in job.lines("samples.jsonl")] == [row for row in range(4) for _ in range(4)]
    assert max(line["train/trajectory_age_max"] for line in job.lines()) == 2
    for sample in batches[2].to_samples():
        versions = sample.values[VERSIONS][sample.mask]
        assert versions[0] < versions[-1] and (np.diff(versions) >= 0).all()
        [first] = trained_logprobs(tmp_path / str(int(versions[0])), [sample])
        is_same = np.isclose(sample.values["sampler_logprobs"][sample.mask], first, atol=1e-4)
        assert is_same[0] and not is_same[-1]


def test_in_flight_a_resume_loses_and_repeats_no_prompt(job):
    settings = GRPO | ALL_SAMPLES | apart(2) | lagging(2, in_flight=True) | {"grpo.max_num_steps": None}
    stop_after(job, 2, settings)
    job.run(settings)
    assert sorted(line["row"] for line in job.lines("samples.jsonl")) == [row for row in range(10) for _ in range(4)]
    assert [line["train/trajectory_age_max"] <= 2 for line in job.lines()] == [True] * 4


def test_a_run_that_stops_closes_the_environments_of_the_batches_ahead(model, tmp_path):
    events = tmp_path / "events.jsonl"
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Go.", "seconds": seconds} for seconds in (0.2, 300)])
    settings = playing("Waits") | apart() | lagging(1, in_flight=True) | {"env.environment_kwargs.log": str(events)}
    stop_after(
        Job(model, rows, tmp_path / "run"), 1, settings, {"grpo.num_prompts_per_step": 1, "grpo.max_num_steps": 2}
    )
    assert (
        sorted(event["seconds"] for event in lines.read(events) if event["event"] == "close") == [0.2] * 4 + [300] * 4
    )
