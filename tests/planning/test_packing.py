"""Padding, packing, and the assignment of microbatches to DP ranks."""

import math

import numpy as np
import pytest

from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.driver.microbatching import assign_microbatches, assign_rows
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.planning.layout import FP8_BLOCKS, Layout, Padding
from nemo_rl_lite.planning.packing import pack, pad_rows, segment_lengths, to_segments
from nemo_rl_lite.protocol.types import Sample
from tests.data.fixtures import assistant, user, write_jsonl
from tests.jobs import MEGATRON, SFT, plan_for
from tests.tiny import random_samples, save_tiny_model


def sample_of_length(length):
    return Sample(np.arange(length), np.arange(length) > 0)


def packed_length(samples, padding, cp=1):
    return sum(len(pack(to_segments(samples), padding, cp, rank).tokens) for rank in range(cp))


def random_batch(random):
    groups = [(random.integers(1, 60), random.integers(1, 30, size=random.integers(1, 6))) for _ in range(3)]
    return random_samples(random, lone=random.integers(2, 90, size=random.integers(4)), groups=groups)


@pytest.mark.parametrize("shape", ["chat", "plain"])
def test_all_rows_are_padded_to_32_at_cp_16(job, tmp_path, shape):
    texts = ["1 " * count for count in (1, 7, 18, 30)]
    rows = [{"messages": [user(text), assistant(text)]} if shape == "chat" else {"text": text} for text in texts]
    plan = job.plan(SFT, {"data.train.data_path": str(write_jsonl(tmp_path / "rows.jsonl", rows))}, cp=16, length=256)
    samples = list(map(prepare(plan).train.sample, range(4)))
    assert plan.padding.divisor == 32
    for together in (*([sample] for sample in samples), samples):
        for rank in range(16):
            chunks = pack(to_segments(together), plan.padding, 16, rank).own.query_lengths
            padded_lengths = 32 * chunks[: 2 * len(together) : 2]
            assert padded_lengths.tolist() == [32 * math.ceil((len(sample.tokens) - 1) / 32) for sample in together]


@pytest.mark.parametrize(("divisor", "length"), [(1, 32), (2, 32), (6, 48)])
def test_a_microbatch_is_a_multiple_of_16_and_of_the_divisor(model, divisor, length):
    assert (
        packed_length([sample_of_length(8), sample_of_length(12)], plan_for(model, divisor=divisor).padding) == length
    )


def test_padding_may_pass_the_maximum_length(model):
    batch = pack(to_segments([sample_of_length(100)]), plan_for(model, divisor=32, length=100).padding)
    assert len(batch.tokens) == 128 and batch.targets.tolist() == list(range(1, 100))


@pytest.mark.parametrize("seed", range(20))
def test_rows_that_are_not_packed_keep_the_budget_and_each_target_once(model, seed):
    random = np.random.default_rng(seed)
    samples = random_batch(random)
    plan = plan_for(model, workers=1 + seed % 3, budget=128, divisor=1 + seed % 4)
    whole_groups = seed % 5 == 0
    ranks = assign_rows(samples, plan, whole_groups)
    microbatches = [members for rank in ranks for members in rank]
    assert len({len(rank) for rank in ranks}) == 1 and len(ranks) == plan.layout.dp
    assert sorted(index for members in microbatches for index in members) == list(range(len(samples)))
    for members in microbatches:
        chosen = [samples[index] for index in members]
        rows = pad_rows(chosen, plan.padding, 1, plan.max_length)
        groups = {sample.group for sample in chosen}
        assert rows.tokens.size <= 128 or (whole_groups and len(groups) == 1)
        assert rows.targets.tolist() == [token for sample in chosen for token in sample.tokens[sample.mask]]
        if whole_groups:
            assert {index for index, sample in enumerate(samples) if sample.group in groups - {None}} <= set(members)


def test_the_packer_counts_padded_lengths():
    assert sorted(
        map(len, assign_microbatches([sample_of_length(10)] * 3, Padding.resolve(Layout(), 16), 40, dp=1)[0])
    ) == [1, 2]


def test_each_rank_s_share_is_whole_fp8_blocks():
    assert packed_length([sample_of_length(70)], Padding.resolve(Layout(tp=2, sp=True), fp8_recipe="mxfp8")) == 128


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 128}
    return save_tiny_model("qwen3", tmp_path_factory.mktemp("large"), **shape, num_hidden_layers=1)


def random_layout(random):
    tp = int(random.choice([1, 2, 3, 4, 8]))
    cp = int(random.choice([1, 2, 3, 4, 16]))
    divisor = int(random.choice([0, 0, 6, 64, 96])) or None
    return {"tp": tp, "cp": cp, "sp": bool(random.integers(2)), "divisor": divisor, "workers": tp * cp}


def test_every_accepted_plan_keeps_megatron_s_and_transformer_engine_s_shape_rules(large_model):
    random = np.random.default_rng(0)
    accepted = 0
    for _ in range(300):
        layout = random_layout(random)
        recipe = random.choice([None, *FP8_BLOCKS])
        fp8 = {f"{MEGATRON}.fp8_cfg.enabled": True, f"{MEGATRON}.fp8_cfg.fp8_recipe": recipe} if recipe else {}
        try:
            plan = plan_for(
                large_model, layout, fp8, device="cuda", dry_run=True, budget=int(random.integers(2**13)) or None
            )
        except SettingsError:
            continue
        accepted += 1
        samples = random_batch(random)
        cp = layout["cp"]
        shards = layout["tp"] if layout["sp"] else 1
        for members in assign_microbatches(samples, plan.padding, plan.microbatch_tokens, 1)[0]:
            segments = to_segments([samples[index] for index in members])
            batches = [pack(segments, plan.padding, cp, rank) for rank in range(cp)]
            [tokens] = {len(batch.tokens) for batch in batches}
            # megatron.core.utils.get_batch_on_this_cp_rank: 2 x CP equal chunks of each sequence.
            assert cp == 1 or (batches[0].own.query_lengths[::2] == batches[-1].own.query_lengths[1::2]).all()
            # megatron.core.tensor_parallel.mappings._split_along_first_dim.
            assert tokens % shards == 0
            # transformer_engine.pytorch.utils.assert_dim_for_fp8_exec asks 8 of the rows and 16 of the columns,
            # and the weight gradient takes the tokens as columns. The block quantizers want whole blocks.
            assert tokens // shards % {"mxfp8": 32, "blockwise": 128}.get(recipe, 16) == 0
    assert accepted > 100


def queries_and_keys(spans):
    if not spans:
        return []
    queries = np.split(spans.queries, spans.query_lengths.cumsum())
    keys = np.split(spans.keys, spans.key_lengths.cumsum())
    return zip(queries, keys, strict=True)


def tokens_seen_by_queries(batch, tokens):
    """A query sees the whole of its shared prefix, and its own segment up to itself."""
    seen = {query: [] for query in range(len(batch.tokens))}
    for queries, keys in queries_and_keys(batch.prefix_spans):
        for query in queries:
            seen[query] += tokens[keys].tolist()
    for queries, keys in queries_and_keys(batch.own):
        for from_the_end, query in enumerate(queries[::-1]):
            seen[query] += tokens[keys[: len(keys) - from_the_end]].tolist()
    return seen


@pytest.mark.parametrize("seed", range(40))
def test_each_target_appears_once_and_sees_exactly_its_own_past(seed):
    random = np.random.default_rng(seed)
    samples = random_batch(random)
    cp = int(random.integers(1, 5))
    batches = [pack(to_segments(samples), Padding.resolve(Layout(cp=cp)), cp, rank) for rank in range(cp)]
    tokens = np.concatenate([batch.tokens for batch in batches])
    found = {}
    for batch in batches:
        seen = tokens_seen_by_queries(batch, tokens)
        for query, target, index in zip(batch.trained_at, batch.targets, batch.target_indices, strict=True):
            assert index not in found and batch.positions[query] == len(seen[query]) - 1
            found[index] = [*seen[query], target]
    expected = []
    for sample in samples:
        expected += [sample.tokens[: position + 1].tolist() for position in np.flatnonzero(sample.mask)]
    assert found == dict(enumerate(expected))


@pytest.mark.parametrize("seed", range(60))
def test_dp_ranks_get_every_sample_once_in_equally_many_microbatches_that_fit(seed):
    random = np.random.default_rng(seed)
    samples = random_batch(random)
    dp = int(random.integers(1, 6))
    budget = 16 * int(random.integers(1, 20))
    padding = Padding.resolve(Layout(), int(random.choice([1, 4, 16])))
    ranks = assign_microbatches(samples, padding, budget, dp)
    assert len(ranks) == dp and len(set(map(len, ranks))) == 1
    microbatches = [members for rank in ranks for members in rank]
    assert sorted(index for members in microbatches for index in members) == list(range(len(samples)))
    for members in microbatches:
        assert len(members) == 1 or packed_length([samples[index] for index in members], padding) <= budget


def test_a_group_s_prompt_is_counted_once():
    assert segment_lengths(random_samples(lone=(), groups=[(100, (4, 6))]), Padding(1, 16)) == [99, 4, 6]
