"""Cache entries: folders that are built once, under a lock, and appear atomically.

An entry is named by a hash of all its inputs. A pointer file, named by a hash of the settings alone, leads to the entry
that those settings last gave. `data.fast_cache_load` follows the pointer, and so reads no source.
"""

import hashlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.storage import checksums, manifest
from nemo_rl_lite.storage.atomic_files import sync

VERSION = 2
"""Raise it with any change to the files, or to the tokens and masks that a row gives."""
METADATA_FILE = "facts.json"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _checksums(file: Path, whole: bool) -> dict[str, Any]:
    sums: dict[str, Any] = {"probes": manifest.stamp(file)}
    if whole:
        sums["crc"] = checksums.of_file(file)
    return sums


class LegacyKey(NamedTuple):
    """The `name` and `content` under which a cache of format 1 stored the same entry."""

    name: Any
    content: Callable[[], Any]


class Cache:
    """The cache folder, which holds tokenizers and tokenised sources."""

    def __init__(self, settings: DataConfig) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo_rl_lite")
        self.folder = Path(settings.cache_dir or default).expanduser().absolute() / f"v{VERSION}"
        self.fast = settings.fast_cache_load
        self.not_rebuilt: list[str] = []
        """What was opened from a cache of format 1."""
        self.repaired: list[str] = []
        """What was found damaged, and built again."""

    def entry(
        self,
        what: str,
        name: Any,
        content: Callable[[], Any],
        build: Callable[[Path], dict[str, Any]],
        legacy: LegacyKey | None = None,
    ) -> tuple[Path, dict[str, Any]]:
        """Returns the entry's folder, and the metadata that `build` returned when it filled that folder.

        `what` names the entry in messages, `name` is the pointer's key, and `content` returns the entry's key.
        An entry of format 1 may hold wrong tokens, so it is opened only if it cannot be rebuilt.
        """
        pointer = self.folder / f"{digest(name)}.pointer"
        try:
            last_used = self.folder / pointer.read_text() if pointer.is_file() else None
            entry = last_used if self.fast else self.folder / digest(content())
            if entry is None or not entry.is_dir():
                old_entry = self._find_in_format_1(legacy) if legacy else None
                if self.fast and not old_entry:
                    raise UserError(self._not_cached_message(what))
                if old_entry and not self._can_rebuild(content):
                    self.not_rebuilt.append(what)
                    return old_entry, self._metadata(old_entry)
                if self.fast or entry is None:
                    entry = self.folder / digest(content())
            if entry.is_dir() and not self._is_intact(entry):
                self._remove_damaged(entry, content)
                self.repaired.append(what)
                entry = self.folder / digest(content())
            if not entry.is_dir():
                self._build(what, entry, content, build)
            if entry != last_used and os.access(self.folder, os.W_OK):  # a read-only cache serves what it has
                tmp_file = pointer.with_suffix(f".{os.urandom(8).hex()}")
                tmp_file.write_text(entry.name)
                tmp_file.replace(pointer)
            return entry, self._metadata(entry)
        except OSError as error:
            raise UserError(f"The cache in {self.folder} cannot be used: {error}. See data.cache_dir.") from None

    def _find_in_format_1(self, legacy: LegacyKey) -> Path | None:
        folder = self.folder.with_name("v1")
        pointer = folder / f"{digest(legacy.name)}.pointer"
        if not pointer.is_file():
            return None
        entry = folder / (pointer.read_text() if self.fast else digest(legacy.content()))
        return entry if entry.is_dir() else None

    def _can_rebuild(self, content: Callable[[], Any]) -> bool:
        try:
            content()
        except UserError:  # a fast load needs no source, so they may be gone
            return False
        return os.access(self.folder if self.folder.is_dir() else self.folder.parent, os.W_OK)

    def _build(
        self, what: str, entry: Path, content: Callable[[], Any], build: Callable[[Path], dict[str, Any]]
    ) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            if sys.stderr.isatty():
                print(f"Waiting for another job to prepare {what}", file=sys.stderr)
            held = lock.acquire()
        with held:
            if entry.is_dir():
                return
            for abandoned in self.folder.glob(f"{entry.name}.draft-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            tmp_dir = entry.with_suffix(f".draft-{os.urandom(8).hex()}")
            tmp_dir.mkdir()
            try:
                metadata = build(tmp_dir)
                if digest(content()) != entry.name:
                    raise UserError(
                        f"The files of {what} changed while they were read. Run again once they are complete."
                    )
                sizes = {file.name: file.stat().st_size for file in tmp_dir.iterdir() if file.is_file()}
                sums = {name: _checksums(tmp_dir / name, whole=True) for name in manifest.names_in(tmp_dir)}
                (tmp_dir / METADATA_FILE).write_text(json.dumps(metadata | {"sizes": sizes, "checksums": sums}))
                sync(*(tmp_dir / name for name in (*sizes, METADATA_FILE)))
                tmp_dir.rename(entry)
            finally:
                shutil.rmtree(tmp_dir, ignore_errors=True)

    def _is_intact(self, entry: Path) -> bool:
        """Compares the files with their stored checksums. A fast load reads only parts of large files."""
        metadata = manifest.json_object(entry / METADATA_FILE)
        if "sizes" not in metadata:
            return False
        for name, stored in metadata.get("checksums", {}).items():
            try:
                found = _checksums(entry / name, whole=not self.fast)
            except FileNotFoundError:
                return False
            if not found.items() <= stored.items():
                return False
        return True

    def _remove_damaged(self, entry: Path, content: Callable[[], Any]) -> None:
        if not self._can_rebuild(content):
            raise UserError(
                f"The cache entry {entry} is damaged. Building it again needs its source, and a writable cache."
            )
        with FileLock(entry.with_suffix(".lock")):
            if entry.is_dir() and not self._is_intact(entry):  # another job may have been first
                shutil.rmtree(entry.rename(entry.with_suffix(f".draft-{os.urandom(8).hex()}")))

    def _metadata(self, entry: Path) -> dict[str, Any]:
        try:
            metadata = json.loads((entry / METADATA_FILE).read_bytes())
            if all((entry / name).stat().st_size == size for name, size in metadata["sizes"].items()):
                return metadata
        except (FileNotFoundError, ValueError):
            pass
        raise UserError(f"Files in the cache entry {entry} are missing or cut short. Delete that folder and run again.")

    def _not_cached_message(self, what: str) -> str:
        replaced = ("dry_run", "data.fast_cache_load")
        arguments = [word for word in sys.argv if word.lstrip("+").partition("=")[0] not in replaced]
        python = ["python"] if sys.argv[0].endswith(".py") else []
        command = shlex.join([*python, *arguments, "dry_run=true", "data.fast_cache_load=false"])
        return (
            f"data.fast_cache_load=true, but {self.folder} has no cache of {what} for these settings. "
            f"Build it first:\n    {command}"
        )
