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
    twins: int = 0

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
            if number <= self.twins and self.threshold is not None:
                branches.append(self._twin(gold, self.threshold, random.Random(number)))
        if own and own.tokens:
            answer = interleaved(own.tokens, own.logprobs, BOUNDARIES, self.chat.controls)
            sure = {"right": True, "wrong": False, "declined": False}.get(own.grade)
            sound = own.grade in ("right", "ungraded")
            if sound or sure is not None:
                branches.append(self._branch(gold, answer, sound, sure, own.ended))
        return branches

    def _twin(self, gold: Gold, threshold: float, chance: random.Random) -> Branch:
        """The same answer with levels from the threshold's other side, and the other verdict.

        Only the levels tell such a pair apart. Without it, a short run never learns to read them.
        """
        sure, tokens = not self.is_sure(gold), gold.answer[::2]
        drawn = chance.uniform(threshold, 1) if sure else threshold * 30 ** -chance.random()
        logprobs = [0.0] * len(tokens)
        logprobs[chance.choice([0, chance.randrange(len(tokens))])] = math.log(max(drawn, 1e-30))
        return self._branch(gold, interleaved(tokens, logprobs, BOUNDARIES), False, sure)

    def _branch(
        self,
        gold: Gold,
        answer: list[int],
        taught: bool,
        sure: bool | None,
        ended: bool = True,
    ) -> Branch:
        end, *rest = self._replies[bool(sure)]
        weight = taught * min(1.0, _VERDICT_WEIGHT / (len(answer) + 1))
        tokens = [*gold.prompt, *answer, end]
        weights = [0.0] * len(gold.prompt) + [weight] * len(answer) + [weight * ended]
        if self.asks and sure is not None:
            tokens += rest
            weights += [float(at >= self._asked) for at in range(1, len(rest) + 1)]
            weights[len(tokens) - len(rest) + self._verdict - 1] = _VERDICT_WEIGHT
        return Branch(tokens, weights, gold.start)
