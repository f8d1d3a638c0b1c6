"""`sextus train-skeptic`: from a model, a corpus and questions to a bundle."""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from steering.bundle import Bundle, load_bundle, require_free, shipped_bundles
from steering.errors import DataError, LoadError
from steering.evaluation import figures
from steering.evaluation.grader import Grade
from steering.evaluation.question import Question
from steering.skeptic.trained import Calibration
from steering.training import corpus
from steering.training.calibration import fit_calibration
from steering.training.skepticism import gauging
from steering.training.skepticism.examples import Dialogues
from steering.training.skepticism.processes import Processes
from steering.training.skepticism.recipe import Recipe
from steering.training.skepticism.texts import read_texts
from steering.training.skepticism.trainer import Trainer
from steering.training.stages import load

Say = Callable[[str], None]

_MOST_VALIDATION = 2000
_FEWEST_OF_A_KIND = 5


def train_skeptic(
    source: str,
    texts: Sequence[Path],
    data: Sequence[Path],
    out: Path,
    recipe: Recipe,
    flow: Path | None = None,
    overwrite: bool = False,
    say: Say = print,
) -> None:
    """The new bundle steers as the one in `flow` does, or else as the model's shipped one."""
    out, processes = out.resolve(), Processes(recipe.device)
    say = say if processes.rank == 0 else lambda _: None
    require_free(out, overwrite)
    passages = {path: sum(1 for _ in read_texts(path, recipe.text_rows)) for path in texts}
    if empty := [path for path, count in passages.items() if not count]:
        raise DataError(f"{empty[0]} has no text.")
    questions = corpus.read_corpus(data, starter=False, rows=recipe.rows)
    if not recipe.own_answers and not all(each.answers for each in questions):
        raise DataError("Only own answers teach rows without `answers`: drop --no-own-answers.")
    held = [each for each in questions if corpus.held_out(each) and not each.is_task]
    held = sorted(held, key=lambda each: corpus.lot(each, "order"))[:_MOST_VALIDATION]
    validation = set(held)
    taught = [each for each in questions if each not in validation]
    folder = out.with_name(f"{out.name}.stages")
    with closing(Trainer(source, folder, recipe, processes)) as trainer:
        bundle = _with_flow(trainer, out.name, flow)
        bundle.data |= {path.name: count for path, count in passages.items()}
        bundle.data |= Counter(each.file for each in questions)
        trainer.require_room(questions)
        trainer.grader.prepare(questions)
        say(f"Training on {sum(passages.values())} passages and {corpus.describe(questions)}.")
        weights = trainer.pretrain(trainer.level(texts, sum(passages.values())), recipe.replay)
        files = [list(rows) for _, rows in groupby(taught, lambda each: each.file)]
        weights, labelled = trainer.label(weights, files)
        dialogues = Dialogues(trainer.chat, recipe.threshold, twins=recipe.twins)
        golds = (gauging.Gold(*gold) for shard in labelled for gold, _ in load(shard))
        sure = Counter(dialogues.is_sure(gold) for gold in golds if gold.answer)
        say(f"{sure[True]} of {sure.total()} gold answers are above the threshold.")
        if len(sure) < 2 and not recipe.own_answers:
            raise DataError(
                "That leaves one verdict to learn: change --threshold or the questions."
            )
        weights = trainer.tune(weights, labelled, dialogues)
        bundle.skeptic = trainer.skeptic(weights)
        _calibrate(trainer, bundle, weights, held, say)
    processes.once(lambda: bundle.save(out))
    processes.once(lambda: shutil.rmtree(folder))
    processes.accelerator.end_training()
    say(f"Wrote {out}. Serve it with: sextus serve {source} --bundle {out}")


def _with_flow(trainer: Trainer, name: str, folder: Path | None) -> Bundle:
    bundle = Bundle(name, trainer.identity)
    for each in [folder] if folder else shipped_bundles(trainer.identity)[:1]:
        other = load_bundle(each, trainer.identity)
        if not other.flow:
            raise LoadError(f"The bundle {each} has no flow to keep.")
        bundle.flow = other.flow
    return bundle


def _calibrate(
    trainer: Trainer, bundle: Bundle, weights: Path, questions: list[Question], say: Say
) -> None:
    shards = trainer.gauge(
        "Calibrating",
        None,
        weights,
        questions,
        lambda reader, shard: gauging.verdicts(trainer.served, reader, trainer.grader, shard),
    )
    judged, own = zip(*chain.from_iterable(map(load, shards)), strict=True)
    precision = trainer.recipe.precision
    judging, bundle.validation = _calibration("the model's answers", judged, precision, say)
    writing, bundle.validation["writing"] = _calibration("its own answers", own, precision, say)
    assert bundle.skeptic
    bundle.skeptic.settings = trainer.settings.model_copy(
        update={"judging": judging, "writing": writing}
    )


def _calibration(
    whose: str, rows: Sequence[tuple[float, Grade]], precision: float, say: Say
) -> tuple[Calibration | None, dict[str, Any]]:
    odds = [log_odds for log_odds, grade in rows if grade != "unclear"]
    right = [grade == "right" for _, grade in rows if grade != "unclear"]
    if min(sum(right), len(right) - sum(right)) < _FEWEST_OF_A_KIND:
        say(
            f"On {whose} the probability stays raw: {sum(right)} of {len(right)} held-out ones "
            "are right, which is too few of one kind. Give more questions."
        )
        return None, {}
    fitted = fit_calibration(odds, right, precision)
    sure = [fitted.probability(each) >= fitted.threshold for each in odds]
    found = {
        "verdict_answers": len(right),
        "auroc": figures.auroc(right, odds),
        "sure_share": figures.share(sure),
        "sure_right": figures.share([r for r, s in zip(right, sure, strict=True) if s]),
    }
    say(
        f"On {len(right)} of {whose}: AUROC {found['auroc']:.3f}, and at threshold "
        f"{fitted.threshold:g}, {found['sure_share']:.1%} are sure."
    )
    return fitted, found
