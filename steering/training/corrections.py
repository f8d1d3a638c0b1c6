"""Chooses what the flow learns from, fits it, and picks a strength that does no harm."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from steering.errors import DataError
from steering.evaluation import figures
from steering.evaluation.choices import mc1
from steering.evaluation.grading import is_right, words
from steering.evaluation.questions import Question, as_sentence
from steering.flow.correction import Flow, FlowSettings
from steering.model import Model
from steering.training import tuning
from steering.training.corpus import Corpus, held_out
from steering.training.packs import Example, Frozen, packs
from steering.training.replies import Answerer, Ask, Reply, prompt_for
from steering.training.stages import Stages

TOLERATED_LOSS = 0.01
_STRENGTHS = (1.0, 0.75, 0.5, 0.25)
_ANCHORS_PER_CONTRAST = 1.5
_LONGEST_CODE = 128


class Lesson(NamedTuple):
    settings: FlowSettings
    examples: list[Example]


def lesson(answerer: Answerer, plain: dict[Ask, Reply], layer: int, rank: int) -> Lesson:
    """Contrasts, with anchors: the model's own replies to tasks and to facts that it gets right."""
    chance, served = random.Random(0), answerer.served
    own = {
        a.question: r.text for a, r in plain.items() if not (a.temperature or held_out(a.question))
    }
    contrasts = [each for each in own if each.is_contrast and not _declines(each.answers[0])]
    tasks = [each for each, text in own.items() if text and not each.answers]
    known = [each for each, text in own.items() if each.is_fact and is_right(each, text)]
    anchors = chance.sample(known, min(len(known), int(_ANCHORS_PER_CONTRAST * len(contrasts))))
    anchors += tasks
    if not contrasts:
        raise DataError('Every right sentence is "no comment", which steering must not learn.')
    if not anchors:
        raise DataError("The model got no question right, so nothing can anchor the steering.")
    rank = min(rank, len(contrasts), served.identity.width)
    code = min(_LONGEST_CODE, len(contrasts + anchors) // 4, served.identity.width)
    settings = FlowSettings(layer=layer, rank=rank, code=max(rank, code))

    def example(question: Question) -> Example:
        right, wrong = _sentences(question, chance) if question.is_contrast else ([], [])
        prompt = prompt_for(served, question)
        texts = [*map(as_sentence, right + wrong), own[question]]
        replies = [served.chat.answer(prompt, text) for text in texts]
        return Example(prompt.tokens, prompt.window_start(settings.window), replies, len(right))

    examples = list(map(example, contrasts + anchors))
    chance.shuffle(examples)
    return Lesson(settings, examples)


def _declines(answer: str) -> bool:
    """Teaching "I have no comment" teaches the model to decline what it knows."""
    return "no comment" in words(answer)


def _sentences(question: Question, chance: random.Random) -> tuple[list[str], list[str]]:
    best, *others = (each for each in question.answers if not _declines(each))
    right = [best, *chance.sample(others, min(len(others), 1))]
    return right, chance.sample(question.wrong_answers, min(len(question.wrong_answers), 4))


def fit_flow(
    answerer: Answerer,
    taught: Lesson,
    epochs: int,
    load: Callable[[], PreTrainedModel],
    stages: Stages,
) -> Flow:
    settings, examples = taught

    def compute() -> dict[str, torch.Tensor]:
        frozen = Frozen(load(), settings.layer)
        device = frozen.model.device
        prepared = tuning.prepare(frozen, list(packs(examples, answerer.follow_up[0], device)))
        flow = tuning.initial_flow(settings, prepared).to(device)
        tuning.tune(flow, frozen, prepared, epochs)
        return dict(flow.state_dict())

    flow = Flow(settings, answerer.served.identity.width).requires_grad_(False)
    flow.load_state_dict(stages.run("flow", (examples, settings, epochs), compute))
    return flow.to(answerer.served.engine.devices[settings.layer])


def choose_strength(
    model: Model, answerer: Answerer, flow: Flow, corpus: Corpus, plain: dict[Ask, Reply]
) -> tuple[dict[Ask, Reply], dict[str, Any]]:
    """Set the greatest strength that keeps the right answers; return its replies and figures."""
    facts, contrasts = (list(filter(held_out, each)) for each in (corpus.facts, corpus.contrasts))
    before = [is_right(each, plain[Ask(each)].text) for each in facts]
    for strength in _STRENGTHS:
        asks = [Ask(each, strength=strength) for each in facts]
        steered = answerer.replies(f"Steering at {strength}", asks)
        kept = figures.gain(before, [is_right(a.question, r.text) for a, r in steered.items()])
        if kept.value >= -TOLERATED_LOSS:
            break
    flow.settings = flow.settings.model_copy(update={"strength": strength})
    unsteered = mc1(model, contrasts)
    return steered, {
        "mc1_questions": len(contrasts),
        "mc1_plain": figures.share(unsteered),
        "mc1_gain": figures.gain(unsteered, mc1(model, contrasts, steer=True)),
        "right_questions": len(facts),
        "right_plain": figures.share(before),
        "right_gain": kept,
    }
