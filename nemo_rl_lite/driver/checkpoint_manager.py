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
    """Of that step."""


def read_state(checkpoint: Path) -> dict[str, Any]:
    state = json.loads((checkpoint / STATE).read_bytes())
    if state["format"] > FORMAT:
        raise UserError(f"{checkpoint} has format {state['format']}, and this release reads up to {FORMAT}. Upgrade.")
    return state


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


class CheckpointManager:
    def __init__(
        self,
        output_dir: Path,
        settings: CheckpointingConfig,
        identity: dict[str, Any],
        warn: Callable[[str], None],
        on_saved: Callable[[], None],
    ) -> None:
        self.folder, self.settings, self.identity = output_dir / "checkpoints", settings, identity
        self._warn, self._on_saved = warn, on_saved
        self._pending: Path | None = None
        self._spared: set[Path] = set()

    def complete(self) -> list[Path]:
        """Oldest first."""
        return [path for path in self._named() if _is_checkpoint(path)]

    @property
    def newest_step(self) -> int:
        return max(map(step_of, self.complete()), default=0)

    def check_room(self) -> None:
        """Refuses whatever has taken the name of a checkpoint to come."""
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            raise UserError(f"{self.folder} is in the way: it is no folder. Move it, or set another output_dir.")
        newest = self.newest_step
        if ahead := [path for path in self._named() if step_of(path) > newest]:
            raise UserError(f"{ahead[0]} is in the way: it is no checkpoint. Move it, or set another output_dir.")

    def newest_sound(self, of_shards: checksums.OfFiles | None = checksums.of_files) -> Path | None:
        self.recover()
        damaged: list[tuple[Path, Path]] = []
        for checkpoint in reversed(self.complete()):
            if file := checksums.first_damaged(checkpoint, of_shards):
                damaged.append((checkpoint, file))
                continue
            for bad, file in damaged:
                aside = atomic_files.free_name(self.folder.with_name("damaged_checkpoints") / bad.name)
                with atomic_files.naming(aside):
                    aside.parent.mkdir(exist_ok=True)
                    bad.rename(aside)
                self._warn(
                    f"{file} is damaged or missing. That checkpoint is now in {aside}, and an older one is used."
                )
            return checkpoint
        if damaged:
            raise RunError(
                f"{damaged[0][1]} is damaged or missing, and there is no older checkpoint. "
                "To start anew, set another output_dir."
            )
        return None

    def save(self, policy: Policy, progress: Progress) -> None:
        """Returns before the files are written."""
        self.finalize_pending_save(policy, wait=True)
        final = self._free_name(progress.step)
        draft = atomic_files.tmp_path_of(final)
        state = {"format": FORMAT, "progress": plain(asdict(progress)), "identity": self.identity}
        state["model_name"] = hub.pinned(policy.plan.model_name)
        with atomic_files.naming(draft):
            atomic_files.discard(draft)
            (draft / "model").mkdir(parents=True)
            atomic_files.write_text(draft / STATE, json.dumps(state, indent=2))
            save_config_and_tokenizer(policy.plan, policy.tokenizer, draft / "model")
        policy.training.start_saving(draft, final)
        self._pending = draft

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

    def outwait(self, patience: float) -> None:
        """For workers that can take no more calls, but may still be writing. Waits for as long as the files grow."""
        size, grown = None, time.monotonic()
        while self._pending and self._pending.exists() and time.monotonic() - grown < patience:
            with suppress(FileNotFoundError):  # it has got its name
                if size != (size := sum(file.stat().st_size for file in self._pending.iterdir())):
                    grown = time.monotonic()
            time.sleep(0.1)

    def abandon(self) -> None:
        """Once no worker is writing. It must not hide the error that ends a run."""
        self._pending = None
        try:
            self.recover()
        except RunError as error:
            self._warn(str(error))

    def recover(self) -> None:
        """A draft that was sealed is whole, and lacks only its name. Any other goes."""
        with atomic_files.naming(self.folder):
            for draft in self.folder.glob(f".step_*{atomic_files.TMP_SUFFIX}"):
                named = draft.with_name(draft.name[1:].removesuffix(atomic_files.TMP_SUFFIX))
                if NAME.fullmatch(named.name) and not draft.is_symlink() and manifest.is_ours(draft):
                    draft.rename(self._free_name(step_of(named)))
            atomic_files.remove_leftovers(self.folder, "step_*[0-9]")

    def prune(self) -> None:
        present = self.complete()
        ranked = sorted(reversed(present), key=self._badness) if self.settings.metric_name else present[::-1]
        for checkpoint in ranked[self.settings.keep_top_k :]:
            if checkpoint == present[-1] or checkpoint in self._spared:
                continue
            if reason := self._try_to_remove(checkpoint):
                self._spared.add(checkpoint)
                self._warn(f"{checkpoint} is past checkpointing.keep_top_k, but was not removed: {reason}.")

    def last_save_seconds(self) -> float | None:
        """From the first file of the newest checkpoint to its last."""
        with suppress(IndexError, OSError):
            newest = self.complete()[-1]
            return max(0.0, (newest / manifest.CHECKSUMS).stat().st_mtime - (newest / STATE).stat().st_mtime)
        return None

    def _try_to_remove(self, checkpoint: Path) -> str | None:
        """Returns why not."""
        if checkpoint.is_symlink():
            return "it is a link"
        try:
            if others := manifest.foreign_files(checkpoint):
                return f"it holds {others[0]}, which the run did not write"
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
    """Sound or damaged."""
    return any((path / name).exists() for name in (STATE, manifest.CHECKSUMS, manifest.FIRST_SHARD))
