"""Rows that come as `input_ids`, with `labels` or a mask to say what is trained."""

from collections.abc import Collection

from nemo_rl_lite.data.formats.columns import Columns, as_structure
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.errors import UserError

IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def is_tokenised(columns: Columns, text_columns: Collection[str]) -> bool:
    """Text wins over ids that have no mask, because the text tells the prompt from the reply."""
    if not columns.find("input_ids"):
        return False
    return not columns.first(*text_columns) or bool(columns.first("labels", *_MASKS))


def read(columns: Columns, row: Row) -> None:
    tokens = _integers(columns, "input_ids") or []
    if any(not 0 <= token < 2**31 for token in tokens):
        raise UserError("'input_ids' has a number that is no token's id.")
    labels = _integers(columns, "labels", len(tokens)) or tokens
    if any(label not in (token, IGNORED) for token, label in zip(tokens, labels, strict=True)):
        raise UserError(f"Each of 'labels' must be {IGNORED} or the id at the same place in 'input_ids', not shifted.")
    trained = [label != IGNORED for label in labels]
    for name in _MASKS:
        if mask := _integers(columns, name, len(tokens)):
            trained = [is_trained and bool(flag) for is_trained, flag in zip(trained, mask, strict=True)]
    attention_mask = _integers(columns, "attention_mask", len(tokens)) or [1] * len(tokens)
    kept = [index for index, flag in enumerate(attention_mask) if flag]
    positions = _integers(columns, "position_ids", len(tokens))
    sequence_lengths = _integers(columns, "seq_lengths") or []
    positions_restart = positions and any(positions[index] == 0 for index in kept[1:])
    if len(sequence_lengths) > 1 or max(attention_mask, default=1) > 1 or positions_restart:
        raise UserError("The row is several sequences packed together. Give each as a row; they are packed here.")
    row.pretokenized = [tokens[index] for index in kept], bytearray(trained[index] for index in kept)
    row.note("'input_ids' are trained as they are, with no template", new_in_v2=True)
    column = columns.find("text")
    if column and isinstance(columns.present[column], str):
        row.reply = columns.present[column]  # to tell whether the ids are this tokenizer's


def _integers(columns: Columns, name: str, length: int | None = None) -> list[int] | None:
    column = columns.find(name)
    if not column or columns.present[column] == "":
        return None
    numbers = as_structure(columns.take(column), list, f"The column {column!r}")
    if not all(isinstance(number, int | float) and number % 1 == 0 for number in numbers):
        raise UserError(f"{column!r} must be a list of whole numbers, and is {numbers!r:.60}.")
    if length is not None and len(numbers) != length:
        raise UserError(f"{column!r} has {len(numbers)} values, and 'input_ids' has {length}.")
    return [int(number) for number in numbers]
