"""A checkpoint becomes a Hugging Face folder, in one process and with no GPU."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from itertools import chain
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from nemo_rl_lite.driver.checkpoint_manager import STATE, read_state
from nemo_rl_lite.driver.run_directory import MODEL
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import hf_writer, hub
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.families import read_architecture
from nemo_rl_lite.models.fingerprint import model_fingerprint
from nemo_rl_lite.models.hf_reader import HFWeightReader, carried_tensors
from nemo_rl_lite.storage import atomic_files, checksums

PREFIX = "weights/"
ALWAYS_FLOAT32 = (".e_score_correction_bias", ".A_log", ".dt_bias", ".D")
"""As in the workers, whatever the precision."""


def export(checkpoint: Path, folder: Path, base_model: str | None = None) -> None:
    """`base_model` says where the starting model is, if it has moved. Adapters and carried tensors need it."""
    if not (checkpoint / STATE).is_file():
        raise UserError(f"{checkpoint} is not a checkpoint. Name a folder such as outputs/run/checkpoints/step_100.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Name a new folder.")
    damaged = checksums.first_damaged(checkpoint)
    if damaged:
        raise UserError(f"{damaged} is damaged or missing.")
    state = read_state(checkpoint)
    identity = state["identity"]
    dtype = getattr(torch, identity["policy.precision"])
    uses_lora = identity["policy.megatron_cfg.peft.enabled"]
    model = read_architecture(checkpoint / "model/config.json")
    needs_base = uses_lora or model.names.carried
    if base_model and not needs_base:
        raise UserError(f"--base-model is for LoRA, and {checkpoint} holds the whole model.")
    with atomic_files.atomic_dir(folder.absolute()) as tmp_dir:
        shutil.copytree(checkpoint / "model", tmp_dir, copy_function=shutil.copyfile, dirs_exist_ok=True)
        if not needs_base:
            hf_writer.write_weights(model, _checkpoint_tensors(checkpoint, dtype), tmp_dir)
            return
        name = base_model or state["model_name"]
        base_folder = hub.fetch_weights(name)
        if model_fingerprint(base_folder) != identity[MODEL]:
            trained = "these adapters were trained on" if uses_lora else "this run started from"
            raise UserError(f"{name} is not the model that {trained}. Name it with --base-model.")
        carried = carried_tensors(model, base_folder, dtype)
        if not uses_lora:
            hf_writer.write_weights(model, chain(_checkpoint_tensors(checkpoint, dtype), carried), tmp_dir)
            return
        adapters = dict(_checkpoint_tensors(checkpoint, dtype))
        alpha = identity["policy.megatron_cfg.peft.alpha"]
        base_tensors = chain(_base_tensors(model, base_folder, dtype), carried)
        hf_writer.write_adapted(model, base_tensors, adapters, alpha, hub.pinned(name), tmp_dir)


def _checkpoint_tensors(checkpoint: Path, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    reader = dcp.FileSystemReader(checkpoint)
    reader.read_metadata = cache(reader.read_metadata)  # type: ignore[method-assign]
    logging.disable(logging.WARNING)  # reading it imports Megatron, which lists the GPU libraries that it misses
    with warnings.catch_warnings(action="ignore"):
        stored = reader.read_metadata().state_dict_metadata
        logging.disable(logging.NOTSET)
        for key in sorted(key for key in stored if key.startswith(PREFIX)):
            tensor = torch.empty(stored[key].size)  # type: ignore[union-attr]
            dcp.load({key: tensor}, storage_reader=reader, no_dist=True)
            yield key.removeprefix(PREFIX), _cast(key, tensor, dtype)


def _base_tensors(model: Architecture, folder: Path, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    with ExitStack() as stack:
        for name, tensor in HFWeightReader(model, folder, stack).tensors():
            yield name, _cast(name, tensor, dtype)


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.float() if name.endswith(ALWAYS_FLOAT32) else tensor.to(dtype)
