"""Bundles against each other, on the same questions."""

from itertools import combinations
from typing import Any

from steering.evaluation import figures, summary
from steering.evaluation.figures import Figure
from steering.evaluation.methods import PLAIN, Labels
from steering.evaluation.trials import Outcome, Outcomes


def differences(results: dict[str, Outcomes], labels: dict[str, Labels]) -> list[dict[str, Any]]:
    """For each two bundles, both figures, and the second's less the first's.

    `answers` are those that each serves, which are plain without a flow. `plain_verdicts` are on
    the plain model's answers, and so compare the judges alone; `own_verdicts` are on `answers`.
    """
    pairs = []
    for (first, one), (second, other) in combinations(labels.items(), 2):
        pair: dict[str, Any] = {"first": first, "second": second}
        if steered := one.flow or other.flow:
            own = results[one.flow or PLAIN], results[other.flow or PLAIN]
            pair["answers"] = _answers(*own, results[PLAIN])
        if one.plain and other.plain:
            pair["plain_verdicts"] = _verdicts(results[one.plain], results[other.plain])
            if steered:
                own = results[one.flow or one.plain], results[other.flow or other.plain]
                pair["own_verdicts"] = _verdicts(*own)
        pairs.append(pair)
    return pairs


def _answers(first: Outcomes, second: Outcomes, plain: Outcomes) -> summary.Table:
    before, after = summary.steering(first, plain), summary.steering(second, plain, rival=first)
    return {
        name: _row(row["questions"], before[name]["value"], row["value"], row["gain"])
        for name, row in after.items()
        if name != "reworded"
    }


def _verdicts(first: Outcomes, second: Outcomes) -> summary.Table:
    """On the questions where both answers have a grade."""
    shared = [q for q in first if len(summary.judged([first[q], second[q]])) == 2]
    if not shared:
        return {}
    sides = [[side[question] for question in shared] for side in (first, second)]
    (before, after), (one, other) = map(summary.confidence, sides), map(_statistics, sides)
    table = {}
    for name in one:
        if before[name] and after[name]:
            statistics = [one[name], other[name]]
            gap = figures.difference(before[name], after[name], statistics, len(shared))
            table[name] = _row(len(shared), before[name], after[name], gap)
    return table


def _statistics(rows: list[Outcome]) -> dict[str, figures.Statistic]:
    right, sure, chances = summary.columns(rows)
    return {
        "auroc": figures.roc_area(right, chances),
        "ap": figures.precision_area(right, chances),
        "ece": figures.calibration_gap(right, chances),
        "sure_right": figures.share_among(right, sure),
        "right_sure": figures.share_among(sure, right),
        "wrong_unsure": figures.share_among(~sure, ~right),
    }


def _row(questions: int, first: Figure, second: Figure, difference: Figure) -> dict[str, Any]:
    return {"questions": questions, "first": first, "second": second, "difference": difference}
