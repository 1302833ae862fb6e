"""The sampler against Hugging Face and against the trainer. Holds G3, G6, G7 and G8."""

import json
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_lite.planning.layout import VOCAB_BLOCK
from nemo_rl_lite.planning.plan import GRAPH_ROWS, Plan
from nemo_rl_lite.protocol.losses import NegativeLogLikelihood
from nemo_rl_lite.protocol.types import Request, Sample, SamplingParams, StopCriteria
from nemo_rl_lite.worker.generation.token_sampling import sample_tokens
from tests.jobs import ROOT, finished, plan_for
from tests.ranks import policy_for
from tests.tiny import FAMILIES, MOE_FAMILIES, hf_logprobs, load_hf, weights_in

GENERATION = "policy.generation"


def requests(lengths=(1, 17, 40), size=3, new_tokens=20):
    random = np.random.default_rng(0)
    prompts = [random.integers(2, 250, size=length) for length in lengths]
    return [Request(at // size, prompts[at // size], new_tokens - at % 3, at) for at in range(size * len(prompts))]


def as_samples(asked, completions):
    pairs = [
        (one, np.r_[one.prompt, one.history, got.tokens].astype(int))
        for one, got in zip(asked, completions, strict=True)
    ]
    return [
        Sample(tokens, np.arange(len(tokens)) >= len(one.prompt) + len(one.history), one.group, len(one.prompt))
        for one, tokens in pairs
    ]


def assert_trainer_agrees(policy, asked, completions, tolerance=1e-4):
    samples = as_samples(asked, completions)
    for sample, ours, got in zip(
        samples, policy.logprobs(samples, policy.sampling_distribution), completions, strict=True
    ):
        np.testing.assert_allclose(got.logprobs, ours[sample.mask], atol=tolerance)


def tokens_of(completions):
    return [one.tokens.tolist() for one in completions]


@pytest.mark.parametrize("family", FAMILIES + MOE_FAMILIES)
def test_log_probs_match_hugging_face(models, family):
    with policy_for(plan_for(models(family), {f"{GENERATION}.temperature": 0.7})) as policy:
        completions, vocab = policy.sample(requests()), policy.tokenizer.vocab_size
    oracle = load_hf(models(family))
    for sample, got in zip(as_samples(requests(), completions), completions, strict=True):
        np.testing.assert_allclose(got.logprobs, hf_logprobs(oracle, sample, 0.7, vocab).detach(), atol=1e-4)


def test_a_cache_too_small_for_all_rows_gives_the_same_samples(model):
    asked, results = requests(size=6, new_tokens=60), []
    for tokens in (None, 176):
        with policy_for(plan_for(model, {f"{GENERATION}.kv_cache_tokens": tokens}, length=112)) as policy:
            results.append(tokens_of(policy.sample(asked)))
    assert results[0] == results[1]


def test_a_later_turn_reads_the_cache_of_the_one_before(model):
    with policy_for(plan_for(model)) as policy:
        first = policy.sample(requests())
        later = [
            replace(one, history=(*got.tokens.tolist(), 5, 6, 7)) for one, got in zip(requests(), first, strict=True)
        ]
        policy.workers.apply(lambda worker: setattr(worker.sampler.runner, "prefill", lambda new: new and 1 / 0))
        assert_trainer_agrees(policy, later, policy.sample(later, continues=True))


class AsOnAGpu(Plan):
    """A GPU's bursts, and its steps padded to a graph's rows."""

    decode_steps_per_sync, decode_rows = 16, 1024

    def padded_decode_rows(self, rows):
        return next(size for size in GRAPH_ROWS if size >= rows)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("mistral", {}), ("qwen2", {"pp": 2}), ("qwen3_moe", {"tp": 2, "sp": True, "ep": 2, "workers": 4})],
    ids=str,
)
def test_a_gpu_s_bursts_and_row_counts_give_the_same_samples(models, family, layout):
    """With rows that stop inside a burst, rows that are preempted, and a second turn."""
    asked, stops, results = requests(size=5, new_tokens=30), StopCriteria(frozenset(range(0, 300, 23))), []
    tight = plan_for(models(family), layout, {f"{GENERATION}.kv_cache_tokens": 256}, length=112)
    for plan in (plan_for(models(family)), AsOnAGpu(**vars(tight))):
        with policy_for(plan) as policy:
            first = policy.sample(asked, stops)
            later = [replace(one, history=(*got.tokens.tolist(), 5, 6)) for one, got in zip(asked, first, strict=True)]
            results.append(first + policy.sample(later, stops, continues=True))
    assert {one.stopped for one in results[0]} == {True, False}
    assert tokens_of(results[0]) == tokens_of(results[1])
    np.testing.assert_allclose(*(np.concatenate([one.logprobs for one in some]) for some in results), atol=1e-4)


def test_under_pp_every_stage_works_in_every_tick_once_the_pipeline_is_full(models):
    def watch(worker):
        import torch.distributed as dist

        from nemo_rl_lite.worker.generation.decode import Decoder

        compute, exchange, worker.events = Decoder.compute, dist.batch_isend_irecv, []
        Decoder.compute = lambda self: worker.events.append("compute") or compute(self)
        dist.batch_isend_irecv = lambda transfers: worker.events.append(len(transfers)) or exchange(transfers)

    with policy_for(AsOnAGpu(**vars(plan_for(models("qwen2"), pp=2)))) as policy:
        policy.workers.apply(watch)
        policy.sample([replace(one, max_new_tokens=16) for one in requests()], StopCriteria())
        first, last = policy.workers.apply(lambda worker: worker.events)
    # A tick with two transfers is one in which this stage and the other have both computed.
    assert first == ["compute", 1, *["compute", 2] * 31, 1]
    assert last == [1, *["compute", 2] * 31, "compute", 1]


def test_with_torch_compile_left_on_nothing_is_compiled(models):
    """As on a GPU. Megatron's compiled helpers would compile again for each new shape, and need a C++ compiler."""
    script = f"""
import os, tempfile, torch
from nemo_rl_lite.worker.worker import Worker  # before the tests' own modules turn it off
from tests.worker.direct import sample_on, train_on
from tests.jobs import plan_for
from tests.worker.generation.test_sampling import as_samples, requests
from pathlib import Path
del os.environ["TORCHDYNAMO_DISABLE"]
model = Path({str(models("gpt_oss"))!r})
worker = Worker(plan_for(model), 0, f"file://{{tempfile.mkdtemp()}}/meet", model)
samples = as_samples(requests(), sample_on(worker, requests()))
train_on(worker, samples)
assert not torch._dynamo.utils.counters["frames"], torch._dynamo.utils.counters
torch.compile(torch.neg, backend="eager")(torch.ones(1))
assert torch._dynamo.utils.counters["stats"]
"""
    environment = {name: value for name, value in os.environ.items() if name != "TORCHDYNAMO_DISABLE"}
    finished([sys.executable, "-c", script], cwd=ROOT, env=environment)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("setting", [{"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.8}], ids=str)
def test_g3_sampler_and_trainer_use_one_distribution(model, setting, tp):
    with policy_for(plan_for(model, {f"{GENERATION}.{key}": value for key, value in setting.items()}, tp=tp)) as policy:
        completions = policy.sample(requests())
        assert_trainer_agrees(policy, requests(), completions)
        outside = [replace(one, tokens=one.tokens[::-1]) for one in completions]  # not among the likeliest there
        update = policy.train_step(
            as_samples(requests(), outside), NegativeLogLikelihood(), 0, policy.sampling_distribution
        )
    assert np.isfinite([update.metrics["loss"], update.grad_norm]).all()


@pytest.mark.parametrize(
    "setting", [{}, {"temperature": 0.5}, {"top_k": 7}, {"top_p": 0.8}, {"top_k": 9, "top_p": 0.6}]
)
def test_tokens_come_as_often_as_hugging_face_would_draw_them(setting):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits, draws = 2 * torch.randn(1, 384, generator=torch.Generator().manual_seed(0)), 40_000
    distribution = SamplingParams(300, **setting)
    scores = TemperatureLogitsWarper(distribution.temperature)(None, logits[:, :300])
    expected = TopPLogitsWarper(distribution.top_p)(None, TopKLogitsWarper(distribution.top_k or 300)(None, scores))
    expected, index = expected[0].softmax(0), torch.arange(draws)
    tokens, logprobs = sample_tokens(logits.repeat(draws, 1), distribution, index // 200, index % 200)
    torch.testing.assert_close(logprobs, expected[tokens].log())
    assert ((tokens.bincount(minlength=300) - draws * expected).abs() <= 4.5 * (draws * expected).sqrt() + 2).all()


def test_w11_top_k_1_is_greedy_where_logits_are_tied():
    logits = torch.zeros(64, 2 * VOCAB_BLOCK, dtype=torch.bfloat16)
    logits[:, [5, 9, VOCAB_BLOCK + 1, -1]] = torch.tensor([3, 3, 3, 9], dtype=torch.bfloat16)
    tokens, _ = sample_tokens(logits, SamplingParams(2 * VOCAB_BLOCK - 1, top_k=1), torch.arange(64), torch.zeros(64))
    assert tokens.tolist() == [5] * 64


def test_w11_values_that_only_some_samples_have_are_refused(model):
    with policy_for(plan_for(model)) as policy, pytest.raises(ValueError, match="only some have bonus"):
        sample = policy.encode("a", "b")
        policy.train_step([sample, sample.with_values(bonus=1)], NegativeLogLikelihood(), 0)


def test_g6_ranks_sample_independently_and_as_one_rank_would(model):
    asked, results = requests(lengths=[9], size=4), []
    for layout in ({}, {"workers": 4}, {"tp": 2, "sp": True, "workers": 4}):
        with policy_for(plan_for(model, layout)) as policy:
            results.append(tokens_of(policy.sample(asked)))
    assert results[0] == results[1] == results[2]
    assert len({tuple(tokens[:6]) for tokens in results[0]}) == 4


def test_g7_a_row_without_a_token_is_never_sampled_or_trained(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    weights = weights_in(folder)
    weights["lm_head.weight"][-2], weights["lm_head.weight"][-1] = 100, -100  # one of the two is huge
    save_file(weights, folder / "model.safetensors")
    with policy_for(plan_for(folder, tp=2)) as policy:
        completions = policy.sample(requests())
        assert max(map(max, tokens_of(completions))) < policy.tokenizer.vocab_size < 331
        assert_trainer_agrees(policy, requests(), completions)


def test_g8_every_stop_token_stops_and_is_exported(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 9]}))
    with policy_for(plan_for(folder)) as policy:
        completions = policy.sample(requests(size=20, new_tokens=100))
        policy.export_hf(tmp_path / "hf")
    stops = [1, 3, 9]  # 3 ends the template's turns
    assert sorted({one.tokens[-1] for one in completions if one.stopped}) == stops
    assert not any(np.isin(one.tokens[: -1 if one.stopped else None], stops).any() for one in completions)
    assert load_hf(tmp_path / "hf").generation_config.eos_token_id == stops


def test_a_stop_string_ends_with_the_token_that_completes_it(model):
    with policy_for(plan_for(model)) as policy:
        free, backend = tokens_of(policy.sample(requests(), StopCriteria())), policy.tokenizer.backend
        row, at = next(
            (row, at)
            for row, tokens in enumerate(free)
            for at in range(2, 16)
            if (text := backend.decode(tokens[at : at + 2], False)).isascii() and len(text) > 1
        )
        text = backend.decode(free[row][at : at + 2], False)
        stopped = policy.sample(requests(), StopCriteria(frozenset(), (text,), backend))[row]
    assert stopped.stopped and stopped.tokens.tolist() == free[row][: at + 2]
