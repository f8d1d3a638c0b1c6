"""`sextus fit`: from a model and question files to a bundle."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from steering.bundle import FORMAT, Bundle, require_free
from steering.checkpoint import load_checkpoint
from steering.errors import DataError, LoadError
from steering.evaluation import DEFAULT_JUDGE
from steering.evaluation.entailment import Pair
from steering.evaluation.grader import Grade, Grader
from steering.evaluation.question import Question
from steering.model import Model
from steering.skeptic.head import usual_settings
from steering.training import corpus, documents, grounding, lessons, mistakes, verdicts
from steering.training.corrections import Tuner
from steering.training.replies import Answerer, Ask
from steering.training.stages import Stages
from steering.training.strength import Grading, choose_strength

_DEPTHS = (0.4, 0.5, 0.6)
_RANKS = (32, 16, 64)
_NEEDS = "a verdict on contexts needs right and wrong answers, 20 of each, on several contexts"


@dataclass(frozen=True)
class Recipe:
    """A `layer` or `rank` of None is picked. `precision` is how often `sure` should be right.

    With a bundle to `keep`, only the verdict on contexts is fitted.
    """

    layer: int | None = None
    rank: int | None = None
    epochs: int = 3
    precision: float = 0.8
    starter: bool = True
    rows: int | None = None
    judge: str = DEFAULT_JUDGE
    device: str = "auto"
    dtype: str = "auto"
    keep: Path | None = None
    context_questions: int = 1000


def fit(
    source: str,
    data: Sequence[Path],
    out: Path,
    recipe: Recipe,
    overwrite: bool = False,
    say: Callable[[str], None] = print,
) -> Bundle:
    out = out.resolve()
    require_free(out, overwrite)
    if recipe.keep and (recipe.layer, recipe.rank, recipe.epochs) != (None, None, Recipe.epochs):
        raise LoadError("--keep keeps the flow, so --layer, --rank and --epochs cannot go with it.")
    questions = corpus.read_corpus(data, recipe.starter, recipe.rows)
    on_contexts = _on_contexts(questions, recipe)
    if recipe.keep:
        corpus.require_enough(on_contexts, "questions with a context")
    questions = [each for each in questions if documents.is_supported(each) is None]
    say(f"Fitting on {corpus.describe(on_contexts if recipe.keep else questions)}.")
    placement: dict[str, Any] = {"device": recipe.device, "dtype": recipe.dtype}
    with Model.load(source, bundles=recipe.keep or [], shares_device=True, **placement) as model:
        identity = model.served.identity
        if recipe.layer is not None and not 0 <= recipe.layer < identity.layers:
            raise LoadError(f"--layer must be from 0 to {identity.layers - 1} for this model.")
        if not model.served.chat.has_template:
            raise LoadError(f"{source} has no chat template, which fitting needs.")
        bundle = next(iter(model.served.bundles.values()), Bundle(out.name, identity))
        if recipe.keep and (bundle.skeptic or not bundle.head):
            raise LoadError(
                f"--keep needs a bundle whose verdict is a head's, unlike {recipe.keep}."
            )
        context = (FORMAT, identity.fingerprint, model.served.engine.dtype)
        stages = Stages(out.with_name(f"{out.name}.stages"), context)
        grader = Grader(recipe.judge, recipe.device)

        def grading(pairs: Iterable[Pair]) -> list[Grade]:
            pairs = list(pairs)
            return stages.run("grades", (pairs, grader.judge), lambda: grader.grades(pairs))

        if not recipe.keep:
            grader.prepare(questions)
            _fill(bundle, model, questions, recipe, stages, grading)
            bundle.data = dict(Counter(each.file for each in questions))
        assert bundle.head
        answerer = Answerer(model.served, bundle, bundle.head.settings, (), stages)
        if found := grounding.ground(
            bundle.head, answerer, on_contexts, grading, recipe.precision, recipe.context_questions
        ):
            bundle.validation["grounded"] = found
            bundle.data = dict(Counter(bundle.data) | Counter(each.file for each in on_contexts))
        elif recipe.keep:
            raise DataError(f"Too little data: {_NEEDS}.")
    bundle.save(out)
    shutil.rmtree(stages.folder)
    for line in chain(() if recipe.keep else _summary(bundle, recipe), _grounded_summary(bundle)):
        say(line)
    return bundle


def _on_contexts(questions: list[Question], recipe: Recipe) -> list[Question]:
    """In the order in which the model is to answer them: the user's own come first."""
    given = [each for each in questions if each.context and not each.is_task]
    starter = documents.read_documents()[: recipe.rows] if recipe.starter else []
    return sorted(starter + given, key=corpus.is_starter)


def _fill(
    bundle: Bundle,
    model: Model,
    questions: list[Question],
    recipe: Recipe,
    stages: Stages,
    grading: Grading,
) -> None:
    def stock() -> PreTrainedModel:
        return load_checkpoint(model.name, recipe.device, recipe.dtype).model

    depth = bundle.model.layers
    layers = {int(depth * each) for each in _DEPTHS} if recipe.layer is None else {recipe.layer}
    answerer = Answerer(model.served, bundle, usual_settings(depth), tuple(sorted(layers)), stages)
    for question in questions:
        answerer.manner(question)  # refuses one that is too long, before any work
    plain = answerer.replies("Answering", map(Ask, questions))
    graded = grading((ask.question, reply.text) for ask, reply in plain.items())
    grades = dict(zip(questions, graded, strict=True))
    missed = [each for each in questions if grades[each] in ("wrong", "unclear")]
    contrasts = mistakes.contrasts_for(answerer, plain, missed)
    corpus.require_enough(contrasts, "questions with wrong answers, given or the model's own")

    lesson = lessons.lesson(answerer, plain, grades, contrasts)
    tuner = Tuner(lesson, stock, answerer.follow_up[0], stages)
    settings, trials = tuner.choose(_RANKS if recipe.rank is None else [recipe.rank])
    bundle.flow = tuner.fit(settings, recipe.epochs).to(model.served.engine.devices[settings.layer])
    del tuner  # and with it the second copy of the model
    steered = choose_strength(answerer, bundle, plain, contrasts, grading)
    bundle.head, quality = verdicts.fit_verdict(answerer, plain, steered, grading, recipe.precision)
    bundle.flow.settings = settings.model_copy(update={"strength": steered.strength})
    bundle.validation = steered.found | quality | {"trials": trials}


def _summary(bundle: Bundle, recipe: Recipe) -> Iterator[str]:
    assert bundle.flow
    assert bundle.head
    found: dict[str, Any] = bundle.validation
    flow = bundle.flow.settings
    yield f"Steering at layer {flow.layer}, rank {flow.rank} and strength {flow.strength:g} gained:"
    for name, what in (("mc1", "MC1"), ("true", "true written answers"), ("right", "right facts")):
        if gain := found.get(f"{name}_gain"):
            yield f"  {what}: {gain:+.1%} on {found[f'{name}_questions']} validation questions"
    if all(found[name].low <= 0 for name in found if name.endswith("_gain")):
        yield "The validation split does not show that steering helps this model."
    if found["harms"]:
        yield f"Even the weakest steering does harm: {'; '.join(found['harms'])}."
    yield f"Confidence on {found['verdict_answers']} answers: AUROC {found['auroc']:.3f}."
    coverage = (
        f"At threshold {bundle.head.settings.threshold:g}, {found['sure_share']:.1%} are sure"
    )
    yield (
        f"{coverage}, and {right:.1%} of those are right."
        if (right := found["sure_right"])
        else f"{coverage}."
    )
    if not found["precision_reached"]:
        yield f"No threshold made {recipe.precision:.0%} of the sure answers right."


def _grounded_summary(bundle: Bundle) -> Iterator[str]:
    assert bundle.head
    if not (settings := bundle.head.settings.grounded):
        yield f"Answers from a context are judged like any other: {_NEEDS}."
        return
    found = bundle.validation["grounded"]
    area = f": AUROC {found['auroc']:.3f}" if found["auroc"] else ""
    yield f"Confidence on {found['verdict_answers']} answers from a context{area}."
    yield f"At threshold {settings.threshold:g}:"
    for name in ("supported_sure", "contradicted_unsure", "lacking_unsure"):
        if share := found[name]:
            yield f"  {name.replace('_', ' answers that are ')}: {share:.1%}"
