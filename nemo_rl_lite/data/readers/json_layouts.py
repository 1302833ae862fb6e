"""JSON files that are one object around all their rows, as pandas and many datasets write them."""

from typing import Any

from nemo_rl_lite.data.formats.detect import count_known_columns, no_prompt_message
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError

AS_LINES = 'Save one row on each line, as pandas does with to_json(orient="records", lines=True).'


def rows_within(whole: dict[str, Any], source: Source) -> list[dict[str, Any]] | None:
    """Returns the rows that the object holds, or None if it is itself a row."""
    known = [value for name, value in whole.items() if count_known_columns([name], source)]
    return _from_columns(whole, known, source) if known else _from_wrapper(whole, source)


def _from_columns(whole: dict[str, Any], known: list[Any], source: Source) -> list[dict[str, Any]] | None:
    columns = list(whole.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):  # pandas' default
        is_dotted = any("." in key for key in source.keys.values())
        if not is_dotted or all(index.isdecimal() for index in columns[0]):
            return [{name: column[index] for name, column in whole.items()} for index in columns[0]]
    are_lists = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    # In a row, a list holds messages or token ids.
    if are_lists and all(map(_are_cells, known)) and not all(map(_are_ids, known)):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _from_wrapper(whole: dict[str, Any], source: Source) -> list[dict[str, Any]] | None:
    names = whole.get("columns")
    rows: Any = whole.get("data")
    if isinstance(names, list) and _is_table(rows, width=len(names)):  # pandas' orient="split"
        return [dict(zip(map(str, names), cells, strict=True)) for cells in rows]
    values = list(whole.values())
    if _are_rows(values, source):  # orient="index"
        return values
    lists = [name for name, value in whole.items() if _are_rows(value, source)]
    if len(lists) > 1:
        raise UserError(f"The file is one object with rows under each of {lists}. Give each a file. {AS_LINES}")
    if lists:
        return whole[lists[0]]
    if _are_objects(rows) and "role" not in rows[0]:
        raise UserError(f"The file is one object with its rows under 'data'. {no_prompt_message(rows[0], source)}")
    return None


def _is_table(value: Any, width: int) -> bool:
    return isinstance(value, list) and all(isinstance(cells, list) and len(cells) == width for cells in value)


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _are_rows(value: Any, source: Source) -> bool:
    return _are_objects(value) and count_known_columns(value[0], source) > 0


def _are_cells(cells: list[Any]) -> bool:
    return not any(isinstance(cell, dict) for cell in cells)


def _are_ids(cells: list[Any]) -> bool:
    return all(isinstance(cell, int | float) for cell in cells)
