"""Which of the files in a folder, or of those that a glob matches, belong to a split."""

import re
from pathlib import Path
from typing import NamedTuple

from nemo_rl_lite.data.row import Note
from nemo_rl_lite.errors import UserError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_SPLIT_WORDS = {
    "train": {"train", "training", "trainset"},
    "validation": {"validation", "valid", "val", "dev", "eval", "evaluation", "valset", "devset", "evalset"},
    "test": {"test", "testing", "testset", "holdout", "heldout"},
}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}  # written by `datasets`


class Selection(NamedTuple):
    """The files of one split."""

    files: list[Path]
    notes: list[Note]
    """Notes about the files that are left out."""


def compression(file: Path) -> str | None:
    return file.suffix.lower() if file.suffix.lower() in COMPRESSIONS else None


def file_format(file: Path) -> str | None:
    suffix = (Path(file.stem) if compression(file) else file).suffix.lower()
    return suffix if suffix in FORMATS else None


def data_files(paths: list[Path]) -> list[Path]:
    return sorted(path for path in paths if file_format(path) and path.name not in _METADATA and not path.is_dir())


def select(root: Path, files: list[Path], role: str, split: str | None) -> Selection:
    """Chooses a split's files. It never takes a held-out file beside others, or the same rows in two formats."""
    splits = {file.relative_to(root): _split_of(file.relative_to(root)) for file in files}
    present = set(splits.values())
    chosen = _files_of_split(splits, role, split)
    if not chosen:
        raise UserError(
            f"No file in {root} is named for the split {split or role!r}; its splits are: "
            f"{', '.join(name for name in _SPLIT_WORDS if name in present) or 'none'}. "
            f"Set data.{role}.split, or name the files."
        )
    read = _one_format_each(chosen)
    others = sorted(set(splits) - set(chosen))
    of_other_splits = [name for name in others if splits[name] or split]
    unnamed = [name for name in others if not splits[name] and not split]
    copies = sorted(set(chosen) - set(read))
    notes = []
    if of_other_splits:
        notes.append(Note(f"not read, as of other splits: {listed(of_other_splits)}"))
    if unnamed:
        notes.append(Note(f"not read, as named for no split: {listed(unnamed)}", is_warning=role == "train"))
    if copies:
        notes.append(Note(f"not read, as the same name in another format: {listed(copies)}", is_warning=True))
    if role == "train" and split is None and present <= {"validation", "test"}:
        text = f"files named as held out are trained, as there are no others: {listed(read)}"
        notes.append(Note(text, is_warning=True))
    return Selection([root / name for name in read], notes)


def _files_of_split(splits: dict[Path, str | None], role: str, split: str | None) -> list[Path]:
    """`splits` has, for each file, the standard split that its path names."""
    present = set(splits.values())
    if split is None and (len(present) == 1 or (role == "train" and present <= {"train", None})):
        return list(splits)
    wanted = split or role
    standard = next((name for name, words in _SPLIT_WORDS.items() if wanted.lower() in words), None)
    if not standard:
        return [name for name in splits if _words(wanted) <= _words(str(name))]
    chosen = [name for name in splits if splits[name] == standard]
    if not chosen and standard == "train" and split is None:
        return [name for name in splits if splits[name] is None]
    return chosen


def _one_format_each(names: list[Path]) -> list[Path]:
    """Of files that differ only in their format, keeps one. CSV comes last, because it loses the values' types."""
    by_stem: dict[Path, Path] = {}
    for name in sorted(names, key=lambda name: file_format(name) in (".csv", ".tsv")):
        uncompressed = name.with_suffix("") if compression(name) else name
        by_stem.setdefault(uncompressed.with_suffix(""), name)
    return sorted(by_stem.values())


def listed(names: list[Path], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()))


def _split_of(name: Path) -> str | None:
    """Returns the split of the innermost part of the path that names just one. `train_test_split` names none."""
    for part in reversed(name.parts):
        named = [split for split, spellings in _SPLIT_WORDS.items() if spellings & _words(part)]
        if len(named) == 1:
            return named[0]
    return None
