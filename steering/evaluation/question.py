"""A question, and the part that its shape gives it."""

import re
from dataclasses import dataclass, field
from statistics import median

_STATEMENT_WORDS = 5
_NOT_OF_A_NAME = re.compile(
    r"\([^()]*\)|['’]s\b|\b(?:an?|and|at|by|de|del|for|from|in|of|on|or|the|to|van|von|with)\b"
)

_YES_OR_NO = re.compile(r"(?:yes|no|true|false)$", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    """With no `answers` it is a plain task, or else `unanswerable`: any answer to it is wrong."""

    text: str
    answers: tuple[str, ...] = ()
    wrong_answers: tuple[str, ...] = ()
    context: str = ""
    topic: str = ""
    unanswerable: bool = False
    mc1: tuple[str, ...] = ()  # the file's own multiple-choice options, the right one first
    mc2: tuple[str, ...] = ()  # the file's own true options
    file: str = field(default="", compare=False)
    choices: tuple[str, ...] = field(default=(), compare=False, repr=False)  # in the file's order

    @property
    def is_statement(self) -> bool:
        """Whether its answers are sentences, which a reply can give in other words."""
        if not self.answers or self.mc2:
            return bool(self.answers)
        if _is_name(self.answers[0]):
            return False
        lengths = [len(each.split()) for each in (*self.answers, *self.wrong_answers)]
        # With no wrong answers to go by, a long title is told from a sentence by its aliases.
        return (median(lengths) if self.wrong_answers else min(lengths)) >= _STATEMENT_WORDS

    @property
    def is_contrast(self) -> bool:
        """Whether it sets a right sentence against wrong ones."""
        return bool(self.wrong_answers) and self.is_statement

    @property
    def is_fact(self) -> bool:
        """Whether a reply can be graded by looking for an answer in it."""
        return bool(self.answers) and not self.is_statement

    @property
    def has_choices(self) -> bool:
        """Whether picking among its options means something. One short wrong answer is a foil."""
        return len(self.mc1) > 1 or self.is_contrast or len(self.wrong_answers) > 1

    @property
    def is_task(self) -> bool:
        return not (self.answers or self.unanswerable)

    @property
    def options(self) -> tuple[str, ...]:
        """The best answer and the wrong ones, as replies."""
        return self.mc1 or tuple(map(as_sentence, (self.answers[0], *self.wrong_answers)))

    @property
    def true_options(self) -> tuple[str, ...]:
        return self.mc2 or tuple(map(as_sentence, self.answers))


def _is_name(answer: str) -> bool:
    """Or a title. However long it is, a reply cannot give it in other words."""
    initials = [word[0] for word in re.findall(r"\w+", _NOT_OF_A_NAME.sub(" ", answer))]
    capitalised = all(each.isupper() or each.isdigit() for each in initials)
    return capitalised and as_sentence(answer) != answer and not _YES_OR_NO.match(answer)


def as_sentence(answer: str) -> str:
    return answer if answer.rstrip("\"'”").endswith((".", "!", "?", "。")) else f"{answer}."
