"""The model's replies to training questions, each with what the second pass sees of it."""

import math
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor
from tqdm import tqdm

from steering.bundle import Bundle
from steering.engine.detokenizer import Detokenizer
from steering.engine.sampling import Sampler
from steering.engine.sequence import Readout, Run
from steering.evaluation.manners import Manner
from steering.evaluation.question import Question
from steering.job import Served
from steering.prompt import Prompt
from steering.skeptic.evidence import Evidence, evidence
from steering.skeptic.head import HeadSettings
from steering.training.asking import manner_for
from steering.training.stages import Stages
from steering.turn import Reading, Turn

_SHARD = 1024


class Ask(NamedTuple):
    """The model reads `text`. With none it writes the reply, in which it cannot begin `avoid`."""

    question: Question
    text: str | None = None
    strength: float = 0.0
    avoid: str = ""
    manner: Manner | None = None  # by default, the question's usual one


class Reply(NamedTuple):
    text: str
    sources: dict[int, Tensor]  # by layer, the state of the prompt's last token
    evidence: Evidence | None  # none for an empty reply


class Answerer:
    """Puts questions to a model, steered by `bundle` where they ask for it.

    `layers` are those that the flow may read.
    """

    def __init__(
        self,
        served: Served,
        bundle: Bundle,
        head: HeadSettings,
        layers: tuple[int, ...],
        stages: Stages,
    ) -> None:
        self.served, self.head, self.layers = served, head, layers
        self.follow_up = served.follow_up(head.question, head.opening)
        self.manner = cache(partial(manner_for, served))
        self._bundle, self._stages = bundle, stages

    @property
    def strength(self) -> float:
        """What an `Ask` needs to be steered as a request would be."""
        return float(self._bundle.flow is not None)

    def prompt(self, question: Question) -> Prompt:
        return self.manner(question).prompt(self.served, question)

    def replies(self, label: str, asks: Iterable[Ask]) -> dict[Ask, Reply]:
        """Each shard of a file's replies is a stage of its own."""
        distinct, flow = list(dict.fromkeys(asks)), self._bundle.flow
        results: list[Reply] = []
        with tqdm(desc=label, total=len(distinct), unit="reply") as bar:
            for shard in _shards(distinct):
                steering = flow and any(a.strength for a in shard) and flow.basis.sum().item()
                inputs = shard, self.head, self.layers, steering
                rows = self._stages.run("replies", inputs, partial(self._shard, shard, bar.update))
                results += [Reply(text, at, seen and Evidence(*seen)) for text, at, seen in rows]
                bar.update(len(results) - bar.n)
        return dict(zip(distinct, results, strict=True))

    def _shard(self, asks: list[Ask], progress: Callable[[], None]) -> list[tuple[Any, ...]]:
        served, futures, rows = self.served, [], []
        for ask in asks:
            manner = ask.manner or self.manner(ask.question)
            prompt, taps = manner.prompt(served, ask.question), self.layers + self.head.layers
            addition = self._bundle.addition(prompt, ask.strength) if ask.strength else None
            turn = Turn(served.engine, served.chat, prompt, addition, taps)
            futures.append(served.engine.submit(turn.sequence, self._program(turn, ask, manner)))
        for future in futures:
            rows.append(future.result())
            progress()
        return rows

    def _program(
        self, turn: Turn, ask: Ask, manner: Manner
    ) -> Generator[Run, Readout, tuple[Any, ...]]:
        text = ask.text
        if text is None:
            seed = random.Random(ask.question.text).getrandbits(32)
            bias = dict.fromkeys(self._openings(turn.prompt, ask.avoid), -math.inf)
            sampler = Sampler(len(turn.prompt.tokens), manner.temperature, seed=seed, bias=bias)
            text = (yield from turn.write(sampler, manner.tokens, self.served.end_tokens)).text
        return self._row((yield from turn.read(text, self.follow_up)))

    def _row(self, reading: Reading) -> tuple[Any, ...]:
        count = len(self.layers)
        sources = dict(zip(self.layers, reading.states[0], strict=False))
        if not reading.tokens:
            return reading.text, sources, None
        detokenizer = Detokenizer(self.served.chat.tokenizer, reading.prompt.lead)
        views, statistics = evidence(
            reading._replace(states=[state[count:] for state in reading.states]),
            list(map(detokenizer.add, reading.tokens)),
        )
        return reading.text, sources, (views.bfloat16(), statistics)

    def _openings(self, prompt: Prompt, text: str) -> Iterator[int]:
        """The first token of `text` that is not blank, after a space and after none."""
        chat = self.served.chat
        for spelling in (text, f" {text}"):
            tokens = chat.answer(prompt, spelling) if text else []
            yield from [token for token in tokens if chat.tokenizer.decode([token]).strip()][:1]


def _shards(asks: list[Ask]) -> Iterator[list[Ask]]:
    for _, grouped in groupby(asks, lambda ask: ask.question.file):
        run = list(grouped)
        yield from (run[first : first + _SHARD] for first in range(0, len(run), _SHARD))
