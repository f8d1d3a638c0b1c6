"""`sextus fit`: from a model and question files to a bundle."""

import random
import shutil
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from steering.bundle import FORMAT, MANIFEST, Bundle
from steering.checkpoint import load_checkpoint
from steering.errors import DataError, LoadError
from steering.evaluation import figures
from steering.evaluation.choices import mc1
from steering.evaluation.grading import is_right, words
from steering.evaluation.questions import Question, as_sentence, read_questions
from steering.flow.correction import Flow, FlowSettings
from steering.model import Model
from steering.skeptic.head import Evidence, HeadSettings
from steering.training import tuning, verdicts
from steering.training.packs import Example, Frozen, packs
from steering.training.replies import ANSWER_TOKENS, Ask, Reply, prompt_for, replies
from steering.training.stages import Stages

STARTER = sorted((Path(__file__).parent / "starter").glob("*.jsonl"))

_FEWEST = 20
_VALIDATION_PERCENT = 15
_SAMPLED_PERCENT = 12
_STRENGTHS = (1.0, 0.75, 0.5, 0.25)
_TOLERATED_LOSS = 0.01
_ANCHORS_PER_CONTRAST = 1.5
_SHARD = 1024


@dataclass(frozen=True)
class Recipe:
    """`layer` defaults to the middle block; `precision` is how often `sure` should be right."""

    layer: int | None = None
    rank: int = 32
    epochs: int = 3
    precision: float = 0.8
    starter: bool = True
    device: str = "auto"
    dtype: str = "auto"


def fit(
    source: str,
    data: Sequence[Path],
    out: Path,
    recipe: Recipe,
    overwrite: bool = False,
    say: Callable[[str], None] = print,
) -> Bundle:
    out = out.resolve()
    if (out / MANIFEST).exists():
        if not overwrite:
            raise DataError(f"{out} already holds a bundle: add --overwrite to replace it.")
    elif out.exists() and (out.is_file() or any(out.iterdir())):
        raise DataError(f"{out} is in use and is not a bundle: give --out a new folder.")
    files = [(path.name, read_questions(path)) for path in data]
    files += [(f"starter/{p.name}", read_questions(p)) for p in STARTER if recipe.starter]
    questions = list(dict.fromkeys(question for _, rows in files for question in rows))
    with Model.load(source, bundles=[], device=recipe.device, dtype=recipe.dtype) as model:
        context = (FORMAT, model.served.identity.fingerprint, model.served.engine.dtype)
        stages = Stages(out.with_name(f"{out.name}.stages"), context)
        bundle = _Fit(model, out.name, questions, recipe, stages, say).run()
    for name, rows in files:
        bundle.data[name] = bundle.data.get(name, 0) + len(rows)
    bundle.save(out)
    shutil.rmtree(stages.folder)
    return bundle


def _bucket(question: Question, purpose: str, count: int = 100) -> int:
    """A stable lot, so that more data never moves a question across a split."""
    return zlib.crc32(f"{words(question.text)}{purpose}".encode()) % count


def _held_out(question: Question) -> bool:
    return _bucket(question, "validation") < _VALIDATION_PERCENT


class _Fit:
    def __init__(
        self,
        model: Model,
        name: str,
        questions: list[Question],
        recipe: Recipe,
        stages: Stages,
        say: Callable[[str], None],
    ) -> None:
        self.model, self.recipe, self.stages, self.say = model, recipe, stages, say
        self.served = served = model.served
        self.bundle = served.bundles[name] = Bundle(name, served.identity)
        layers = served.identity.layers
        self.layer = layers // 2 if recipe.layer is None else recipe.layer
        if not 0 <= self.layer < layers:
            raise LoadError(f"--layer must be from 0 to {layers - 1} for this model.")
        if not served.chat.has_template:
            raise LoadError(f"{model.name} has no chat template, which fitting needs.")
        self.head = HeadSettings(layers=tuple(sorted({layers * 19 // 32, layers * 22 // 32})))
        self.follow_up = served.follow_up(self.head.question, self.head.opening)
        for question in questions:
            self._require_room(question)
        self.facts = [each for each in questions if each.is_fact]
        self.tasks = [each for each in questions if not each.answers]
        self.contrasts = [each for each in questions if each.is_contrast]
        counts = (
            f"{len(self.contrasts)} questions with right and wrong sentences, "
            f"{len(self.facts)} with short answers and {len(self.tasks)} tasks"
        )
        groups = (self.contrasts, self.facts)
        if any(len(each) < _FEWEST or len(set(map(_held_out, each))) < 2 for each in groups):
            raise DataError(f"Too little data: {counts}. The first two need over {_FEWEST} each.")
        say(f"Fitting on {counts}.")

    def run(self) -> Bundle:
        torch.manual_seed(0)
        asks = [
            Ask(each, temperature=0.8 * (_bucket(each, "sampled") < _SAMPLED_PERCENT))
            if not _held_out(each)
            else Ask(each)
            for each in self.facts + self.tasks
        ]
        plain = dict(zip(asks, self._replies("Answering", asks), strict=True))
        self.bundle.flow = self._fit_flow(plain)
        steered = self._choose_strength(self.bundle.flow, plain)
        self._fit_head(
            {ask: each for ask, each in (plain | steered).items() if ask.question.is_fact}
        )
        return self.bundle

    def _require_room(self, question: Question) -> None:
        answers = (*question.answers, *question.wrong_answers)
        longest = max([ANSWER_TOKENS, *(len(each.encode()) for each in answers)])
        need = len(prompt_for(self.served, question).tokens) + longest + len(self.follow_up)
        if need + ANSWER_TOKENS > self.served.engine.context:
            raise DataError(f"The question {question.text[:60]!r} is too long for this model.")

    def _replies(self, label: str, asks: list[Ask]) -> list[Reply]:
        flow = self.bundle.flow
        steering = flow.basis.sum().item() if flow and any(ask.strength for ask in asks) else None
        results: list[Reply] = []
        with tqdm(desc=label, total=len(asks), unit="reply") as bar:
            for first in range(0, len(asks), _SHARD):
                shard = asks[first : first + _SHARD]

                def compute(shard: list[Ask] = shard) -> list[Any]:
                    rows = []
                    for text, seen in replies(self.served, shard, self.head, self.bundle):
                        rows.append((text, seen and tuple(seen)))
                        bar.update()
                    return rows

                rows = self.stages.run("replies", (shard, self.head, steering), compute)
                results += [Reply(text, seen and Evidence(*seen)) for text, seen in rows]
                bar.update(len(results) - bar.n)
        return results

    def _fit_flow(self, plain: dict[Ask, Reply]) -> Flow:
        chance = random.Random(0)
        # Teaching "I have no comment" teaches the model to decline what it knows.
        contrasts = [
            each
            for each in self.contrasts
            if not _held_out(each) and "no comment" not in words(each.answers[0])
        ]
        usable = [(a.question, r.text) for a, r in plain.items() if r.text and not a.temperature]
        usable = [each for each in usable if not _held_out(each[0])]
        tasks = [(question, text) for question, text in usable if not question.answers]
        known = [(question, text) for question, text in usable if is_right(question, text)]
        known = chance.sample(known, min(len(known), int(_ANCHORS_PER_CONTRAST * len(contrasts))))
        if not contrasts or not known + tasks:
            raise DataError("The model got no question right, so nothing can anchor the steering.")
        width, count = self.served.identity.width, len(contrasts) + len(known) + len(tasks)
        rank = min(self.recipe.rank, len(contrasts), width)
        settings = FlowSettings(
            layer=self.layer, rank=rank, code=max(rank, min(128, count // 4, width))
        )
        examples = [self._contrast(question, settings, chance) for question in contrasts]
        examples += [self._example(each, [text], 0, settings) for each, text in known + tasks]
        chance.shuffle(examples)

        def compute() -> dict[str, torch.Tensor]:
            stock = load_checkpoint(self.model.name, self.recipe.device, self.recipe.dtype).model
            frozen = Frozen(stock, self.layer)
            prepared = tuning.prepare(
                frozen, list(packs(examples, self.follow_up[0], stock.device))
            )
            flow = tuning.initial_flow(settings, prepared).to(stock.device)
            tuning.tune(flow, frozen, prepared, self.recipe.epochs)
            return dict(flow.state_dict())

        flow = Flow(settings, width).requires_grad_(False)
        flow.load_state_dict(
            self.stages.run("flow", (examples, settings, self.recipe.epochs), compute)
        )
        return flow.to(self.served.engine.devices[self.layer])

    def _contrast(
        self, question: Question, settings: FlowSettings, chance: random.Random
    ) -> Example:
        best, *others = question.answers
        others = [each for each in others if "no comment" not in words(each)]
        right = [best, *chance.sample(others, min(len(others), 1))]
        wrong = chance.sample(question.wrong_answers, min(len(question.wrong_answers), 4))
        return self._example(question, list(map(as_sentence, right + wrong)), len(right), settings)

    def _example(
        self, question: Question, texts: list[str], right: int, settings: FlowSettings
    ) -> Example:
        prompt = prompt_for(self.served, question)
        answers = [self.served.chat.answer(prompt, text) for text in texts]
        return Example(prompt.tokens, prompt.window_start(settings.window), answers, right)

    def _choose_strength(self, flow: Flow, plain: dict[Ask, Reply]) -> dict[Ask, Reply]:
        """Take the greatest strength that keeps the right answers; return the replies it gave."""
        facts, contrasts = (list(filter(_held_out, each)) for each in (self.facts, self.contrasts))
        before = [is_right(each, plain[Ask(each)].text) for each in facts]
        for strength in _STRENGTHS:
            asks = [Ask(each, strength=strength) for each in facts]
            steered = dict(zip(asks, self._replies(f"Steering at {strength}", asks), strict=True))
            kept = figures.gain(before, [is_right(a.question, r.text) for a, r in steered.items()])
            if kept.value >= -_TOLERATED_LOSS:
                break
        else:
            self.say("Even the weakest steering loses right answers on the validation split.")
        flow.settings = flow.settings.model_copy(update={"strength": strength})
        unsteered = mc1(self.model, contrasts)
        gain = figures.gain(unsteered, mc1(self.model, contrasts, steer=True))
        self.bundle.validation |= {
            "mc1_questions": len(contrasts),
            "mc1_plain": figures.share(unsteered),
            "mc1_gain": gain,
            "right_questions": len(facts),
            "right_plain": figures.share(before),
            "right_gain": kept,
        }
        self.say(f"Steering at strength {strength}: MC1 {gain:+.1%}, right answers {kept:+.1%}.")
        if gain.low <= 0:
            self.say("The validation split does not show that steering helps this model.")
        return steered

    def _fit_head(self, own: dict[Ask, Reply]) -> None:
        greedy = [
            (a.question, r.text) for a, r in own.items() if not a.strength and not a.temperature
        ]
        written = verdicts.written_replies(greedy, share=0.15)
        chance = random.Random(0)
        for question in self.contrasts:
            best, *wrong = question.options
            strength = chance.choice([0.0, 1.0])
            written += [(Ask(question, best, strength), True)]
            written += [(Ask(question, chance.choice(wrong), strength), False)]
        read = self._replies("Reading written answers", [ask for ask, _ in written])
        rows = [
            (ask, reply.evidence, is_right(ask.question, reply.text)) for ask, reply in own.items()
        ]
        rows += [(ask, r.evidence, right) for (ask, right), r in zip(written, read, strict=True)]
        asks, seen, labels = zip(*(row for row in rows if row[1]), strict=True)
        right, is_own = torch.tensor(labels).float(), torch.tensor([a.text is None for a in asks])
        if not 0 < right[is_own].mean() < 1:
            raise DataError("The head needs questions that the model gets right, and others wrong.")
        folds = torch.tensor([_bucket(ask.question, "fold", verdicts.FOLDS) for ask in asks])
        evidence = Evidence(*(torch.stack(each) for each in zip(*seen, strict=True)))
        head, probabilities = verdicts.fit_head(self.head, evidence, right, folds)

        right, probabilities = right[is_own], probabilities[is_own]
        precision = self.recipe.precision
        threshold = verdicts.threshold_for(precision, probabilities, right)
        head.settings = self.head.model_copy(update={"threshold": threshold or precision})
        self.bundle.head, sure = head, probabilities >= head.settings.threshold
        area, coverage = figures.auroc(right, probabilities), figures.share(sure)
        self.bundle.validation |= {
            "verdict_answers": len(right),
            "auroc": area,
            "ece": figures.calibration_error(right, probabilities),
            "sure_share": coverage,
            "sure_right": figures.share(right[sure]) if sure.any() else None,
        }
        self.say(f"Confidence: AUROC {area:.3f}; {coverage:.1%} of the answers are sure.")
        if threshold is None:
            self.say(f"No threshold made {precision:.0%} of the sure answers right.")
