"""Tokenises one source into a cache entry, on all cores and in bounded memory."""

import io
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from array import array
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.data import pairs
from nemo_rl_lite.data.cache.indexed_dataset import write_index
from nemo_rl_lite.data.dataset import ROW_NUMBERS_FILE
from nemo_rl_lite.data.formats.columns import JsonFloat
from nemo_rl_lite.data.formats.detect import parse_row
from nemo_rl_lite.data.formats.environments import EnvironmentNeeds, episode_start, show_tools
from nemo_rl_lite.data.readers.records import Record
from nemo_rl_lite.data.row import DropRow, Note, Row
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.garbage_collector import exempt_from_collection

_CHUNK_SIZE = 200_000  # characters: about a fifth of a second of work
_FEW_CHUNKS = 16  # done sooner than a worker has started
_MAX_WORKERS = 16  # about as many as the one reader can feed


@dataclass
class Chunk:
    """The encoded rows of some consecutive records, and counts of what happened to them."""

    tokens: array = field(default_factory=lambda: array("i"))
    lengths: array = field(default_factory=lambda: array("i"))
    payloads: list[bytes] = field(default_factory=list)
    """For each row: its loss mask, a pair's flags, or a prompt's pickled content, columns and any `Prompt.start`."""
    kept: bytearray = field(default_factory=bytearray)
    """For each record, whether it gave a row."""
    columns: set[str] = field(default_factory=set)
    dropped: Counter[str] = field(default_factory=Counter)
    seen: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    """The columns in `seen` that decided some row's tokens."""
    notes: Counter[Note] = field(default_factory=Counter)

    def add_counts(self, other: "Chunk") -> None:
        """Adds all but the tokens and payloads, which go straight to their files."""
        self.lengths += other.lengths
        self.kept += other.kept
        self.columns |= other.columns
        self.dropped += other.dropped
        self.seen |= other.seen
        self.used |= other.used
        self.notes += other.notes


class _PlainPickler(pickle.Pickler):
    """A pickler that stores a `JsonFloat` as a float, so that the cache names no class of ours."""

    dispatch_table = {JsonFloat: lambda number: (float, (float(number),))}


def _pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    _PlainPickler(stream).dump(value)
    return stream.getvalue()


@dataclass(frozen=True)
class EncodeJob:
    """All that a worker process needs to encode the records of one source."""

    source: Source
    encoder: Encoder
    row_format: RowFormat
    max_length: int
    cut: bool
    environments: Mapping[str, EnvironmentNeeds] = field(default_factory=dict)
    pad_token_id: int | None = None
    """That of a model with a score head."""
    length_key: str = "policy.max_total_sequence_length"

    def encode(self, records: list[Record]) -> Chunk:
        chunk = Chunk()
        for record in records:
            chunk.seen.update(record.values)
            chunk.kept.append(False)
            try:
                self._add(record, chunk)
            except DropRow as drop:
                if drop.note:
                    chunk.dropped["marked"] += 1
                    chunk.notes[drop.note] += 1
                else:
                    chunk.dropped["empty"] += 1
            except UserError as error:
                raise UserError(f"{record.place}: {error}") from None
        return chunk

    def _add(self, record: Record, chunk: Chunk) -> None:
        row = parse_row(record.values, record.file_type, self.source, self.row_format)
        if self.row_format == RowFormat.PROMPTS:
            tokens, payload = self._prompt(row, record)
            chunk.columns.update(row.columns)
            is_empty = not tokens
            is_overlong = len(tokens) >= self.max_length
        elif self.row_format.holds_pairs:
            pair, longest = self._pair(row)
            tokens = [*pair.tokens[0], *pair.tokens[1]]
            payload = pair.flags
            is_overlong = longest > self.max_length
            is_empty = not is_overlong and not all(1 in mask for mask in pair.masks)
            if not is_overlong and not is_empty:
                pairs.check_sides_differ(pair)
        else:
            tokens, mask = self.encoder.sample(row)
            is_overlong = len(tokens) > self.max_length
            is_empty = 1 not in mask and not is_overlong
            tokens = tokens[: self.max_length]
            payload = bytes(mask[: self.max_length])
            if self.cut and 1 in payload:
                is_overlong = False
        chunk.used |= row.used
        if row.notes:
            chunk.notes.update(row.notes)
        if is_empty:
            chunk.dropped["empty"] += 1
        elif is_overlong:
            chunk.dropped["overlong"] += 1
        else:
            chunk.tokens.extend(tokens)
            chunk.lengths.append(len(tokens))
            chunk.payloads.append(payload)
            chunk.kept[-1] = True

    def _pair(self, row: Row) -> tuple[pairs.EncodedPair, int]:
        """Also returns the length of the longer side."""
        if self.row_format == RowFormat.PREFERENCES:
            pair = pairs.encode_replies(self.encoder, row)
            return pair, max(map(len, pair.tokens))
        pair = pairs.encode_for_scores(self.encoder, row, self.pad_token_id)
        return pair, max(map(len, pair.tokens)) - 1  # the last token only marks the score's place

    def _prompt(self, row: Row, record: Record) -> tuple[list[int], bytes]:
        stored: tuple[Any, ...] = (row.prompt, row.columns)
        if row.environment or self.source.env.reward_model.model_name:
            needs = self.environments.get(row.environment or "")
            if needs:
                show_tools(row, needs)
            stored += (episode_start(row, record.values, self.source, needs),)
        return self.encoder.prompt(row), _pickled(stored)


def build_rows(folder: Path, job: EncodeJob, records: Iterable[Record]) -> dict[str, Any]:
    """Writes each kept row to the indexed datasets `tokens` and `notes` (the payloads), and returns the metadata."""
    total = Chunk()
    payload_lengths = array("i")
    highest_token = 0
    with (
        (folder / "tokens.bin").open("wb") as token_file,
        (folder / "notes.bin").open("wb") as payload_file,
        closing(_encode_chunks(job, _chunks(records), folder)) as chunks,
    ):
        for chunk in chunks:
            token_file.write(chunk.tokens)
            payload_file.writelines(chunk.payloads)
            payload_lengths.extend(map(len, chunk.payloads))
            total.add_counts(chunk)
            highest_token = int(np.max(chunk.tokens, initial=highest_token))
    if not total.lengths:
        raise UserError(_nothing_left_message(job, total.dropped))
    write_index(folder / "tokens", np.asarray(total.lengths), "int32")
    write_index(folder / "notes", np.asarray(payload_lengths), "uint8")
    np.save(folder / ROW_NUMBERS_FILE, np.flatnonzero(np.frombuffer(total.kept, bool)))
    notes = list(total.notes.items())
    for reason, count in total.dropped.items():
        if reason != "marked":  # those rows have a note of their own
            notes.append((Note(f"dropped, {_drop_reasons(job)[reason]}"), count))
    return {
        "columns": sorted(total.columns),
        "dropped": total.dropped.total(),
        "highest_token": highest_token,
        "used": sorted(total.used),
        "unused": sorted(total.seen - total.used),
        "remarks": sorted(notes),
    }


@contextmanager
def progress_bar(name: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True), auto_refresh=False, transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(f"Tokenising {escape(name)}", total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)


def _drop_reasons(job: EncodeJob) -> dict[str, str]:
    return {
        "overlong": f"too long for {job.length_key}={job.max_length}",
        "empty": "with no prompt" if job.row_format == RowFormat.PROMPTS else "with no reply to train on",
        "marked": "as ties or for lack of a prompt" if job.row_format.holds_pairs else "labelled as bad",
    }


def _nothing_left_message(job: EncodeJob, dropped: Counter[str]) -> str:
    if not dropped:
        return f"{job.source.path} has no rows."
    counts = " and ".join(f"{count:,} {_drop_reasons(job)[reason]}" for reason, count in dropped.items())
    return f"No row of {job.source.path} is left: all were dropped, {counts}."


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk = []
    size = 0
    for record in records:
        chunk.append(record)
        size += record.size + 50  # an empty row takes time too
        if size >= _CHUNK_SIZE:
            yield chunk
            chunk = []
            size = 0
    yield chunk


def _encode_chunks(job: EncodeJob, chunks: Iterator[list[Record]], scratch: Path) -> Generator[Chunk]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    first = list(islice(chunks, _FEW_CHUNKS + 1))
    if cores == 1 or len(first) <= _FEW_CHUNKS:
        yield from map(job.encode, chain(first, chunks))
        return
    workers = min(cores, _MAX_WORKERS)
    with _pool(job, workers, scratch) as pool:
        pending: deque[Future[Chunk]] = deque()
        for chunk in chain(first, chunks):
            pending.append(pool.submit(_encode_in_worker, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@contextmanager
def _pool(job: EncodeJob, workers: int, scratch: Path) -> Iterator[ProcessPoolExecutor]:
    # A fork would copy locks that other threads hold: the download's, Arrow's or a tracker's.
    context = multiprocessing.get_context("spawn")
    # Through a pipe, the tokenizer would make each worker's start wait for the one before.
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        pickle.dump(job, file)
        file.flush()
        with ProcessPoolExecutor(workers, context, _start_worker, (Path(file.name),)) as pool:
            yield pool


_worker_job: EncodeJob


def _start_worker(job_file: Path) -> None:
    global _worker_job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with exempt_from_collection():  # it imports transformers
        _worker_job = pickle.loads(job_file.read_bytes())


def _exit_with_parent() -> None:
    """A worker that outlived a killed parent would wait for ever."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _encode_in_worker(records: list[Record]) -> Chunk:
    return _worker_job.encode(records)
