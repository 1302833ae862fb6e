"""Tells whether files are the ones that were written or read before."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.storage.atomic_files import sync
from nemo_rl_lite.storage.manifest import CHECKSUMS

SHARD = ".distcp"
blocks_read = 0
"""The blocks that this process has checksummed. It shows that a check in the background is under way."""

type OfFiles = Callable[[Path, list[Path]], dict[str, int]]
"""Takes a folder and files in it, and returns their checksums by relative name."""


def file_digest(file: Path) -> str:
    """Returns the SHA-256 of a user's file, in hex, for cache keys and a run's identity."""
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None


def of_file(path: Path) -> int:
    """Returns the file's CRC-32."""
    crc = 0
    with path.open("rb") as file:
        for block in iter(lambda: _next_block(file), b""):
            crc = zlib.crc32(block, crc)
    return crc


def of_files(folder: Path, files: Iterable[Path]) -> dict[str, int]:
    """Returns each file's CRC-32, by its name relative to `folder`."""
    names = [str(file.relative_to(folder)) for file in files]
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(lambda name: of_file(folder / name), names), strict=True))


def write_checksums(folder: Path, known: dict[str, int]) -> None:
    """Lists every file's checksum, and makes sure that those not `known` yet are on disk."""
    rest = [file for file in folder.rglob("*") if file.is_file() and str(file.relative_to(folder)) not in known]
    (folder / CHECKSUMS).write_text(json.dumps(known | of_files(folder, rest), indent=1))
    sync(*rest, folder / CHECKSUMS, folder)


def first_damaged(folder: Path, of_shards: OfFiles | None = of_files) -> Path | None:
    """Returns a checkpoint's first missing or changed file. `of_shards` checksums the shards; None skips that."""
    try:
        expected = json.loads((folder / CHECKSUMS).read_bytes())
    except (FileNotFoundError, ValueError):
        return folder / CHECKSUMS
    listed = [folder / name for name in expected]
    for file in listed:
        if not file.is_file():
            return file
    found = of_files(folder, [file for file in listed if file.suffix != SHARD])
    if of_shards:
        found |= of_shards(folder, [file for file in listed if file.suffix == SHARD])
    return next((folder / name for name, crc in found.items() if crc != expected[name]), None)


def _next_block(file: BinaryIO) -> bytes:
    """Reads a block. Each has a call of its own, so that a worker that reads a large file is not taken to hang."""
    global blocks_read
    blocks_read += 1
    return file.read(2**22)
