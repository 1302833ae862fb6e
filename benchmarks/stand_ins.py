"""A worker and a reward that take no time, for `benchmarks.driver`. Other processes import them from here."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nemo_rl_lite.protocol.batch import Shard
from nemo_rl_lite.protocol.interfaces import Completions
from nemo_rl_lite.protocol.types import Completion, Request, SamplingParams, Update

FIRST_WORD = 258
"""The ids below are special tokens and single bytes, which at random would not make text."""


class StandInWorker:
    """Answers as a worker would, at once."""

    def call(self, wants_result: bool, packed: bytes, *resolved: Any) -> Any:
        from nemo_rl_lite.launch.ray.packed_calls import unpack  # the reward's process has no need of Ray

        return unpack(wants_result, packed, resolved).run(self) if wants_result else None

    def sample(self, requests: Sequence[Request], sampling: SamplingParams, *_: object) -> dict[int, Completion]:
        completions = Completions()
        for request in requests:
            generator = np.random.default_rng(request.seed)
            tokens = generator.integers(FIRST_WORD, sampling.vocab_size, request.max_new_tokens, np.int32)
            logprobs = -generator.random(request.max_new_tokens, np.float32)
            completions[request.seed] = Completion(tokens, logprobs, stopped=False)
        return completions

    def store_logprobs(self, *_: object) -> None:
        pass

    def train_step(self, shard: Shard, *_: object) -> Update:
        tokens = float(shard.batch.trained_lengths.sum())
        return Update(dict.fromkeys(["loss", "kl", "logprob_error", "clip_fraction"], tokens), 1.0, 0.0, 0)

    def peak_flops(self) -> float:
        return 1e15


def first_token_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(tokens[0]) for tokens in completion_ids]
