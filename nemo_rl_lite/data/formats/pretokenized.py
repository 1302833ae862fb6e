"""Rows that come as `input_ids`, with `labels` or a mask to say what is trained."""

from collections.abc import Collection
from typing import Any

from nemo_rl_lite.data.formats.columns import Columns, as_structure
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.errors import UserError

IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def is_tokenised(cells: Columns, text_columns: Collection[str]) -> bool:
    """Ids alone say less than the text beside them, which tells the prompt from the reply."""
    return bool(cells.find("input_ids")) and (not cells.first(*text_columns) or bool(cells.first("labels", *_MASKS)))


def read(cells: Columns, row: Row) -> None:
    tokens = _numbers(cells, "input_ids", None) or []
    if any(not 0 <= token < 2**31 for token in tokens):
        raise UserError("'input_ids' has a number that is no token's id.")
    labels = _numbers(cells, "labels", len(tokens)) or tokens
    if any(label not in (token, IGNORED) for token, label in zip(tokens, labels, strict=True)):
        raise UserError(f"Each of 'labels' must be {IGNORED} or the id at the same place in 'input_ids', not shifted.")
    masks = [mask for name in _MASKS if (mask := _numbers(cells, name, len(tokens)))]
    trained = [label != IGNORED and all(flags) for label, *flags in zip(labels, *masks, strict=True)]
    attended = _numbers(cells, "attention_mask", len(tokens)) or [1] * len(tokens)
    kept = [index for index, flag in enumerate(attended) if flag]
    positions = _numbers(cells, "position_ids", len(tokens))
    sequences = _numbers(cells, "seq_lengths", None) or []
    if len(sequences) > 1 or max(attended, default=1) > 1 or (positions and any(not positions[at] for at in kept[1:])):
        raise UserError("The row is several sequences packed together. Give each as a row; they are packed here.")
    row.tokenised = [tokens[index] for index in kept], bytearray(trained[index] for index in kept)
    row.note("'input_ids' are trained as they are, with no template", is_new=True)
    if (column := cells.find("text")) and isinstance(cells.present[column], str):
        row.reply = cells.present[column]  # to tell whether the ids are this tokenizer's


def _numbers(cells: Columns, name: str, length: int | None) -> list[Any] | None:
    if not (column := cells.find(name)) or cells.present[column] == "":
        return None
    numbers = as_structure(cells.take(column), list, f"The column {column!r}")
    if not all(isinstance(number, int | float) and number % 1 == 0 for number in numbers):
        raise UserError(f"{column!r} must be a list of whole numbers, and is {numbers!r:.60}.")
    if length is not None and len(numbers) != length:
        raise UserError(f"{column!r} has {len(numbers)} values, and 'input_ids' has {length}.")
    return [int(number) for number in numbers]
