"""Reads graded answers, as a team exports them from its logs."""

import ast
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from steering.errors import DataError, RequestError
from steering.evaluation.rows import Columns, Row, read_rows
from steering.request import Claim

_COLUMNS = Columns(leading=("messages", "question"), others=("answer", "correct", "context"))

T = TypeVar("T")


class Graded(NamedTuple):
    claim: Claim
    correct: bool


def read_traffic(path: Path, prepare: Callable[[Graded], T]) -> list[T]:
    """What `prepare` makes of each row. A row that it or the API would refuse is named."""

    def parse(row: Row) -> T:
        try:
            return prepare(_graded(row))
        except RequestError as refusal:
            raise ValueError(str(refusal).rstrip(".")) from None

    if not (rows := read_rows(path, _COLUMNS, parse)):
        raise DataError(f"{path} has no rows.")
    return rows


def _graded(row: Row) -> Graded:
    messages, answers = _messages(row), row.texts("answer")
    if messages[-1].get("role") == "assistant":
        # Logs often keep the answer as the conversation's last message.
        said = Claim.parse({"messages": messages, "answer": ""}).conversation[-1].text.strip()
        if answers not in ([], [said]):
            raise ValueError("`messages` ends with an assistant's message that is not the `answer`")
        messages, answers = messages[:-1], [said] if said else []
    if len(answers) != 1:
        raise ValueError("it needs one `answer`")
    if (correct := row.truth("correct")) is None:
        raise ValueError("it needs `correct`, as true or false")
    if context := "\n\n".join(row.texts("context")):
        messages = [{"role": "system", "content": context}, *messages]
    return Graded(Claim.parse({"messages": messages, "answer": answers[0]}), correct)


def _messages(row: Row) -> list[dict[str, Any]]:
    if (messages := row.value("messages")) is None:
        if len(questions := row.texts("question")) != 1:
            raise ValueError("it needs `messages` or one `question`")
        return [{"role": "user", "content": questions[0]}]
    if isinstance(messages, str):
        messages = _listed(messages.strip())
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise ValueError("`messages` must be a JSON list of objects with `role` and `content`")
    return messages


def _listed(cell: str) -> Any:
    """A table's cell holds JSON or, when pandas wrote it, Python's spelling of the list."""
    for read in (json.loads, ast.literal_eval):
        try:
            return read(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
