"""A rank's part of a checkpoint. The files are those that Megatron's backend writes, so each resumes the other's."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.storage import atomic_files
from nemo_rl_lite.worker.checkpoint_files import HALF_UPDATED, BackgroundWriter, check_keys
from nemo_rl_lite.worker.dtensor.optimizer import Optimizer

# Megatron keeps what is not a tensor under this key, and opens no folder without this description.
COMMON_STATE = "common_state/shard_0_1"
DESCRIPTION = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}


@dataclass(frozen=True)
class _Piece:
    """A rectangle of a stored tensor."""

    index: MetadataIndex
    whole_shape: torch.Size
    data: Tensor

    @property
    def chunk(self) -> ChunkStorageMetadata:
        assert self.index.offset is not None
        return ChunkStorageMetadata(self.index.offset, self.data.shape)


class Checkpointer:
    """Saves this rank's rows in the background, and loads them in any layout."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.writer = BackgroundWriter()

    def start_saving(self, tmp_dir: Path, final_dir: Path) -> None:
        """Returns once the state is copied to host memory."""
        if self.optimizer.is_stepping:
            raise RunError(HALF_UPDATED)
        if dist.get_rank() == 0:
            with atomic_files.naming(tmp_dir):
                (tmp_dir / "metadata.json").write_text(json.dumps(DESCRIPTION))
        state: dict[Any, Any] = {COMMON_STATE: [{"updates": self.optimizer.updates}]}
        for piece in self._pieces(once=True):
            copy = piece.data.to("cpu", copy=True, memory_format=torch.contiguous_format)
            state[_key_of(piece.index)] = replace(piece, data=copy)
        self.writer.start(state, _SavePlanner(flatten_state_dict=False), tmp_dir, final_dir)

    def load(self, folder: Path) -> None:
        sharded = self.optimizer.sharded
        names = [sharded.model.shards[name].stored_name for name in sharded.trained]
        keys = {f"{kind}/{name}" for kind in ("weights", *self.optimizer.moments) for name in names}
        check_keys(folder, keys, are_all=True)
        state: dict[str, Any] = {COMMON_STATE: None}
        planner = _LoadPlanner(list(self._pieces(once=False)), folder)
        try:
            dcp.load(state, checkpoint_id=folder, planner=planner, no_dist=True)
        except dcp.CheckpointException as failed:  # which is no Exception, so nothing else would catch it
            [(error, _)] = failed.failures.values()
            raise error from None
        self.optimizer.updates = state[COMMON_STATE][0]["updates"]

    def _pieces(self, once: bool) -> Iterator[_Piece]:
        """Yields views of the live tensors. With `once`, only the first TP rank gives what all of them hold."""
        sharded = self.optimizer.sharded
        for name in sharded.trained:
            shard = sharded.model.shards[name]
            if once and not shard.is_split and sharded.model.tp.group.rank():
                continue
            moments = {kind: by_name[name] for kind, by_name in self.optimizer.moments.items()}
            for kind, rows in ({"weights": sharded.rows(name)} | moments).items():
                for offset, view in shard.pieces(rows, sharded.first_row(name)):
                    yield _Piece(
                        MetadataIndex(f"{kind}/{shard.stored_name}", offset), torch.Size(shard.whole_shape), view
                    )


def _key_of(index: MetadataIndex) -> str:
    return index.fqn if index.offset is None else f"{index.fqn} at {tuple(index.offset)}"


class _SavePlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        items = [WriteItem(MetadataIndex(COMMON_STATE), WriteItemType.BYTE_IO)]
        for piece in self.state_dict.values():
            if isinstance(piece, _Piece):
                data = TensorWriteData(piece.chunk, TensorProperties(piece.data.dtype), piece.whole_shape)
                items.append(WriteItem(piece.index, WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        found = self.state_dict[_key_of(index)]
        return found.data if isinstance(found, _Piece) else found


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: list[_Piece], folder: Path) -> None:
        super().__init__()
        self._pieces = {_key_of(piece.index): piece for piece in pieces}
        self._folder = folder

    def create_local_plan(self) -> dcp.LoadPlan:
        plan = super().create_local_plan()
        assert self.metadata
        for piece in self._pieces.values():
            key = piece.index.fqn
            stored: Any = self.metadata.state_dict_metadata[key]
            if stored.size != piece.whole_shape:
                raise UserError(f"{key} in {self._folder} has shape {tuple(stored.size)}, which is not this model's.")
            plan.items.extend(create_read_items_for_chunk_list(key, stored, [piece.chunk]))
        return plan

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[_key_of(index)].data
