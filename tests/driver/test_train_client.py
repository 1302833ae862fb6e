"""A shard is serialised once, and log-probs that stay on the workers are those that the driver would have got."""

import pytest

from nemo_rl_lite.errors import RunError
from nemo_rl_lite.protocol.batch import Shard
from nemo_rl_lite.protocol.losses import NegativeLogLikelihood
from tests.jobs import GRPO, plan_for
from tests.ranks import policy_for
from tests.tiny import random_samples


def stored_against_sent(logprobs, values):
    errors = {name: (values[f"stored_{name}"] - values[name]).abs() for name in ("reference", "old")}
    return -logprobs, errors | {"moved": (values["old"] - values["reference"]).abs()}


def test_stored_logprobs_equal_returned_ones_and_each_shard_is_serialised_once(model, monkeypatch):
    with policy_for(plan_for(model, GRPO, kl=0.1, workers=4, pp=2, budget=32)) as policy:
        policy.train_step(random_samples(), NegativeLogLikelihood(), 0.05)  # so that the reference differs
        batches = []
        for seed in (1, 2):
            samples = random_samples(seed)
            columns = zip(samples, policy.logprobs(samples, reference=True), policy.logprobs(samples), strict=True)
            batches.append([sample.with_values(reference=reference, old=old) for sample, reference, old in columns])

        serialised = []
        monkeypatch.setattr(policy.workers, "put", lambda value: serialised.append(value) or value)
        placed = [policy.place(batch) for batch in batches]
        policy.store_logprobs(placed, "stored_reference", reference=True)
        policy.store_logprobs(placed, "stored_old")
        for batch in reversed(placed):  # the second update must still see the log-probs from before the first
            metrics = policy.train_step(batch, stored_against_sent, 0.05).metrics
            assert metrics["reference"] < 1e-6
            assert metrics["old"] < 1e-6
            assert metrics["moved"] > 0.1
        assert sum(isinstance(value, Shard) for value in serialised) == len(batches) * policy.plan.layout.dp


def test_logprobs_that_a_later_call_has_replaced_are_refused(model):
    with policy_for(plan_for(model, GRPO)) as policy:
        first = policy.place(random_samples(1))
        policy.store_logprobs([first], "old")
        policy.store_logprobs([policy.place(random_samples(2))], "old")
        with pytest.raises(RunError, match="old were replaced by a later call"):
            policy.train_step(first, NegativeLogLikelihood(), 0.0)
