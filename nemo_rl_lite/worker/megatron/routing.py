"""What is done with the routers' choices: they are replayed, balanced, and compared with the sampler's."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_lite.models.architecture import Experts
from nemo_rl_lite.planning.packing import Microbatch, Segment
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Sample
from nemo_rl_lite.worker.megatron.distributed import all_gather, all_reduce
from nemo_rl_lite.worker.megatron.layers import AttentionContext
from nemo_rl_lite.worker.ops.attention_kernels import to_device


class BatchRouting:
    """One update's routing: its load-balancing loss, and what is logged of it. All ranks must ask for its results."""

    def __init__(self, plan: Plan, microbatches: Sequence[Sequence[Sample]]) -> None:
        assert plan.model.experts
        self.experts, self.device = plan.model.experts, plan.device
        self.loads = torch.zeros(len(self.experts.layers), self.experts.count, dtype=torch.int64, device=plan.device)
        self.differing, self.compared = self.loads.new_zeros(1), False
        self.coefficient = plan.settings.policy.megatron_cfg.moe_aux_loss_coeff
        self._balance_losses: list[dict[int, Tensor]] = []
        if self.coefficient:
            samples = [sample for microbatch in microbatches for sample in microbatch]
            own = [sum(len(one.tokens) - 1 for one in samples), sum(one.trained_tokens for one in samples)]
            totals = all_reduce(torch.tensor(own, device=plan.device), parallel_state.get_data_parallel_group())
            self.routed_tokens, self.trained_tokens = totals.tolist()

    def balance(self, segments: Sequence[Segment], batch: Microbatch, context: AttentionContext) -> None:
        """Gives the routers their loss: the Switch Transformer's within each sample, averaged over all tokens.

        For a sample it is `experts * sum(share of its choices * mean probability)`, which is 1 for an even load.
        """
        if not self.coefficient:
            return
        members = to_device(_samples_by_segments(segments), self.device)
        segment_of = own_share(to_device(batch.segments, self.device))
        is_real = own_share(to_device(batch.counts, self.device))[:, None] > 0
        losses: dict[int, Tensor] = {}  # by layer, since recompute asks twice
        self._balance_losses.append(losses)

        def loss(ordinal: int, scores: Tensor, chosen: Tensor) -> Tensor:
            picks = torch.zeros_like(scores).scatter_(1, chosen, 1.0) * is_real
            of_segments = picks.new_zeros(members.shape[1], self.experts.count).index_add_(0, segment_of, picks)
            of_samples = members @ all_reduce(of_segments, parallel_state.get_tensor_and_context_parallel_group())
            shares = of_samples / of_samples.sum(1, keepdim=True)
            probabilities = scores / (scores.sum(1, keepdim=True) + 1e-20)
            # A shared prompt's tokens count for each of its samples.
            total = ((members.T @ shares)[segment_of] * is_real * probabilities).sum()
            mean = total * (self.experts.count / self.routed_tokens)
            losses[ordinal] = mean.detach()
            return self.coefficient * mean

        context.balance = loss

    def add(self, samples: Sequence[Sample], batch: Microbatch, context: AttentionContext) -> None:
        """A shared prompt counts for each of its samples, so that no layout changes the loads."""
        counts = own_share(to_device(batch.counts, self.device))[:, None].expand(-1, self.experts.top_k).flatten()
        for ordinal, chosen in context.routes.items():
            self.loads[ordinal].index_add_(0, chosen.flatten(), counts)
        if samples and "sampler_routes" in samples[0].values:
            theirs = np.concatenate([one.values["sampler_routes"][one.mask] for one in samples])[batch.target_indices]
            ours = route_marks(self.experts, context, to_device(batch.positions, self.device))
            ours = ours[to_device(batch.trained_at, self.device)]
            self.differing += ((ours != 0) & (ours != to_device(theirs, self.device))).sum()
            self.compared = True

    def figures(self) -> dict[str, float]:
        """This DP rank's sums, which the driver divides by the trained tokens."""
        stages = parallel_state.get_pipeline_model_parallel_group()
        all_reduce(all_reduce(self.differing, parallel_state.get_context_parallel_group()), stages)
        figures = {"routing_mismatch": float(self.differing)} if self.compared else {}
        if self.coefficient:
            total = torch.zeros(1, device=self.device)
            for losses in self._balance_losses:
                total += sum(losses.values())
            all_reduce(all_reduce(total, parallel_state.get_tensor_and_context_parallel_group()), stages)
            figures["moe_aux_loss"] = float(total) / len(self.experts.layers) * self.trained_tokens
        return figures

    def imbalance(self) -> float:
        dist.all_reduce(self.loads)
        return (self.loads.amax(1) / self.loads.double().mean(1)).mean().item()


def replay(plan: Plan, batch: Microbatch, context: AttentionContext) -> None:
    """Makes the routers take the experts that the samples came with, if they came with any."""
    if batch.experts is None:
        return
    experts = plan.model.experts
    if not experts or batch.experts.shape[1:] != (len(experts.layers), experts.top_k):
        raise ValueError(f"A routing of shape {batch.experts.shape[1:]} for each token does not fit this model.")
    context.replayed = own_share(to_device(batch.experts, plan.device))


def chosen_experts(experts: Experts, context: AttentionContext, tokens: Tensor) -> Tensor:
    """[tokens, layers with experts, top k], with zeros for the layers on other stages."""
    chosen = tokens.new_zeros(len(own_share(tokens)), len(experts.layers), experts.top_k, dtype=torch.int32)
    if context.routes:
        first, count = min(context.routes), len(context.routes)
        chosen[:, first : first + count] = torch.stack(list(context.routes.values()), 1)
    return all_gather(chosen, parallel_state.get_tensor_model_parallel_group())


def experts_on_host(chosen: Tensor) -> np.ndarray:
    """Joins all stages' `chosen_experts`."""
    return all_reduce(chosen.clone(), parallel_state.get_pipeline_model_parallel_group()).short().cpu().numpy()


def route_marks(experts: Experts, context: AttentionContext, positions: Tensor) -> Tensor:
    """For each token, one number for its set of experts in one layer, or 0 if that layer is on another stage.

    The layers take turns by position. So a rollout carries one number a token, and still samples them all alike.
    """
    if not context.routes:
        return torch.zeros_like(positions, dtype=torch.float32)
    own_layer = own_share(positions) % len(experts.layers) - min(context.routes)
    nearest = own_layer.clamp(0, len(context.routes) - 1)
    chosen = torch.stack(list(context.routes.values()), 1).take_along_dim(nearest[:, None, None], 1)[:, 0]
    marks = _random_marks(experts, positions.device)[chosen].sum(1) * (nearest == own_layer)
    return all_gather(marks, parallel_state.get_tensor_model_parallel_group())


def own_share(of_tokens: Tensor) -> Tensor:
    """This TP rank's tokens. With experts, TP always comes with SP."""
    group = parallel_state.get_tensor_model_parallel_group()
    return of_tokens.chunk(group.size())[group.rank()]


def _samples_by_segments(segments: Sequence[Segment]) -> np.ndarray:
    """1 where a sample holds a segment. The last column is for the microbatch's padding."""
    prompts = {segment.parent for segment in segments}
    own = [index for index in range(len(segments)) if index not in prompts]
    members = np.zeros((len(own), len(segments) + 1), np.float32)
    for sample, index in enumerate(own):
        members[sample, index] = 1
        if segments[index].parent is not None:
            members[sample, segments[index].parent] = 1
    return members


@cache
def _random_marks(experts: Experts, device: torch.device) -> Tensor:
    """Whole numbers whose sums are exact in float32."""
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(1, 2**24 // experts.top_k, (experts.count,), generator=seeded).float().to(device)
