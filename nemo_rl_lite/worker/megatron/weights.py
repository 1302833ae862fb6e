"""Hugging Face's tensors in and out. Beside its own parameters, a rank holds one tensor at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models.hf_reader import HFWeightReader
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.gather import Gatherer
from nemo_rl_lite.worker.megatron.weight_map import ShardSpec, all_names


@torch.no_grad()
def load_weights(plan: Plan, model: torch.nn.Module, mapping: list[ShardSpec], folder: Path) -> None:
    assert {mapped.parameter for mapped in mapping} == dict(model.named_parameters()).keys()
    for parameter in model.parameters():
        parameter.zero_()  # the vocabulary's padding stays so
    with ExitStack() as stack:
        stored, shape = HFWeightReader(plan.model, folder, stack), (plan.model.vocab_size, plan.model.hidden_size)
        for mapped in mapping:
            place(mapped, stored.read(mapped.name, mapped.shape), model)
        if plan.model.tied_head and "lm_head.weight" in stored.files:
            head, embedding = (stored.read(f"{name}.weight", shape)[:1] for name in ("lm_head", "model.embed_tokens"))
            if not head.equal(embedding):
                raise UserError(f"config.json in {folder} ties the output head, but the weights hold another one.")
        stored.check_none_is_left_over(all_names(plan))


@torch.no_grad()
def place(mapped: ShardSpec, whole: Any, model: torch.nn.Module) -> None:
    """Copies this rank's part of a tensor, or of a file's lazy slice of one."""
    for start, local, length in mapped.runs:
        part = whole[:, start : start + length] if mapped.dim else whole[start : start + length]
        model.get_parameter(mapped.parameter).narrow(mapped.dim, local, length).copy_(part)


def whole_tensors(mapping: Iterable[ShardSpec], read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The first rank gets the whole model's, by name. All ranks must run it to its end. `read` gives a parameter."""
    gatherer = Gatherer(mapping, read)
    for name in sorted(gatherer.tensors):
        if (whole := gatherer.gather(name, receiver=0)) is not None:
            yield name, whole
