"""Files and folders that appear whole or not at all, also if the process is killed.

All that replaces or deletes in a user's folder is here. It deletes only what `owned` knows to be ours, and only once
the successor is whole.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.storage import owned

DRAFT = ".draft"


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{DRAFT}")


def free_name(path: Path) -> Path:
    """Itself, or else the first of `name.1`, `name.2` and so on that is not taken."""
    names = (path.with_name(f"{path.name}.{number}") if number else path for number in count())
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A full disk's own error does not say which file."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {error.filename2 or error.filename or path}: {error.strerror or error}."
        ) from None


def write_text(file: Path, text: str) -> None:
    draft = draft_of(file)
    with naming(file):
        discard(draft)
        with draft.open("x", encoding="utf-8") as stream:
            stream.write(text)
        draft.replace(file)


def check_room(folder: Path) -> None:
    """Refuses a folder that `atomic_dir` could not replace."""
    place = folder.resolve()
    parent = next(path for path in place.parents if path.exists())
    if os.path.ismount(place) or not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"{folder} cannot be written: a new folder beside {place} must be able to take its place.")
    if reason := owned.obstacle(place):
        raise UserError(f"{folder} is in the way: {reason}. Move it, or choose another folder.")


@contextmanager
def atomic_dir(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to fill, which then takes the place of `folder`, or of the one that it links to."""
    check_room(folder)
    folder = folder.resolve()
    draft = draft_of(folder)
    with naming(folder):
        recover(folder)
        draft.mkdir(parents=True)
        try:
            yield draft
            owned.mark(draft)
            sync(*draft.rglob("*"), draft)
        except BaseException:
            with suppress(OSError):
                discard(draft)
            raise
        _put_in_place(draft, folder)


def remove(folder: Path, replacement: Path | None = None) -> None:
    """What others have put into it stays under its name."""
    folder.rename(_aside(folder))
    if replacement:
        replacement.rename(folder)
    _clear_aside(folder)


def recover(folder: Path) -> None:
    """Ends or undoes what a killed `atomic_dir` or `remove` had begun."""
    aside = _aside(folder)
    if aside.is_dir() and owned.is_ours(folder):
        _clear_aside(folder)
    elif aside.is_dir():
        aside.rename(free_name(folder))
    discard(draft_of(folder))
    discard(_waste(folder))


def remove_drafts(folder: Path, *patterns: str) -> None:
    """What a killed process left of the files and folders that match."""
    for pattern in patterns:
        for suffix in (".replaced", f".old{DRAFT}", DRAFT):
            for left in folder.glob(f".{pattern}{suffix}"):
                recover(folder / left.name[1:].removesuffix(suffix))


def discard(draft: Path) -> None:
    """Only for the hidden names of this module. No link is followed."""
    if draft.is_symlink() or draft.is_file():
        draft.unlink()
    elif draft.exists():
        shutil.rmtree(draft)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _put_in_place(draft: Path, folder: Path) -> None:
    """If that fails, the new folder is kept under another name: it may be all that there is of a run."""
    try:
        if reason := "it has become a link" if folder.is_symlink() else owned.obstacle(folder):
            raise FileExistsError(reason)
        if folder.exists():
            remove(folder, replacement=draft)
        else:
            draft.rename(folder)
    except OSError as error:
        if not draft.exists():
            raise
        kept = draft.rename(free_name(folder.with_name(f"{folder.name}.new")))
        recover(folder)
        raise RunError(f"Could not replace {folder}: {error.strerror or error}. The new one is in {kept}.") from None


def _clear_aside(folder: Path) -> None:
    aside = _aside(folder)
    for name in owned.strangers(aside):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (aside / name).rename(free_name(folder / name))
    discard(_waste(folder))
    discard(aside.rename(_waste(folder)))


def _aside(folder: Path) -> Path:
    """A whole folder on its way out, which may hold others' files."""
    return folder.with_name(f".{folder.name}.replaced")


def _waste(folder: Path) -> Path:
    """One that holds only ours."""
    return draft_of(folder.with_name(f"{folder.name}.old"))
