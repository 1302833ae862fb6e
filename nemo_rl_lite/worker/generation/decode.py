"""Decode steps for a fixed number of rows. On a GPU a step is one CUDA graph, and a burst of them never waits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.generation.decode_state import LIVE, OWN, SEED, SHARED, STATE, TOKEN, QueryTile, decode_state
from nemo_rl_lite.worker.generation.kv_cache import TorchDecode, TritonDecode
from nemo_rl_lite.worker.generation.model_runner import ModelRunner
from nemo_rl_lite.worker.generation.scheduler import SequenceState
from nemo_rl_lite.worker.generation.token_sampling import choose
from nemo_rl_lite.worker.megatron.compat import global_buffers
from nemo_rl_lite.worker.megatron.model import run_stage
from nemo_rl_lite.worker.ops.collectives import all_gather, all_reduce
from nemo_rl_lite.worker.ops.device import to_device, uses_triton
from nemo_rl_lite.worker.ops.matmul import product
from nemo_rl_lite.worker.ops.routes import chosen_experts, experts_on_host, route_hashes


@dataclass(frozen=True)
class Burst:
    """What some decode steps gave, as [rows, steps]."""

    tokens: np.ndarray
    logprobs: np.ndarray
    marks: np.ndarray
    experts: np.ndarray | None
    """If routing is replayed: those of the tokens that were fed, as [rows, steps, layers with experts, top k]."""

    @classmethod
    def joined(cls, parts: Sequence["Burst"]) -> "Burst":
        experts = [part.experts for part in parts if part.experts is not None]
        return cls(
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.marks for part in parts]),
            np.concatenate(experts) if experts else None,
        )


class Decoder:
    """This pipeline stage's part of a step, on tensors whose addresses never change."""

    def __init__(self, runner: ModelRunner, rows: int, distribution: SamplingParams) -> None:
        self.plan = plan = runner.plan
        self.runner, self.distribution, self.tile = runner, distribution, QueryTile.of(plan)

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=plan.device)

        self.state, self.tables = zeros(len(STATE), rows), zeros(rows, plan.page_table_width, dtype=torch.int32)
        self.results = zeros(3, rows, plan.decode_steps_per_sync, dtype=torch.float32)
        """Tokens, their log-probs, and marks of their experts."""
        self.experts = None
        if plan.model.experts and plan.replays_routing:
            choices = len(plan.model.experts.layers), plan.model.experts.top_k
            self.experts = zeros(rows, plan.decode_steps_per_sync, *choices, dtype=torch.int32)
        hidden = rows // plan.layout.sequence_shards, 1, plan.model.hidden_size
        dtype = getattr(torch, plan.precision)
        # The stages form a ring: hidden states go forward, and tokens go from the last back to the first.
        self.inbox = self.state[TOKEN] if runner.model.pre_process else zeros(*hidden, dtype=dtype)
        self.outbox = self.state[TOKEN] if runner.model.post_process else zeros(*hidden, dtype=dtype)
        self.step = zeros(1)
        self.graph: torch.cuda.CUDAGraph | None = None

    def capture(self, pool: Any) -> None:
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
        # Megatron replaces this buffer when a larger microbatch comes, and the graph would write to freed memory.
        self.pinned_buffers = global_buffers()

    def load(self, rows: Sequence[SequenceState], fed: Sequence[int]) -> None:
        """Each row will be fed its token number `fed`, and then its own samples."""
        tables = np.zeros(self.tables.shape, np.int32)
        if rows:
            np.stack([row.table for row in rows], out=tables[: len(rows)])
        self.state.copy_(to_device(decode_state(rows, fed, len(tables), self.tile), self.plan.device))
        self.tables.copy_(to_device(tables, self.plan.device))
        self.step.zero_()

    def advance(self) -> None:
        if self.graph:
            self.graph.replay()
        else:
            self.compute()

    def burst(self, rows: int, steps: int) -> Burst:
        """Waits for the steps since `load`. All stages must ask, since each number comes from one of them."""
        pp_group = parallel_state.get_pipeline_model_parallel_group()
        results = all_reduce(self.results, pp_group)
        tokens, logprobs, marks = results.cpu().numpy()[:, :rows, :steps]
        experts = None if self.experts is None else experts_on_host(self.experts, pp_group)[:rows, :steps]
        return Burst(tokens.astype(int), logprobs, marks, experts)

    def compute(self) -> None:
        plan, state, model = self.plan, self.state, self.runner.model
        kind = TritonDecode if plan.kernels.paged_attention and uses_triton(state) else TorchDecode
        context = kind(state, self.tables, self.runner.rope, self.runner.cache)
        if plan.model.experts:
            context.token_counts = self._live_rows_of_expert_group()
        if not model.pre_process:
            model.set_input_tensor(self.inbox)
        output = run_stage(model, state[TOKEN], context)
        new = self.results.new_zeros(self.results.shape[:2])
        if model.post_process:
            tokens, logprobs = self._choose(*output)
            new[0] = tokens
            new[1] = logprobs
            self.outbox.copy_(tokens)
        else:
            self.outbox.copy_(output)
        if plan.model.experts:
            tp_group = parallel_state.get_tensor_model_parallel_group()
            new[2] = route_hashes(plan.model.experts, context, state[SHARED] + state[OWN], tp_group)
            if self.experts is not None:
                chosen = chosen_experts(plan.model.experts, context, state[TOKEN], tp_group)
                self.experts.index_copy_(1, self.step, chosen[:, None])
        self.results.index_copy_(2, self.step, new[..., None])
        state[OWN].add_(1)
        self.step += 1

    def _choose(self, hidden: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        group = parallel_state.get_tensor_model_parallel_group()
        hidden = all_gather(hidden, group) if self.plan.layout.sp else hidden
        logits = all_gather(product(hidden, head.T), group, dim=1)
        return choose(logits, self.distribution, self.state[SEED], self.state[OWN], self.plan.kernels.fused_head)

    def _live_rows_of_expert_group(self) -> Tensor:
        tp = parallel_state.get_tensor_model_parallel_group()
        own = self.state[LIVE].chunk(tp.size())[tp.rank()]
        return all_gather(own, parallel_state.get_expert_model_parallel_group())


def run_pipeline(decoders: Sequence[Decoder], steps: int) -> None:
    """Takes each decoder `steps` further. There is one for each stage, so that every stage always has one to work on.

    In each tick a stage computes one, and then all pass their results round the ring at once, which cannot deadlock.
    """
    group = parallel_state.get_pipeline_model_parallel_group()
    stage, stages = group.rank(), group.size()
    previous, following = (stage - 1) % stages, (stage + 1) % stages

    def at_work(of_stage: int, tick: int) -> Decoder | None:
        turn = tick - of_stage
        return decoders[turn % stages] if 0 <= turn < steps * stages else None

    for tick in range(steps * stages + stages - 1):
        transfers = []
        if decoder := at_work(stage, tick):
            decoder.advance()
            if stages > 1:
                transfers.append(dist.P2POp(dist.isend, decoder.outbox, group=group, group_peer=following))
        if stages > 1 and (arriving := at_work(previous, tick)):
            transfers.append(dist.P2POp(dist.irecv, arriving.inbox, group=group, group_peer=previous))
        for transfer in dist.batch_isend_irecv(transfers) if transfers else ():
            transfer.wait()
