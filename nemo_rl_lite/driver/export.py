"""A checkpoint becomes a Hugging Face folder, in one process and with no GPU."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from nemo_rl_lite.config.policy import DTENSOR_BACKEND
from nemo_rl_lite.driver.checkpoint_manager import STATE, read_state
from nemo_rl_lite.driver.run_directory import MODEL
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import hf_writer, hub
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.families import read_architecture, read_json
from nemo_rl_lite.models.fingerprint import model_fingerprint
from nemo_rl_lite.models.hf_reader import HFWeightReader, carried_tensors
from nemo_rl_lite.models.score_head import is_classifier
from nemo_rl_lite.storage import atomic_files, checksums

PREFIX = "weights/"
CONFIG = "model/config.json"
ALWAYS_FLOAT32 = (".e_score_correction_bias", ".A_log", ".dt_bias", ".D")
"""As in the workers, whatever the precision."""


def export(checkpoint: Path, folder: Path, base_model: str | None = None) -> None:
    """`base_model` says where the starting model is, if it has moved. Tensors that are not trained come from there."""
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
    is_of_dtensor = state.get("backend") == DTENSOR_BACKEND.name
    model = None if is_of_dtensor else read_architecture(checkpoint / CONFIG, _has_score_head(checkpoint))
    needs_base = not model or uses_lora or model.names.carried
    if base_model and not needs_base:
        raise UserError(f"--base-model is for LoRA, and {checkpoint} holds the whole model.")
    with atomic_files.atomic_dir(folder.absolute()) as tmp_dir:
        shutil.copytree(checkpoint / "model", tmp_dir, copy_function=shutil.copyfile, dirs_exist_ok=True)
        if model and not needs_base:
            hf_writer.write_weights(model, _checkpoint_tensors(checkpoint, dtype), tmp_dir)
            return
        name = base_model or state["model_name"]
        base_folder = hub.fetch_weights(name)
        if model_fingerprint(base_folder) != identity[MODEL]:
            trained = "these adapters were trained on" if uses_lora else "this run started from"
            raise UserError(f"{name} is not the model that {trained}. Name it with --base-model.")
        if not model:
            _export_modules(checkpoint, state, name, base_folder, tmp_dir)
            return
        carried = carried_tensors(model, base_folder, dtype)
        if not uses_lora:
            hf_writer.write_weights(model, chain(_checkpoint_tensors(checkpoint, dtype), carried), tmp_dir)
            return
        adapters = dict(_checkpoint_tensors(checkpoint, dtype))
        alpha = identity["policy.megatron_cfg.peft.alpha"]
        base_tensors = chain(_base_tensors(model, base_folder, dtype), carried)
        hf_writer.write_adapted(model, base_tensors, adapters, alpha, hub.pinned(name), tmp_dir)


def _has_score_head(checkpoint: Path) -> bool:
    return is_classifier(read_json(checkpoint / CONFIG))


class _StoredWeights:
    """Reads a checkpoint's float32 weights one at a time."""

    def __init__(self, checkpoint: Path) -> None:
        self._reader = dcp.FileSystemReader(checkpoint)
        self._reader.read_metadata = cache(self._reader.read_metadata)  # type: ignore[method-assign]
        logging.disable(logging.WARNING)  # reading it imports Megatron, which lists the GPU libraries that it misses
        with warnings.catch_warnings(action="ignore"):
            self._stored: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        logging.disable(logging.NOTSET)
        self.names = sorted(key.removeprefix(PREFIX) for key in self._stored if key.startswith(PREFIX))

    def read(self, name: str) -> torch.Tensor:
        tensor = torch.empty(self._stored[PREFIX + name].size)
        with warnings.catch_warnings(action="ignore"):
            dcp.load({PREFIX + name: tensor}, storage_reader=self._reader, no_dist=True)
        return tensor


def _export_modules(checkpoint: Path, state: dict[str, Any], base_name: str, base_folder: Path, folder: Path) -> None:
    """The DTensor backend stores only what it trains, as the model's modules hold it."""
    from nemo_rl_lite.models.hf_modules.files import ModelFiles, write_adapted_model, write_model
    from nemo_rl_lite.models.hf_modules.skeleton import ModelSource, build_skeleton

    identity = state["identity"]
    dtype = getattr(torch, identity["policy.precision"])
    weights = _StoredWeights(checkpoint)
    source = ModelSource(base_name, base_folder, state["runs_remote_code"], _has_score_head(checkpoint))
    skeleton = build_skeleton(source, dtype)
    with ExitStack() as stack:
        files = ModelFiles(skeleton, base_folder, stack)
        if not identity["policy.megatron_cfg.peft.enabled"]:
            write_model(files, set(weights.names), lambda name: weights.read(name).to(dtype), folder)
            return
        adapters = {name: weights.read(name).to(dtype) for name in weights.names}
        write_adapted_model(files, adapters, identity["policy.megatron_cfg.peft.alpha"], hub.pinned(base_name), folder)


def _checkpoint_tensors(checkpoint: Path, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    weights = _StoredWeights(checkpoint)
    for name in weights.names:
        yield name, _cast(name, weights.read(name), dtype)


def _base_tensors(model: Architecture, folder: Path, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    with ExitStack() as stack:
        for name, tensor in HFWeightReader(model, folder, stack).tensors():
            yield name, _cast(name, tensor, dtype)


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.float() if name.endswith(ALWAYS_FLOAT32) else tensor.to(dtype)
