"""Reads question files."""

from pathlib import Path
from typing import Any

from steering.errors import DataError
from steering.evaluation.question import Question
from steering.evaluation.rows import Columns, Row, read_rows

_RIGHT = ("best answer", "answer", "correct answer", "right answer")
_WRONG = ("best incorrect answer", "wrong answer", "incorrect answer", "choice")
_COLUMNS = Columns(
    leading=("question",),
    others=("context", "topic", "category", "unanswerable", "mc1", "mc2"),
    listed=(*_RIGHT, *_WRONG),
)


def read_questions(path: Path, name: str = "") -> list[Question]:
    """Every question in the file, or an error that names the rows that cannot be used."""
    unknown: set[str] = set()

    def parse(row: Row) -> Question:
        unknown.update(row.besides(_COLUMNS))
        return _question(row, name or path.name)

    questions = read_rows(path, _COLUMNS, parse)
    if not questions:
        raise DataError(f"{path} has no questions.")
    if unknown and all(question.is_task for question in questions):
        advice = f"name that field `answers`, or remove `{min(unknown)}` if these are plain tasks"
        raise DataError(f"{path} has no answers: {advice}.")
    return questions


def _question(row: Row, file: str) -> Question:
    if len(texts := row.texts("question")) != 1:
        raise ValueError("it needs one `question`")
    right, wrong = dict.fromkeys(row.texts(*_RIGHT)), dict.fromkeys(row.texts(*_WRONG))
    if wrong and not right:
        raise ValueError("it has wrong answers or choices, but no right answer")
    if (unanswerable := bool(row.truth("unanswerable"))) and right:
        raise ValueError("it is unanswerable, but has a right answer")
    mc1, mc2 = _options(row.value("mc1")), _options(row.value("mc2"))
    return Question(
        text=texts[0],
        context="\n\n".join(row.texts("context")),
        unanswerable=unanswerable,
        answers=tuple(right),
        wrong_answers=tuple(text for text in wrong if text not in right),
        topic=next(iter(row.texts("topic", "category")), ""),
        mc1=tuple(sorted(mc1, key=lambda option: not mc1[option])),
        mc2=tuple(option for option in mc2 if mc2[option]),
        file=file,
        choices=tuple(row.texts("choices")),
    )


def _options(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
