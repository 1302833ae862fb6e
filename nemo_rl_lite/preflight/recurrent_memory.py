"""The bytes that one token takes in one recurrent layer of a TP rank."""

from nemo_rl_lite.models.architecture import Recurrent
from nemo_rl_lite.planning.plan import Plan

FLOAT32_BYTES = 4
CHUNK_TOKENS = 64
"""A scan holds a state for each chunk, and a row of each head's chunk-by-chunk matrices for each token."""


def saved_per_token(plan: Plan, dtype_bytes: int) -> int:
    """Returns what stays until the backward pass."""
    shape = _shape(plan)
    is_delta = shape.kind == "delta"
    keys_of_heads = shape.heads * shape.key_size
    in_precision = shape.projection_size + shape.conv_channels + 2 * shape.values
    if plan.uses_fla:
        in_precision += shape.conv_channels + shape.values + 2 * keys_of_heads
        in_float32 = keys_of_heads + shape.heads * CHUNK_TOKENS  # the decay by channel, which Hopper needs
        in_float32 += _state_numbers(shape) // _completion_tokens(plan)
    else:
        in_float32 = (
            2 * shape.conv_channels + (6 if is_delta else 2) * shape.keys + (9 if is_delta else 7) * shape.values
        )
        in_float32 += (3 if is_delta else 2) * keys_of_heads + (7 if is_delta else 4) * shape.heads * CHUNK_TOKENS
        in_float32 += _state_numbers(shape) // min(CHUNK_TOKENS, _completion_tokens(plan))
    return dtype_bytes * in_precision + FLOAT32_BYTES * in_float32


def working_per_token(plan: Plan, dtype_bytes: int) -> int:
    """Returns what exists only while one layer's backward pass or prefill runs."""
    shape = _shape(plan)
    states = 2 * _state_numbers(shape) // min(CHUNK_TOKENS, _completion_tokens(plan))  # with their gradients
    return FLOAT32_BYTES * states + saved_per_token(plan, dtype_bytes) // 2


def _shape(plan: Plan) -> Recurrent:
    assert plan.model.recurrent
    return plan.model.recurrent.shard(plan.layout.tp)


def _state_numbers(shape: Recurrent) -> int:
    return shape.key_size * shape.values


def _completion_tokens(plan: Plan) -> int:
    """Each completion starts from a copy of its prompt's state, which weighs more the shorter they are."""
    return plan.max_new_tokens if plan.settings.rollout else plan.max_length
