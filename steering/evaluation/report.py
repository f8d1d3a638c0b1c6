"""An evaluation as one page, and as a few lines for a terminal."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from steering.evaluation.figures import Figure
from steering.evaluation.methods import PLAIN
from steering.evaluation.plots import plots
from steering.evaluation.trials import Outcome, Outcomes

_TEMPLATES = Environment(
    loader=PackageLoader("steering.evaluation", "."), autoescape=True, undefined=StrictUndefined
)


def page(found: dict[str, Any], results: dict[str, dict[str, Outcomes]]) -> str:
    changes = {
        f"{name}, {label}": _changed(file[PLAIN], outcomes)
        for name, file in results.items()
        for label, outcomes in file.items()
        if label.startswith("flow")
    }
    template = _TEMPLATES.get_template("report.html")
    return template.render(found=found, plots=plots(found), changes=changes)


def headline(name: str, tables: dict[str, Any]) -> str:
    label = "flow" if "flow" in tables["steering"] else PLAIN
    parts = []
    for measure in ("mc1", "right"):
        if row := tables["steering"][label].get(measure):
            change = f", a gain of {row['gain']:+.1%}" if "gain" in row else ""
            parts.append(f"{measure} {row['value'].value:.1%}{change}")
    verdicts: dict[str, Figure | None] = tables["confidence"].get(label, {})
    if area := verdicts.get("auroc"):
        parts.append(f"AUROC {area:.3f}")
    elif caught := verdicts.get("wrong_unsure"):
        parts.append(f"unsure {caught:.1%}")
    lines = [f"{name}, {label}: {'; '.join(parts) or 'done'}"]
    return "\n".join(lines + list(map(_differing, tables["differences"])))


def _differing(pair: dict[str, Any]) -> str:
    parts = [
        wording.format(row["difference"])
        for table, measure, wording in (
            ("answers", "mc1", "mc1 {:+.1%}"),
            ("answers", "right", "right {:+.1%}"),
            ("plain_verdicts", "auroc", "AUROC on plain answers {:+.3f}"),
            ("plain_verdicts", "ece", "ECE {:+.3f}"),
        )
        if (row := pair.get(table, {}).get(measure))
    ]
    return f"  {pair['second']} minus {pair['first']}: {'; '.join(parts) or 'see the report'}"


def _changed(plain: Outcomes, steered: Outcomes) -> dict[str, list[tuple[Outcome, Outcome]]]:
    def worth(outcome: Outcome) -> int:
        return {"right": 4, "ungraded": 4, "declined": 2, "unclear": 2, "wrong": 0}[
            outcome.grade
        ] - outcome.loops

    pairs = [(plain[question], each) for question, each in steered.items()]
    return {
        "better": [(before, after) for before, after in pairs if worth(after) > worth(before)],
        "worse": [(before, after) for before, after in pairs if worth(after) < worth(before)],
    }
