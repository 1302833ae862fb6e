"""The sampler's model with its caches, and its prefill passes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_lite.planning.layout import PAGE_TOKENS, ceil_div, round_up
from nemo_rl_lite.planning.packing import NO_TARGET, Microbatch, Segment, pack, runs
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.generation.chunked_prefill import Chunk, ChunkContext
from nemo_rl_lite.worker.generation.kv_cache import KVCache, StateCache
from nemo_rl_lite.worker.generation.paged_attention import PrefillContext
from nemo_rl_lite.worker.generation.recurrent_states import PrefillRecurrence
from nemo_rl_lite.worker.generation.scheduler import SequenceState, SharedPrompt, slots
from nemo_rl_lite.worker.generation.stage import ModelStage
from nemo_rl_lite.worker.ops.attention_context import AttentionContext
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.rope import Rope
from nemo_rl_lite.worker.ops.routes import chosen_experts, experts_on_host

type Pass = tuple[Microbatch, AttentionContext]


class ModelRunner:
    """Prefills prompts and chunks, and holds what all `Decoder`s share."""

    def __init__(self, plan: Plan, stage: ModelStage, rope: Rope) -> None:
        self.plan = plan
        self.stage = stage
        self.groups = stage.groups
        self.rope = rope
        self.kv_cache = KVCache(plan, stage.groups.pp.rank())
        self.states = StateCache(plan, stage.groups.pp.rank()) if plan.model.recurrent else None
        self.caches = [self.kv_cache, self.states] if self.states else [self.kv_cache]
        self.is_stop_token = torch.zeros(plan.model.vocab_size, dtype=torch.bool, device=plan.device)

    def set_stop_tokens(self, token_ids: Iterable[int]) -> None:
        if not self.states:  # only a state needs the device to know of a stop
            return
        is_stop = np.isin(np.arange(len(self.is_stop_token)), list(token_ids))
        self.is_stop_token.copy_(to_device(is_stop, self.plan.device))

    def start_states(self, sequences: Iterable[SequenceState]) -> None:
        """Gives the state of its prompt, which must be prefilled, to each sequence that has none of its own tokens."""
        for sequence in sequences:
            if self.states and sequence.state_slot is not None and not sequence.cached:
                self.states.start_from(sequence.state_slot, sequence.prompt.state_slot)

    @cached_property
    def capture_stream(self) -> torch.cuda.Stream:
        """The one stream that captures all graphs, or else they could not share their memory."""
        return torch.cuda.Stream()

    def new_hidden_states(self, tokens: int) -> Tensor:
        """Returns zeros in the shape of what one stage sends to the next."""
        plan = self.plan
        shape = (tokens // plan.layout.sequence_shards, 1, plan.model.hidden_size)
        return torch.zeros(shape, dtype=getattr(torch, plan.precision), device=plan.device)

    def prefill_batches(self, prompts: list[SharedPrompt]) -> list[list[SharedPrompt]]:
        """Splits prompts into batches within the plan's budget, and into at least one for each stage if it can."""
        lengths = round_up(np.array([len(prompt.tokens) for prompt in prompts], int), self.plan.padding.divisor)
        budget = min(self.plan.prefill_tokens, ceil_div(lengths.sum(), self.plan.layout.pp))
        batches = []
        while prompts:
            count = max(1, int(lengths.cumsum().searchsorted(budget, "right")))
            batches.append(prompts[:count])
            prompts = prompts[count:]
            lengths = lengths[count:]
        return batches

    def prefill(self, batches: Sequence[Sequence[SharedPrompt]]) -> None:
        """Fills the KV cache. A batch may be empty, on a rank whose experts others need."""

        def passes() -> Iterator[Pass]:
            for prompts in batches:
                batch = self._pack([prompt.tokens for prompt in prompts], self.plan.model.sliding_window)
                recurrence = self._recurrence(batch, prompts, continues=False)
                yield batch, PrefillContext(batch, self.rope, self.kv_cache, _token_slots(prompts), recurrence)

        for prompts, experts in zip(batches, self._run(passes()), strict=False):
            for prompt, prompt_experts in zip(prompts, experts, strict=False):
                prompt.experts = prompt_experts

    def prefill_chunks(self, batches: Sequence[Sequence[Chunk]]) -> None:
        """Adds to the KV cache of sequences whose prompts are in it. Here too a batch may be empty."""

        def passes() -> Iterator[Pass]:
            for chunks in batches:
                batch = self._pack([chunk.tokens for chunk in chunks])
                recurrence = self._recurrence(batch, [chunk.sequence for chunk in chunks], continues=True)
                yield batch, ChunkContext(chunks, batch, self.rope, self.kv_cache, recurrence)

        for chunks, experts in zip(batches, self._run(passes()), strict=False):
            for chunk, chunk_experts in zip(chunks, experts, strict=False):
                chunk.sequence.experts[chunk.start :] = chunk_experts

    def _recurrence(
        self, batch: Microbatch, owners: Sequence[SequenceState | SharedPrompt], continues: bool
    ) -> PrefillRecurrence | None:
        if not self.states:
            return None
        return PrefillRecurrence(batch, self.states, np.array([owner.state_slot for owner in owners], int), continues)

    def _pack(self, pieces: Sequence[np.ndarray], window: int | None = None) -> Microbatch:
        segments = [Segment(tokens, np.full(len(tokens), NO_TARGET)) for tokens in pieces]
        return pack(segments, self.plan.padding, window=window)

    def _run(self, passes: Iterable[Pass]) -> list[list[np.ndarray]]:
        """Returns the experts of each segment of each pass if routing is replayed, and otherwise nothing."""
        plan = self.plan
        routed = []
        for batch, context in passes:
            tokens = to_device(batch.tokens, plan.device)
            self._run_all_stages(tokens, context)
            if plan.model.experts and plan.replays_routing:
                routed.append((batch, chosen_experts(plan.model.experts, context, tokens, self.groups.tp)))
        by_pass = []
        for batch, chosen in routed:  # after all passes, since it waits for all stages
            experts = experts_on_host(chosen, self.groups.pp)
            is_real = batch.counts > 0
            by_pass.append([experts[is_real & (batch.segments == index)] for index in np.unique(batch.segments)])
        return by_pass

    def _run_all_stages(self, tokens: Tensor, context: AttentionContext) -> None:
        """Runs this stage's part. The stage is free for the next batch once it has sent this one on."""
        pp_group = self.groups.pp
        received = None
        if not self.groups.is_first_stage:
            received = self.new_hidden_states(len(tokens))
            dist.recv(received, group=pp_group, group_src=pp_group.rank() - 1)
        hidden, _ = self.stage.forward(tokens, context, received)
        if not self.groups.is_last_stage:
            dist.send(hidden.contiguous(), group=pp_group, group_dst=pp_group.rank() + 1)


def _token_slots(prompts: Sequence[SharedPrompt]) -> np.ndarray:
    """Returns the slot in the KV cache of each token of the prompts."""
    lengths = np.array([len(prompt.tokens) for prompt in prompts], int)
    pages = [np.repeat(prompt.pages, PAGE_TOKENS)[: len(prompt.tokens)] for prompt in prompts]
    return slots(np.concatenate([np.empty(0), *pages]), runs(np.zeros_like(lengths), lengths))
