"""Hides a passage among others, as a retriever or a long handbook does."""

import random
from collections.abc import Iterable, Sequence

from steering.evaluation.grading import words

_SHARED_WORDS = 2


def buried(
    passage: str, questions: Iterable[str], filler: Sequence[str], length: int, seed: object
) -> str:
    """`passage` at a random depth in up to `length` characters, from which no other answer comes.

    A paragraph of `filler` is passed over if it shares two long words with any of the `questions`.
    """
    chance, asked = random.Random(f"{seed}"), list(map(_long_words, questions))
    parts, room = [], length - len(passage)
    for paragraph in chance.sample(filler, min(len(filler), 200)):
        if len(paragraph) + 2 <= room and paragraph != passage:
            held = _long_words(paragraph)
            if all(len(each & held) < min(_SHARED_WORDS, len(each) or 1) for each in asked):
                parts.append(paragraph)
                room -= len(paragraph) + 2
    parts.insert(chance.randint(0, len(parts)), passage)
    return "\n\n".join(parts)


def _long_words(text: str) -> set[str]:
    common = {"what", "when", "where", "which", "does", "many", "much", "have", "there", "with"}
    return {word[:5] for word in words(text).split() if len(word) > 3 and word not in common}
