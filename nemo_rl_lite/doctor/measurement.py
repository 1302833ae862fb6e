"""The work that every check does with a policy, and how far two results of it lie apart."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nemo_rl_lite.doctor import probes
from nemo_rl_lite.doctor.models import VOCAB
from nemo_rl_lite.doctor.processes import LocalWorkers
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.protocol.losses import NegativeLogLikelihood
from nemo_rl_lite.protocol.types import Request, Routing, Sample, StopCriteria

NLL = NegativeLogLikelihood()
PROMPT_TOKENS = (1, 37, 600)
"""These give an empty shared prefix, a short one, and one that is split."""
HISTORY_TOKENS = 21
GROUP_SIZE = 4
TRANSFER_LEARNING_RATE = 3e-3
NEW_TOKENS = 20
"""More than the decode steps between two synchronisations with the host."""


@dataclass(frozen=True)
class Measurement:
    """What one policy computes for the fixed inputs."""

    logprobs: np.ndarray
    gradients: list[dict[str, np.ndarray]]
    """Of rows on their own, and of groups that share a prompt. They take different kernels."""
    tokens: np.ndarray
    sampler_error: float

    def differences(self, plain: "Measurement") -> dict[str, float]:
        """Returns the differences from a plain run, under the names of the fields of `Limits`."""
        errors = []
        for ours, theirs in zip(self.gradients, plain.gradients, strict=True):
            least_norm = _least_norm(theirs)
            for name, expected in theirs.items():
                scale = max(float(np.linalg.norm(expected)), least_norm)
                errors.append(np.linalg.norm(ours[name] - expected) / scale)
        return {
            "logprobs": float(np.abs(self.logprobs - plain.logprobs).mean()),
            "gradients": float(np.max(errors)),
            "sampler": self.sampler_error,
            "tokens": float((self.tokens != plain.tokens).mean()),
        }


def measure(policy: Policy, workers: LocalWorkers) -> Measurement:
    gradients = []
    for samples in batches(policy):
        policy.train_step(samples, NLL, 0, policy.sampling_distribution)
        gradients.append(workers.apply(probes.gradients)[0])
    _sample(policy, seed=0)
    workers.apply(probes.move_cache)
    samples, sampled = _sample(policy, seed=1)
    unrouted = [replace(sample, routing=None) for sample in samples]  # a wrong choice of experts shows in these
    errors = [np.abs(_logprobs(policy, some) - sampled).mean() for some in (samples, unrouted)]
    tokens = np.concatenate([sample.tokens[sample.mask] for sample in samples])
    return Measurement(batch_logprobs(policy), gradients, tokens, float(np.max(errors)))


def resume_differences(policy: Policy, folder: Path) -> dict[str, float]:
    """Returns the differences between an unbroken run and one that goes back to its checkpoint."""
    samples, _ = batches(policy)

    def step() -> np.ndarray:
        policy.train_step(samples, NLL, 1e-4)
        return batch_logprobs(policy)

    at_the_save = step()
    policy.save(folder)
    unbroken = step()
    policy.load(folder)
    loaded = batch_logprobs(policy)
    resumed = step()
    errors = [np.abs(loaded - at_the_save).mean(), np.abs(resumed - unbroken).mean()]
    return {"logprobs": float(np.max(errors))}


def transfer_differences(policy: Policy) -> dict[str, float]:
    """Returns how far samplers apart lie from the trainers after an update, which is large enough to show."""
    _sample(policy, seed=0)  # on a GPU, this captures the graphs that must then read the new weights
    policy.train_step(batches(policy)[0], NLL, TRANSFER_LEARNING_RATE)
    samples, sampled = _sample(policy, seed=1)
    return {"sampler": float(np.abs(_logprobs(policy, samples) - sampled).mean())}


def batch_logprobs(policy: Policy) -> np.ndarray:
    return np.concatenate([_logprobs(policy, samples) for samples in batches(policy)])


def batches(policy: Policy) -> tuple[list[Sample], list[Sample]]:
    """Rows on their own, and groups. Their experts are given, or else rounding would send some tokens to others."""
    random = np.random.default_rng(0)
    experts = policy.plan.model.experts

    def routes(tokens: int) -> np.ndarray:
        assert experts
        # The last expert stays idle, as some do in a real microbatch.
        return random.random((tokens, len(experts.layers), experts.count - 1)).argsort(2)[..., : experts.top_k]

    def group(number: int | None, prompt_length: int, lengths: tuple[int, ...]) -> list[Sample]:
        prompt = random.integers(VOCAB, size=prompt_length)
        samples = []
        of_prompt = routes(prompt_length - 1) if experts else None
        for length in lengths:
            tokens = np.r_[prompt, random.integers(VOCAB, size=length)]
            routing = None if of_prompt is None else Routing(of_prompt, routes(length))
            samples.append(Sample(tokens, np.arange(len(tokens)) >= prompt_length, number, prompt_length, {}, routing))
        return samples

    return group(None, 1, (5, 70, 301)), [*group(0, 150, (3, 140, 9)), *group(1, 20, (60, 1))]


def _sample(policy: Policy, seed: int) -> tuple[list[Sample], np.ndarray]:
    """The samples, and the sampler's log-probs of them."""
    random = np.random.default_rng(seed)
    requests = []
    for group, length in enumerate(PROMPT_TOKENS):
        prompt = random.integers(VOCAB, size=length)
        for index in range(GROUP_SIZE):
            history = random.integers(VOCAB, size=HISTORY_TOKENS * (index % 2))  # which is prefilled against the cache
            requests.append(Request(group, prompt, NEW_TOKENS, int(random.integers(2**63)), history))
    completions = policy.sample(requests, StopCriteria())
    samples = []
    for request, completion in zip(requests, completions, strict=True):
        tokens = np.r_[request.prompt, request.history, completion.tokens]
        mask = np.arange(len(tokens)) >= len(tokens) - len(completion.tokens)
        samples.append(Sample(tokens, mask, request.group, len(request.prompt), {}, completion.routing))
    return samples, np.concatenate([completion.logprobs for completion in completions])


def _logprobs(policy: Policy, samples: list[Sample]) -> np.ndarray:
    aligned = policy.logprobs(samples, policy.sampling_distribution)
    return np.concatenate([values[sample.mask] for sample, values in zip(samples, aligned, strict=True)])


def _least_norm(gradients: dict[str, np.ndarray]) -> float:
    """A gradient far smaller than the others, such as that of a key's bias, is mostly rounding."""
    return 0.1 * float(np.median([np.linalg.norm(gradient) for gradient in gradients.values()]))
