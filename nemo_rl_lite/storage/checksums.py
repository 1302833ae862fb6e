"""Tells whether files are the ones that were written or read before."""

import json
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from nemo_rl_lite.storage.atomic_files import sync
from nemo_rl_lite.storage.owned import SEAL

SHARD = ".distcp"
blocks_read = 0
"""By this process. It shows that a check in the background is under way."""

type OfFiles = Callable[[Path, list[Path]], dict[str, int]]
"""From a folder and files in it, their checksums by relative name."""


def of_files(folder: Path, files: Iterable[Path]) -> dict[str, int]:
    names = [str(file.relative_to(folder)) for file in files]
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(lambda name: of_file(folder / name), names), strict=True))


def write_checksums(folder: Path, known: dict[str, int]) -> None:
    """Lists every file's checksum, and makes sure that those not `known` yet are on disk."""
    rest = [file for file in folder.rglob("*") if file.is_file() and str(file.relative_to(folder)) not in known]
    (folder / SEAL).write_text(json.dumps(known | of_files(folder, rest), indent=1))
    sync(*rest, folder / SEAL, folder)


def first_damaged(folder: Path, of_shards: OfFiles | None = of_files) -> Path | None:
    """`of_shards` checksums the large files. With None, they need only exist."""
    try:
        expected = json.loads((folder / SEAL).read_bytes())
    except (FileNotFoundError, ValueError):
        return folder / SEAL
    listed = [folder / name for name in expected]
    if missing := next((file for file in listed if not file.is_file()), None):
        return missing
    found = of_files(folder, [file for file in listed if file.suffix != SHARD])
    if of_shards:
        found |= of_shards(folder, [file for file in listed if file.suffix == SHARD])
    return next((folder / name for name, value in found.items() if value != expected[name]), None)


def of_file(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := _next_block(file):
            value = zlib.crc32(block, value)
    return value


def _next_block(file: BinaryIO) -> bytes:
    """A call of its own for each block, so that a worker that reads a large file is not taken to hang."""
    global blocks_read
    blocks_read += 1
    return file.read(2**22)
