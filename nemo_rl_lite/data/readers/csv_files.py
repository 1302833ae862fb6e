"""Reads CSV and TSV files, as spreadsheets and scripts save them."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from nemo_rl_lite.data.formats.detect import count_known_columns, no_prompt_message
from nemo_rl_lite.data.readers.records import MAX_ROW_SIZE, TOO_LARGE, Record, check_utf8
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.data.splits import file_format
from nemo_rl_lite.errors import UserError

_HEADER_SEARCH_LINES = 20


def _lines(text: IO[str], file: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise UserError(f"{file}, line {number}: {TOO_LARGE}")
        yield check_utf8(line, file, number)


def read_table(text: IO[str], file: Path, source: Source) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_SIZE)
    lines = _lines(text, file)
    first_lines = list(islice(lines, _HEADER_SEARCH_LINES))
    if not first_lines:
        return
    header_index, delimiter, header = _find_header(first_lines, file, source)
    # After a header typed as `a, b`, a space that follows a delimiter is not part of the cell.
    skips_spaces = f"{delimiter} " in first_lines[header_index]
    rows = _TableRows(chain(first_lines[header_index + 1 :], lines), delimiter, skips_spaces, len(header))
    line = header_index + 2
    while True:
        place = f"{file}, line {line}"
        try:
            cells, line_count = rows.take()
        except StopIteration:
            return
        except csv.Error as error:
            cause = TOO_LARGE if "field limit" in str(error) else f"A quote is not closed or not doubled ({error})."
            raise UserError(f"{place}: {cause}") from None
        line += line_count
        is_blank = not "".join(cells).strip(" \t,;")
        repeats_header = [cell.strip("\ufeff ") for cell in cells[: len(header)]] == header  # where files were joined
        if is_blank or repeats_header:
            continue
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise UserError(
                f"{place}: The row has {len(cells)} cells and the header has {len(header)}. "
                f"A cell that holds {delimiter!r} or a line break must be in double quotes."
            )
        values = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        yield Record(place, values, sum(map(len, cells)), "csv")


class _TableRows:
    """A CSV reader that also reads TSV without quoting, in which a quote is text."""

    def __init__(self, lines: Iterator[str], delimiter: str, skips_spaces: bool, width: int) -> None:
        self._lines = lines
        self._is_tsv = delimiter == "\t"
        self._width = width
        self._put_back: deque[str] = deque()
        self._taken: list[str] = []
        self._reader = csv.reader(iter(self._line, ""), delimiter=delimiter, strict=True, skipinitialspace=skips_spaces)
        self._dialect = self._reader.dialect

    def take(self) -> tuple[list[str], int]:
        """A row's cells, and how many lines it has."""
        self._taken = []
        try:
            cells = next(self._reader)
        except csv.Error:
            if not self._is_whole_row(self._taken[0]):
                raise
            self._put_back.extendleft(reversed(self._taken[1:]))
            self._reader = csv.reader(iter(self._line, ""), self._dialect)
            return self._taken[0].rstrip("\n").split("\t"), 1
        if len(self._taken) > 1 and self._width > 1 and all(map(self._is_whole_row, self._taken)):
            raise csv.Error(f"it takes in {len(self._taken) - 1} more lines that look like rows; save as JSON Lines")
        return cells, len(self._taken)

    def _is_whole_row(self, line: str) -> bool:
        return self._is_tsv and line.count("\t") + 1 == self._width

    def _line(self) -> str:
        self._taken.append(self._put_back.popleft() if self._put_back else next(self._lines, ""))
        return self._taken[-1]


def _find_header(lines: list[str], file: Path, source: Source) -> tuple[int, str, list[str]]:
    """The first line, and the delimiter, that give most known column names. Lines above it are titles."""
    delimiters = "\t,;|" if file_format(file) == ".tsv" else ",;\t|"
    candidates = []
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            candidates.append((index, delimiter, [cell.strip() for cell in cells]))
    index, delimiter, header = max(candidates, key=lambda candidate: count_known_columns(candidate[2], source))
    top = next(cells for _, other, cells in candidates if other == delimiter)
    # One known word under a full row of the same width is more likely a value than a header.
    could_be_data = index > 0 and len(top) == len(header) > 1 and all(top)
    if count_known_columns(header, source) < (2 if could_be_data else 1):
        if not source.env.environment:
            raise UserError(f"{file}, line 1: {no_prompt_message(top, source)}")
        # An environment needs no prompt, so no column's name is known.
        filled = [candidate for candidate in candidates if any(candidate[2])]
        index, delimiter, header = max(filled, key=lambda candidate: (-candidate[0], len(candidate[2])))
    while not header[-1]:
        header.pop()
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{file}, line {index + 1}: The header has the column {repeated[0]!r} twice.")
    return index, delimiter, header
