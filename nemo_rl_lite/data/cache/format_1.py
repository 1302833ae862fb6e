"""The keys of caches of format 1. Runs that were started with that format identify their rows by these keys."""

import re
from pathlib import Path
from typing import Any

from nemo_rl_lite.data.sources import Source

_SPLIT_WORDS = {"train": {"train"}, "validation": {"validation", "valid", "val", "dev", "eval"}, "test": {"test"}}


def recipe_of(source: Source, tokenizer_identity: str, options: tuple[str, int, bool]) -> tuple[Any, ...]:
    return tokenizer_identity, options, source.input_key, source.output_key, source.text_key


def files_of(source: Source) -> list[Path]:
    """Returns the files that format 1 read. Held-out files were among them, unless they had one of a few names."""
    files = source.candidates()
    if not source.local.is_dir():
        return files
    words = {file: set(re.split(r"[^a-z]+", str(file.relative_to(source.local)).lower())) for file in files}
    all_words = set().union(*words.values())
    splits = [name for name, spellings in _SPLIT_WORDS.items() if spellings & all_words]
    if len(splits) < 2 and source.split is None:
        return files
    split = source.split or source.role
    return [file for file in files if words[file] & _SPLIT_WORDS.get(split, {split.lower()})]
