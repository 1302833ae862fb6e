"""A rank's part of a checkpoint, written through Megatron-core's distributed checkpointing while training goes on.

Tensors are stored under their Hugging Face names and shapes, as `weights/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME`,
all in float32. So the format knows no layout, and a rank writes and reads only its own shard of the optimizer.
"""

import copyreg
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as strategies
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties

from nemo_rl_lite.errors import RunError
from nemo_rl_lite.storage import atomic_files, checksums
from nemo_rl_lite.worker.megatron.distributed import new_host_group
from nemo_rl_lite.worker.megatron.optimizer import Optimizer
from nemo_rl_lite.worker.megatron.weight_map import ShardSpec

# A checkpoint's index pickles these. torch 2.16 gives them a further field, and 2.11 then cannot read the file.
copyreg.pickle(TensorProperties, lambda properties: (TensorProperties, (properties.dtype,)))


class Checkpointer:
    def __init__(self, model: torch.nn.Module, optimizer: Optimizer, mapping: Iterable[ShardSpec]) -> None:
        self.model, self.optimizer, self.mapping = model, optimizer, list(mapping)
        self._group = new_host_group()  # the writing thread must not share the trainer's
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._draft: Path | None = None

    def start_saving(self, draft: Path, final: Path) -> None:
        """Returns once the state is copied to host memory. The first rank renames the folder when all is on disk."""
        if self.optimizer.is_stepping:
            raise RunError("An update failed halfway, and the weights are those of no step.")
        state: dict[str, Any] = {"updates": self.optimizer.updates, "tensors": {}}
        for index, (stored, _) in enumerate(self._pieces()):
            stored.data = stored.data.to("cpu", copy=True)
            state["tensors"][index] = stored
        strategy = _DeferredSave()
        with atomic_files.naming(draft):
            dist_checkpointing.save(state, str(draft), strategy, validate_access_integrity=False)
        self._draft, self._writing = draft, self._thread.submit(self._write, strategy.tensors, draft, final)

    def progress(self) -> tuple[int, int]:
        """Changes for as long as this rank's part is being written or checked. Any thread may ask."""
        written = 0
        if self._draft and self._writing:
            with suppress(OSError):  # the folder has got its name
                written = sum(file.stat().st_size for file in self._own_shards(self._draft))
        return written, checksums.blocks_read

    def is_saved(self, wait: bool) -> bool:
        if self._writing and (wait or self._writing.done()):
            try:
                self._writing.result()
            finally:
                self._writing = None
        return self._writing is None

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        pieces = list(self._pieces())
        wanted = {"tensors": {index: stored for index, (stored, _) in enumerate(pieces)}}
        loaded = dist_checkpointing.load(wanted, str(folder), validate_access_integrity=False)
        for index, (_, view) in enumerate(pieces):
            view.copy_(loaded["tensors"][index])
        self.optimizer.restored(loaded["updates"])

    def _write(self, tensors: dict[str, Any], draft: Path, final: Path) -> None:
        rank = dist.get_rank()
        planner = strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(draft), planner=planner, process_group=self._group)
        except dcp.CheckpointException as failed:
            culprit, (error, _) = min(failed.failures.items())
            # PyTorch reports a failed write as a wrong position in its archive.
            disk = os.statvfs(draft)
            reason = f"{str(error).splitlines()[0]} ({disk.f_bavail * disk.f_frsize / 2**30:.1f} GiB are free)"
            raise RunError(f"Could not write {draft / f'__{culprit}_0.distcp'}: {reason}") from None
        tensors.clear()
        known: list[Any] = [None] * self._group.size()
        dist.all_gather_object(known, checksums.of_files(draft, self._own_shards(draft)), self._group)
        if rank == 0:
            with atomic_files.naming(draft):
                checksums.write_checksums(draft, {name: value for part in known for name, value in part.items()})
                draft.rename(final)  # which may be its own name
                atomic_files.sync(final.parent)

    def _own_shards(self, draft: Path) -> Iterator[Path]:
        return draft.glob(f"__{dist.get_rank()}_*{checksums.SHARD}")

    def _pieces(self) -> Iterator[tuple[ShardedTensor, Tensor]]:
        """Each rectangle of a stored tensor that this rank owns, with the view of the optimizer's that holds it."""
        tp_rank = parallel_state.get_tensor_model_parallel_rank()
        for mapped in self.mapping:
            parameter = self.model.get_parameter(mapped.parameter)
            first, shards = self.optimizer.shard_of(parameter)
            replica = (tp_rank if mapped.replicated else 0) + mapped.is_copy
            if not parameter.requires_grad:  # a frozen router or its bias, which the export needs
                shards = {"weights": parameter.data.view(-1)}
                replica += parallel_state.get_data_parallel_rank(with_context_parallel=True)
            for kind, shard in shards.items():
                for offset, view in _rectangles(shard, first, parameter.shape):
                    for start, local, length in mapped.runs:
                        dim = mapped.dim
                        low, high = max(local, offset[dim]), min(local + length, offset[dim] + view.shape[dim])
                        if low < high:
                            part = view.narrow(dim, low - offset[dim], high - low)
                            place = (*offset[:dim], start + low - local, *offset[dim + 1 :])
                            key = f"{kind}/{mapped.name}"
                            layout = tuple(part.shape), mapped.shape, place, None
                            yield ShardedTensor(key, part, part.dtype, *layout, replica_id=replica), part


class _DeferredSave(strategies.TorchDistSaveShardedStrategy):
    """Stops before the writing. Megatron's own background writer needs a further package, and a GPU."""

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path) -> None:
        by_key, *_ = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        self.tensors = strategies.mcore_to_pyt_state_dict(by_key, False)


def _rectangles(shard: Tensor, first: int, shape: torch.Size) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """A run of a flattened matrix is the end of one row, whole rows, and the start of another."""
    if len(shape) == 1:
        yield (first,), shard
        return
    width = shape[1]
    head = min(len(shard), -first % width)
    body = (len(shard) - head) // width * width
    for start, stop in ((0, head), (head, head + body), (head + body, len(shard))):
        if start < stop:
            yield divmod(first + start, width), shard[start:stop].view(-1, min(width, stop - start))
