"""The model's replies to training questions, each with what the second pass sees of it."""

import random
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from steering.bundle import Bundle
from steering.engine.sampling import Sampler
from steering.engine.sequence import Readout, Run
from steering.evaluation.questions import Question
from steering.job import Served
from steering.prompt import Prompt
from steering.request import Generation
from steering.skeptic.head import Evidence, HeadSettings, evidence
from steering.turn import Turn

ANSWER_TOKENS = 48
_IN_FLIGHT = 256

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
    """With no `text` the model writes the reply; with one, it only reads it."""

    question: Question
    text: str | None = None
    strength: float = 0.0
    temperature: float = 0.0


class Reply(NamedTuple):
    text: str
    evidence: Evidence | None  # none for an empty reply


def replies(
    served: Served, asks: Sequence[Ask], head: HeadSettings, bundle: Bundle | None = None
) -> Iterator[Reply]:
    follow_up = served.follow_up(head.question, head.opening)

    def program(turn: Turn, ask: Ask) -> Generator[Run, Readout, Reply]:
        text = ask.text
        if text is None:
            length = len(turn.prompt.tokens)
            seed = random.Random(ask.question.text).getrandbits(32)
            sampler = Sampler(length, ask.temperature, seed=seed)
            text = (yield from turn.write(sampler, ANSWER_TOKENS, served.end_tokens)).text
        reading = yield from turn.read(text, follow_up)
        if not reading.tokens:
            return Reply(text, None)
        views, statistics = evidence(reading)
        return Reply(text, Evidence(views.bfloat16(), statistics))

    running: deque[Future[Reply]] = deque()
    for ask in asks:
        prompt = prompt_for(served, ask.question)
        addition = bundle.addition(prompt, ask.strength) if bundle and ask.strength else None
        turn = Turn(served.engine, served.chat, prompt, addition, head.layers)
        running.append(served.engine.submit(turn.sequence, program(turn, ask)))
        if len(running) > _IN_FLIGHT:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
