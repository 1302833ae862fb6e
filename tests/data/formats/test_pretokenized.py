"""Rows that come as `input_ids`."""

import pytest

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    preview,
)


def test_rows_that_come_tokenised_are_trained_as_labelled(load_rows):
    row = {"input_ids": [0, 9, 8, 7, 1], "labels": [-100, -100, 8, 7, 1]}
    padded = {
        "input_ids": [*row["input_ids"], 1],
        "attention_mask": [1] * 5 + [0],
        "completion_mask": [0, 0, 1, 1, 1, 1],
    }
    prepared = load_rows([row, row | {"text": "other"}, padded])
    assert preview(prepared.train) == [(row["input_ids"], [False, False, True, True, True])] * 3
    assert "may be another's (1 row)" in prepared.warnings[0]
    with pytest.raises(UserError, match="not shifted"):
        load_rows([row | {"labels": [-100, 8, 7, 1, -100]}])
