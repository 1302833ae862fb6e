"""Turns files and hub datasets into records. No value's type is guessed, so "007" and "NA" stay what they are."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from nemo_rl_lite.data.readers.csv_files import read_table
from nemo_rl_lite.data.readers.json_files import read_json
from nemo_rl_lite.data.readers.records import MAX_ROW_SIZE, TOO_LARGE, Record
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.data.splits import compression, file_format
from nemo_rl_lite.errors import UserError

_BATCH_ROWS = 256


def read_file(file: Path, source: Source, on_position: Callable[[int], None] = lambda _: None) -> Iterator[Record]:
    """`on_position` is told now and then how many of the file's bytes are read."""
    try:
        with file.open("rb") as raw:
            for count, record in enumerate(_records(_decompressed(raw, file), file, source)):
                if count % 256 == 0:
                    on_position(raw.tell())
                yield record
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{file} cannot be read: {error}.") from None


def read_batches(batches: Iterable[Any], name: object) -> Iterator[Record]:
    number = 0
    for batch in batches:
        size = batch.nbytes // max(len(batch), 1)
        with_json = [column for column in batch.schema if "arrow.json" in str(column.type)]
        for index, values in enumerate(batch.to_pylist(maps_as_pydicts="strict")):
            number += 1
            values |= {column.name: _json_decoded(values[column.name], column.type) for column in with_json}
            if batch.nbytes > MAX_ROW_SIZE and batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                raise UserError(f"{name}, row {number}: {TOO_LARGE}")
            if any(value not in (None, "") for value in values.values()):
                yield Record(f"{name}, row {number}", values, size, "arrow")


def load_hub_dataset(source: Source) -> Any:
    import datasets

    datasets.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(source.path, source.subset, split=source.split or source.role)
    except Exception as error:  # from the network, the hub and every format's reader, with no common base
        reason = " ".join(str(error.__cause__ or error).split())
        raise UserError(
            f"{source.path} is not a file or folder, and the hub did not give it as a dataset: {reason}\n"
            f"data.{source.role}.subset and data.{source.role}.split choose a part of a dataset."
        ) from None


def _json_decoded(value: Any, kind: Any) -> Any:
    """`datasets` keeps values whose type varies between rows as Arrow's JSON text, at any depth."""
    if isinstance(value, list):
        return [_json_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and not hasattr(kind, "item_type"):  # a struct, not a map
        return {member.name: _json_decoded(value[member.name], member.type) for member in kind}
    if value is not None and str(kind) == "extension<arrow.json>":
        with suppress(ValueError):  # it leaves a string like 007 without quotes
            return json.loads(value)
    return value


def _decompressed(raw: IO[bytes], file: Path) -> Any:
    if compression(file) == ".zst":
        import pyarrow

        return pyarrow.CompressedInputStream(raw, "zstd")
    openers: dict[str | None, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers[compression(file)](raw) if compression(file) else raw


def _records(stream: IO[bytes], file: Path, source: Source) -> Iterator[Record]:
    if file_format(file) in (".parquet", ".arrow", ".feather"):
        yield from _read_arrow(io.BytesIO(stream.read()) if compression(file) else stream, file)
        return
    # Bytes that are not UTF-8 are kept until their line is known.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
        read = read_table if file_format(file) in (".csv", ".tsv") else read_json
        yield from read(text, file, source)


def _read_arrow(stream: IO[bytes], file: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        if file_format(file) == ".parquet":
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(_BATCH_ROWS, use_threads=False)
        else:
            batches = _ipc_batches(stream)
        yield from read_batches(batches, file)
    except pyarrow.ArrowException as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def _ipc_batches(stream: IO[bytes]) -> Iterator[Any]:
    """Reads either of Arrow's two IPC formats: the file, which has a footer, or the stream."""
    import pyarrow

    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if has_footer:
        reader = pyarrow.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(stream)
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS)
