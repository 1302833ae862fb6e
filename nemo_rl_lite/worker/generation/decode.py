"""Decode steps for a fixed batch size. On a GPU a step is one CUDA graph, and a burst of steps never waits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.generation.decode_state import (
    FIELD_COUNT,
    LIVE,
    PREFIX_LENGTH,
    REMAINING,
    SEED,
    SUFFIX_LENGTH,
    TOKEN,
    decode_state,
)
from nemo_rl_lite.worker.generation.model_runner import ModelRunner
from nemo_rl_lite.worker.generation.paged_attention import TorchDecodeContext, TritonDecodeContext
from nemo_rl_lite.worker.generation.scheduler import SequenceState
from nemo_rl_lite.worker.generation.token_sampling import sample_tokens
from nemo_rl_lite.worker.ops.collectives import all_gather, all_reduce, local_shard
from nemo_rl_lite.worker.ops.device import to_device, uses_triton
from nemo_rl_lite.worker.ops.head import OutputLayer
from nemo_rl_lite.worker.ops.routes import chosen_experts, experts_on_host, route_hashes


@dataclass(frozen=True)
class Burst:
    """The results of the decode steps between two syncs with the host, as [sequences, steps]."""

    tokens: np.ndarray
    logprobs: np.ndarray
    route_hashes: np.ndarray
    experts: np.ndarray | None
    """If routing is replayed: the experts of the tokens that were fed, as [sequences, steps, MoE layers, top k]."""

    @classmethod
    def joined(cls, bursts: Sequence["Burst"]) -> "Burst":
        experts = [burst.experts for burst in bursts if burst.experts is not None]
        return cls(
            tokens=np.concatenate([burst.tokens for burst in bursts]),
            logprobs=np.concatenate([burst.logprobs for burst in bursts]),
            route_hashes=np.concatenate([burst.route_hashes for burst in bursts]),
            experts=np.concatenate(experts) if experts else None,
        )


class Decoder:
    """This pipeline stage's part of a decode step, on tensors whose addresses never change."""

    def __init__(self, runner: ModelRunner, batch_size: int, sampling: SamplingParams) -> None:
        plan = runner.plan
        self.plan = plan
        self.runner = runner
        self.groups = runner.groups
        self.sampling = sampling
        self.tile = runner.kv_cache.tiles[0]

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=plan.device)

        steps = plan.decode_steps_per_sync
        self.state = zeros(FIELD_COUNT, batch_size)
        self.page_tables = zeros(batch_size, plan.page_table_width, dtype=torch.int32)
        self.results = zeros(3, batch_size, steps, dtype=torch.float32)
        """Tokens, their log-probs, and route hashes."""
        self.experts = None
        moe = plan.model.experts
        if moe and plan.replays_routing:
            self.experts = zeros(batch_size, steps, len(moe.layers), moe.top_k, dtype=torch.int32)
        # The stages form a ring: hidden states go forward, and tokens go from the last back to the first.
        # With recurrent layers the tokens go forward too, so that every stage sees a sequence stop.
        tokens = self.state[TOKEN]
        with_hidden = [tokens] if runner.states else []
        self.inbox = [tokens] if self.groups.is_first_stage else [runner.new_hidden_states(batch_size), *with_hidden]
        self.outbox = [tokens] if self.groups.is_last_stage else [runner.new_hidden_states(batch_size), *with_hidden]
        self.step = zeros(1)
        self.graph: torch.cuda.CUDAGraph | None = None

    def capture(self, pool: Any) -> None:
        """Records a step as a CUDA graph, with its memory from `pool`."""
        self.compute()  # compiles the kernels and opens the communicators
        self.graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes ten times as long.
        stream = self.runner.capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.graph.capture_begin(pool, capture_error_mode="thread_local")
            self.compute()
            self.graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self._scratch_buffers = self.runner.stage.scratch_buffers()  # or else the graph may write to freed memory

    def load(self, sequences: Sequence[SequenceState]) -> None:
        """Starts a burst, in which each sequence is fed its last token, and then its own samples."""
        page_tables = np.zeros(self.page_tables.shape, np.int32)
        if sequences:
            np.stack([sequence.page_table for sequence in sequences], out=page_tables[: len(sequences)])
        state = decode_state(sequences, len(page_tables), self.tile)
        self.state.copy_(to_device(state, self.plan.device))
        self.page_tables.copy_(to_device(page_tables, self.plan.device))
        self.step.zero_()

    def advance(self) -> None:
        if self.graph:
            self.graph.replay()
        else:
            self.compute()

    def burst(self, sequences: int, steps: int) -> Burst:
        """Waits for the steps since `load`. All stages must ask, since each number comes from one of them."""
        results = all_reduce(self.results, self.groups.pp)
        tokens, logprobs, hashes = results.cpu().numpy()[:, :sequences, :steps]
        experts = None if self.experts is None else experts_on_host(self.experts, self.groups.pp)[:sequences, :steps]
        return Burst(tokens.astype(int), logprobs, hashes, experts)

    def compute(self) -> None:
        """Runs one step. With Triton's kernels nothing in it waits for the host, so it can be captured."""
        state = self.state
        groups = self.groups
        moe = self.plan.model.experts
        uses_kernels = self.plan.kernels.paged_attention and uses_triton(state)
        if self.runner.states:
            self._freeze_ended()
        context_class = TritonDecodeContext if uses_kernels else TorchDecodeContext
        context = context_class(state, self.page_tables, self.runner.rope, self.runner.kv_cache, self.runner.states)
        if moe:  # an MoE layer takes the tokens of its whole EP group
            context.token_counts = all_gather(local_shard(state[LIVE], groups.tp), groups.ep)
        received = None if groups.is_first_stage else self.inbox[0]
        hidden, head = self.runner.stage.forward(state[TOKEN], context, received)
        step_results = self.results.new_zeros(self.results.shape[:2])
        if head is None:
            self.outbox[0].copy_(hidden)
        else:
            tokens, logprobs = self._sample(hidden, head)
            step_results[0] = tokens
            step_results[1] = logprobs
            self.outbox[0].copy_(tokens)
        if moe:
            step_results[2] = route_hashes(moe, context, state[PREFIX_LENGTH] + state[SUFFIX_LENGTH], groups.tp)
            if self.experts is not None:
                chosen = chosen_experts(moe, context, state[TOKEN], groups.tp)
                self.experts.index_copy_(1, self.step, chosen[:, None])
        self.results.index_copy_(2, self.step, step_results[..., None])
        state[SUFFIX_LENGTH].add_(1)
        self.step += 1

    def _freeze_ended(self) -> None:
        """A burst runs on past a sequence's end. Keys from there can be overwritten, but a state cannot go back."""
        state = self.state
        has_stopped = self.runner.is_stop_token.index_select(0, state[TOKEN]) & (self.step > 0)
        state[LIVE].masked_fill_(has_stopped | (self.step >= state[REMAINING]), 0)

    def _sample(self, hidden: Tensor, head: OutputLayer) -> tuple[Tensor, Tensor]:
        logits = all_gather(head.logits(hidden), self.groups.tp, dim=1)
        state = self.state
        return sample_tokens(logits, self.sampling, state[SEED], state[SUFFIX_LENGTH], self.plan.kernels.fused_head)


def run_pipeline(decoders: Sequence[Decoder], steps: int) -> None:
    """Takes each decoder `steps` further. There is one for each stage, so that every stage always has one to work on.

    In each tick a stage computes one, and then all pass their results round the ring at once, which cannot deadlock.
    """
    group = decoders[0].groups.pp
    stages = group.size()
    previous_stage = (group.rank() - 1) % stages
    next_stage = (group.rank() + 1) % stages

    def decoder_on(stage: int, tick: int) -> Decoder | None:
        turn = tick - stage
        return decoders[turn % stages] if 0 <= turn < steps * stages else None

    for tick in range(steps * stages + stages - 1):
        current = decoder_on(group.rank(), tick)
        if current:
            current.advance()
        if stages == 1:
            continue
        transfers = []
        if current:
            transfers += [dist.P2POp(dist.isend, box, group=group, group_peer=next_stage) for box in current.outbox]
        arriving = decoder_on(previous_stage, tick)
        if arriving:
            transfers += [dist.P2POp(dist.irecv, box, group=group, group_peer=previous_stage) for box in arriving.inbox]
        if transfers:
            for transfer in dist.batch_isend_irecv(transfers):
                transfer.wait()
