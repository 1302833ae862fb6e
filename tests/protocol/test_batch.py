from dataclasses import replace

import numpy as np
import pytest

from nemo_rl_lite.protocol.batch import Batch, Shard
from nemo_rl_lite.protocol.types import Sample


def samples_with_values(seed, count=9):
    random = np.random.default_rng(seed)
    samples = []
    for index in range(count):
        length = random.integers(4, 20)
        mask = (random.random(length) < 0.6) & (np.arange(length) >= 3)
        group = None if index % 4 == 0 else index // 4
        sample = Sample(random.integers(100, size=length), mask, group, prompt_length=3)
        samples.append(sample.with_values(weight=random.random(length)))
    return samples


def as_lists(samples):
    described = []
    for sample in samples:
        values = {name: column.tolist() for name, column in sample.values.items()}
        described.append((sample.tokens.tolist(), sample.mask.tolist(), sample.group, sample.prompt_length, values))
    return described


@pytest.mark.parametrize("seed", range(10))
def test_selecting_adding_values_and_compacting_match_the_same_on_a_list_of_samples(seed):
    random = np.random.default_rng(seed)
    samples = samples_with_values(seed)
    advantages = random.normal(size=len(samples))
    chosen = random.integers(len(samples), size=random.integers(1, 12))  # with repeats, in any order

    whole = Batch.from_samples(samples)
    batch = whole.with_values(advantage=advantages).select(chosen)

    expected = [samples[index].with_values(advantage=advantages[index]) for index in chosen]
    assert as_lists(batch.to_samples()) == as_lists(batch.compact().to_samples()) == as_lists(expected)
    assert batch.trained_lengths.tolist() == [sample.trained_tokens for sample in expected]
    assert batch.tokens is whole.tokens
    assert len(batch.compact().tokens) == sum(sample.length for sample in expected)


def test_concatenated_batches_keep_their_groups_apart():
    samples = samples_with_values(0, count=4)
    batch = Batch.from_samples(samples)
    joined = Batch.concatenate([batch, batch.select([]), batch])
    assert joined.groups == [None, 0, 0, 0, None, 1, 1, 1]
    regrouped = [replace(sample, group=group) for sample, group in zip(samples * 2, joined.groups, strict=True)]
    assert as_lists(joined.to_samples()) == as_lists(regrouped)


def test_a_shard_puts_logprobs_on_its_trained_tokens_and_may_have_empty_microbatches():
    samples = samples_with_values(1, count=3)
    batch = Batch.from_samples(samples)
    logprobs = -1 - np.arange(batch.trained_lengths.sum(), dtype=np.float32)
    first, empty, last = Shard(0, batch, [2, 0, 1]).with_logprobs("old", logprobs).microbatches()
    assert (len(first), len(empty), len(last)) == (2, 0, 1)
    assert np.concatenate([one.values["old"][one.mask] for one in first + last]).tolist() == logprobs.tolist()


def test_a_mask_uneven_values_and_a_value_of_the_wrong_shape_are_refused():
    samples = samples_with_values(2, count=3)
    batch = Batch.from_samples(samples)
    with pytest.raises(ValueError, match="flatnonzero"):
        batch.select(np.array([True, False, True]))
    with pytest.raises(ValueError, match=r"advantage has the shape \(2,\), and the batch has 3"):
        batch.with_values(advantage=[1, 2])
    with pytest.raises(ValueError, match="only some have advantage"):
        Batch.from_samples([samples[0].with_values(advantage=1), samples[1]])
