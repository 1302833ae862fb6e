"""The sampling loop of one TP group: schedule, prefill what is new, decode a burst, see which sequences have ended.

A burst is the decode steps between two syncs with the host.
"""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl_lite.planning.layout import PAGE_TOKENS, ceil_div, round_up
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.interfaces import NEVER, Pause
from nemo_rl_lite.protocol.types import Completion, Request, Routing, SamplingParams, StopCriteria
from nemo_rl_lite.worker.generation.chunked_prefill import chunk_batches
from nemo_rl_lite.worker.generation.decode import Burst, Decoder, run_pipeline
from nemo_rl_lite.worker.generation.model_runner import ModelRunner
from nemo_rl_lite.worker.generation.scheduler import Scheduler, SequenceState
from nemo_rl_lite.worker.generation.stage import ModelStage
from nemo_rl_lite.worker.ops.collectives import all_reduce
from nemo_rl_lite.worker.ops.rope import Rope


class Sampler:
    """The `GenerationBackend` with continuous batching over a paged KV cache."""

    def __init__(self, plan: Plan, stage: ModelStage, rope: Rope) -> None:
        self.plan = plan
        self.stage = stage
        self.runner = ModelRunner(plan, stage, rope)
        self.version: int | None = None
        self.scheduler: Scheduler | None = None
        self._unfinished: list[SequenceState] = []
        self._stops = StopCriteria()
        self._graphed_decoders: dict[tuple[int, SamplingParams], list[Decoder]] = {}
        self._graph_pool = torch.cuda.graph_pool_handle() if plan.uses_graphs else None
        # NCCL needs all of a group's ranks in its first call, and in the pipeline's first tick only two meet.
        all_reduce(torch.zeros(1, device=plan.device), stage.groups.pp)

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
        """Returns the finished completions by seed. The KV cache stays until `release`, for a call that `continues`."""
        plan = self.plan
        if stops:
            self._stops = stops
            self.runner.set_stop_tokens(stops.token_ids)
        if self.scheduler is None:
            for cache in self.runner.caches:
                cache.allocate()
        if self.scheduler is None or not continues:
            pages = plan.kv_cache_tokens // PAGE_TOKENS
            self.scheduler = Scheduler(pages, plan.decode_rows, plan.page_table_width, plan.state_slots)
            self._unfinished = []
        self.scheduler.drop(ended)
        sequences = [*self._unfinished, *self.scheduler.add(requests)]
        bursts = 0
        with self.stage.inference_mode():
            while self._run_burst(self.scheduler, sampling, self._stops):
                bursts += 1
                if pause.is_due(bursts, unfinished=sum(1 for sequence in sequences if sequence.remaining)):
                    break
        self._unfinished = [sequence for sequence in sequences if sequence.remaining]
        return {sequence.request.seed: self._completion(sequence) for sequence in sequences if not sequence.remaining}

    def release(self) -> None:
        """Drops the KV cache and the states. It must be called before the trainer changes the weights."""
        if self.scheduler:
            self.scheduler = None
            if self.stage.release_weights() and self._graphed_decoders:
                self._graphed_decoders = {}
                self._graph_pool = torch.cuda.graph_pool_handle()  # the old one ends with its last graph
            for cache in self.runner.caches:
                cache.free()

    def _run_burst(self, scheduler: Scheduler, sampling: SamplingParams, stops: StopCriteria) -> bool:
        """Returns false if no sequence is left."""
        steps = self.plan.decode_steps_per_sync
        prompts = self.runner.prefill_batches(scheduler.schedule(steps))
        # Neighbours with one prompt read its keys together.
        running = sorted(scheduler.running, key=lambda sequence: sequence.request.group)
        chunks = chunk_batches(running, self.plan)
        steps = min(steps, max((sequence.remaining for sequence in running), default=0))
        prompt_passes, chunk_passes, batch_size, steps = self._max_over_ep(
            len(prompts), len(chunks), len(running), steps
        )
        if not batch_size:
            return False
        self.runner.prefill(prompts + [[]] * (prompt_passes - len(prompts)))
        self.runner.start_states(running)
        self.runner.prefill_chunks(chunks + [[]] * (chunk_passes - len(chunks)))
        _append_burst(running, self._decode(running, batch_size, steps, sampling), stops, self.version)
        return True

    def _max_over_ep(self, *counts: int) -> list[int]:
        """Returns the largest of each count. Ranks that share experts must make the same passes, of the same size."""
        if self.plan.layout.ep == 1:
            return list(counts)
        largest = torch.tensor(counts, device=self.plan.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.stage.groups.stage)
        return largest.tolist()

    def _decode(self, sequences: list[SequenceState], batch_size: int, steps: int, sampling: SamplingParams) -> Burst:
        """Runs a burst, in a batch that is padded to `batch_size` and split into one microbatch for each stage."""
        microbatch_size = ceil_div(batch_size, self.plan.layout.pp)
        decoders = self._decoders(microbatch_size, sampling)
        counts = []
        for number, decoder in enumerate(decoders):
            microbatch = sequences[number * microbatch_size : (number + 1) * microbatch_size]
            decoder.load(microbatch)
            counts.append(len(microbatch))
        run_pipeline(decoders, steps)
        burst = Burst.joined([decoder.burst(count, steps) for decoder, count in zip(decoders, counts, strict=True)])
        if burst.experts is not None:
            for sequence, experts in zip(sequences, burst.experts, strict=True):
                sequence.experts[len(sequence.tokens) - 1 :] = experts
        return burst

    def _decoders(self, batch_size: int, sampling: SamplingParams) -> list[Decoder]:
        """Returns as many decoders as there are pipeline stages. Those with a CUDA graph are kept."""
        plan = self.plan
        padded_size = round_up(plan.padded_decode_rows(batch_size), plan.layout.sequence_shards)
        decoders = self._graphed_decoders.get((padded_size, sampling))
        if decoders is None:
            decoders = [Decoder(self.runner, padded_size, sampling) for _ in range(plan.layout.pp)]
            if plan.uses_graphs:
                for decoder in decoders:
                    decoder.capture(self._graph_pool)
                self._graphed_decoders[padded_size, sampling] = decoders
        return decoders

    def _completion(self, sequence: SequenceState) -> Completion:
        routing = None
        if self.plan.replays_routing:
            suffix_experts = np.array(sequence.experts[: len(sequence.tokens) - 1])
            prefix_experts = suffix_experts[:0] if sequence.prompt.experts is None else sequence.prompt.experts
            routing = Routing(prefix_experts, suffix_experts)
        return Completion(
            tokens=np.array(sequence.sampled, np.int32),
            logprobs=np.array(sequence.logprobs, np.float32),
            stopped=sequence.stopped,
            routes=array("f", sequence.route_hashes) if self.plan.model.experts else (),
            routing=routing,
            versions=array("i", sequence.versions) if sequence.versions else (),
        )


def _append_burst(sequences: list[SequenceState], burst: Burst, stops: StopCriteria, version: int | None) -> None:
    """Appends a burst's tokens to its sequences, up to where each ends."""
    check_finite(burst.logprobs)
    is_stop = np.isin(burst.tokens, list(stops.token_ids))
    first_stops = np.where(is_stop.any(1), is_stop.argmax(1), is_stop.shape[1]).tolist()
    for sequence, tokens, logprobs, hashes, first_stop in zip(
        sequences, burst.tokens.tolist(), burst.logprobs.tolist(), burst.route_hashes.tolist(), first_stops, strict=True
    ):
        live_steps = min(first_stop + 1, len(tokens), sequence.remaining)
        if stops.strings:
            first_stop = min(first_stop, first_stop_string(sequence.sampled, tokens, stops))
        count = min(first_stop + 1, live_steps)
        sequence.tokens += tokens[:count]
        sequence.logprobs += logprobs[:count]
        sequence.route_hashes += hashes[:count]
        if version is not None:
            sequence.versions += [version] * count
        sequence.cached = len(sequence.tokens) - 1
        sequence.stopped = first_stop < count
        if sequence.state_slot is not None and count < live_steps:
            sequence.cached = 0  # only the host sees a stop string, so the state ran past it and must be built again


def check_finite(logprobs: np.ndarray) -> None:
    if np.isnan(logprobs).any():
        raise FloatingPointError("The model's logits are not finite. Its weights are damaged, or training diverged.")


def first_stop_string(earlier: list[int], new: list[int], stops: StopCriteria) -> int:
    """Returns the index of the new token that completes a stop string, or `len(new)`."""
    # A token holds at least one byte, and a decoder may drop the space that opens its first.
    tail = earlier[-max(len(string.encode()) for string in stops.strings) - 1 :]

    def holds_stop(count: int) -> bool:
        assert stops.decoder is not None
        text = stops.decoder.decode(tail + new[:count], skip_special_tokens=False)
        return any(string in text for string in stops.strings)

    if not holds_stop(len(new)):
        return len(new)
    return next(index for index in range(len(new)) if holds_stop(index + 1))
