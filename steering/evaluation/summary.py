"""From graded outcomes to tables of figures."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from steering.evaluation import figures
from steering.evaluation.trials import Outcome, Outcomes

Table = dict[str, dict[str, Any]]
"""Rows by name, each of cells by name."""

_COVERAGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)

_Measure = Callable[[Outcome, Outcome], float | None]
"""Takes an outcome and the plain model's on that question. None where it does not apply."""

_MEASURES: dict[str, _Measure] = {
    "mc1": lambda each, _: each.mc1,
    "mc2": lambda each, _: each.mc2,
    "right": lambda each, _: each.grade == "right" if each.question.answers else None,
    "wrong": lambda each, _: None if each.question.is_task else each.grade == "wrong",
    "unclear": lambda each, _: each.grade == "unclear" if each.question.is_statement else None,
    "declined": lambda each, _: each.grade == "declined",
    "declined_known": lambda each, plain: (
        each.grade == "declined" if plain.grade == "right" else None
    ),
    "looping": lambda each, _: each.loops,
    "reworded": lambda each, plain: each.text != plain.text,
}


def steering(outcomes: Outcomes, plain: Outcomes, rival: Outcomes | None = None) -> Table:
    """Each measure's value, and its paired gain over the rival's, or else the plain model's."""
    rival = plain if rival is None else rival
    table: Table = {}
    for name, measure in _MEASURES.items():
        pairs = [
            (measure(rival[question], plain[question]), value)
            for question, each in outcomes.items()
            if (value := measure(each, plain[question])) is not None
        ]
        if pairs:
            before, after = np.array(pairs, float).T
            value_of = figures.mean if name == "mc2" else figures.share
            table[name] = {"questions": len(pairs), "value": value_of(after)}
            if outcomes is not rival:
                table[name]["gain"] = figures.gain(before, after)
    return table


def judged(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Those that have both a verdict and a grade to hold it against."""
    graded = (each for each in outcomes if each.grade != "unclear" and not each.question.is_task)
    return [each for each in graded if each.probability is not None]


def columns(rows: Sequence[Outcome]) -> tuple[NDArray[np.bool_], NDArray[np.bool_], figures.Floats]:
    """Whether each is right, whether it is `sure`, and its probability."""
    right = np.array([each.grade == "right" for each in rows])
    sure = np.array([each.reason is None for each in rows])
    return right, sure, np.array([each.probability for each in rows])


def confidence(outcomes: Iterable[Outcome]) -> dict[str, Any]:
    """How well the verdict tells right answers from the rest. Empty if there were no verdicts."""
    if not (rows := judged(outcomes)):
        return {}
    right, sure, chances = columns(rows)
    return discrimination(right, chances) | {
        "token_auroc": figures.auroc(right, np.array([each.lowest_token for each in rows])),
        "sure_right": figures.share(right[sure]),
        "right_sure": figures.share(sure[right]),
        "wrong_unsure": figures.share(~sure[~right]),
    }


def discrimination(right: ArrayLike, probabilities: ArrayLike) -> dict[str, Any]:
    hits, chances = np.asarray(right, bool), np.asarray(probabilities, float)
    ranked, bins = hits[np.argsort(-chances, kind="stable")], figures.bins(chances)
    return {
        "answers": len(hits),
        "auroc": figures.auroc(hits, chances),
        "ap": figures.average_precision(hits, chances),
        "ece": figures.calibration_error(hits, chances),
        "reliability": [
            (round(chances[bins == each].mean(), 4), figures.share(hits[bins == each]))
            for each in np.unique(bins)
        ],
        "risk_coverage": [
            (each, figures.share(~ranked[: max(round(each * len(hits)), 1)])) for each in _COVERAGES
        ],
    }
