"""`sextus calibrate`: refits a bundle's verdict and threshold on a team's own graded answers."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor
from tqdm import tqdm

from steering.bundle import Bundle, fit_command, require_free
from steering.engine.engine import Step
from steering.engine.sequence import Readout
from steering.errors import DataError, LoadError
from steering.evaluation import figures
from steering.job import Verifying
from steering.model import Model
from steering.request import AnswerWith, Defaults
from steering.results import Confidence
from steering.skeptic.head import Adjustment, Head
from steering.skeptic.trained import Calibration
from steering.skeptic.verdict import Weighed, rule, weigh
from steering.training import probes
from steering.training.adjusting import fit_adjustment
from steering.training.traffic import Graded, read_traffic

_FEWEST = 50
_FEWEST_OF_A_CLASS = 10
_AT_ONCE = 512
_GENTLE = Calibration(slope=0.05)
"""Under it no probability rounds to 0 or 1, so a skeptic's log-odds can be read back from it."""
_KINDS = {False: "without a context", True: "from a context"}


@dataclass(frozen=True)
class Plan:
    """`bundle` is by default the shipped one. `steer` and `answer_with` say how it was served."""

    bundle: Path | None = None
    precision: float = 0.8
    steer: bool = False
    device: str = "auto"
    dtype: str = "auto"
    answer_with: AnswerWith = "model"


class _Row(NamedTuple):
    graded: Graded
    weighed: Weighed
    probability: float  # before, as is `sure`
    sure: bool
    barred: bool  # from being sure, by its form


class _Weighing(Verifying):
    def _is_skeptics_answer(self) -> bool:
        return self._served.answer_with == "skeptic"

    def weigh(self, graded: Graded, old: Calibration) -> Generator[Step, Readout, _Row]:
        """`old` is a skeptic's own calibration, for which the gentle one stands in."""
        yield from self.turn.begin([])
        reading, verdict = yield from self._read(self._answer, self._tokens)
        assert isinstance(verdict, Confidence)
        barred = rule(reading, 1.0, 0.0).reason is not None
        if isinstance(self._judge, Head):
            weighed = weigh(self._judge, reading, [token.text for token in verdict.tokens])
            return _Row(graded, weighed, verdict.probability, verdict.label == "sure", barred)
        log_odds = torch.tensor(verdict.probability).double().logit(1e-7).item() / _GENTLE.slope
        probability = old.probability(log_odds)
        sure = probability >= old.threshold and not barred
        return _Row(graded, Weighed(False, log_odds, torch.empty(0), 0), probability, sure, barred)


def calibrate(
    source: str,
    data: Sequence[Path],
    out: Path,
    plan: Plan,
    overwrite: bool = False,
    say: Callable[[str], None] = print,
) -> Bundle:
    out = out.resolve()
    require_free(out, overwrite)
    if lack := _lack([row for path in data for row in read_traffic(path, lambda row: row)]):
        raise DataError(f"Cannot calibrate: {lack}.")
    with Model.load(
        source,
        bundles=plan.bundle,
        device=plan.device,
        dtype=plan.dtype,
        answer_with=plan.answer_with,
    ) as model:
        bundle = _to_calibrate(model, plan)
        rows, counts = _weigh(model, bundle, data, plan.steer)
    kinds = {name: [r for r in rows if r.weighed.grounded == kind] for kind, name in _KINDS.items()}
    kinds = {name: some for name, some in kinds.items() if some}
    lacks = {name: _lack([row.graded for row in some]) for name, some in kinds.items()}
    if all(lacks.values()):
        reasons = "; ".join(f"of answers {name}, {lack}" for name, lack in lacks.items())
        raise DataError(f"Cannot calibrate, as each kind of answer has its own verdict: {reasons}.")
    for name, some in kinds.items():
        if lacks[name]:
            say(f"The verdict on answers {name} is left as it was: {lacks[name]}.")
            continue
        right, kind = sum(row.graded.correct for row in some), "" if bundle.skeptic else f" {name}"
        say(f"{len(some)} answers{kind}, of which {right} are right.")
        for line in _refit(bundle, some, plan):
            say(line)
    if bundle.skeptic and plan.answer_with == "model":
        say("The verdict on the skeptic's own answers is left as it was: see --answer-with.")
    bundle.data = dict(Counter(bundle.data) + counts)
    bundle.save(out)
    return bundle


def _lack(rows: Sequence[Graded]) -> str | None:
    """Why these rows are not enough, if they are not. A conversation's repeats count once."""
    right, wrong = ({_talk(r) for r in rows if r.correct == side} for side in (True, False))
    if not (right and wrong):
        side = "correct" if right else "incorrect"
        return f"all {len(rows)} rows are {side}, and both right and wrong answers are needed"
    if (count := len(right | wrong)) < _FEWEST:
        return f"there are only {count} different questions, and at least {_FEWEST} are needed"
    if (count := min(len(right), len(wrong))) < _FEWEST_OF_A_CLASS:
        side = "right" if count == len(right) else "wrong"
        return f"only {count} questions have a {side} answer, and {_FEWEST_OF_A_CLASS} are needed"
    return None


def _talk(row: Graded) -> str:
    return repr([(each.role, each.text) for each in row.claim.conversation])


def _to_calibrate(model: Model, plan: Plan) -> Bundle:
    bundle, command = (
        next(iter(model.served.bundles.values()), None),
        fit_command(model.served.identity),
    )
    if not bundle:
        raise LoadError(f"No bundle ships for {model.name}: give --bundle, or run `{command}`.")
    if not bundle.judge:
        raise LoadError(f"The bundle {bundle.name} has no verdict to calibrate: run `{command}`.")
    if plan.steer and not bundle.flow:
        raise LoadError(f"--steer needs a flow, and the bundle {bundle.name} has none.")
    return bundle


def _weigh(
    model: Model, bundle: Bundle, data: Sequence[Path], steer: bool
) -> tuple[list[_Row], Counter[str]]:
    """The rows, and how many each file has."""

    def prepare(row: Graded) -> tuple[_Weighing, Graded]:
        return _Weighing(model.served, row.claim, Defaults(steer=steer), ""), row

    jobs, counts = [], Counter[str]()
    for path in data:
        jobs += (some := read_traffic(path, prepare))
        counts[path.name] += len(some)
    old, rows = Calibration(), []
    if bundle.skeptic:
        settings, writer = bundle.skeptic.settings, model.served.answer_with
        old = settings.calibration(writer) or old
        settings.set_calibration(writer, _GENTLE)
    with tqdm(desc="Reading answers", total=len(jobs), unit="answer") as bar:
        while jobs:
            batch, jobs = jobs[:_AT_ONCE], jobs[_AT_ONCE:]
            submit = model.served.engine.submit
            for future in [submit(job.turn.sequence, job.weigh(row, old)) for job, row in batch]:
                rows.append(future.result())
                bar.update()
    return rows, counts


def _refit(bundle: Bundle, rows: list[_Row], plan: Plan) -> Iterator[str]:
    """Changes the verdict that judged these rows, and reports on it."""
    judge, grounded, precision = bundle.judge, rows[0].weighed.grounded, plan.precision
    assert judge
    right = torch.tensor([row.graded.correct for row in rows]).float()
    free, folds = torch.tensor([not row.barred for row in rows]), _folds(rows)
    adjustment, log_odds = fit_adjustment(
        torch.tensor([row.weighed.log_odds for row in rows]),
        torch.stack([row.weighed.features for row in rows]),
        judge.settings.statistics if isinstance(judge, Head) else 0,
        right,
        folds,
    )
    probabilities = log_odds.sigmoid()

    def threshold_on(some: Tensor) -> tuple[float, bool]:
        return probes.served_threshold(precision, probabilities[some & free], right[some & free])

    by_fold = torch.tensor([threshold_on(folds != fold)[0] for fold in range(probes.FOLDS)])
    threshold, reached = threshold_on(free)
    if isinstance(judge, Head):
        reach = probes.reach_of(torch.tensor([float(row.weighed.distance) for row in rows]))
        _adjust_head(judge, grounded, adjustment, threshold, reach)
    else:
        slope, shift = adjustment.slope.item(), adjustment.shift.item()
        fitted = Calibration(slope=slope, shift=shift, threshold=threshold)
        judge.settings.set_calibration(plan.answer_with, fitted)

    was = torch.tensor([(row.probability, row.sure) for row in rows])
    before = _figures(right, was[:, 0], was[:, 1].bool())
    after = _figures(right, probabilities, free & (probabilities >= by_fold[folds]))
    found = after | {"verdict_answers": len(rows), "precision_reached": reached}
    if plan.answer_with == "skeptic":
        found = {"writing": found}
    bundle.validation |= {"grounded": found} if grounded else found
    yield from _table(before, after)
    yield f"The threshold is now {threshold:g}."
    if not reached:
        yield f"On these rows no threshold makes {precision:.0%} of the sure answers right."


def _folds(rows: list[_Row]) -> Tensor:
    folds, right = torch.zeros(len(rows), dtype=torch.long), [row.graded.correct for row in rows]
    splitter = StratifiedGroupKFold(probes.FOLDS, shuffle=True, random_state=0)
    talks = [_talk(row.graded) for row in rows]
    numbers = {talk: number for number, talk in enumerate(dict.fromkeys(talks))}
    for fold, (_, held) in enumerate(splitter.split(right, right, [numbers[t] for t in talks])):
        folds[held] = fold
    return folds


def _adjust_head(
    head: Head, grounded: bool, adjustment: Adjustment, threshold: float, reach: Tensor
) -> None:
    part, settings = (head.grounded, head.settings.grounded) if grounded else (head, head.settings)
    assert part
    assert settings
    if part.adjustment:
        part.adjustment.follow_with(adjustment)
    else:
        part.adjustment, head.settings.adjusted = adjustment, True
    part.reach, settings.threshold = torch.maximum(part.reach, reach), threshold


def _figures(right: Tensor, probabilities: Tensor, sure: Tensor) -> dict[str, Any]:
    return {
        "sure_right": figures.share(right[sure].numpy()),
        "sure_share": figures.share(sure.numpy()),
        "ece": figures.calibration_error(right.numpy(), probabilities.numpy()),
        "auroc": figures.auroc(right.numpy(), probabilities.numpy()),
    }


def _table(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    yield f"{'':11}{'before':26}after, cross-validated"
    for label, name, form in (
        ("precision", "sure_right", ".1%"),
        ("coverage", "sure_share", ".1%"),
        ("ECE", "ece", ".3f"),
        ("AUROC", "auroc", ".3f"),
    ):
        old, new = (format(e[name], form) if e[name] else "none is sure" for e in (before, after))
        yield f"{label:11}{old:26}{new}"
