"""The sampler's passes over prompts."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_lite.planning.layout import PAGE_TOKENS, round_up
from nemo_rl_lite.planning.packing import NO_TARGET, Microbatch, Segment, pack, runs
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.generation.kv_cache import KVCache, Prefill
from nemo_rl_lite.worker.generation.scheduler import SharedPrompt, slots
from nemo_rl_lite.worker.megatron.model import run_all_stages
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.rope import Rope
from nemo_rl_lite.worker.ops.routes import chosen_experts, experts_on_host


class ModelRunner:
    def __init__(self, plan: Plan, model: Any, rope: Rope, cache: KVCache) -> None:
        self.plan, self.model, self.rope, self.cache = plan, model, rope, cache

    @cached_property
    def capture_stream(self) -> torch.cuda.Stream:
        """One for all graphs, or else they could not share their memory."""
        return torch.cuda.Stream()

    def batches(self, prompts: list[SharedPrompt]) -> list[list[SharedPrompt]]:
        """Within the plan's budget, and where there are prompts enough, at least one for each stage."""
        padded = round_up(np.array([len(prompt.tokens) for prompt in prompts], int), self.plan.padding.divisor)
        budget = min(self.plan.prefill_tokens, -(-padded.sum() // self.plan.layout.pp))
        batches = []
        while prompts:
            count = max(1, int(padded.cumsum().searchsorted(budget, "right")))
            batches.append(prompts[:count])
            prompts, padded = prompts[count:], padded[count:]
        return batches

    def prefill(self, batches: Sequence[Sequence[SharedPrompt]]) -> None:
        """Fills the cache. A batch may be empty, on a rank whose experts others need."""
        plan, routed = self.plan, []
        for prompts in batches:
            batch, context = self._packed(prompts)
            tokens = to_device(batch.tokens, plan.device)
            run_all_stages(plan, self.model, tokens, context)
            if plan.model.experts and plan.replays_routing:
                routed.append(
                    (
                        prompts,
                        batch,
                        chosen_experts(
                            plan.model.experts, context, tokens, parallel_state.get_tensor_model_parallel_group()
                        ),
                    )
                )
        for prompts, batch, experts in routed:  # only now, since it waits for all stages
            _keep_experts(prompts, batch, experts)

    def _packed(self, prompts: Sequence[SharedPrompt]) -> tuple[Microbatch, Prefill]:
        plan, real = self.plan, np.array([len(prompt.tokens) for prompt in prompts], int)
        segments = [Segment(one.tokens, np.full(len(one.tokens), NO_TARGET)) for one in prompts]
        batch = pack(segments, plan.padding, window=plan.model.sliding_window)
        pages = np.concatenate(
            [np.empty(0), *(np.repeat(one.pages, PAGE_TOKENS)[: len(one.tokens)] for one in prompts)]
        )
        targets = slots(pages, runs(0 * real, real))
        return batch, Prefill(batch, self.rope, self.cache, np.flatnonzero(batch.counts), targets)


def _keep_experts(prompts: Sequence[SharedPrompt], batch: Microbatch, experts: Tensor) -> None:
    of_tokens = experts_on_host(experts, parallel_state.get_pipeline_model_parallel_group())
    for index, prompt in enumerate(prompts):
        prompt.experts = of_tokens[(batch.segments == index) & (batch.counts > 0)]
