"""Translates the environments that the datasets name into rewards."""

from nemo_rl_lite.conversion.draft import Draft
from nemo_rl_lite.conversion.nemo_config import MATH_ENVIRONMENTS, ROLES

REWARDS = {"hf_math_verify": "math", "dapo_math_verify": "dapo_math"}
NO_SUCH_ENVIRONMENT = "There is no such environment here. Name your own class in env.environment, and set this to null."


def translate(draft: Draft) -> None:
    if not draft.config.samples:
        return
    sources = [source for role in ROLES for source in draft.config.sources(role)]
    names = dict.fromkeys(str(source["env_name"]) for source in sources if source.get("env_name"))
    rewards = set()
    for name in names or ["math"]:
        grader = str(draft.get(f"env.{name}.math_verify_impl", "hf_math_verify"))
        if name == "reward_model":
            rewards.add(name)
        elif name not in MATH_ENVIRONMENTS:
            section = "default" if draft.get("data.default.env_name") == name else "train"
            draft.refuse(f"data.{section}.env_name", NO_SUCH_ENVIRONMENT, name)
        elif grader in REWARDS:
            rewards.add(REWARDS[grader])
        else:
            draft.refuse(f"env.{name}.math_verify_impl", f"The graders here are {' and '.join(REWARDS)}.")
    if len(rewards) > 1:
        draft.refuse("data.train.env_name", "All sources share their rewards here.", sorted(rewards))
    if names or rewards != {"math"}:  # otherwise our default, which gives way to an environment
        draft.set("env.rewards", sorted(rewards - {"reward_model"}))
