"""Sampling for a model that cannot take paged attention: sequences of one length decode together, as rows."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from nemo_rl_lite.protocol.interfaces import NEVER, Pause
from nemo_rl_lite.protocol.types import Completion, Request, SamplingParams, StopCriteria
from nemo_rl_lite.worker.dtensor.stage import GatheredStage
from nemo_rl_lite.worker.generation.sampler import check_finite, first_stop_string
from nemo_rl_lite.worker.generation.token_sampling import sample_tokens
from nemo_rl_lite.worker.ops.collectives import all_gather
from nemo_rl_lite.worker.ops.device import to_device

PREFILL_MICROBATCHES = 4
"""A pass that saves nothing for a gradient has room for this many microbatches' tokens."""


class PlainSampler:
    """A `GenerationBackend` that finishes all its requests in each call, and keeps nothing between turns.

    It draws the same tokens as the paged sampler would.
    """

    def __init__(self, stage: GatheredStage) -> None:
        self.plan = stage.model.plan
        self.stage = stage
        self.version: int | None = None
        self._stops = StopCriteria()

    @torch.no_grad()
    def sample(
        self,
        requests: Sequence[Request],
        sampling: SamplingParams,
        stops: StopCriteria | None,
        continues: bool,
        pause: Pause = NEVER,
        ended: Sequence[int] = (),
    ) -> dict[int, Completion]:
        self._stops = stops or self._stops
        by_length = defaultdict(list)
        for request in requests:
            by_length[len(request.prompt) + len(request.history)].append(request)
        completions: dict[int, Completion] = {}
        for length, alike in by_length.items():
            longest = length + max(request.max_new_tokens for request in alike)
            for batch in batched(alike, self._rows_that_fit(length, longest)):
                completions |= self._decode(batch, sampling)
        return completions

    def release(self) -> None:
        self.stage.release_weights()

    def _rows_that_fit(self, length: int, longest: int) -> int:
        plan = self.plan
        in_a_pass = length if self.stage.model.traced.own_cache else longest
        fitting = min(plan.kv_cache_tokens // longest, PREFILL_MICROBATCHES * plan.largest_microbatch // in_a_pass)
        return max(1, min(fitting, plan.decode_rows))

    def _decode(self, requests: Sequence[Request], sampling: SamplingParams) -> dict[int, Completion]:
        plan = self.plan
        model = self.stage.model
        cache_name = model.traced.own_cache
        rows = np.array([np.r_[request.prompt, request.history] for request in requests], np.int64)
        fed = to_device(rows, plan.device)
        seeds = to_device(np.array([request.seed for request in requests]), plan.device)
        positions = to_device(np.array([len(request.history) for request in requests]), plan.device)
        sampled: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        completions: dict[int, Completion] = {}
        cache = None
        while len(completions) < len(requests):
            if cache_name:
                hidden, cache = model.root.continued(fed, cache_name, cache)
            else:
                hidden = model.root(fed)
            tokens, new_logprobs = self._choose(hidden[:, -1], sampling, seeds, positions)
            fed = torch.cat([fed, tokens[:, None]], 1)
            positions = positions + 1
            for row, (token, logprob) in enumerate(zip(tokens.tolist(), new_logprobs.tolist(), strict=True)):
                if requests[row].seed in completions:
                    continue
                stopped = self._is_stop(sampled[row], token)
                sampled[row].append(token)
                logprobs[row].append(logprob)
                if stopped or len(sampled[row]) == requests[row].max_new_tokens:
                    completions[requests[row].seed] = self._completion(sampled[row], logprobs[row], stopped)
        return completions

    def _completion(self, tokens: list[int], logprobs: list[float], stopped: bool) -> Completion:
        versions = () if self.version is None else [self.version] * len(tokens)
        completion = Completion(np.array(tokens, np.int32), np.array(logprobs, np.float32), stopped, versions=versions)
        check_finite(completion.logprobs)
        return completion

    def _choose(
        self, hidden: Tensor, sampling: SamplingParams, seeds: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = all_gather(self.stage.model.output_layer().logits(hidden), self.stage.groups.tp, dim=1)
        return sample_tokens(logits, sampling, seeds, positions, self.plan.kernels.fused_head)

    def _is_stop(self, earlier: list[int], token: int) -> bool:
        stops = self._stops
        return token in stops.token_ids or (bool(stops.strings) and first_stop_string(earlier, [token], stops) == 0)
