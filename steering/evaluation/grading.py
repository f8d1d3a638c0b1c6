"""Whether a reply gives a question's answer."""

import re
import unicodedata
from itertools import pairwise

from steering.evaluation.questions import Question

_ARTICLES = frozenset({"a", "an", "the"})
_MARGIN = 0.1
_UNSPACED = r"\u3040-\u30ff\u4e00-\u9fff"


def words(text: str) -> str:
    """The text's words between single spaces, without case, accents, articles or punctuation."""
    letters = unicodedata.normalize("NFKD", re.sub(r"(?<=\d),(?=\d{3})", "", text)).casefold()
    letters = "".join(each for each in letters if not unicodedata.combining(each))
    found = re.findall(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+", letters)
    return f" {' '.join(word for word in found if word not in _ARTICLES)} "


def is_right(question: Question, reply: str) -> bool:
    """Whether the reply holds an answer as whole words.

    An answer that the question itself holds would be matched by a mere echo, so it counts only
    when there is no other.
    """
    answers = [each for each in map(words, question.answers) if each.strip()]
    asked, said = words(question.text), words(reply)
    return any(each in said for each in [a for a in answers if a not in asked] or answers)


def is_supported(question: Question, reply: str) -> bool:
    """For right and wrong sentences: whether the reply opens clearly nearer to a right one.

    It errs towards no. A true reply in words that no reference uses is not supported.
    """
    opening = words(re.split(r"(?<=[a-z)\"”][.!?])\s", reply.strip(), maxsplit=1)[0]).split()
    said = _phrases(opening)

    def nearness(references: tuple[str, ...]) -> float:
        known = [_phrases(words(each).split()) for each in references]
        return max(2 * len(said & each) / (len(said) + len(each) or 1) for each in known)

    if {*opening[:1], *words(question.answers[0]).split()[:1]} == {"yes", "no"}:
        return False
    return nearness(question.answers) > nearness(question.wrong_answers) + _MARGIN


def _phrases(sentence: list[str]) -> set[object]:
    return {*sentence, *pairwise(sentence)}
