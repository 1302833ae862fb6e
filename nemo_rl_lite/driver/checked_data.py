"""The data of a run, prepared for its tools and environments, and checked against its rewards."""

from dataclasses import replace

from nemo_rl_lite.data.formats.environments import EnvironmentNeeds
from nemo_rl_lite.data.prepare import PreparedData, prepare
from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.driver.scorer_checks import check_reward_model, check_teacher
from nemo_rl_lite.environments.definition import definitions_of
from nemo_rl_lite.errors import SettingsError, UserError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.rewards import judge, tools
from nemo_rl_lite.rewards.reward import JUDGE, rewards_of


def checked_data(plan: Plan) -> PreparedData:
    """Prepares the data, and makes the checks of the user's code that need the rows and the template."""
    if not plan.settings.rollout:
        return prepare(plan)
    env = plan.settings.env
    rewards = rewards_of(env).values()
    schemas = [tools.schema_of(name) for name in env.tools]
    needs = {}
    for name, definition in definitions_of(env).items():
        shown = schemas + definition.tool_schemas if definition.tool_schemas else []
        needs[name] = EnvironmentNeeds(shown, definition.required_columns)

    data = prepare(plan, schemas, any(reward.takes("answer") for reward in rewards), needs)
    tokens = min(data.tokenizer.vocab_size, plan.model.vocab_size)
    if issues := list(plan.settings.algorithm_class.check_vocabulary(plan.settings, tokens)):
        raise SettingsError(issues)
    for reward in rewards:
        reward.check_columns(data.train.columns)
    if JUDGE in env.rewards:
        missing = judge.fields_of(judge.read_prompt(env.judge)) - judge.OWN_FIELDS - data.train.columns
        if missing:
            raise UserError(f"env.judge.prompt_file has {{{min(missing)}}}, and the data has no such column.")
    if data.tokenizer.template and (schemas or any(one.tools for one in needs.values())):
        CompletionReader(data.tokenizer).check_tools()
    warnings = data.other_warnings + check_teacher(plan, data.tokenizer)
    return replace(data, other_warnings=warnings, reward_model_notes=check_reward_model(plan, data))
