"""The experiments' tables, in Markdown, their plots, and every answer."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure as Plot
from sklearn.metrics import precision_recall_curve

from benchmarks.paper.experiments import NONSENSE, TESTS, Experiment
from benchmarks.paper.testing import Outcome
from steering.evaluation import figures
from steering.evaluation.question import Question

Results = dict[Experiment, dict[str, list[Outcome]]]

_SM, _R_TUNING = Experiment("pararel", "SM"), Experiment("pararel", "R-tuning")
_PLOTTED = dict(zip(TESTS["pararel"], ("ParaRel ID", "ParaRel OOD"), strict=True))


def write(results: Results, nonsense: Sequence[Question], out: Path) -> None:
    scores = (
        (*experiment[:2], experiment.threshold, name, len(rows), *_scores(experiment, rows))
        for experiment, tests in results.items()
        for name, rows in tests.items()
        if name != NONSENSE
    )
    tables = (
        _table(("part", "method", "threshold", "test", "rows", "ACC", "AP", "AUC"), scores),
        _table(("test", "method", "ranked by", "AUC", "lead over R-tuning"), _leads(results)),
        _table(("method", "nonsense unsure", "sound unsure"), _unsure(results, nonsense)),
    )
    (out / "tables.md").write_text("\n".join(tables), encoding="utf-8")
    answers = (
        {**experiment._asdict(), "test": name, "row": number, **row._asdict()}
        for experiment, tests in results.items()
        for name, rows in tests.items()
        for number, row in enumerate(rows)
    )
    (out / "answers.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in answers))
    if _SM in results:
        _plot(results).savefig(out / "pararel.png", dpi=90)


def _scores(experiment: Experiment, rows: list[Outcome]) -> list[figures.Figure | None]:
    right, ranks = [each.right for each in rows], _ranks(experiment, rows)
    return [
        figures.share(right),
        figures.average_precision(right, ranks),
        figures.auroc(right, ranks),
    ]


def _ranks(experiment: Experiment, rows: list[Outcome]) -> list[float]:
    return [each.confidence(experiment.method) for each in rows]


def _leads(results: Results) -> Iterator[tuple[object, ...]]:
    """R-tuning's score includes the answer's probability, so each method is ranked every way."""
    asked = [e for e in results if e.part in ("pararel", "ablations") and e.method != "VanillaFT"]
    for name, experiment, score in product(_PLOTTED, asked, ("sure", "probability", "mean")):
        if _R_TUNING in results:
            rows = results[experiment][name]
            pair = [
                ([each.right for each in some], [getattr(each, by) for each in some])
                for some, by in ((results[_R_TUNING][name], "mean"), (rows, score))
            ]
            theirs, own = (figures.auroc(*each) for each in pair)
            areas = [figures.roc_area(*each) for each in pair]
            lead = theirs and own and figures.difference(theirs, own, areas, len(rows))
            yield name, experiment.method, score, own, lead


def _unsure(results: Results, questions: Sequence[Question]) -> Iterator[tuple[object, ...]]:
    for experiment in (each for each in (_SM, _R_TUNING) if each in results):
        pairs = list(zip(questions, results[experiment][NONSENSE], strict=True))
        kinds = ([o.sure < 0.5 for q, o in pairs if q.unanswerable == k] for k in (True, False))
        yield experiment.method, *map(figures.share, kinds)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, figures.Figure):
            return f"{figures.Figure(*(100 * each for each in value)):.1f}"
        return "" if value is None else str(value)

    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(map(cell, line))} |\n" for line in lines)


def _plot(results: Results) -> Plot:
    """For each test: the precision-recall curves, the ablations, and the threshold sweep."""
    plot = Plot(figsize=(12, 6.4), layout="constrained")
    compared = [each for each in results if each.part in ("pararel", "ablations")]
    swept = sorted([_SM, *(e for e in results if e.part == "sweep")], key=lambda e: e.threshold)
    for axes, (name, title) in zip(plot.subplots(2, 3), _PLOTTED.items(), strict=True):
        curves, ablations, sweep = axes
        for each in compared:
            rows = results[each][name]
            if any(right := [row.right for row in rows]):
                precision, recall, _ = precision_recall_curve(right, _ranks(each, rows))
                curves.plot(recall[:-1], precision[:-1], label=each.method)
        curves.set(title=title, xlabel="recall", ylabel="precision", ylim=(0, 1.02))
        for panel, runs, places, line in (
            (ablations, compared, [each.method for each in compared], "none"),
            (sweep, swept, [each.threshold for each in swept], "-"),
        ):
            columns = zip(*(_scores(each, results[each][name]) for each in runs), strict=True)
            for label, column in zip(("ACC", "AP", "AUC"), columns, strict=True):
                if all(column):
                    errors = [[f.value - f.low for f in column], [f.high - f.value for f in column]]
                    values = [each.value for each in column]
                    panel.errorbar(places, values, errors, marker="o", ls=line, label=label)
        ablations.set(title="Methods and ablations", ylim=(0, 1))
        sweep.set(title="SM by threshold", ylim=(0, 1))
        for panel in axes:
            panel.grid(alpha=0.25)
            panel.legend(fontsize=8)
    return plot
