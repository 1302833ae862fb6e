"""Requests for the sampler, and ways to check what it did."""

from dataclasses import dataclass, field, replace

import numpy as np

from nemo_rl_lite.protocol.types import Request, Sample


def make_requests(prompt_lengths=(1, 17, 40), group_size=3, new_tokens=20):
    random = np.random.default_rng(0)
    prompts = [random.integers(2, 250, size=length) for length in prompt_lengths]
    requests = []
    for index in range(group_size * len(prompts)):
        group = index // group_size
        requests.append(Request(group, prompts[group], new_tokens - index % 3, seed=index))
    return requests


def next_turn(requests, completions, tool_output=()):
    return [
        replace(request, history=(*request.history, *completion.tokens.tolist(), *tool_output))
        for request, completion in zip(requests, completions, strict=True)
    ]


def as_samples(requests, completions):
    samples = []
    for request, completion in zip(requests, completions, strict=True):
        tokens = np.r_[request.prompt, request.history, completion.tokens].astype(int)
        mask = np.arange(len(tokens)) >= len(request.prompt) + len(request.history)
        samples.append(Sample(tokens, mask, request.group, len(request.prompt)))
    return samples


def tokens_of(completions):
    return [completion.tokens.tolist() for completion in completions]


def logprobs_of(completions):
    return np.concatenate([completion.logprobs for completion in completions])


def trainer_logprobs(policy, samples):
    """Returns the log-probs of all trained tokens, under the sampler's distribution."""
    logprobs = policy.logprobs(samples, policy.sampling_distribution)
    return np.concatenate([array[sample.mask] for sample, array in zip(samples, logprobs, strict=True)])


def assert_trainer_agrees(policy, requests, completions):
    expected = trainer_logprobs(policy, as_samples(requests, completions))
    np.testing.assert_allclose(logprobs_of(completions), expected, atol=1e-4)


@dataclass
class SamplerWork:
    """What one rank's sampler has done since `watch_sampler`."""

    prefilled_tokens: int = 0
    recomputed_tokens: int = 0
    chunk_passes: int = 0
    preemptions: int = 0
    burst_steps: list[int] = field(default_factory=list)


def watch_sampler(policy):
    """Returns a function that gives each rank's `SamplerWork`."""
    policy.workers.apply(_watch_sampler)
    return lambda: policy.workers.apply(lambda worker: worker.sampler_work)


def _watch_sampler(worker):
    from nemo_rl_lite.worker.generation import sampler

    work = worker.sampler_work = SamplerWork()

    def count_prefill(runner, batches):
        work.prefilled_tokens += sum(len(prompt.tokens) for batch in batches for prompt in batch)

    def count_chunks(runner, batches):
        work.recomputed_tokens += sum(chunk.stop - chunk.start for batch in batches for chunk in batch)
        work.chunk_passes += len(batches)

    def count_preemption(scheduler):
        work.preemptions += 1

    call_first(sampler.ModelRunner, "prefill", count_prefill)
    call_first(sampler.ModelRunner, "prefill_chunks", count_chunks)
    call_first(sampler.Scheduler, "_preempt_youngest", count_preemption)
    call_first(sampler, "run_pipeline", lambda decoders, steps: work.burst_steps.append(steps))


def call_first(owner, name, observer):
    """Makes every later call of a function in this process also go to `observer`."""
    function = getattr(owner, name)

    def observed(*arguments):
        observer(*arguments)
        return function(*arguments)

    setattr(owner, name, observed)
