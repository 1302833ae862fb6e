"""Calls on a `Worker` in this process, without a driver."""

from nemo_rl_lite.protocol.batch import Batch, Shard
from nemo_rl_lite.protocol.losses import NegativeLogLikelihood
from nemo_rl_lite.protocol.types import SamplingParams, StopCriteria


def sample_on(worker, requests, continues=False):
    by_seed = worker.sample(requests, SamplingParams(300), StopCriteria(), continues)
    return [by_seed[request.seed] for request in requests]


def train_on(worker, samples, vocab_size=300):
    shard = Shard(0, Batch.from_samples(samples), [len(samples)])
    return worker.train_step(shard, [], SamplingParams(vocab_size), NegativeLogLikelihood(), 1, 0)
