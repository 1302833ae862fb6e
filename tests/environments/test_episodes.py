"""Episodes with a real sampler: what they compute, and that none waits for another."""

import json
from contextlib import contextmanager
from itertools import accumulate

import pytest

from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.driver.checked_data import checked_data
from nemo_rl_lite.driver.evaluation import EvalOptions, evaluate
from nemo_rl_lite.driver.rollout import runner
from nemo_rl_lite.driver.run import run
from nemo_rl_lite.preflight import make_plan
from tests.data.fixtures import write_jsonl
from tests.jobs import DTENSOR, MEGATRON, assert_same_run, stop_after
from tests.ranks import Ranks, forked
from tests.rollouts import ENVIRONMENTS, playing, script_the_model
from tests.worker.sampling import _watch_sampler

ECHO = playing("Echo", length=256, **{"grpo.max_num_steps": 2, "policy.generation.max_new_tokens": 5})
OVERLAPS = {f"{MEGATRON}.distributed_data_parallel_config.overlap_param_gather": True}
JITTER = {"env.environment_kwargs": {"jitter": 0.05}}


def run_watched(job, *settings, **short):
    """Runs the job, and returns each rank's `SamplerWork`."""
    work = []

    @contextmanager
    def watched(plan, log_folder):
        @contextmanager
        def start_workers(model_folder):
            with Ranks(plan, model_folder) as ranks:
                ranks.apply(_watch_sampler)
                yield ranks
                work.extend(ranks.apply(lambda worker: worker.sampler_work))

        with forked(plan, log_folder):
            yield start_workers

    run(job.plan(*settings, **short), watched)
    return work


def test_the_reward_is_the_sum_of_the_steps_and_get_reward_and_reset_ends_the_prompt(baseline):
    job = baseline(ECHO)
    samples = job.lines("samples.jsonl")
    for sample in samples:
        replies = [turn["content"] for turn in sample["completion"][::2]]
        assert [turn["role"] for turn in sample["completion"][1::2]] == ["user"] * (len(replies) - 1)
        assert sample["step_rewards"] == [sum(reply.encode()) % 5 for reply in replies]
        assert sample["reward"] == sum(sample["step_rewards"]) + 100 * sample["prompt"].endswith("? Or not?")
    assert {sample["prompt"].endswith("Or not?") for sample in samples} == {False, True}
    assert {len(sample["step_rewards"]) for sample in samples} == {2, 3}
    for line in job.lines():
        assert line["train/logprob_error"] < 1e-4
        assert line["train/tokens"] == pytest.approx(12 * line["train/completion_length"])
        assert line["train/tokens"] <= 5 * round(12 * line["train/turns"])


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"workers": 2, "env.max_concurrency": 5} | OVERLAPS, id="dp2"),
        pytest.param({"tp": 2, "sp": True, "cp": 2}, id="tp*cp", marks=pytest.mark.exhaustive),
        pytest.param(DTENSOR | {"workers": 2}, id="dtensor", marks=pytest.mark.exhaustive),
        pytest.param(DTENSOR | {"workers": 2, "policy.dtensor_cfg.span_attention": False}, id="the plain way"),
        pytest.param({"pp": 2}, id="pp2", marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_is_the_same_in_any_order_of_arrival_and_any_layout(job, baseline, layout):
    job.run(ECHO, JITTER, layout)
    assert_same_run(job, baseline(ECHO))
    assert max(line["train/logprob_error"] for line in job.lines()) < 1e-4


def test_replicas_that_share_experts_take_turns_as_they_come(job, models):
    moe = {"policy.model_name": str(models("deepseek_v3")), "policy.router_replay.enabled": True}
    settings = ECHO | moe | {"grpo.max_num_steps": 1}
    job.run(settings, JITTER, ep=2)
    assert_same_run(job, job.named("one").run(settings))
    assert job.lines()[0]["train/logprob_error"] < 1e-4


def test_tp_cp_and_a_cache_that_forces_preemption_change_nothing(job_with, tmp_path):
    sizes = {"grpo.max_num_steps": 1, "grpo.num_prompts_per_step": 2, "grpo.num_generations_per_prompt": 4}
    settings = playing("StartsTogether", turns=2, length=128) | sizes | {"policy.generation.max_new_tokens": 48}
    job = job_with([{"prompt": "Go.", "arrivals": str(tmp_path / "arrivals"), "episodes": 8}] * 2)
    work = run_watched(job, settings, {"policy.generation.kv_cache_tokens": 176}, tp=2, sp=True, cp=2)
    assert sum(rank.preemptions for rank in work) > 0
    assert_same_run(job, job.named("roomy").run(settings))
    assert job.lines()[0]["train/logprob_error"] < 1e-4
    assert job.lines()[0]["train/turns"] == 2


def test_each_token_is_computed_once_and_so_is_each_prompt_that_episodes_share(job, monkeypatch):
    batches = []
    to_batch = runner.to_batch
    monkeypatch.setattr(runner, "to_batch", lambda episodes: batches.append(to_batch(episodes)) or batches[-1])
    [work] = run_watched(job, ECHO, JITTER, {"grpo.max_num_steps": 1})
    [batch] = batches
    prompts = {tuple(sample.tokens[: sample.prompt_length]): sample.group for sample in batch.to_samples()}
    assert len(prompts) == len(set(batch.groups)) < len(batch)
    assert work.prefilled_tokens == sum(len(prompt) - 1 for prompt in prompts)
    assert work.recomputed_tokens == (batch.lengths - batch.prompt_lengths - batch.trained_lengths).sum()


@pytest.mark.exhaustive
def test_a_resumed_run_is_the_unbroken_one(job, baseline):
    stop_after(job, 1, ECHO)
    assert_same_run(job.run(ECHO), baseline(ECHO))


@pytest.mark.parametrize("environment", ["Waits", "WaitsAsync"])
def test_episodes_wait_side_by_side_and_a_slow_one_delays_no_other(job_with, events, environment):
    job = job_with([{"prompt": "Wait.", "seconds": seconds} for seconds in (1.2, 0.12, 0.12)])
    job.run(playing(environment), events.settings)
    closed = {seconds: [one["time"] for one in events("close") if one["seconds"] == seconds] for seconds in (0.12, 1.2)}
    assert (len(closed[0.12]), len(closed[1.2])) == (8, 4)
    assert max(closed[0.12]) < min(closed[1.2]) - 1.2  # with a barrier, they would end one slow turn apart at most
    assert max(closed[1.2]) - min(closed[1.2]) < 1.2
    assert job.lines()[0]["time/tools"] > 1.2


def test_no_more_environments_are_open_than_max_concurrency(job_with, events):
    job_with([{"prompt": "Wait.", "seconds": 0.02}] * 3).run(
        playing("Waits"), events.settings, {"env.max_concurrency": 3}
    )
    assert max(accumulate(1 if event["event"] == "reset" else -1 for event in events())) == 3


def test_one_turn_with_an_environment_that_wants_more_is_warned_of(job, capsys):
    job.run(playing("Echo", turns=1))
    assert "grpo.max_rollout_turns=1 ends each episode" in capsys.readouterr().err
    assert job.lines()[0]["train/out_of_turns_share"] == 1


def tool_call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def test_a_class_and_a_reward_written_for_trl_run_unchanged(job_with, monkeypatch):
    turns = [
        tool_call("step", size=2) + tool_call("step", size=-1),
        tool_call("step", size=1) + tool_call("read"),
        "Done",
    ]
    script_the_model(monkeypatch, lambda episode: turns[len(episode.turns)] + "<|im_end|>")
    job = job_with([{"prompt": [{"role": "user", "content": "Go."}], "target": target} for target in (3, 4, 3)])
    job.run(playing("Counter"), {"env.rewards": [f"{ENVIRONMENTS}:counted_right"]}, length=2048)
    samples = job.lines("samples.jsonl")
    assert [sample["reward"] for sample in samples] == [1] * 4 + [0] * 4 + [1] * 4
    assert samples[0]["prompt"] == [{"role": "user", "content": "Go. Count to 3."}]
    results = [turn["content"] for turn in samples[0]["completion"] if turn["role"] == "tool"]
    assert results == ["2", "Error: ValueError: It only goes up.", "3", "It is 3."]
    assert (job.lines()[0]["train/tool_calls"], job.lines()[0]["train/tool_failures"]) == (4, 12)


def test_a_mix_has_metrics_for_each_environment_in_training_validation_and_eval(job, tmp_path, rows):
    by_column = [
        {"question": "Wait.", "seconds": 0, "environment": "waits"},
        {"question": "Hi", "environment": "plain"},
    ]
    named = write_jsonl(tmp_path / "named.jsonl", by_column * 5)
    sources = f"[{{data_path: '{rows}', env_name: echo}}, {{data_path: '{named}'}}]"
    overrides = [
        f"env.environment={{echo: {ENVIRONMENTS}:Echo, plain: null}}",
        f"env.environment.waits={ENVIRONMENTS}:Waits",
        "env.environment_kwargs.echo.jitter=0.001",
        f"data.train={sources}",
        f"data.validation={sources}",
        "data.train.weights=[1,3]",
    ]
    usual = job.arguments(playing("Echo"), {"env.rewards": ["length"], "grpo.num_prompts_per_step": 8}, length=256)
    usual = [one for one in usual if not one.startswith(("env.environment", "data.train.data_path"))]
    composer = Composer()
    [point] = composer.points([*usual, *overrides], sweep=False)
    run(make_plan(composer.settings(point)), forked)
    [line] = job.lines()
    played = [sample["environment"] for sample in job.lines("samples.jsonl") if sample["split"] == "train"]
    assert played.count("echo") == len(played) / 4
    for split in ("train", "val"):
        assert (line[f"{split}/environments/waits/turns"], line[f"{split}/environments/plain/turns"]) == (3, 1)
        assert line[f"{split}/environments/plain/reward"] < 0 < line[f"{split}/environments/echo/reward"]
        assert line[f"{split}/sources/rows/reward"] == line[f"{split}/environments/echo/reward"]

    evaluate(composer.settings(point), [], EvalOptions(samples=2), forked)
    result = json.loads((job.folder / "eval_1/eval.json").read_text())
    assert result["environments"].keys() == {"echo", "waits", "plain"}
    assert result["environments"]["plain"]["pass@1"]["value"] == 0 < result["environments"]["waits"]["pass@1"]["value"]
    assert result["mean_rewards"]["plain"] < 0


@pytest.mark.parametrize("text", ["\ufefftarget;level\r\n3;1\r\n", '{"target": 3}\n', '{"prompt": "", "target": 3}\n'])
def test_a_row_needs_no_prompt_if_reset_gives_one(job, tmp_path, text):
    file = tmp_path / ("rows.jsonl" if "{" in text else "rows.csv")
    file.write_text(text)
    settings = {"data.train.data_path": str(file), "env.rewards": ["length"], "grpo.num_prompts_per_step": 1}
    data = checked_data(job.plan(playing("Counter"), settings, length=2048))
    prompt = data.train.prompt(0)
    assert str(prompt.start["row"]["target"]) == "3"
    assert "Adds to the counter." in data.tokenizer.decode([prompt.tokens], False)[0]
