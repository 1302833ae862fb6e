"""The bytes that one token takes in one recurrent layer of a TP rank.

The counts for plain PyTorch are held to measurements on CPU. Those for flash-linear-attention come from its source.
"""

from nemo_rl_lite.models.architecture import Recurrent
from nemo_rl_lite.planning.plan import FLOAT32_BYTES, Plan

CHUNK_TOKENS = 64
"""A scan holds a state for each chunk, and a row of each head's chunk-by-chunk matrices for each token."""
SHORT_COMPLETION_TOKENS = 256
"""Each completion starts from a copy of its prompt's state. They are taken to be no longer than this."""


def saved_per_token(plan: Plan) -> int:
    """Returns what stays until the backward pass."""
    shape = _shape(plan)
    first_states = int(_completions_per_token(plan) * shape.key_size * shape.values)
    return _scan_bytes(plan) + FLOAT32_BYTES * first_states


def working_per_token(plan: Plan) -> int:
    """Returns what exists only while one layer's backward pass or prefill runs."""
    shape = _shape(plan)
    if not plan.uses_fla:
        return _scan_bytes(plan) * 2 // 3
    chunk_states = 2 * shape.key_size * shape.values // CHUNK_TOKENS  # with their gradients
    return _scan_bytes(plan) + FLOAT32_BYTES * chunk_states


def _scan_bytes(plan: Plan) -> int:
    shape = _shape(plan)
    keys_of_heads = shape.heads * shape.key_size
    matrix_rows = shape.heads * CHUNK_TOKENS
    in_precision = shape.projection_size + shape.conv_channels + 2 * shape.values
    if plan.uses_fla:
        in_precision += shape.conv_channels + shape.values + 2 * keys_of_heads
        in_float32 = keys_of_heads + matrix_rows  # the first is the decay by channel, which Hopper needs
    else:
        in_float32 = 2 * shape.conv_channels + shape.key_size * shape.values // CHUNK_TOKENS
        if shape.kind == "delta":
            in_float32 += 4 * shape.keys + 8 * shape.values + 3 * keys_of_heads + 6 * matrix_rows
        else:
            in_float32 += 2 * shape.keys + 7 * shape.values + 2 * keys_of_heads + 4 * matrix_rows
    return plan.dtype_bytes * in_precision + FLOAT32_BYTES * in_float32


def _shape(plan: Plan) -> Recurrent:
    assert plan.model.recurrent
    return plan.model.recurrent.shard(plan.layout.tp)


def _completions_per_token(plan: Plan) -> float:
    if not plan.settings.rollout:
        return 0
    of_all_samples = plan.batch_size / plan.layout.dp / plan.largest_microbatch
    return min(of_all_samples, 1 / min(plan.max_new_tokens, SHORT_COMPLETION_TOKENS))
