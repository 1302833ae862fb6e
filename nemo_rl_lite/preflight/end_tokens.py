"""Whether LoRA, which leaves the output head as it is, can teach the model to end its turn."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.weight_files import model_files

SIMILAR_COSINE = 0.997
"""The cosine from which two rows of the head cannot be told apart. Unused tokens all drift the same way.

Between `<|im_end|>` and those it is 0.9999 in SmolLM2-135M, and still 0.991 in its instruct model, which does stop.
"""
_ROWS_AT_ONCE = 16384


def untrained_ends(plan: Plan, tokenizer: Tokenizer, weights: Path) -> Iterator[str]:
    """Yields a warning if the output head cannot tell the end-of-turn token from unused tokens."""
    if not plan.settings.policy.lora.enabled or not tokenizer.ends_of_turn or plan.model.score_head:
        return
    token = tokenizer.ends_of_turn[0]
    index = tokenizer.backend.token_to_id(token)
    assert index is not None
    with ExitStack() as stack:
        head = _read_head(plan, weights, stack)
        similar = _count_similar_rows(head, plan.model.vocab_size, index, tokenizer.stop_token_ids)
    if similar:
        yield (
            f"{token}, which ends a turn, is untrained in this model: its row of the output head is like "
            f"those of {similar:,} other tokens. LoRA leaves the head as it is, so the model cannot learn "
            "to stop. Start from an instruct model, use a template that ends with EOS, "
            "or train without LoRA"
        )


def _read_head(plan: Plan, weights: Path, stack: ExitStack) -> Any:
    from nemo_rl_lite.models.hf_reader import HFWeightReader  # which imports torch

    if plan.traced:
        return model_files(plan, weights, stack).read_head()
    head_name = plan.model.names.embedding_weight if plan.model.tied_head else "lm_head.weight"
    return HFWeightReader(plan.model, weights, stack).read(head_name)


def _count_similar_rows(head: Any, vocab_size: int, index: int, stop_ids: frozenset[int]) -> int:
    """Counts the head's rows that are like row `index`, other than those of stop tokens."""
    import torch

    row = head[index : index + 1].float()
    count = 0
    for start in range(0, vocab_size, _ROWS_AT_ONCE):
        rows = head[start : start + _ROWS_AT_ONCE].float()
        lengths = rows.norm(dim=1)
        is_near_zero = torch.maximum(lengths, row.norm()) < 0.01 * lengths.max()
        similar = (torch.cosine_similarity(rows, row) > SIMILAR_COSINE) | is_near_zero
        count += len(set((similar.nonzero().ravel() + start).tolist()) - stop_ids)
    return count
