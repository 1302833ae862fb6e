"""Runs the worker's code in a process of its own, without a driver."""

import os
import pkgutil
import traceback

from nemo_rl_lite.protocol.batch import Batch, Shard
from nemo_rl_lite.protocol.losses import NegativeLogLikelihood
from nemo_rl_lite.protocol.types import SamplingParams, StopCriteria
from tests.ranks import FORKS


def in_a_fork(function_name, *arguments, **environment):
    """Returns the result of `module:function`. Only the fork imports that module, after it has set `environment`."""
    ours, theirs = FORKS.Pipe()
    process = FORKS.Process(target=_report, args=(theirs, function_name, arguments, environment), daemon=True)
    process.start()
    theirs.close()
    error, result = ours.recv()
    process.join()
    assert not error, error
    return result


def _report(pipe, function_name, arguments, environment):
    os.environ.update(environment)
    try:
        pipe.send((None, pkgutil.resolve_name(function_name)(*arguments)))
    except Exception:
        pipe.send((traceback.format_exc(), None))


def sample_on(worker, requests, continues=False):
    by_seed = worker.sample(requests, SamplingParams(300), StopCriteria(), continues)
    return [by_seed[request.seed] for request in requests]


def train_on(worker, samples, vocab_size=300):
    shard = Shard(0, Batch.from_samples(samples), [len(samples)])
    return worker.train_step(shard, [], SamplingParams(vocab_size), NegativeLogLikelihood(), 1, 0)
