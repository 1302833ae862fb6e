"""Megatron's `.bin`/`.idx` format. Its own classes would cost seconds to import, for one header and three arrays."""

import mmap
import struct
from pathlib import Path

import numpy as np

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document boundaries
_MAGIC = b"MMIDIDX\x00\x00"
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}


def write_index(prefix: Path, lengths: np.ndarray, dtype: str) -> None:
    """Writes the `.idx` for a `.bin` that holds sequences of these lengths, each a document of its own."""
    code = next(code for code, name in _TYPES.items() if name == dtype)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(lengths) + 1))
        index.write(lengths.astype("<i4").tobytes())
        index.write(((np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize).tobytes())
        index.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())


class IndexedDataset:
    """The memory-mapped sequences of a `.bin`/`.idx` pair. Raises ValueError if the files are in another format."""

    def __init__(self, prefix: Path | str) -> None:
        index = _mapped(f"{prefix}.idx")
        self._data = _mapped(f"{prefix}.bin")
        magic, version, code, count, _ = _HEADER.unpack(index[: _HEADER.size].ljust(_HEADER.size))
        if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
            raise ValueError("the .idx file does not start with Megatron's header for tokens")
        self.lengths = np.frombuffer(index, "<i4", count, _HEADER.size)
        self._offsets = np.frombuffer(index, "<i8", count, _HEADER.size + self.lengths.nbytes)
        self.flat = np.frombuffer(self._data, _TYPES[code])

    def __getitem__(self, index: int) -> np.ndarray:
        return np.frombuffer(self._data, self.flat.dtype, self.lengths[index], self._offsets[index])


def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
