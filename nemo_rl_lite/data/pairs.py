"""A preference pair as one row of the cache: both sequences end to end, with one byte of flags for each token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nemo_rl_lite.data.formats.preferences import SAME_REPLIES
from nemo_rl_lite.data.row import DropRow, Row
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.protocol.types import Sample

IS_TRAINED = 1
IS_REJECTED = 2


@dataclass(frozen=True)
class EncodedPair:
    """The chosen sequence and the rejected one."""

    tokens: tuple[list[int], list[int]]
    masks: tuple[bytearray, bytearray]

    @property
    def flags(self) -> bytes:
        return bytes(self.masks[0]) + bytes(np.frombuffer(self.masks[1], np.uint8) | IS_REJECTED)


def encode_replies(encoder: Encoder, row: Row) -> EncodedPair:
    """Each side's reply is trained. In plain text, that is all from where the two sides part."""
    chosen, chosen_mask = encoder.sample(row)
    rejected, rejected_mask = encoder.sample(replace(row, reply=row.rejected))
    if row.is_text:
        shared = shared_length([chosen, rejected])
        chosen_mask[:shared] = rejected_mask[:shared] = bytes(shared)
    return EncodedPair((chosen, rejected), (chosen_mask, rejected_mask))


def encode_for_scores(encoder: Encoder, row: Row, pad_token_id: int | None) -> EncodedPair:
    chosen = Sample.to_score(encoder.whole(row), pad_token_id)
    rejected = Sample.to_score(encoder.whole(replace(row, reply=row.rejected)), pad_token_id)
    masks = (bytearray(chosen.mask.tobytes()), bytearray(rejected.mask.tobytes()))
    return EncodedPair((chosen.tokens.tolist(), rejected.tokens.tolist()), masks)


def check_sides_differ(pair: EncodedPair) -> None:
    """A template may trim the white space in which two replies differ."""
    if pair.tokens[0] == pair.tokens[1]:
        raise DropRow(SAME_REPLIES)


def samples_of(tokens: np.ndarray, flags: np.ndarray, group: int) -> list[Sample]:
    """Returns the chosen sample and the rejected one."""
    is_rejected = (flags & IS_REJECTED) > 0
    mask = (flags & IS_TRAINED) > 0
    return as_group([Sample(tokens[side], mask[side]) for side in (~is_rejected, is_rejected)], group)


def as_group(samples: Sequence[Sample], group: int) -> list[Sample]:
    """Returns the samples with all that they share before their first trained token as their prompt."""
    first_trained = min(int(sample.mask.argmax()) for sample in samples)
    prompt_length = max(1, shared_length([sample.tokens[:first_trained] for sample in samples]))
    return [replace(sample, group=group, prompt_length=prompt_length) for sample in samples]


def shared_length(sequences: Sequence[Sequence[int] | np.ndarray]) -> int:
    """Returns the number of tokens with which all the sequences begin."""
    shortest = min(map(len, sequences))
    starts = np.array([sequence[:shortest] for sequence in sequences])
    differences = np.flatnonzero((starts != starts[0]).any(axis=0))
    return int(differences[0]) if len(differences) else shortest
