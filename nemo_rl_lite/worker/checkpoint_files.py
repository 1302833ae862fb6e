"""A checkpoint's files, which both backends write and read through `torch.distributed.checkpoint`.

Tensors are stored under their Hugging Face names and shapes, as `weights/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME`,
all in float32. So the format knows no layout, and a rank writes and reads only its own shard of the optimizer.
"""

import os
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.storage import atomic_files, checksums
from nemo_rl_lite.worker.ops.process import new_host_group
from nemo_rl_lite.worker.ops.torch_compat import keep_checkpoint_metadata_portable

MOMENTS = ("exp_avg", "exp_avg_sq")
HALF_UPDATED = "An update failed halfway, and the weights are those of no step."

keep_checkpoint_metadata_portable()


def check_keys(folder: Path, wanted: Collection[str], are_all: bool) -> None:
    """Refuses a checkpoint that lacks one of the keys. If they `are_all` of the run's, it may train no others."""
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    unmatched = {key for key in wanted if key not in stored}
    if are_all:
        unmatched |= {key for key in stored if key.startswith(f"{MOMENTS[0]}/") and key not in wanted}
    if unmatched:
        raise UserError(
            f"{folder} does not hold the tensors that this run trains: they differ in {min(unmatched)}. The backends "
            "name some models' tensors differently, so resume it on the one that wrote it, or export it."
        )


class BackgroundWriter:
    """Writes this rank's part in a thread, one checkpoint at a time. All ranks must make one."""

    def __init__(self) -> None:
        self._group = new_host_group()  # the writing thread must not share the trainer's
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._tmp_dir: Path | None = None

    def start(self, tensors: dict[str, Any], planner: Any, tmp_dir: Path, final_dir: Path) -> None:
        """`tensors` must be copies in host memory. The first rank renames the folder when all is on disk."""
        self._tmp_dir = tmp_dir
        self._writing = self._thread.submit(self._write, tensors, planner, tmp_dir, final_dir)

    def progress(self) -> tuple[int, int]:
        """Returns counters that change while this rank's files are being written or checked. Any thread may ask."""
        written = 0
        if self._tmp_dir and self._writing:
            with suppress(OSError):  # the folder has got its name
                written = sum(file.stat().st_size for file in self._local_files(self._tmp_dir))
        return written, checksums.blocks_read

    def is_saved(self, wait: bool) -> bool:
        if self._writing and (wait or self._writing.done()):
            try:
                self._writing.result()
            finally:
                self._writing = None
        return self._writing is None

    def _write(self, tensors: dict[str, Any], planner: Any, tmp_dir: Path, final_dir: Path) -> None:
        rank = dist.get_rank()
        try:
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(tmp_dir), planner=planner, process_group=self._group)
        except dcp.CheckpointException as failed:
            failed_rank, (error, _) = min(failed.failures.items())
            # PyTorch reports a failed write as a wrong position in its archive.
            disk = os.statvfs(tmp_dir)
            reason = f"{str(error).splitlines()[0]} ({disk.f_bavail * disk.f_frsize / 2**30:.1f} GiB are free)"
            raise RunError(f"Could not write {tmp_dir / f'__{failed_rank}_0.distcp'}: {reason}") from None
        tensors.clear()
        checksums_by_rank: list[Any] = [None] * self._group.size()
        dist.all_gather_object(checksums_by_rank, checksums.of_files(tmp_dir, self._local_files(tmp_dir)), self._group)
        if rank == 0:
            merged = {name: value for rank_checksums in checksums_by_rank for name, value in rank_checksums.items()}
            with atomic_files.naming(tmp_dir):
                checksums.write_checksums(tmp_dir, merged)
                tmp_dir.rename(final_dir)  # which may be its own name
                atomic_files.sync(final_dir.parent)

    def _local_files(self, tmp_dir: Path) -> Iterator[Path]:
        return tmp_dir.glob(f"__{dist.get_rank()}_*{checksums.SHARD}")
