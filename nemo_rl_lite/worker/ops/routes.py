"""The experts that a forward pass chose, whole or as one hash a token. MoE under TP always uses SP."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl_lite.models.architecture import Experts
from nemo_rl_lite.worker.ops.attention_context import AttentionContext
from nemo_rl_lite.worker.ops.collectives import all_gather, all_reduce, local_shard


def chosen_experts(experts: Experts, context: AttentionContext, tokens: Tensor, tp_group: ProcessGroup) -> Tensor:
    """Returns the tokens' experts as [tokens, MoE layers, top k], with zeros for the layers on other stages."""
    local_tokens = len(local_shard(tokens, tp_group))
    chosen = tokens.new_zeros(local_tokens, len(experts.layers), experts.top_k, dtype=torch.int32)
    if context.routes:
        first_layer = min(context.routes)
        chosen[:, first_layer : first_layer + len(context.routes)] = torch.stack(list(context.routes.values()), 1)
    return all_gather(chosen, tp_group)


def experts_on_host(chosen: Tensor, pp_group: ProcessGroup) -> np.ndarray:
    """Joins all stages' `chosen_experts`."""
    return all_reduce(chosen.clone(), pp_group).short().cpu().numpy()


def route_hashes(experts: Experts, context: AttentionContext, positions: Tensor, tp_group: ProcessGroup) -> Tensor:
    """Returns a hash of each token's set of experts in one layer, or 0 if that layer is on another stage.

    The layers take turns by position. So a rollout carries one number a token, and still samples all layers alike.
    """
    if not context.routes:
        return torch.zeros_like(positions, dtype=torch.float32)
    layer_in_stage = local_shard(positions, tp_group) % len(experts.layers) - min(context.routes)
    nearest_layer = layer_in_stage.clamp(0, len(context.routes) - 1)
    routes = torch.stack(list(context.routes.values()), 1)
    chosen = routes.take_along_dim(nearest_layer[:, None, None], 1)[:, 0]
    is_on_this_stage = nearest_layer == layer_in_stage
    hashes = _expert_hashes(experts, positions.device)[chosen].sum(1) * is_on_this_stage
    return all_gather(hashes, tp_group)


@cache
def _expert_hashes(experts: Experts, device: torch.device) -> Tensor:
    """Returns a random whole number for each expert. Their sums are exact in float32."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 2**24 // experts.top_k, (experts.count,), generator=generator).float().to(device)
