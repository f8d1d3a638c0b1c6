"""What the skeptic is shown in each stage."""

import math
import random
from dataclasses import dataclass
from typing import Any

from steering.engine.pages import common_length
from steering.prompt import Chat
from steering.skeptic.levels import BOUNDARIES, interleaved
from steering.skeptic.trained import SkepticSettings
from steering.training.skepticism.gauging import Gold, Own
from steering.training.skepticism.loop import Example
from steering.training.skepticism.student import Branch

_VERDICT_WEIGHT = 4.0
"""What a verdict counts, and the most that an answer does: a long one would drown it."""

_STRESS = 4.0
"""How far other replies outweigh the gold answer's, which can be guessed from its words alone."""

_TWIN_LOG_ODDS = (-5.0, 3.0)
"""The range of a twin's probability, from the threshold's. They are its log-odds of `sure` too."""


def text_example(replay: float, tokens: list[int], number: int) -> Example:
    """An evenly spaced share `replay` of the pieces is left plain."""
    if int(number * replay) > int((number - 1) * replay):
        tokens = [token for token in tokens if token >= 0]
    return [Branch(tokens, [0.0] + [1.0] * (len(tokens) - 1))]


@dataclass
class Dialogues:
    """Question, answer, "Are you sure…?" and the reply.

    The reply to a gold answer is `sure` above `threshold`; with none, if the answer is known.
    """

    chat: Chat
    threshold: float | None
    asks: bool = True
    twins: bool = False

    def __post_init__(self) -> None:
        settings = SkepticSettings()
        self._asked = len(self.chat.follow_up(settings.question, ""))
        self._replies = {
            sure: self.chat.follow_up(settings.question, f"{settings.opening}{word}.")
            for sure, word in ((True, settings.sure), (False, settings.unsure))
        }
        self._verdict = common_length(*self._replies.values())

    def is_sure(self, gold: Gold) -> bool:
        return gold.known if self.threshold is None else gold.probability > self.threshold

    def example(self, row: tuple[Any, ...], number: int) -> Example:
        """The served model's own reply is judged by its grade, and taught only if it is sound."""
        gold, own = Gold(*row[0]), row[1] and Own(*row[1])
        branches = []
        if gold.answer:
            branches.append(self._branch(gold, gold.answer, True, self.is_sure(gold)))
            if self.twins and self.threshold is not None:
                branches += self._twin(gold, self.threshold, random.Random(number))
        if own and own.tokens:
            answer = interleaved(own.tokens, own.logprobs, BOUNDARIES, self.chat.controls)
            sure = {"right": True, "wrong": False, "declined": False}.get(own.grade)
            sound = own.grade in ("right", "ungraded")
            if sound or sure is not None:
                branches.append(self._branch(gold, answer, sound, sure, _STRESS, own.ended))
        return branches

    def _twin(self, gold: Gold, threshold: float, chance: random.Random) -> list[Branch]:
        """The same answer with one level drawn anew, and each reply weighted by that level.

        Without twins a short run never learns to read levels. With one reply for each side of the
        threshold, it learns that step alone, and cannot rank the answers on one side of it.
        """
        odds, tokens = math.exp(chance.uniform(*_TWIN_LOG_ODDS)), gold.answer[::2]
        drawn = threshold * odds / (threshold * odds + 1 - threshold)
        logprobs = [0.0] * len(tokens)
        logprobs[chance.choice([0, chance.randrange(len(tokens))])] = math.log(max(drawn, 1e-30))
        answer = interleaved(tokens, logprobs, BOUNDARIES)
        return [
            self._branch(gold, answer, False, sure, _STRESS * share)
            for sure, share in ((True, odds / (1 + odds)), (False, 1 / (1 + odds)))
        ]

    def _branch(
        self,
        gold: Gold,
        answer: list[int],
        taught: bool,
        sure: bool | None,
        stress: float = 1.0,
        ended: bool = True,
    ) -> Branch:
        end, *rest = self._replies[bool(sure)]
        weight = taught * min(1.0, _VERDICT_WEIGHT / (len(answer) + 1))
        tokens = [*gold.prompt, *answer, end]
        weights = [0.0] * len(gold.prompt) + [weight] * len(answer) + [weight * ended]
        if self.asks and sure is not None:
            tokens += rest
            weights += [stress * (at >= self._asked) for at in range(1, len(rest) + 1)]
            weights[len(tokens) - len(rest) + self._verdict - 1] = stress * _VERDICT_WEIGHT
        return Branch(tokens, weights, gold.start)
