"""Checks of the settings under `env`, and of the rewards, tools and environments that they name."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.data.checks import peek_columns
from nemo_rl_lite.environments.definition import Definition, definitions_of
from nemo_rl_lite.errors import ConfigIssue, UserError
from nemo_rl_lite.preflight.rules import issue_with_value
from nemo_rl_lite.rewards import functions, tools
from nemo_rl_lite.rewards.reward import ENVIRONMENTS, JUDGE, Reward, rewards_of


def check_settings(settings: Settings) -> Iterator[ConfigIssue]:
    """The checks that import nothing of the user's."""
    if not settings.rollout:
        return
    env = settings.env
    if _lacks_a_reward(settings) and not (env.environments and all(env.environments.values())):
        yield issue_with_value(settings, "env.rewards", "Rows with no environment need a reward.", "[math]")
    if env.reward_weights is not None and len(env.reward_weights) != len(env.rewards):
        rule = f"There are {len(env.rewards)} rewards."
        yield issue_with_value(settings, "env.reward_weights", rule, [1] * len(env.rewards))
    if env.tools:
        yield from _check_turns_for_tools(settings)
    names = [functions.short_name(name) for name in rewards_of(env)]
    for name in env.reward_kwargs.keys() - set(names):
        fix = f"put the arguments under a function's name: {', '.join(names) or 'there is none'}."
        yield ConfigIssue(
            f"env.reward_kwargs.{name}", env.reward_kwargs[name], "env.rewards has no such function.", fix
        )
    for name, kwargs in env.environment_kwargs.items() if env.names_environments else ():
        if not (env.environments.get(name) and isinstance(kwargs, dict)):
            rule = "With named environments, the arguments of each class go under its name."
            yield ConfigIssue(f"env.environment_kwargs.{name}", kwargs, rule, "env.environment_kwargs.NAME.KEY=VALUE")
    if JUDGE in env.rewards:
        yield from _check_judge(settings)


def check_code(settings: Settings) -> Iterator[ConfigIssue]:
    """Imports each reward, tool and environment, and checks the rewards' arguments against the data's columns."""
    if not settings.rollout:
        return
    env = settings.env
    columns = peek_columns(settings)
    for reward in rewards_of(env).values():
        try:
            yield from _check_reward(settings, reward, columns)
        except UserError as error:
            built_in = ", ".join([*functions.BUILT_IN, JUDGE])
            fix = f"mend it, or name another: {built_in}, module:function or file.py:function."
            yield ConfigIssue("env.rewards", reward.name, str(error), fix)
    for name in env.tools:
        try:
            tools.schema_of(name)
        except UserError as error:
            fix = "mend it; examples/calculator/tool.py shows one that works."
            yield ConfigIssue("env.tools", name, str(error), fix)
    if len(set(map(functions.short_name, env.tools))) < len(env.tools):
        yield ConfigIssue("env.tools", env.tools, "Two have the same name.", "rename one.")
    for definition in definitions_of(env).values():
        try:
            yield from _check_environment(settings, definition)
        except UserError as error:
            fix = "mend it; examples/secret_word/game.py shows one that works."
            yield ConfigIssue("env.environment", definition.source, str(error), fix)


def _lacks_a_reward(settings: Settings) -> bool:
    """Whether the algorithm needs rewards that only an environment could give."""
    env = settings.env
    return settings.algorithm_class.learns_from_rewards and not env.rewards and not env.reward_model.model_name


def _check_reward(settings: Settings, reward: Reward, columns: frozenset[str] | None) -> Iterator[ConfigIssue]:
    assert settings.rollout
    env = settings.env
    if reward.takes(ENVIRONMENTS):
        if not env.environment and ENVIRONMENTS in reward.required:
            raise UserError(f"It needs {ENVIRONMENTS}, and env.environment is not set.")
        group_size = settings.rollout.num_generations_per_prompt
        if env.environment and env.max_concurrency and env.max_concurrency < group_size:
            rule = f"{reward.name} reads {ENVIRONMENTS}, so a whole group's must be open at once."
            yield issue_with_value(settings, "env.max_concurrency", rule, group_size)
    if columns is not None:
        reward.check_columns(columns)


def _check_environment(settings: Settings, definition: Definition) -> Iterator[ConfigIssue]:
    env = settings.env
    definition.check()
    if _lacks_a_reward(settings) and not definition.gives_rewards:
        raise UserError("Nothing scores its episodes: it has no step and no get_reward, and env.rewards is empty.")
    for name in set(definition.tool_names).intersection(map(functions.short_name, env.tools)):
        raise UserError(f"Its method {name} has the name of an entry of env.tools.")
    if definition.tool_names and not env.tools:
        yield from _check_turns_for_tools(settings)


def _check_turns_for_tools(settings: Settings) -> Iterator[ConfigIssue]:
    if settings.rollout and settings.rollout.max_rollout_turns == 1:
        rule = "With one turn the model would never see a tool's result."
        yield issue_with_value(settings, f"{settings.algorithm}.max_rollout_turns", rule, 3)


def _check_judge(settings: Settings) -> Iterator[ConfigIssue]:
    from nemo_rl_lite.rewards import judge  # imports an HTTP client

    config = settings.env.judge
    url = urlsplit(config.base_url or "")
    if url.password or url.query:  # the value is not shown
        rule = "The settings are written to the run's files, so the address may hold no password and no query."
        yield ConfigIssue("env.judge.base_url", "...", rule, "name the key's variable in env.judge.api_key_variable.")
    elif url.scheme not in ("http", "https") or not url.netloc:
        rule = "The judge needs the address of an OpenAI-compatible endpoint."
        yield issue_with_value(settings, "env.judge.base_url", rule, "http://localhost:8000/v1")
    if not config.model:
        yield ConfigIssue("env.judge.model", None, "The judge needs it.", "give the name that the endpoint knows.")
    try:
        judge.read_key(config)
    except UserError as error:  # the value is not shown, as it may be the key itself
        yield ConfigIssue(
            "env.judge.api_key_variable", "...", str(error), "export the key, and give the variable's name."
        )
    try:
        judge.read_prompt(config)
    except UserError as error:
        yield ConfigIssue("env.judge.prompt_file", config.prompt_file, str(error), "correct it, or leave it unset.")
