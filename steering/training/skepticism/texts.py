"""Streams a corpus: one passage is in memory at a time."""

import gzip
import json
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from steering.errors import DataError
from steering.evaluation.rows import FAULTS_SHOWN, Columns, Row, read_rows, unusable

_LINES, _PLAIN = (".jsonl", ".ndjson"), (".txt", ".md", "")
_LONGEST_PARAGRAPH = 1 << 16


def read_texts(path: Path, rows: int | None = None) -> Iterator[str]:
    """The file's passages. Unusable rows are named once all the others have been given."""
    zipped = path.suffix.lower() == ".gz"
    kind = (path.with_suffix("") if zipped else path).suffix.lower()
    if not zipped and kind not in (*_LINES, *_PLAIN):  # a table or a JSON list, which is read whole
        yield from read_rows(path, Columns(leading=("text",)), _text)[:rows]
        return
    try:
        with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig") as file:
            yield from _paragraphs(file, rows) if kind in _PLAIN else _lines(path, file, rows)
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text.") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{path} cannot be read: {reason}.") from None


def _text(row: Row) -> str:
    if not (text := "\n\n".join(row.texts("text"))):
        raise ValueError("it has no `text`")
    text.encode()  # JSON can spell half a character, which no tokenizer takes
    return text


def _lines(path: Path, file: TextIO, rows: int | None) -> Iterator[str]:
    count, faults = 0, []
    filled = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    for number, line in islice(filled, rows):
        try:
            yield _text(Row(json.loads(line)))
        except (ValueError, RecursionError) as fault:
            if (count := count + 1) <= FAULTS_SHOWN:
                is_json = not isinstance(fault, json.JSONDecodeError | RecursionError)
                faults.append(f"line {number}: {fault if is_json else 'it is not valid JSON'}")
    if count:
        raise unusable(path, count, faults)


def _paragraphs(file: TextIO, rows: int | None) -> Iterator[str]:
    def split() -> Iterator[str]:
        held = ""
        for line in iter(partial(file.readline, _LONGEST_PARAGRAPH), ""):
            held += line
            if line.isspace() or len(held) >= _LONGEST_PARAGRAPH:
                yield held.strip()
                held = ""
        yield held.strip()

    return islice(filter(None, split()), rows)
