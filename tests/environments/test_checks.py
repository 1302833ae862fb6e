"""Mistakes around an environment are found before any worker starts."""

import pytest

from nemo_rl_lite.cli import main
from tests.jobs import GRPO, REWARDS
from tests.rollouts import ENVIRONMENTS, playing

TWO = {"a": f"{ENVIRONMENTS}:Echo", "b": f"{ENVIRONMENTS}:Waits"}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (playing("Missing"), "has no function or class Missing"),
        (playing("counted_right"), "is no class"),
        (playing("NoReset"), "has no method reset"),
        (playing("Undocumented"), "Begin the name of a helper with `_`"),
        (playing("Counter"), "Nothing scores its episodes"),
        (playing("Counter", turns=1) | {"env.rewards": ["length"]}, "never see a tool's result"),
        (playing("Echo") | {"env.environment_kwargs.jiter": 1}, "unexpected keyword argument 'jiter'"),
        (playing("Waits"), "line 1: The reset of Waits needs 'seconds'"),
        (playing("Echo") | {"data.train.env_name": "Echo"}, "env.environment gives no names"),
        (playing(TWO), "line 1: The row has no 'environment' column to choose among a, b"),
        (playing(TWO) | {"data.train.env_name": "c"}, "env.environment has only a, b"),
        (playing(TWO) | {"env.environment_kwargs.jitter": 1}, "go under its name"),
        (playing({"a": None}), "Rows with no environment need a reward"),
        (playing("Echo") | {"env.environment_kwargs.jitter": "a"}, "TypeError"),
        (GRPO | {"env.rewards": []}, "Rows with no environment need a reward"),
        (GRPO | {"env.environment_kwargs.jitter": 1}, "no effect with no env.environment"),
        (GRPO | {"env.rewards": [f"{ENVIRONMENTS}:counted_right"]}, "env.environment is not set"),
        (
            playing("Echo") | {"env.rewards": [f"{ENVIRONMENTS}:counted_right"], "env.max_concurrency": 3},
            "a whole group's must be open at once",
        ),
        (GRPO | {"env.reward_kwargs.even.x": 1}, "env.rewards has no such function"),
        (GRPO | {"env.rewards": ["math"], "env.reward_kwargs.math.strict": 1}, "'strict', which is no option"),
        ({"algorithm": "sft", "env.environment": f"{REWARDS}:Any"}, "no effect with algorithm=sft"),
    ],
)
def test_a_dry_run_names_the_cause(job, capsys, settings, said):
    settings = dict(settings)
    if isinstance(settings.get("env.environment"), dict):
        named = settings.pop("env.environment")
        settings |= {f"env.environment.{name}": source for name, source in named.items()}
    assert main(job.arguments(settings, dry_run=True)) == 2
    assert said in capsys.readouterr().err


def test_rewards_are_math_unless_there_is_an_environment(job):
    assert job.plan({"grpo.num_prompts_per_step": 2}).settings.env.rewards == ["math"]
    assert job.plan({"env.environment": f"{ENVIRONMENTS}:Echo"}).settings.env.rewards == []
    assert job.plan(playing("Echo"), {"env.rewards": ["math"]}).settings.env.rewards == ["math"]
