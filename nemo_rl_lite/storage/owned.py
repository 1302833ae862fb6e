"""Tells what we wrote in a folder from what anybody else put or changed there. Only the former may be deleted."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

MANIFEST, FORMAT = ".nemo_rl_lite.json", 1
"""In an export: the size and a checksum of each file."""
SEAL = "checksums.json"
"""In a checkpoint, it lists them."""
FIRST_SHARD = "__0_0.distcp"
PROBES, PROBE_BYTES = 1024, 4096
# The first release wrote no manifest. Its exports are known by their weights' padded header, and their files by name.
_RELEASED_HEADER = (2**17 - 8).to_bytes(8, "little") + b'{"__metadata__":{"format":"pt"}'
_RELEASED_NAMES = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja|model\.safetensors\.index\.json"
    r"|model(-\d{5}-of-\d{5})?\.safetensors|adapter/adapter_(config\.json|model\.safetensors)"
)


def probes(file: Path) -> Iterator[bytes]:
    """All of a file up to 4 MiB, and of a larger one that much in evenly spaced blocks."""
    with file.open("rb") as stream:
        size = file.stat().st_size
        for offset in range(0, size, max(PROBE_BYTES, size // PROBES)):
            yield os.pread(stream.fileno(), PROBE_BYTES, offset)


def stamp(file: Path) -> list[int]:
    return [file.stat().st_size, zlib.crc32(b"".join(probes(file)))]


def mark(folder: Path) -> None:
    """Claims all that is in it."""
    stamps = {name: stamp(folder / name) for name in names_in(folder)}
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": stamps}, indent=1))


def strangers(folder: Path) -> list[str]:
    """The files and links in it that are not as we wrote them."""
    listed = _listed(folder)
    return [name for name in names_in(folder) if name not in listed or not _is_as(folder / name, listed[name])]


def obstacle(folder: Path) -> str | None:
    """Why it cannot be replaced, if it cannot. Files that were added to one of ours can move to its successor."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        return "it is a file"
    listed, others = _listed(folder), strangers(folder)
    if others and not listed:
        return f"it holds {others[0]}, which nemo_rl_lite did not write"
    changed = next((name for name in others if name in listed), None)
    return changed and f"its {changed} has been changed since it was written"


def is_ours(folder: Path) -> bool:
    return bool(_listed(folder))


def names_in(folder: Path) -> list[str]:
    """Of the files and links in it, at any depth. No link is followed."""
    found = [root / name for root, _, names in folder.walk() for name in names]
    return sorted(str(path.relative_to(folder)) for path in found)


def _is_as(file: Path, expected: list[int] | None) -> bool:
    return not file.is_symlink() and (expected is None or stamp(file) == expected)


def _listed(folder: Path) -> dict[str, list[int] | None]:
    """The names of our files, each with its stamp if that is known."""
    if "files" in (manifest := json_object(folder / MANIFEST)):
        return {MANIFEST: None, **manifest["files"]}
    if FIRST_SHARD in (seal := json_object(folder / SEAL)):
        return dict.fromkeys([SEAL, *seal])
    if (weights := list(folder.glob("model*.safetensors"))) and all(map(_has_released_header, weights)):
        return dict.fromkeys(filter(_RELEASED_NAMES.fullmatch, names_in(folder)))
    return {}


def json_object(file: Path) -> dict:
    """Empty if the file is missing or holds anything else."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _has_released_header(file: Path) -> bool:
    return file.is_file() and next(probes(file), b"").startswith(_RELEASED_HEADER)
