"""The sampling loop of one TP group: schedule, compute new prompts, decode a burst, see which rows have ended."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from nemo_rl_lite.planning.layout import PAGE_TOKENS, round_up
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Completion, Request, Routing, SamplingParams, StopCriteria
from nemo_rl_lite.worker.generation.decode import Burst, Decoder, run_pipeline
from nemo_rl_lite.worker.generation.kv_cache import KVCache
from nemo_rl_lite.worker.generation.model_runner import ModelRunner
from nemo_rl_lite.worker.generation.scheduler import Scheduler, SequenceState
from nemo_rl_lite.worker.ops.collectives import all_reduce
from nemo_rl_lite.worker.ops.rope import Rope


class Sampler:
    def __init__(self, plan: Plan, model: Any, rope: Rope) -> None:
        self.plan, self.model, self.cache = plan, model, KVCache(plan)
        self.runner = ModelRunner(plan, model, rope, self.cache)
        self.scheduler: Scheduler | None = None
        self._unfinished: list[SequenceState] = []
        self._graphed: dict[tuple[int, SamplingParams], list[Decoder]] = {}
        self._pool = torch.cuda.graph_pool_handle() if plan.uses_graphs else None
        # NCCL needs all of a group's ranks in its first call, and in the pipeline's first tick only two meet.
        all_reduce(torch.zeros(1, device=plan.device), parallel_state.get_pipeline_model_parallel_group())

    @torch.no_grad()
    def sample(
        self,
        requests: Sequence[Request],
        sampling: SamplingParams,
        stops: StopCriteria,
        continues: bool,
        leave_unfinished: int = 0,
    ) -> dict[int, Completion]:
        """What is in the cache stays there until `release`, for a call that `continues` with later turns."""
        plan = self.plan
        if self.scheduler is None:
            self.cache.allocate()
        if self.scheduler is None or not continues:
            self.scheduler = Scheduler(plan.kv_cache_tokens // PAGE_TOKENS, plan.decode_rows, plan.page_table_width)
            self._unfinished = []
        sequences = [*self._unfinished, *self.scheduler.add(requests)]
        with self._for_inference():
            while self._run_burst(self.scheduler, sampling, stops):
                # A replica that finishes all must stay until those that share its experts have, too.
                if leave_unfinished and sum(1 for sequence in sequences if sequence.remaining) <= leave_unfinished:
                    break
        self._unfinished = [sequence for sequence in sequences if sequence.remaining]
        return {sequence.request.seed: self._completion(sequence) for sequence in sequences if not sequence.remaining}

    def release(self) -> None:
        """Must come before the weights change."""
        if self.scheduler:
            self.scheduler = None
            self.cache.free()

    @contextmanager
    def _for_inference(self) -> Iterator[None]:
        config = self.model.decoder.config
        fp8, config.fp8 = config.fp8, None  # FP8 needs padded rows, and its scales would differ from the trainer's
        self.model.eval()
        try:
            yield
        finally:
            config.fp8 = fp8

    def _run_burst(self, scheduler: Scheduler, distribution: SamplingParams, stops: StopCriteria) -> bool:
        """Returns false if no row is left."""
        plan = self.plan
        batches = self.runner.batches(scheduler.schedule(plan.decode_steps_per_sync))
        running = scheduler.running
        # A tool's output, or all of a preempted row, is cached with each token as a row of a decode step.
        behind = [(row, at) for row in running for at in range(row.cached, len(row.tokens) - 1)]
        steps = min(plan.decode_steps_per_sync, max((row.remaining for row in running), default=0))
        most_batches, most_behind, most_rows, steps = self._agree(len(batches), len(behind), len(running), steps)
        if not most_rows:
            return False
        self.runner.prefill(batches + [[]] * (most_batches - len(batches)))
        for start in range(0, most_behind, plan.decode_rows):
            size = min(plan.decode_rows, most_behind - start)
            self._decode(behind[start : start + size], size, 1, distribution)
        newest = [(row, len(row.tokens) - 1) for row in running]
        _record(running, self._decode(newest, most_rows, steps, distribution), stops)
        return True

    def _agree(self, *counts: int) -> list[int]:
        """The largest of each, among the ranks that share experts. They all make the same passes, of the same size."""
        if self.plan.layout.ep == 1:
            return list(counts)
        largest = torch.tensor(counts, device=self.plan.device)
        stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        dist.all_reduce(largest, dist.ReduceOp.MAX, stage)
        return largest.tolist()

    def _decode(
        self, fed: list[tuple[SequenceState, int]], size: int, steps: int, distribution: SamplingParams
    ) -> Burst:
        """Feeds each row the token with that number, and then its own samples, in steps of `size` rows."""
        each = -(-size // self.plan.layout.pp)
        decoders = self._decoders(each, distribution)
        shares = [fed[index * each : (index + 1) * each] for index in range(len(decoders))]
        for decoder, share in zip(decoders, shares, strict=True):
            decoder.load([row for row, _ in share], [at for _, at in share])
        run_pipeline(decoders, steps)
        burst = Burst.joined([one.burst(len(share), steps) for one, share in zip(decoders, shares, strict=True)])
        if burst.experts is not None:
            for (row, at), experts in zip(fed, burst.experts, strict=True):
                row.experts[at:] = experts
        return burst

    def _decoders(self, rows: int, distribution: SamplingParams) -> list[Decoder]:
        """One for each pipeline stage."""
        plan = self.plan
        size = round_up(plan.padded_decode_rows(rows), plan.layout.sequence_shards)
        if (decoders := self._graphed.get((size, distribution))) is None:
            decoders = [Decoder(self.runner, size, distribution) for _ in range(plan.layout.pp)]
            if plan.uses_graphs:
                for decoder in decoders:
                    decoder.capture(self._pool)
                self._graphed[size, distribution] = decoders
        return decoders

    def _completion(self, row: SequenceState) -> Completion:
        marks = array("f", row.routes) if self.plan.model.experts else ()
        routing = None
        if self.plan.replays_routing:
            own = np.array(row.experts[: len(row.tokens) - 1])
            routing = Routing(own[:0] if row.prompt.experts is None else row.prompt.experts, own)
        return Completion(
            np.array(row.sampled, np.int32), np.array(row.logprobs, np.float32), row.stopped, marks, routing
        )


def _record(rows: list[SequenceState], burst: Burst, stops: StopCriteria) -> None:
    """Appends a burst to its rows, up to where each ends."""
    if np.isnan(burst.logprobs).any():
        raise FloatingPointError("The model's logits are not finite. Its weights are damaged, or training diverged.")
    is_stop = np.isin(burst.tokens, list(stops.token_ids))
    first_stops = np.where(is_stop.any(1), is_stop.argmax(1), is_stop.shape[1]).tolist()
    lists = burst.tokens.tolist(), burst.logprobs.tolist(), burst.marks.tolist()
    for row, new, scores, marks, first_stop in zip(rows, *lists, first_stops, strict=True):
        if stops.strings:
            first_stop = min(first_stop, _first_stop_string(row.sampled, new, stops))
        count = min(first_stop + 1, len(new), row.remaining)
        row.tokens += new[:count]
        row.logprobs += scores[:count]
        row.routes += marks[:count]
        row.cached, row.stopped = len(row.tokens) - 1, first_stop < count


def _first_stop_string(earlier: list[int], new: list[int], stops: StopCriteria) -> int:
    """The index of the new token that completes a stop string, or `len(new)`."""
    # A token holds at least one byte, and a decoder may drop the space that opens its first.
    tail = earlier[-max(len(string.encode()) for string in stops.strings) - 1 :]

    def holds_stop(count: int) -> bool:
        assert stops.decoder is not None
        text = stops.decoder.decode(tail + new[:count], skip_special_tokens=False)
        return any(string in text for string in stops.strings)

    return next(at for at in range(len(new)) if holds_stop(at + 1)) if holds_stop(len(new)) else len(new)
