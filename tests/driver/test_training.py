"""Whole runs of SFT and GRPO."""

import json

import numpy as np
import pytest
import torch

from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.turn_sampler import TurnSampler
from nemo_rl_lite.driver.train_client import TrainClient
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.protocol.types import Completion
from tests.data.fixtures import assistant, user, write_jsonl
from tests.jobs import GRPO, LAYOUTS, MEGATRON, REWARDS, SFT, assert_same_run
from tests.planning.test_packing import random_layout
from tests.tiny import hf_logprobs, load_hf, weights_in

WITH_KL = GRPO | {"kl": 0.1, "data.train.split_validation_size": 0.3, "grpo.val_at_start": True}
OTHER_LAYOUTS = {name: layout for name, layout in LAYOUTS.items() if layout} | {"small-microbatches": {"budget": 32}}


@pytest.fixture
def one_rank(baseline):
    return baseline(WITH_KL)


@pytest.fixture
def trained_samples(monkeypatch):
    seen = []
    real = TrainClient.train_step

    def train_step(client, placed, *rest):
        seen.extend(placed.batch.to_samples())
        return real(client, placed, *rest)

    monkeypatch.setattr(TrainClient, "train_step", train_step)
    return seen


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_grpo_is_the_same_run_in_every_layout(job, one_rank, layout):
    assert_same_run(job.run(WITH_KL, OTHER_LAYOUTS[layout]), one_rank)
    assert all(line["train/logprob_error"] < 1e-4 for line in job.lines()[1:])


def test_a_run_writes_the_documented_files_and_metrics(one_rank):
    from transformers import AutoTokenizer

    names = {"config.yaml", "plan.json", "preview.jsonl", "metrics.jsonl", "samples.jsonl", "checkpoints", "hf"}
    assert names <= {path.name for path in one_rank.folder.iterdir()}
    start, first, last = one_rank.lines()
    assert (start["step"], first["step"], last["step"]) == (0, 1, 2) and "val/reward" in start.keys() & last.keys()
    assert {f"train/{name}" for name in ("loss", "grad_norm", "lr", "tokens", "reward", "kl")} <= first.keys()
    assert "time/step" in first
    assert first["train/kl"] == 0 < last["train/kl"]
    assert json.loads((one_rank.folder / "plan.json").read_text())["train_rows"] == 7
    assert AutoTokenizer.from_pretrained(one_rank.folder / "hf").chat_template


def test_a_grpo_step_is_the_policy_gradient_that_hugging_face_computes(job, trained_samples, monkeypatch):
    monkeypatch.setattr(Policy, "store_logprobs", lambda *_: pytest.fail("One update needs no pass for old log-probs."))
    job.run(GRPO, {"grpo.max_num_steps": 1, f"{MEGATRON}.optimizer.weight_decay": 0, "policy.max_grad_norm": None})
    oracle = load_hf(job.model)
    vocab = prepare(job.plan(GRPO)).tokenizer.vocab_size
    tokens = job.lines()[0]["train/tokens"]
    for sample in trained_samples:
        advantage = sample.values["advantages"][0]
        (-advantage * hf_logprobs(oracle, sample, vocab=vocab).sum() / tokens).backward()
    torch.optim.AdamW(oracle.parameters(), lr=1e-2, eps=1e-3, weight_decay=0).step()
    torch.testing.assert_close(load_hf(job.folder / "hf").state_dict(), oracle.state_dict(), atol=1e-4, rtol=0)


def test_grpo_raises_the_reward(job):
    job.run(GRPO, {"grpo.max_num_steps": 15, "grpo.num_generations_per_prompt": 16})
    assert job.lines()[-1]["train/reward"] > job.lines()[0]["train/reward"] + 0.25


def test_sft_takes_one_epoch_by_default_and_its_validation_loss_falls(job):
    job.run(SFT, {"sft.max_num_steps": None, "data.validation.data_path": str(job.rows), "sft.val_at_start": True})
    lines = job.lines()
    rows = prepare(job.plan(SFT)).train
    assert [line["step"] for line in lines] == [0, 1, 2, 3] and lines[-1]["val/loss"] < lines[0]["val/loss"] - 0.3
    assert sum(line["train/tokens"] for line in lines[1:]) == sum(rows.sample(at).trained_tokens for at in range(10))


def test_a_sample_of_accepted_layouts_really_takes_a_step(job, baseline):
    random = np.random.default_rng(1)
    expected = baseline(SFT)
    ran = 0
    while ran < 4:
        layout = random_layout(random)
        try:
            if 1 < job.plan(SFT, layout).layout.world_size <= 6:
                assert_same_run(job.named(str(ran)).run(SFT, layout), expected)
                ran += 1
        except SettingsError:
            continue


def test_both_ends_of_turn_are_trained_though_one_token_is_also_the_padding(job, tmp_path, trained_samples):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<s>{% endfor %}"  # <s> is 0, as padding is
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}])
    job.run(SFT, {"data.train.data_path": str(rows), "policy.tokenizer.chat_template": template}, divisor=64)
    sample = trained_samples[0]
    assert sample.mask[sample.tokens == 0].tolist() == [False, True, False, True]
    assert job.lines()[0]["train/loss"] == pytest.approx(
        -hf_logprobs(load_hf(job.model), sample).mean().item(), abs=1e-5
    )


def test_sft_rollouts_and_validation_start_with_the_same_ids_and_one_bos(job):
    same = {"data.validation.data_path": str(job.rows)}
    sample = prepare(job.plan(SFT)).train.sample(3)
    data = prepare(job.plan(GRPO, same))
    prompt = sample.tokens[: sample.mask.argmax()].tolist()
    assert prompt == data.train.prompt(3).tokens.tolist() == data.validation.prompt(3).tokens.tolist()
    assert prompt.count(0) == 1


def test_rows_with_the_same_text_are_two_groups(job, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "same", "level": level} for level in (1, 0)])
    settings = {"data.train.data_path": str(rows), "env.rewards": [f"{REWARDS}:needs_level"]}
    job.run(GRPO, settings, {f"{MEGATRON}.optimizer.weight_decay": 0})
    assert [(line["train/reward"], line["train/grad_norm"]) for line in job.lines()] == [(0.5, 0)] * 2
    torch.testing.assert_close(weights_in(job.folder / "hf"), weights_in(job.model), atol=0, rtol=0)


def test_only_sampled_tokens_are_trained_and_exactly_as_sampled(job, tmp_path, trained_samples, monkeypatch):
    backend = prepare(job.plan(GRPO)).tokenizer.backend
    letters = [backend.token_to_id(letter) for letter in "weather"]
    assert len(backend.encode("weather", add_special_tokens=False).ids) < len(letters)
    completion = Completion(np.array(letters), np.zeros(7, np.float32), False)
    deliver = TurnSampler._deliver
    monkeypatch.setattr(TurnSampler, "_deliver", lambda self, turns: deliver(self, dict.fromkeys(turns, completion)))
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": [user("a"), assistant("b"), user("c")]}])
    job.run(GRPO, {"data.train.data_path": str(rows)}, kl=0.1)
    assert {tuple(sample.tokens[sample.mask]) for sample in trained_samples} == {tuple(letters)}
    assert job.lines("samples.jsonl")[0]["completion"] == [assistant("weather")]
