"""Translates GRPO's advantages, loss and lag into settings that spell out what NeMo-RL computes."""

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.conversion.draft import Draft

STD_EPSILON = 1e-6
ESTIMATOR = "grpo.adv_estimator"
BOUNDS = "loss_fn.truncated_importance_sampling"


def translate(draft: Draft) -> None:
    if not draft.config.section("grpo"):
        return
    _translate_advantages(draft)
    _translate_normalization(draft)
    _translate_ratio(draft)
    _translate_correction(draft)
    _translate_lag(draft)
    on_policy = draft.get("loss_fn.use_on_policy_kl_approximation")
    draft.set("loss_fn.kl_importance_ratio", "sampler" if on_policy else "current")
    draft.set("loss_fn.untruncated_kl", True)


def check_iterations(draft: Draft, settings: Settings) -> None:
    """`grpo.num_iterations` is ours alone, so it is known only after the whole command line has been applied."""
    if draft.config.section("grpo") and settings.at("grpo.num_iterations") > 1:
        _refuse_other_ratios(draft, "grpo.num_iterations=1")
        draft.raise_if_refused()


def _translate_advantages(draft: Draft) -> None:
    estimator = draft.get(f"{ESTIMATOR}.name", "grpo")
    if estimator == "grpo":
        normalizes, leaves_one_out = (
            draft.get(f"{ESTIMATOR}.{name}", draft.get(f"grpo.{name}"))
            for name in ("normalize_rewards", "use_leave_one_out_baseline")
        )
        draft.set("grpo.normalize_rewards", normalizes)
        draft.set("grpo.use_leave_one_out_baseline", leaves_one_out)
        draft.set("grpo.use_leave_one_out_std", leaves_one_out)
        draft.set("grpo.std_epsilon", STD_EPSILON)
    elif estimator != "reinforce_plus_plus":
        draft.refuse(f"{ESTIMATOR}.name", "The estimators here are grpo and reinforce_plus_plus.")
    elif draft.get(f"{ESTIMATOR}.minus_baseline", True):
        draft.set("grpo.normalize_rewards", False)
        draft.set("grpo.whiten_advantages", True)
    else:
        draft.refuse(f"{ESTIMATOR}.minus_baseline", "A group's mean reward is always taken off.")


def _translate_normalization(draft: Draft) -> None:
    draft.set("loss_fn.token_level_loss", draft.get("loss_fn.token_level_loss"))
    normalization = draft.get("loss_fn.normalization")
    if normalization in ("global_token_mean", "sequence_mean"):
        draft.set("loss_fn.token_level_loss", normalization == "global_token_mean")
    elif normalization:
        draft.refuse("loss_fn.normalization", "The loss is a mean over all tokens, or over samples.")


def _translate_ratio(draft: Draft) -> None:
    """With one update in a step the ratio is 1, so nothing that is done to it matters."""
    samples = draft.number("grpo.num_prompts_per_step", 1) * draft.number("grpo.num_generations_per_prompt", 1)
    if draft.number("policy.train_global_batch_size", samples) < samples:
        _refuse_other_ratios(draft, f"policy.train_global_batch_size={samples}")


def _refuse_other_ratios(draft: Draft, setting_for_one_update: str) -> None:
    for key in ("loss_fn.force_on_policy_ratio", "loss_fn.disable_ppo_ratio"):
        if draft.get(key):
            draft.refuse(key, f"It needs one update in a step, with {setting_for_one_update}.")
    if draft.get("loss_fn.use_cispo") and draft.number("loss_fn.ratio_clip_min", 1) < 1:
        draft.refuse("loss_fn.ratio_clip_min", "CISPO's ratio has no lower bound here, as with ratio_clip_min=1.")


def _translate_correction(draft: Draft) -> None:
    key = "loss_fn.use_importance_sampling_correction"
    draft.set(key, draft.get(key, False))
    draft.set("loss_fn.sequence_level_importance_weights", draft.get("loss_fn.sequence_level_importance_ratios"))
    ratio = draft.get(f"{BOUNDS}_ratio")
    kind = draft.get(f"{BOUNDS}_type")
    if not draft.has(f"{BOUNDS}_type") and ratio:  # a file from before there were types
        kind = "tis"
    draft.settings[f"{BOUNDS}_ratio"] = ratio if kind else None
    if kind:
        draft.set(f"{BOUNDS}_type", kind)
        draft.set(f"{BOUNDS}_ratio_min", draft.get(f"{BOUNDS}_ratio_min"))
    elif ratio:
        draft.warn(f"{BOUNDS}_ratio has no effect without {BOUNDS}_type, as in NeMo-RL.")


def _translate_lag(draft: Draft) -> None:
    sampler = draft.get("async_rl.sampler.name")
    lag = draft.number("async_rl.sampler.max_lookahead_versions", 0)
    if sampler not in (None, "in_order"):
        draft.refuse("async_rl.sampler.name", "Batches are trained in the order in which they start, as with in_order.")
    elif sampler and lag:
        draft.set("grpo.async_grpo.enabled", True)
        draft.set("grpo.async_grpo.max_trajectory_age_steps", lag)
