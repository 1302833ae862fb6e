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
    files: list[Path]
    remarks: list[Note]
    """On the files that are left out."""


def compression(file: Path) -> str | None:
    return file.suffix.lower() if file.suffix.lower() in COMPRESSIONS else None


def file_format(file: Path) -> str | None:
    suffix = (Path(file.stem) if compression(file) else file).suffix.lower()
    return suffix if suffix in FORMATS else None


def data_files(paths: list[Path]) -> list[Path]:
    return sorted(path for path in paths if file_format(path) and path.name not in _METADATA and not path.is_dir())


def select(root: Path, files: list[Path], role: str, split: str | None) -> Selection:
    """Never a held-out file beside others, and never the same rows in two formats."""
    names = [file.relative_to(root) for file in files]
    splits = {name: _split_of(name) for name in names}
    known = set(splits.values())
    wanted = split or role
    if split is None and (len(known) == 1 or (role == "train" and known <= {"train", None})):
        chosen = names
    elif standard := next((name for name, words in _SPLIT_WORDS.items() if wanted.lower() in words), None):
        chosen = [name for name in names if splits[name] == standard]
        if not chosen and standard == "train" and split is None:
            chosen = [name for name in names if splits[name] is None]
    else:
        chosen = [name for name in names if _words(wanted) <= _words(str(name))]
    if not chosen:
        raise UserError(
            f"No file in {root} is named for the split {wanted!r}; its splits are: "
            f"{', '.join(name for name in _SPLIT_WORDS if name in known) or 'none'}. "
            f"Set data.{role}.split, or name the files."
        )

    by_stem: dict[Path, Path] = {}
    for name in sorted(chosen, key=lambda name: file_format(name) in (".csv", ".tsv")):  # others keep types
        by_stem.setdefault((name.with_suffix("") if compression(name) else name).with_suffix(""), name)
    read = sorted(by_stem.values())
    others = sorted(set(names) - set(chosen))
    groups = [
        ("of other splits", [name for name in others if splits[name] or split], False),
        ("named for no split", [name for name in others if not splits[name] and not split], role == "train"),
        ("the same name in another format", sorted(set(chosen) - set(read)), True),
    ]
    remarks = [Note(f"not read, as {why}: {listed(group)}", warns) for why, group, warns in groups if group]
    if role == "train" and split is None and known <= {"validation", "test"}:
        remarks.append(Note(f"files named as held out are trained, as there are no others: {listed(read)}", True))
    return Selection([root / name for name in read], remarks)


def listed(names: list[Path], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()))


def _split_of(name: Path) -> str | None:
    """By the innermost part of the path that names one split. `train_test_split` names none."""
    for part in reversed(name.parts):
        named = [split for split, spellings in _SPLIT_WORDS.items() if spellings & _words(part)]
        if len(named) == 1:
            return named[0]
    return None
