"""The questions that a bundle is fitted on, by the part that each plays, and their split."""

import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from steering.errors import DataError
from steering.evaluation.grading import words
from steering.evaluation.questions import Question, read_questions

STARTER = sorted((Path(__file__).parent / "starter").glob("*.jsonl"))

_FEWEST = 20
_VALIDATION_PERCENT = 15


def lot(question: Question, purpose: str, count: int = 100) -> int:
    """A stable draw below `count`, so that more data never moves a question across a split."""
    return zlib.crc32(f"{words(question.text)}{purpose}".encode()) % count


def held_out(question: Question) -> bool:
    return lot(question, "validation") < _VALIDATION_PERCENT


class Corpus:
    """Contrasts teach the flow, facts teach the head, and facts and tasks anchor the flow."""

    def __init__(self, data: Sequence[Path], starter: bool) -> None:
        files = [(path.name, read_questions(path)) for path in data]
        files += [(f"starter/{path.name}", read_questions(path)) for path in STARTER if starter]
        self.rows = dict(Counter(name for name, rows in files for _ in rows))
        self.questions = list(dict.fromkeys(each for _, rows in files for each in rows))
        self.contrasts = [each for each in self.questions if each.is_contrast]
        self.facts = [each for each in self.questions if each.is_fact]
        self.tasks = [each for each in self.questions if not each.answers]
        for group in (self.contrasts, self.facts):
            if len(group) <= _FEWEST or len(set(map(held_out, group))) < 2:
                raise DataError(f"Too little data: {self}. The first two need over {_FEWEST} each.")

    def __str__(self) -> str:
        return (
            f"{len(self.contrasts)} questions with right and wrong sentences, "
            f"{len(self.facts)} with short answers and {len(self.tasks)} tasks"
        )
