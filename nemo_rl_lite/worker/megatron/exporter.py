"""The ranks write the model's files together. Each file has one writer, so any shared file system will do.

torch's `HuggingFaceStorageWriter` would hold a whole file in memory, and write split tensors twice to join them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_lite.models import hf_writer, stacked_experts
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.hf_reader import carried_tensors
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.gather import Gatherer, TensorInfo
from nemo_rl_lite.worker.megatron.weight_map import ShardSpec
from nemo_rl_lite.worker.megatron.weights import whole_tensors

type Round = dict[int, list[str]]
"""For each writer, the names that make up its next stored tensor."""


def export(
    plan: Plan,
    model: Any,
    weights: list[ShardSpec],
    adapters: list[ShardSpec],
    base_model: str,
    base_folder: Path,
    folder: Path,
) -> None:
    """Writes the model, on all ranks. Adapters are merged into the weights, and also written alone."""
    rank = dist.get_rank()
    alpha = plan.settings.policy.lora.alpha
    gatherer = Gatherer(weights + adapters, model.get_parameter)
    local_tensors = _tensors_to_write(gatherer, _plan_rounds(plan.model, gatherer.tensors), alpha)
    if rank == 0 and plan.model.names.carried:
        local_tensors = chain(local_tensors, carried_tensors(plan.model, base_folder, getattr(torch, plan.precision)))
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, hf_writer.write_part(plan.model, local_tensors, folder, rank))
    if rank == 0:
        hf_writer.join_parts(parts, folder)
    if plan.uses_lora:  # peft reads them from one file
        adapter_tensors = {name: tensor.cpu() for name, tensor in whole_tensors(adapters, model.get_parameter)}
        if rank == 0:
            hf_writer.write_adapters(plan.model, adapter_tensors, alpha, base_model, folder)


def _tensors_to_write(gatherer: Gatherer, rounds: list[Round], alpha: float) -> Iterator[tuple[str, Tensor]]:
    """Yields what this rank writes. All writers get their next tensor before any writes, so they write side by side."""
    for this_round in rounds:
        received = {}
        for writer, names in this_round.items():
            for name in names:
                whole = gatherer.gather(name, writer)
                if whole is not None:
                    received[name] = whole.cpu()
        weights = [(name, tensor) for name, tensor in received.items() if not hf_writer.adapted_weight(name)]
        yield from hf_writer.merged(weights, received, alpha)


def _plan_rounds(model: Architecture, tensors: dict[str, TensorInfo]) -> list[Round]:
    """Plans the writing, alike on every rank. A stored tensor goes to the holder that has least to write so far."""
    sources = defaultdict(list)
    for name in sorted(tensors):
        sources[stacked_experts.stored_name(model, hf_writer.adapted_weight(name) or name)].append(name)
    fits_one_file = sum(info.bytes for info in tensors.values()) <= hf_writer.FILE_BYTES
    bytes_by_writer: Counter[int] = Counter()
    rounds_by_writer: Counter[int] = Counter()
    rounds: defaultdict[int, Round] = defaultdict(dict)
    for names in sources.values():
        holders = sorted({holder for name in names for holder in tensors[name].holders})
        writer = 0 if fits_one_file else min(holders, key=lambda holder: bytes_by_writer[holder])
        rounds[rounds_by_writer[writer]][writer] = names
        rounds_by_writer[writer] += 1
        bytes_by_writer[writer] += sum(tensors[name].bytes for name in names)
    return list(rounds.values())
