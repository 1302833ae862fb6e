"""Folders that are built once, under a lock, and appear whole or not at all.

An entry is named by a hash of all that it is made from. A pointer, named by the settings alone, leads to the entry
that those settings last gave; a fast load follows it and so reads no source.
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
FACTS = "facts.json"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _sums(file: Path, whole: bool) -> dict[str, Any]:
    return {"probes": manifest.stamp(file)} | ({"crc": checksums.of_file(file)} if whole else {})


class Released(NamedTuple):
    """How a cache of format 1 knew the same entry."""

    name: Any
    content: Callable[[], Any]


class Cache:
    def __init__(self, settings: DataConfig) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo_rl_lite")
        self.folder = Path(settings.cache_dir or default).expanduser().absolute() / f"v{VERSION}"
        self.fast = settings.fast_cache_load
        self.not_rebuilt: list[str] = []
        """What was opened from a cache of format 1."""
        self.repaired: list[str] = []

    def entry(
        self,
        what: str,
        name: Any,
        content: Callable[[], Any],
        build: Callable[[Path], dict[str, Any]],
        released: Released | None = None,
    ) -> tuple[Path, dict[str, Any]]:
        """The entry's folder, and the facts that `build` returned when it filled that folder.

        An entry of format 1 may hold wrong tokens. It is opened only if it cannot be rebuilt.
        """
        pointer = self.folder / f"{digest(name)}.pointer"
        try:
            known = self.folder / pointer.read_text() if pointer.is_file() else None
            entry = known if self.fast else self.folder / digest(content())
            if not (entry and entry.is_dir()):
                old = self._of_format_1(released) if released else None
                if self.fast and not old:
                    raise UserError(self._cold(what))
                if old and not self._can_rebuild(content):
                    self.not_rebuilt.append(what)
                    return old, self._facts(old)
                entry = self.folder / digest(content()) if self.fast or not entry else entry
            if entry.is_dir() and not self._is_sound(entry):
                self._remove_damaged(entry, content)
                self.repaired.append(what)
                entry = self.folder / digest(content())
            if not entry.is_dir():
                self._build(what, entry, content, build)
            if entry != known and os.access(self.folder, os.W_OK):  # a read-only cache serves what it has
                draft = pointer.with_suffix(f".{os.urandom(8).hex()}")
                draft.write_text(entry.name)
                draft.replace(pointer)
            return entry, self._facts(entry)
        except OSError as error:
            raise UserError(f"The cache in {self.folder} cannot be used: {error}. See data.cache_dir.") from None

    def _of_format_1(self, released: Released) -> Path | None:
        folder = self.folder.with_name("v1")
        pointer = folder / f"{digest(released.name)}.pointer"
        if not pointer.is_file():
            return None
        entry = folder / (pointer.read_text() if self.fast else digest(released.content()))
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
            draft = entry.with_suffix(f".draft-{os.urandom(8).hex()}")
            draft.mkdir()
            try:
                facts = build(draft)
                if digest(content()) != entry.name:
                    raise UserError(
                        f"The files of {what} changed while they were read. Run again once they are complete."
                    )
                sizes = {file.name: file.stat().st_size for file in draft.iterdir() if file.is_file()}
                sums = {name: _sums(draft / name, whole=True) for name in manifest.names_in(draft)}
                (draft / FACTS).write_text(json.dumps(facts | {"sizes": sizes, "checksums": sums}))
                sync(*(draft / name for name in (*sizes, FACTS)))
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def _is_sound(self, entry: Path) -> bool:
        """A fast load only probes large files."""
        facts = manifest.json_object(entry / FACTS)
        try:
            return "sizes" in facts and all(
                _sums(entry / name, whole=not self.fast).items() <= sums.items()
                for name, sums in facts.get("checksums", {}).items()
            )
        except FileNotFoundError:
            return False

    def _remove_damaged(self, entry: Path, content: Callable[[], Any]) -> None:
        if not self._can_rebuild(content):
            raise UserError(
                f"The cache entry {entry} is damaged. Building it again needs its source, and a writable cache."
            )
        with FileLock(entry.with_suffix(".lock")):
            if entry.is_dir() and not self._is_sound(entry):  # another job may have been first
                shutil.rmtree(entry.rename(entry.with_suffix(f".draft-{os.urandom(8).hex()}")))

    def _facts(self, entry: Path) -> dict[str, Any]:
        try:
            facts = json.loads((entry / FACTS).read_bytes())
            if all((entry / name).stat().st_size == size for name, size in facts["sizes"].items()):
                return facts
        except (FileNotFoundError, ValueError):
            pass
        raise UserError(f"Files in the cache entry {entry} are missing or cut short. Delete that folder and run again.")

    def _cold(self, what: str) -> str:
        replaced = ("dry_run", "data.fast_cache_load")
        arguments = [word for word in sys.argv if word.lstrip("+").partition("=")[0] not in replaced]
        python = ["python"] if sys.argv[0].endswith(".py") else []
        command = shlex.join([*python, *arguments, "dry_run=true", "data.fast_cache_load=false"])
        return (
            f"data.fast_cache_load=true, but {self.folder} has no cache of {what} for these settings. "
            f"Build it first:\n    {command}"
        )
