"""The manifest of the files that we wrote in a folder. Only files that match it may be deleted."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

MANIFEST = ".nemo_rl_lite.json"
"""An export's manifest, with each file's `stamp`."""
FORMAT = 1
CHECKSUMS = "checksums.json"
"""A checkpoint's manifest, with each file's CRC-32."""
FIRST_SHARD = "__0_0.distcp"
PROBES = 1024
PROBE_BYTES = 4096
# The first release wrote no manifest. Its exports are known by their weights' padded header, and their files by name.
_RELEASED_HEADER = (2**17 - 8).to_bytes(8, "little") + b'{"__metadata__":{"format":"pt"}'
_RELEASED_NAMES = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja|model\.safetensors\.index\.json"
    r"|model(-\d{5}-of-\d{5})?\.safetensors|adapter/adapter_(config\.json|model\.safetensors)"
)


def probes(file: Path) -> Iterator[bytes]:
    """Yields all of a file up to 4 MiB, and of a larger one that much in evenly spaced blocks."""
    with file.open("rb") as stream:
        size = file.stat().st_size
        for offset in range(0, size, max(PROBE_BYTES, size // PROBES)):
            yield os.pread(stream.fileno(), PROBE_BYTES, offset)


def stamp(file: Path) -> list[int]:
    """Returns the file's size and the CRC-32 of its `probes`, which is quick for a file of any size."""
    return [file.stat().st_size, zlib.crc32(b"".join(probes(file)))]


def write(folder: Path) -> None:
    """Writes a manifest that lists all that is in the folder as ours."""
    stamps = {name: stamp(folder / name) for name in names_in(folder)}
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": stamps}, indent=1))


def foreign_files(folder: Path) -> list[str]:
    """Returns the names of the files and links that the manifest does not list, or that have changed since."""
    listed = _read(folder)
    return [name for name in names_in(folder) if name not in listed or not _matches(folder / name, listed[name])]


def why_not_replaceable(folder: Path) -> str | None:
    """Returns why the folder cannot be replaced, or None. Files added to a folder of ours can move to its successor."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        return "it is a file"
    listed = _read(folder)
    foreign = foreign_files(folder)
    if foreign and not listed:
        return f"it holds {foreign[0]}, which nemo_rl_lite did not write"
    changed = [name for name in foreign if name in listed]
    return f"its {changed[0]} has been changed since it was written" if changed else None


def is_ours(folder: Path) -> bool:
    return bool(_read(folder))


def names_in(folder: Path) -> list[str]:
    """Returns the relative names of the folder's files and links, at any depth. No link is followed."""
    paths = [root / name for root, _, names in folder.walk() for name in names]
    return sorted(str(path.relative_to(folder)) for path in paths)


def json_object(file: Path) -> dict:
    """Returns the JSON object in a file, or an empty one if the file is missing or holds anything else."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _matches(file: Path, expected_stamp: list[int] | None) -> bool:
    return not file.is_symlink() and (expected_stamp is None or stamp(file) == expected_stamp)


def _read(folder: Path) -> dict[str, list[int] | None]:
    """Returns the names of our files, each with its stamp if that is known."""
    manifest = json_object(folder / MANIFEST)
    if "files" in manifest:
        return {MANIFEST: None, **manifest["files"]}
    checksums = json_object(folder / CHECKSUMS)
    if FIRST_SHARD in checksums:
        return dict.fromkeys([CHECKSUMS, *checksums])
    weights = list(folder.glob("model*.safetensors"))
    if weights and all(map(_has_released_header, weights)):
        return dict.fromkeys(filter(_RELEASED_NAMES.fullmatch, names_in(folder)))
    return {}


def _has_released_header(file: Path) -> bool:
    return file.is_file() and next(probes(file), b"").startswith(_RELEASED_HEADER)
