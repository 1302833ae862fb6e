from itertools import pairwise, product

import numpy as np
import pytest
import torch

from nemo_rl_lite.worker.backends import WeightPiece
from nemo_rl_lite.worker.transfer.resharding import Box, choose_senders, into_buckets


def random_pieces(random, wholes):
    """Cuts each tensor into a grid of views."""
    pieces = []
    for name, whole in wholes.items():
        cuts = [sorted({0, size, *random.integers(size, size=2).tolist()}) for size in whole.shape]
        for spans in product(*map(pairwise, cuts)):
            view = whole[tuple(slice(*span) for span in spans)]
            pieces.append(WeightPiece(name, tuple(start for start, _ in spans), view))
    return pieces


@pytest.mark.parametrize("seed", range(20))
def test_any_cut_arrives_whole_in_any_other_in_even_buckets_from_all_who_hold_it(seed):
    random = np.random.default_rng(seed)
    shapes = {"norm": (17,), "matrix": (40, 9), "experts": (4, 6, 5)}
    wholes = {name: torch.tensor(random.normal(size=shape)) for name, shape in shapes.items()}
    pieces = random_pieces(random, wholes)
    held = {rank: pieces[rank % 2 :: 2] for rank in range(4)}  # two shards, each on two ranks
    received = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    wanted = random_pieces(random, received)

    theirs, ours = choose_senders({rank: list(map(Box.of, own)) for rank, own in held.items()}, wanted, receiver=seed)
    assert theirs.keys() == held.keys()
    count = int(random.integers(1, 9))
    for rank in held:
        even_bytes = sum(part.bytes for part in ours[rank]) / count
        for sent, taken in zip(into_buckets(theirs[rank], count), into_buckets(ours[rank], count), strict=True):
            assert sum(part.bytes for part in sent) <= even_bytes + 6 * 5 * 2  # the longest row
            for source, target in zip(sent, taken, strict=True):
                target.view_in(wanted).add_(source.view_in(held[rank]).to(source.dtype))
    torch.testing.assert_close(received, {name: whole.bfloat16() for name, whole in wholes.items()}, atol=0, rtol=0)


def test_a_tensor_that_the_trainers_do_not_wholly_hold_is_not_sent_in_part():
    with pytest.raises(AssertionError, match="do not hold all of norm"):
        choose_senders({0: [Box("norm", (0,), (3,))]}, [WeightPiece("norm", (0,), torch.zeros(4))], receiver=1)
