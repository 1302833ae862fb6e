"""Hugging Face's tensors in and out. Beside its own parameters, a rank holds one tensor at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models.hf_reader import HFWeightReader
from nemo_rl_lite.models.hf_writer import first_score_weight
from nemo_rl_lite.models.score_head import SCORE_WEIGHT
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.backends import WeightPiece
from nemo_rl_lite.worker.megatron.gather import Gatherer
from nemo_rl_lite.worker.megatron.weight_map import ShardSpec, all_hf_names


@torch.no_grad()
def load_weights(plan: Plan, model: torch.nn.Module, weight_map: list[ShardSpec], folder: Path) -> None:
    unmatched = {spec.parameter for spec in weight_map} ^ dict(model.named_parameters()).keys()
    assert not unmatched, f"The weight map and the model differ in {sorted(unmatched)}."
    for parameter in model.parameters():
        parameter.zero_()  # the vocabulary's padding stays so
    with ExitStack() as stack:
        reader = HFWeightReader(plan.model, folder, stack)
        for spec in weight_map:
            if spec.name == SCORE_WEIGHT and plan.has_new_score_head:
                load_shard(spec, first_score_weight(plan.model.hidden_size, plan.settings.seed), model)
            else:
                load_shard(spec, reader.read(spec.name, spec.shape), model)
        if plan.model.tied_head and "lm_head.weight" in reader.files:
            shape = (plan.model.vocab_size, plan.model.hidden_size)
            head = reader.read("lm_head.weight", shape)[:1]
            embedding = reader.read(plan.model.names.embedding_weight, shape)[:1]
            if not head.equal(embedding):
                raise UserError(f"config.json in {folder} ties the output head, but the weights hold another one.")
        reader.check_none_is_left_over(all_hf_names(plan))


@torch.no_grad()
def load_shard(spec: ShardSpec, whole: Any, model: torch.nn.Module) -> None:
    """Copies this rank's shard of a tensor, or of a file's lazy slice of one."""
    parameter = model.get_parameter(spec.parameter)
    for hf_start, local_start, length in spec.slices:
        hf_slice = slice(hf_start, hf_start + length)
        part = whole[:, hf_slice] if spec.dim else whole[hf_slice]
        parameter.narrow(spec.dim, local_start, length).copy_(part)


def pieces_of(spec: ShardSpec, model: torch.nn.Module) -> Iterator[WeightPiece]:
    parameter = model.get_parameter(spec.parameter).detach()
    for hf_start, local_start, length in spec.slices:
        offset = tuple(hf_start if dim == spec.dim else 0 for dim in range(parameter.ndim))
        yield WeightPiece(spec.name, offset, parameter.narrow(spec.dim, local_start, length))


def whole_tensors(
    weight_map: Iterable[ShardSpec], get_parameter: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the whole model's tensors on the first rank, by name. All ranks must run it to its end."""
    gatherer = Gatherer(weight_map, get_parameter)
    for name in sorted(gatherer.tensors):
        whole = gatherer.gather(name, receiver=0)
        if whole is not None:
            yield name, whole
