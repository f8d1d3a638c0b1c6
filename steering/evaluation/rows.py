"""Reads files of rows as people save them: JSON Lines, JSON, CSV or TSV."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from steering.errors import DataError

FAULTS_SHOWN = 5
_TRUE, _FALSE = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")

_Parsed = TypeVar("_Parsed")
_Placed = tuple[str, Any]
"""Where a row is in its file, and what it holds."""


class Columns(NamedTuple):
    """What a reader looks for. Names match whatever their case, punctuation and final `s`."""

    leading: Collection[str]
    """A table's header is the row that has one of these."""
    others: Collection[str] = ()
    listed: Collection[str] = ()
    """Under the plural of one of these, a table's cell is a JSON list or has semicolons in it."""

    @property
    def known(self) -> set[str]:
        return _keys([*self.leading, *self.others, *self.listed])


class Row:
    """One row's fields. Its methods raise a `ValueError` that says what is wrong with one."""

    def __init__(self, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise ValueError("it is not an object")
        self._fields: dict[str, list[tuple[str, Any]]] = {}
        for name, value in fields.items():
            self._fields.setdefault(_key(name), []).append((name, value))

    def value(self, column: str) -> Any:
        """As the file has it, which in a table is text. None if it is missing or blank."""
        values = (value for _, value in self._fields.get(_key(column), ()))
        return next((value for value in values if value not in (None, "")), None)

    def texts(self, *columns: str) -> list[str]:
        """What these columns hold, in the order given, without the blanks."""
        found = []
        for name, value in (each for key in columns for each in self._fields.get(_key(key), ())):
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, list | dict) for item in items):
                raise ValueError(f"`{name}` must be text, or a list of texts")
            found += [text for item in items if item is not None and (text := str(item).strip())]
        return found

    def truth(self, column: str) -> bool | None:
        """None if it is missing or blank."""
        if (text := " ".join(self.texts(column)).lower()) not in ("", *_TRUE, *_FALSE):
            raise ValueError(f"`{column}` must be true or false")
        return text in _TRUE if text else None

    def besides(self, columns: Columns) -> set[str]:
        """The names of its fields that are none of these."""
        unknown = self._fields.keys() - columns.known
        return {name for key in unknown for name, _ in self._fields[key] if name}


def read_rows(path: Path, columns: Columns, parse: Callable[[Row], _Parsed]) -> list[_Parsed]:
    """Every row, parsed, or an error that names those for which `parse` raised `ValueError`."""
    text = _text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    parsed, faults = [], []
    for place, fields in _json_rows(path, text) if is_json else _table_rows(path, text, columns):
        try:
            parsed.append(parse(Row(fields)))
        except ValueError as fault:
            faults.append(f"{place}: {fault}")
    if faults:
        raise unusable(path, len(faults), faults)
    return parsed


def unusable(path: Path, count: int, faults: list[str]) -> DataError:
    """The refusal of a file with `count` bad rows, which names the first few."""
    return DataError(f"{path} has {count} unusable row(s). {'; '.join(faults[:FAULTS_SHOWN])}.")


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text: save it as CSV UTF-8 or JSON Lines.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    # Text pasted from a page or a chat brings no-break spaces, or a code fence around it.
    return re.sub(r"\A```\w*$|^```\s*\Z", "", text.replace("\xa0", " "), flags=re.MULTILINE)


def _name(header: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", header.lower().replace("(s)", "s")))


@lru_cache(1024)
def _key(header: str) -> str:
    return _name(header).removesuffix("s")


def _keys(headers: Collection[str]) -> set[str]:
    return set(map(_key, headers))


def _json_rows(path: Path, text: str) -> Iterator[_Placed]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    whole = bool(lines) and (lines[0][1].lstrip().startswith("[") or lines[0][1].strip() == "{")
    for number, part in [(1, text)] if whole else lines:
        try:
            parsed = json.loads(part)
        except json.JSONDecodeError as error:
            line = number + error.lineno - 1
            raise DataError(f"{path}, line {line}, is not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise DataError(f"{path}, line {number}, is nested too deeply.") from None
        if whole and isinstance(parsed, list):
            yield from ((f"item {index}", item) for index, item in enumerate(parsed, 1))
        else:
            yield f"line {number}", parsed


def _header(path: Path, text: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The first row that some separator splits into a leading column and more, and its place."""
    found, leading, known = [], _keys(columns.leading), columns.known
    for number, row in enumerate(text.split("\n", 100)[:100]):
        for separator in ",;\t|":
            header = next(
                csv.reader([row[:10_000]], delimiter=separator, skipinitialspace=True), []
            )
            if leading & (keys := _keys(header)):
                found.append((len(keys & known) == 1, number, separator, header))
    if not found:
        wanted = " or ".join(f"`{name}`" for name in columns.leading)
        raise DataError(f"{path} has no header row with a {wanted} column.")
    _, skipped, separator, header = min(found, key=lambda each: each[:2])
    names = [_name(cell) for cell in header]
    if repeated := [name for name in names if names.count(name) > 1 and _key(name) in known]:
        raise DataError(f"{path} has more than one column named `{repeated[0]}`.")
    return skipped, separator, names


def _table_rows(path: Path, text: str, columns: Columns) -> Iterator[_Placed]:
    skipped, separator, names = _header(path, text, columns)
    listed = {name for name in names if name.endswith("s") and _key(name) in _keys(columns.listed)}
    body = io.StringIO("".join(text.split("\n", skipped + 1)[skipped + 1 :]))
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                advice = f"quote any cell that holds {separator!r}"
                raise DataError(f"{path}, line {line}, has more cells than the header: {advice}.")
            if any(cell.strip() for cell in cells) and list(map(_name, cells)) != names:
                row = dict(zip(names, cells, strict=False))
                yield f"line {line}", row | {name: _items(row.get(name, "")) for name in listed}
            line = skipped + 2 + reader.line_num
    except csv.Error as error:
        raise DataError(f"{path}, line {line}, is not a valid table row: {error}.") from None


def _items(cell: str) -> Any:
    try:
        return json.loads(cell) if cell.lstrip().startswith('["') else cell.split(";")
    except (ValueError, RecursionError):
        return cell.split(";")
