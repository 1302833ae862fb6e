"""Files and folders that appear whole or not at all, also if the process is killed.

All that replaces or deletes in a user's folder is here. It deletes only what a `manifest` lists as ours, and only once
the successor is whole. A folder `hf` is written as `.hf.draft`. Its predecessor moves to `.hf.replaced`, gives up any
foreign files, moves to `.hf.old.draft` and is deleted there.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.storage import manifest

TMP_SUFFIX = ".draft"
_BACKUP_SUFFIX = ".replaced"
_TRASH_SUFFIX = f".old{TMP_SUFFIX}"


def tmp_path_of(path: Path) -> Path:
    """Returns the hidden path under which a file or folder is written."""
    return path.with_name(f".{path.name}{TMP_SUFFIX}")


def free_name(path: Path) -> Path:
    """Returns the first of `path`, `path.1`, `path.2` and so on that is not taken."""
    names = (path.with_name(f"{path.name}.{number}") if number else path for number in count())
    return next(name for name in names if not os.path.lexists(name))


def in_the_way(path: Path, reason: str, fix: str = "Move it, or set another output_dir.") -> UserError:
    """Returns the error for something of the user's that stands where we would write."""
    return UserError(f"{path} is in the way: {reason}. {fix}")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `RunError` that names the file, which a full disk's own error does not."""
    try:
        yield
    except OSError as error:
        culprit = error.filename2 or error.filename or path
        raise RunError(f"Could not write {culprit}: {error.strerror or error}.") from None


def write_text(file: Path, text: str) -> None:
    tmp_path = tmp_path_of(file)
    with naming(file):
        discard(tmp_path)
        with tmp_path.open("x", encoding="utf-8") as stream:
            stream.write(text)
        tmp_path.replace(file)


def check_room(folder: Path) -> None:
    """Refuses a folder that `atomic_dir` could not replace."""
    target = folder.resolve()
    parent = next(path for path in target.parents if path.exists())
    if os.path.ismount(target) or not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"{folder} cannot be written: a new folder beside {target} must be able to take its place.")
    reason = manifest.why_not_replaceable(target)
    if reason:
        raise in_the_way(folder, reason, "Move it, or choose another folder.")


@contextmanager
def atomic_dir(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to fill, which then takes the place of `folder`, or of the one that it links to."""
    check_room(folder)
    folder = folder.resolve()
    tmp_dir = tmp_path_of(folder)
    with naming(folder):
        recover(folder)
        tmp_dir.mkdir(parents=True)
        try:
            yield tmp_dir
            manifest.write(tmp_dir)
            sync(*tmp_dir.rglob("*"), tmp_dir)
        except BaseException:
            with suppress(OSError):
                discard(tmp_dir)
            raise
        _put_in_place(tmp_dir, folder)


def remove(folder: Path, replacement: Path | None = None) -> None:
    """Removes a folder of ours. Foreign files stay under its name."""
    folder.rename(_backup_of(folder))
    if replacement:
        replacement.rename(folder)
    _remove_backup(folder)


def recover(folder: Path) -> None:
    """Ends or undoes what a killed `atomic_dir` or `remove` had begun."""
    backup = _backup_of(folder)
    if backup.is_dir() and manifest.is_ours(folder):
        _remove_backup(folder)
    elif backup.is_dir():
        backup.rename(free_name(folder))
    discard(tmp_path_of(folder))
    discard(_trash_of(folder))


def remove_leftovers(folder: Path, *patterns: str) -> None:
    """Cleans up what a killed process left of the files and folders that match."""
    for pattern in patterns:
        for suffix in (_BACKUP_SUFFIX, _TRASH_SUFFIX, TMP_SUFFIX):
            for leftover in folder.glob(f".{pattern}{suffix}"):
                recover(folder / leftover.name[1:].removesuffix(suffix))


def discard(tmp_path: Path) -> None:
    """Deletes one of this module's hidden paths, with no check. No link is followed."""
    if tmp_path.is_symlink() or tmp_path.is_file():
        tmp_path.unlink()
    elif tmp_path.exists():
        shutil.rmtree(tmp_path)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _put_in_place(tmp_dir: Path, folder: Path) -> None:
    """Moves the new folder to `folder` or, failing that, to another name: it may be all that there is of a run."""
    try:
        reason = "it has become a link" if folder.is_symlink() else manifest.why_not_replaceable(folder)
        if reason:
            raise FileExistsError(reason)
        if folder.exists():
            remove(folder, replacement=tmp_dir)
        else:
            tmp_dir.rename(folder)
    except OSError as error:
        if not tmp_dir.exists():
            raise
        kept = tmp_dir.rename(free_name(folder.with_name(f"{folder.name}.new")))
        recover(folder)
        raise RunError(f"Could not replace {folder}: {error.strerror or error}. The new one is in {kept}.") from None


def _remove_backup(folder: Path) -> None:
    """Moves the backup's foreign files into `folder`, and deletes the rest."""
    backup = _backup_of(folder)
    for name in manifest.foreign_files(backup):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (backup / name).rename(free_name(folder / name))
    trash = _trash_of(folder)
    discard(trash)
    backup.rename(trash)
    discard(trash)


def _backup_of(folder: Path) -> Path:
    """Returns the path of a whole folder on its way out, which may hold foreign files."""
    return folder.with_name(f".{folder.name}{_BACKUP_SUFFIX}")


def _trash_of(folder: Path) -> Path:
    """Returns the path of a folder that is being deleted, which holds only our files."""
    return folder.with_name(f".{folder.name}{_TRASH_SUFFIX}")
