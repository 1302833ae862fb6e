"""A rank's part of a checkpoint, written through Megatron-core's distributed checkpointing while training goes on."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from nemo_rl_lite.errors import RunError
from nemo_rl_lite.storage import atomic_files
from nemo_rl_lite.worker.checkpoint_files import HALF_UPDATED, BackgroundWriter, check_keys
from nemo_rl_lite.worker.megatron.compat import DeferredSave
from nemo_rl_lite.worker.megatron.optimizer import Optimizer
from nemo_rl_lite.worker.megatron.weight_map import ShardSpec

type Offset = tuple[int, ...]


class Checkpointer:
    """Saves this rank's shards in a background thread, one checkpoint at a time, and loads them in any layout."""

    def __init__(self, model: torch.nn.Module, optimizer: Optimizer, weight_map: Iterable[ShardSpec]) -> None:
        self.model = model
        self.optimizer = optimizer
        self.weight_map = list(weight_map)
        self.writer = BackgroundWriter()

    def start_saving(self, tmp_dir: Path, final_dir: Path) -> None:
        """Returns once the state is copied to host memory."""
        if self.optimizer.is_stepping:
            raise RunError(HALF_UPDATED)
        state: dict[str, Any] = {"updates": self.optimizer.updates, "tensors": {}}
        for index, piece in enumerate(self._pieces()):
            piece.data = piece.data.to("cpu", copy=True)
            state["tensors"][index] = piece
        strategy = DeferredSave()
        with atomic_files.naming(tmp_dir):
            dist_checkpointing.save(state, str(tmp_dir), strategy, validate_access_integrity=False)
        self.writer.start(strategy.state_dict, DeferredSave.planner(), tmp_dir, final_dir)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        pieces = list(self._pieces())
        check_keys(folder, [piece.key for piece in pieces], are_all=False)
        views = [piece.data for piece in pieces]
        wanted = {"tensors": dict(enumerate(pieces))}
        loaded = dist_checkpointing.load(wanted, str(folder), validate_access_integrity=False)
        for index, view in enumerate(views):
            view.copy_(loaded["tensors"][index])
        self.optimizer.finish_load(loaded["updates"])

    def _pieces(self) -> Iterator[ShardedTensor]:
        """Yields each rectangle of a stored tensor that this rank owns. Its `data` is a view of the live tensor."""
        tp_rank = parallel_state.get_tensor_model_parallel_rank()
        for spec in self.weight_map:
            parameter = self.model.get_parameter(spec.parameter)
            shard_start, shards = self.optimizer.shard_of(parameter)
            replica_id = tp_rank if spec.replicated else 0  # only replica 0 is written
            if spec.is_tied_copy:
                replica_id += 1
            if not parameter.requires_grad:  # a frozen router or its bias, which the export needs
                shards = {"weights": parameter.data.view(-1)}
                replica_id += parallel_state.get_data_parallel_rank(with_context_parallel=True)
            for kind, shard in shards.items():
                for offset, rectangle in _rectangles(shard, shard_start, parameter.shape):
                    for hf_offset, view in _hf_pieces(spec, offset, rectangle):
                        yield ShardedTensor(
                            key=f"{kind}/{spec.name}",
                            data=view,
                            dtype=view.dtype,
                            local_shape=tuple(view.shape),
                            global_shape=spec.shape,
                            global_offset=hf_offset,
                            axis_fragmentations=None,
                            replica_id=replica_id,
                        )


def _rectangles(shard: Tensor, shard_start: int, shape: tuple[int, ...]) -> Iterator[tuple[Offset, Tensor]]:
    """Cuts a shard of a flattened parameter into the end of one matrix row, whole rows, and the start of another."""
    if len(shape) == 1:
        yield (shard_start,), shard
        return
    if len(shape) == 3:  # a convolution's [channels, 1, width]
        for (row, column), rectangle in _rectangles(shard, shard_start, shape[::2]):
            yield (row, 0, column), rectangle[:, None]
        return
    width = shape[1]
    body_start = min(len(shard), -shard_start % width)
    body_stop = body_start + (len(shard) - body_start) // width * width
    for start, stop in pairwise([0, body_start, body_stop, len(shard)]):
        if start < stop:
            yield divmod(shard_start + start, width), shard[start:stop].view(-1, min(width, stop - start))


def _hf_pieces(spec: ShardSpec, offset: Offset, rectangle: Tensor) -> Iterator[tuple[Offset, Tensor]]:
    """Yields the parts of a parameter's rectangle that belong to one Hugging Face tensor, with their offsets there."""
    dim = spec.dim
    for hf_start, local_start, length in spec.slices:
        start = max(local_start, offset[dim])
        stop = min(local_start + length, offset[dim] + rectangle.shape[dim])
        if start < stop:
            hf_offset = (*offset[:dim], hf_start + start - local_start, *offset[dim + 1 :])
            yield hf_offset, rectangle.narrow(dim, start - offset[dim], stop - start)
