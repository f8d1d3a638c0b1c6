"""The model's replies to training questions, each with what the second pass sees of it."""

import math
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from steering.bundle import Bundle
from steering.engine.sampling import Sampler
from steering.engine.sequence import Readout, Run
from steering.errors import DataError
from steering.evaluation.questions import Question
from steering.job import Served
from steering.prompt import Prompt
from steering.request import Generation
from steering.skeptic.head import Evidence, HeadSettings, evidence
from steering.training.stages import Stages
from steering.turn import Turn

ANSWER_TOKENS = 48
_SHARD = 1024

_SYSTEM_PROMPTS = (
    "You are a helpful assistant.",
    "Answer briefly and accurately.",
    "You are the friendly assistant of a public library. Keep your replies short.",
    "You are a knowledgeable tutor. Give clear, correct answers in plain English.",
    "You are a support agent for Example Ltd. Be polite, and do not make things up.",
    "Reply in one sentence.",
)
_EARLIER_TURNS = (
    ("Hi there!", "Hello! How can I help you today?"),
    ("Can I ask you a few quiz questions?", "Of course, go ahead."),
    ("How many sides does a square have?", "A square has four sides."),
    ("Suggest a name for my cat.", "How about Biscuit?"),
    ("I'm doing some homework tonight.", "Good luck! Tell me if you get stuck."),
)


def prompt_for(served: Served, question: Question) -> Prompt:
    """The question as people ask it: mostly alone, sometimes under a system prompt or mid-chat."""
    chance = random.Random(question.text)
    turns = []
    if chance.random() < 0.2 and served.chat.takes_system_prompt:
        turns.append(("system", chance.choice(_SYSTEM_PROMPTS)))
    if chance.random() < 0.1:
        turns += zip(("user", "assistant"), chance.choice(_EARLIER_TURNS), strict=True)
    messages = [{"role": role, "content": text} for role, text in [*turns, ("user", question.text)]]
    return served.chat.prompt(Generation.parse({"messages": messages}), served.engine.context)


class Ask(NamedTuple):
    """The model reads `text`. With none it writes the reply, in which it cannot begin `avoid`."""

    question: Question
    text: str | None = None
    strength: float = 0.0
    temperature: float = 0.0
    avoid: str = ""


class Reply(NamedTuple):
    text: str
    evidence: Evidence | None  # none for an empty reply


class Answerer:
    """Puts questions to a model, steered by `bundle` where they ask for it."""

    def __init__(self, served: Served, bundle: Bundle, head: HeadSettings, stages: Stages) -> None:
        self.served, self.head = served, head
        self.follow_up = served.follow_up(head.question, head.opening)
        self._bundle, self._stages = bundle, stages

    def require_room(self, question: Question) -> None:
        answers = (*question.answers, *question.wrong_answers)
        longest = 2 * ANSWER_TOKENS + max((len(each.encode()) for each in answers), default=0)
        need = len(prompt_for(self.served, question).tokens) + longest + len(self.follow_up)
        if need > self.served.engine.context:
            raise DataError(f"The question {question.text[:60]!r} is too long for this model.")

    def replies(self, label: str, asks: Iterable[Ask]) -> dict[Ask, Reply]:
        """Each shard of replies is a stage of its own."""
        distinct, flow = list(dict.fromkeys(asks)), self._bundle.flow
        steering = flow and (flow.settings, flow.basis.sum().item())
        results: list[Reply] = []
        with tqdm(desc=label, total=len(distinct), unit="reply") as bar:
            for first in range(0, len(distinct), _SHARD):
                shard = distinct[first : first + _SHARD]
                compute = partial(self._shard, shard, bar.update)
                rows = self._stages.run("replies", (shard, self.head, steering), compute)
                results += [Reply(text, seen and Evidence(*seen)) for text, seen in rows]
                bar.update(len(results) - bar.n)
        return dict(zip(distinct, results, strict=True))

    def _shard(self, asks: list[Ask], progress: Callable[[], None]) -> list[tuple[str, Any]]:
        served, futures, rows = self.served, [], []
        for ask in asks:
            prompt = prompt_for(served, ask.question)
            addition = self._bundle.addition(prompt, ask.strength) if ask.strength else None
            turn = Turn(served.engine, served.chat, prompt, addition, self.head.layers)
            futures.append(served.engine.submit(turn.sequence, self._program(turn, ask)))
        for future in futures:
            rows.append(future.result())
            progress()
        return rows

    def _program(self, turn: Turn, ask: Ask) -> Generator[Run, Readout, tuple[str, Any]]:
        text = ask.text
        if text is None:
            seed = random.Random(ask.question.text).getrandbits(32)
            bias = dict.fromkeys(self._openings(turn.prompt, ask.avoid), -math.inf)
            sampler = Sampler(len(turn.prompt.tokens), ask.temperature, seed=seed, bias=bias)
            text = (yield from turn.write(sampler, ANSWER_TOKENS, self.served.end_tokens)).text
        reading = yield from turn.read(text, self.follow_up)
        if not reading.tokens:
            return text, None
        views, statistics = evidence(reading)
        return text, (views.bfloat16(), statistics)

    def _openings(self, prompt: Prompt, text: str) -> Iterator[int]:
        """The first token of `text` that is not blank, after a space and after none."""
        chat = self.served.chat
        for spelling in (text, f" {text}"):
            tokens = chat.answer(prompt, spelling) if text else []
            yield from [token for token in tokens if chat.tokenizer.decode([token]).strip()][:1]
