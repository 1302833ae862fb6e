"""The folder `checkpoints/`: which to resume from, when one is complete, and which to keep."""

import json
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from nemo_rl_lite.config.settings import CheckpointingConfig
from nemo_rl_lite.driver.model_folder import save_config_and_tokenizer
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.source import RolloutSource
from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.storage import atomic_files, checksums, manifest
from nemo_rl_lite.storage.plain import plain

FORMAT = 1
STATE = "checkpoint.json"
NAME = re.compile(r"step_\d+")


@dataclass
class Progress:
    """All that the driver needs in order to go on. The schedule and the samples' seeds follow from it."""

    step: int = 0
    batches_taken: int = 0
    skipped_in_a_row: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of that step."""


def read_state(checkpoint: Path) -> dict[str, Any]:
    state = json.loads((checkpoint / STATE).read_bytes())
    if state["format"] > FORMAT:
        raise UserError(f"{checkpoint} has format {state['format']}, and this release reads up to {FORMAT}. Upgrade.")
    return state


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


class CheckpointManager:
    """Saves checkpoints in the background, finds the one to resume from, and prunes the others."""

    def __init__(
        self,
        output_dir: Path,
        settings: CheckpointingConfig,
        identity: dict[str, Any],
        warn: Callable[[str], None],
        on_saved: Callable[[], None],
    ) -> None:
        self.folder = output_dir / "checkpoints"
        self.settings = settings
        self.identity = identity
        self._warn = warn
        self._on_saved = on_saved
        self.rollouts: RolloutSource | None = None
        """That of the run under way, if it samples."""
        self._pending: Path | None = None
        """The temporary folder of the checkpoint that the workers are writing."""
        self._unremovable: set[Path] = set()

    def complete(self) -> list[Path]:
        """Returns the checkpoints that were written to the end, oldest first."""
        return [path for path in self._named() if _is_checkpoint(path)]

    @property
    def newest_step(self) -> int:
        return max(map(step_of, self.complete()), default=0)

    def check_room(self) -> None:
        """Refuses whatever has taken the name of a checkpoint to come."""
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            raise UserError(f"{self.folder} is in the way: it is no folder. Move it, or set another output_dir.")
        newest = self.newest_step
        ahead = [path for path in self._named() if step_of(path) > newest]
        if ahead:
            raise UserError(f"{ahead[0]} is in the way: it is no checkpoint. Move it, or set another output_dir.")

    def newest_intact(self, of_shards: checksums.OfFiles | None = checksums.of_files) -> Path | None:
        """Returns the newest checkpoint whose checksums hold, and moves the damaged ones after it aside."""
        self.recover()
        damaged_file_of: dict[Path, Path] = {}
        for checkpoint in reversed(self.complete()):
            damaged_file = checksums.first_damaged(checkpoint, of_shards)
            if not damaged_file:
                for damaged, file in damaged_file_of.items():
                    self._move_aside(damaged, file)
                return checkpoint
            damaged_file_of[checkpoint] = damaged_file
        if damaged_file_of:
            newest_file = next(iter(damaged_file_of.values()))
            raise RunError(
                f"{newest_file} is damaged or missing, and there is no older checkpoint. "
                "To start anew, set another output_dir."
            )
        return None

    def prepare_to_save(self) -> None:
        """Waits for the batches that were sampled ahead. A save holds only those that were waited for."""
        if self.rollouts:
            self.rollouts.prepare_to_save()

    def save(self, policy: Policy, progress: Progress) -> None:
        """Starts a save, and returns before the files are written."""
        self.finalize_pending_save(policy, wait=True)
        final = self._free_name(progress.step)
        tmp_dir = atomic_files.tmp_path_of(final)
        state = {
            "format": FORMAT,
            "progress": plain(asdict(progress)),
            "identity": self.identity,
            "model_name": hub.pinned(policy.plan.model_name),
            "backend": policy.plan.settings.policy.backend.name,
            "runs_remote_code": bool(policy.plan.traced and policy.plan.traced.runs_remote_code),
        }
        with atomic_files.naming(tmp_dir):
            atomic_files.discard(tmp_dir)
            (tmp_dir / "model").mkdir(parents=True)
            atomic_files.write_text(tmp_dir / STATE, json.dumps(state, indent=2))
            save_config_and_tokenizer(policy.plan, policy.tokenizer, tmp_dir / "model")
            if self.rollouts:
                self.rollouts.save(tmp_dir, progress.batches_taken)
        policy.training.start_saving(tmp_dir, final)
        self._pending = tmp_dir

    def finalize_pending_save(self, policy: Policy, wait: bool, prunes: bool = True) -> None:
        """Once the newest is complete, and never before, removes those that are not to be kept."""
        if not self._pending:
            return
        try:
            is_saved = policy.training.is_saved(wait)
        except RunError:
            if policy.workers.is_sound:  # the writing failed, and has ended
                self.abandon()
            raise
        if is_saved:
            self._pending = None
            self._on_saved()
            if prunes:
                self.prune()

    def wait_while_growing(self, patience: float) -> None:
        """Waits for workers that can take no more calls, but may still be writing the pending checkpoint."""
        last_size = None
        last_growth = time.monotonic()
        while self._pending and self._pending.exists() and time.monotonic() - last_growth < patience:
            with suppress(FileNotFoundError):  # it has got its final name
                size = sum(file.stat().st_size for file in self._pending.iterdir())
                if size != last_size:
                    last_size = size
                    last_growth = time.monotonic()
            time.sleep(0.1)

    def abandon(self) -> None:
        """Gives up the pending save, once no worker is writing. It must not hide the error that ends a run."""
        self._pending = None
        try:
            self.recover()
        except RunError as error:
            self._warn(str(error))

    def recover(self) -> None:
        """Gives a temporary folder its final name if its manifest was written, and removes it otherwise."""
        with atomic_files.naming(self.folder):
            for tmp_dir in self.folder.glob(f".step_*{atomic_files.TMP_SUFFIX}"):
                named = tmp_dir.with_name(tmp_dir.name[1:].removesuffix(atomic_files.TMP_SUFFIX))
                if NAME.fullmatch(named.name) and not tmp_dir.is_symlink() and manifest.is_ours(tmp_dir):
                    tmp_dir.rename(self._free_name(step_of(named)))
            atomic_files.remove_leftovers(self.folder, "step_*[0-9]")

    def prune(self) -> None:
        """Removes the checkpoints past `keep_top_k`, but never the newest."""
        present = self.complete()
        ranked = present[::-1]
        if self.settings.metric_name:
            ranked.sort(key=self._badness)
        for checkpoint in ranked[self.settings.keep_top_k or len(ranked) :]:
            if checkpoint == present[-1] or checkpoint in self._unremovable:
                continue
            reason = self._try_to_remove(checkpoint)
            if reason:
                self._unremovable.add(checkpoint)
                self._warn(f"{checkpoint} is past checkpointing.keep_top_k, but was not removed: {reason}.")

    def last_save_seconds(self) -> float | None:
        """Returns the time from the newest checkpoint's first file to its last, if there is one."""
        with suppress(IndexError, OSError):
            newest = self.complete()[-1]
            return max(0.0, (newest / manifest.CHECKSUMS).stat().st_mtime - (newest / STATE).stat().st_mtime)
        return None

    def _move_aside(self, checkpoint: Path, file: Path) -> None:
        aside = atomic_files.free_name(self.folder.with_name("damaged_checkpoints") / checkpoint.name)
        with atomic_files.naming(aside):
            aside.parent.mkdir(exist_ok=True)
            checkpoint.rename(aside)
        self._warn(f"{file} is damaged or missing. That checkpoint is now in {aside}, and an older one is used.")

    def _try_to_remove(self, checkpoint: Path) -> str | None:
        """Returns None, or the reason why the checkpoint was left."""
        if checkpoint.is_symlink():
            return "it is a link"
        try:
            foreign = manifest.foreign_files(checkpoint)
            if foreign:
                return f"it holds {foreign[0]}, which the run did not write"
            atomic_files.remove(checkpoint)
        except OSError as error:
            return str(error)
        return None

    def _named(self) -> list[Path]:
        return sorted((path for path in self.folder.glob("step_*") if NAME.fullmatch(path.name)), key=step_of)

    def _free_name(self, step: int) -> Path:
        """`step_7`, or `step_07` if something has taken that name since the run began."""
        names = (self.folder / f"step_{'0' * zeros}{step}" for zeros in count())
        return next(name for name in names if not os.path.lexists(name))

    def _badness(self, checkpoint: Path) -> float:
        metrics = manifest.json_object(checkpoint / STATE).get("progress", {}).get("metrics", {})
        value = metrics.get(self.settings.metric_name)
        if value is None or math.isnan(value):
            return math.inf
        return -value if self.settings.ranks_highest_first else value


def _is_checkpoint(path: Path) -> bool:
    """Whether the folder is a checkpoint, be it intact or damaged."""
    return any((path / name).exists() for name in (STATE, manifest.CHECKSUMS, manifest.FIRST_SHARD))
