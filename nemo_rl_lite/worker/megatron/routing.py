"""What training does with the routers' choices: they are replayed, balanced, and compared with the sampler's."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_lite.planning.packing import Microbatch, Segment
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Sample
from nemo_rl_lite.worker.ops.attention_context import AttentionContext
from nemo_rl_lite.worker.ops.collectives import all_reduce, local_shard
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.routes import route_hashes


class BatchRouting:
    """One update's routing: its load-balancing loss, and what is logged of it. All ranks must ask for its results."""

    def __init__(self, plan: Plan, microbatches: Sequence[Sequence[Sample]]) -> None:
        assert plan.model.experts
        self.experts = plan.model.experts
        self.device = plan.device
        self.loads = torch.zeros(len(self.experts.layers), self.experts.count, dtype=torch.int64, device=plan.device)
        self.mismatches = self.loads.new_zeros(1)
        self.has_sampler_routes = False
        self.aux_loss_coeff = plan.settings.policy.megatron_cfg.moe_aux_loss_coeff
        self._aux_losses: list[dict[int, Tensor]] = []
        if self.aux_loss_coeff:
            samples = [sample for microbatch in microbatches for sample in microbatch]
            routed_tokens = sum(len(sample.tokens) - 1 for sample in samples)
            trained_tokens = sum(sample.trained_tokens for sample in samples)
            totals = torch.tensor([routed_tokens, trained_tokens], device=plan.device)
            all_reduce(totals, parallel_state.get_data_parallel_group())
            self.routed_tokens, self.trained_tokens = totals.tolist()

    def attach_aux_loss(self, segments: Sequence[Segment], batch: Microbatch, context: AttentionContext) -> None:
        """Gives the routers their loss: the Switch Transformer's within each sample, averaged over all tokens.

        For a sample it is `experts * sum(share of its choices * mean probability)`, which is 1 for an even load.
        """
        if not self.aux_loss_coeff:
            return
        membership = to_device(_segment_membership(segments), self.device)
        segment_of_token = sequence_parallel_shard(to_device(batch.segments, self.device))
        is_real = sequence_parallel_shard(to_device(batch.counts, self.device))[:, None] > 0
        losses: dict[int, Tensor] = {}  # by layer, since recompute asks twice
        self._aux_losses.append(losses)

        def aux_loss(moe_index: int, scores: Tensor, chosen: Tensor) -> Tensor:
            token_choices = torch.zeros_like(scores).scatter_(1, chosen, 1.0) * is_real
            segment_choices = token_choices.new_zeros(membership.shape[1], self.experts.count)
            segment_choices.index_add_(0, segment_of_token, token_choices)
            all_reduce(segment_choices, parallel_state.get_tensor_and_context_parallel_group())
            sample_choices = membership @ segment_choices
            shares = sample_choices / sample_choices.sum(1, keepdim=True)
            probabilities = scores / (scores.sum(1, keepdim=True) + 1e-20)
            # A shared prompt's tokens count for each of its samples.
            total = ((membership.T @ shares)[segment_of_token] * is_real * probabilities).sum()
            mean = total * (self.experts.count / self.routed_tokens)
            losses[moe_index] = mean.detach()
            return self.aux_loss_coeff * mean

        context.aux_loss = aux_loss

    def record(self, samples: Sequence[Sample], batch: Microbatch, context: AttentionContext) -> None:
        """Counts a microbatch's routes. A shared prompt counts for each of its samples, so no layout changes a load."""
        token_counts = sequence_parallel_shard(to_device(batch.counts, self.device))
        choice_counts = token_counts[:, None].expand(-1, self.experts.top_k).flatten()
        for moe_index, chosen in context.routes.items():
            self.loads[moe_index].index_add_(0, chosen.flatten(), choice_counts)
        if samples and "sampler_routes" in samples[0].values:
            sampled = np.concatenate([sample.values["sampler_routes"][sample.mask] for sample in samples])
            sampler_hashes = to_device(sampled[batch.target_indices], self.device)
            tp_group = parallel_state.get_tensor_model_parallel_group()
            hashes = route_hashes(self.experts, context, to_device(batch.positions, self.device), tp_group)
            hashes = hashes[to_device(batch.trained_at, self.device)]
            self.mismatches += ((hashes != 0) & (hashes != sampler_hashes)).sum()
            self.has_sampler_routes = True

    def metric_sums(self) -> dict[str, float]:
        """Returns this DP rank's sums, which the driver divides by the trained tokens."""
        pp_group = parallel_state.get_pipeline_model_parallel_group()
        all_reduce(self.mismatches, parallel_state.get_context_parallel_group())
        all_reduce(self.mismatches, pp_group)
        sums = {"routing_mismatch": float(self.mismatches)} if self.has_sampler_routes else {}
        if self.aux_loss_coeff:
            total = torch.zeros(1, device=self.device)
            for losses in self._aux_losses:
                total += sum(losses.values())
            all_reduce(total, parallel_state.get_tensor_and_context_parallel_group())
            all_reduce(total, pp_group)
            sums["moe_aux_loss"] = float(total) / len(self.experts.layers) * self.trained_tokens
        return sums

    def imbalance(self) -> float:
        """Returns the busiest expert's load over the mean load, averaged over the layers."""
        dist.all_reduce(self.loads)
        return (self.loads.amax(1) / self.loads.double().mean(1)).mean().item()


def replay_routes(plan: Plan, batch: Microbatch, context: AttentionContext) -> None:
    """Makes the routers take the experts that the samples came with, if they came with any."""
    if batch.experts is None:
        return
    experts = plan.model.experts
    if not experts or batch.experts.shape[1:] != (len(experts.layers), experts.top_k):
        raise ValueError(f"A routing of shape {batch.experts.shape[1:]} for each token does not fit this model.")
    context.replayed_routes = sequence_parallel_shard(to_device(batch.experts, plan.device))


def sequence_parallel_shard(x: Tensor) -> Tensor:
    """Returns this TP rank's slice of a [tokens] tensor. MoE under TP always uses SP."""
    return local_shard(x, parallel_state.get_tensor_model_parallel_group())


def _segment_membership(segments: Sequence[Segment]) -> np.ndarray:
    """Returns [samples, segments + 1], with 1 where a sample holds a segment. The last column is for the padding."""
    prompts = {segment.parent for segment in segments}
    sample_segments = [index for index in range(len(segments)) if index not in prompts]
    membership = np.zeros((len(sample_segments), len(segments) + 1), np.float32)
    for sample, index in enumerate(sample_segments):
        membership[sample, index] = 1
        if segments[index].parent is not None:
            membership[sample, segments[index].parent] = 1
    return membership
