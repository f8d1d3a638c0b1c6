import pytest

from steering import DataError
from steering.evaluation.rows import Columns, read_rows

COLUMNS = Columns(leading=("messages", "question"), others=("answer", "correct"))


def read(path, text):
    path.write_text(text)
    return read_rows(path, COLUMNS, lambda row: (row.value("messages"), row.truth("correct")))


def test_a_reader_chooses_its_own_columns(tmp_path):
    table = "Export of May\nMessages;Correct?\nOne;YES\nTwo;0.0\n;true\nFour\n"
    expected = [("One", True), ("Two", False), (None, True), ("Four", None)]
    assert read(tmp_path / "a.csv", table) == expected
    lines = '{"messages": [{"role": "user"}], "correct": false}'
    assert read(tmp_path / "a.jsonl", lines) == [([{"role": "user"}], False)]


def test_bad_rows_are_counted_and_named(tmp_path):
    with pytest.raises(DataError, match=r"2 unusable.* line 1: it is not an .* line 3: `correct`"):
        read(tmp_path / "a.jsonl", '7\n{"correct": 1}\n{"correct": 2}')
    with pytest.raises(DataError, match="a `messages` or `question` column"):
        read(tmp_path / "a.csv", "prompt,correct\na,1")
