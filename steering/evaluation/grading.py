"""Whether a reply gives a question's answer."""

import re
import unicodedata

from steering.evaluation.questions import Question

_ARTICLES = frozenset({"a", "an", "the"})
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
