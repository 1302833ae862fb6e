"""Holds a model's TP plan to a slow form of TP that is right for any model, on its real weights, before any step.

A plan does not say whether the code between two linear layers can work on a part of the heads, or has parameters whose
gradients must be summed.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models.hf_modules.probe import describe
from nemo_rl_lite.worker.dtensor.fsdp import ShardedModel

TOKENS_PER_RANK = 8
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.2}
"""Of a difference's norm over the tensor's. A gradient that misses another rank's part is off by a half or more."""


def check_tensor_parallel(sharded: ShardedModel) -> None:
    plan = sharded.plan
    expected = _results(sharded, keeps_activations_whole=True)
    try:
        found = _results(sharded, keeps_activations_whole=False)
    except (RuntimeError, IndexError, KeyError, ValueError) as error:
        if "memory" in str(error):
            raise
        raise _refusal(sharded, f"its code fails on a part of its heads or tokens ({describe(error)})") from None
    squares = [[(found[name] - value).square().sum(), value.square().sum()] for name, value in expected.items()]
    totals = torch.tensor([[float(square) for square in pair] for pair in squares], device=plan.device)
    dist.all_reduce(totals)
    differences, norms = totals.sqrt().unbind(1)
    scales = norms.clamp(min=1e-2 * float(norms.median()))  # a far smaller gradient is mostly rounding
    for name, difference, scale in zip(expected, differences.tolist(), scales.tolist(), strict=True):
        if not difference <= TOLERANCE[plan.precision] * scale:
            raise _refusal(sharded, f"{name} would be wrong")


def _results(sharded: ShardedModel, keeps_activations_whole: bool) -> dict[str, Tensor]:
    """Returns the last hidden states, and the gradients of the embeddings and of what every TP rank holds."""
    plan = sharded.plan
    model = sharded.model
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(plan.model.vocab_size // 2, (1, TOKENS_PER_RANK * plan.layout.tp), generator=generator)
    direction = torch.randn(*tokens.shape, plan.model.hidden_size, generator=generator)
    results = {}

    def note_gradient(_: object, __: object, embedded: Tensor) -> None:
        if embedded.requires_grad:
            embedded.register_hook(lambda gradient: results.update({"the embeddings' gradient": gradient.float()}))

    model.tp.keeps_activations_whole = keeps_activations_whole
    embedding = model.root.model.get_input_embeddings()
    with sharded.passes(), embedding.register_forward_hook(note_gradient), torch.set_grad_enabled(plan.trains):
        hidden = model.root(tokens.to(plan.device))
        results["the hidden states"] = hidden.detach().float()
        if plan.trains:
            hidden.backward(direction.to(hidden))
    model.tp.keeps_activations_whole = False
    if not keeps_activations_whole:
        sharded.sum_partial_gradients()
    for name in sharded.trained:
        if not model.shards[name].is_split and not model.is_adapter(name):
            results[f"the gradient of {name}"] = sharded.gradient_rows(name).clone()
    sharded.drop_gradients()
    return results


def _refusal(sharded: ShardedModel, reason: str) -> UserError:
    keys = sharded.plan.settings.policy.backend
    fix = f"{keys.sp}=false, or {keys.tp}=1" if sharded.plan.layout.sp else f"{keys.tp}=1"
    if sharded.plan.is_sampler:
        fix = "policy.generation.tensor_parallel_size=1"
    return UserError(f"This model cannot run in the layout {sharded.plan.layout}: {reason}. Set {fix}.")
