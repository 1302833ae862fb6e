"""Refuses sequences that the model cannot take, before any worker sees them."""

import numpy as np

from nemo_rl_lite.planning.plan import Plan


def check_length(plan: Plan, length: int) -> None:
    if length - bool(plan.model.score_head) > plan.max_length:  # there, the last token only marks the score's place
        raise ValueError(f"A sequence of {length} tokens is over policy.max_total_sequence_length={plan.max_length}.")


def check_ids(plan: Plan, tokens: np.ndarray) -> None:
    if tokens.min(initial=0) < 0 or tokens.max(initial=0) >= plan.model.vocab_size:
        raise ValueError(f"A token id is outside the model's vocabulary of {plan.model.vocab_size}.")
