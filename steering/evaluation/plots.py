"""The report's plots, as images that a page can hold inline."""

import base64
import io
from collections.abc import Iterable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from steering.evaluation import figures

Curves = dict[str, list[tuple[float, figures.Figure]]]

_SWEPT = ("mc1", "right", "declined", "looping")


def plots(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each plot's title, and its image as a data URL."""
    swept = {
        f"{measure}, {kind}": [(0.0, figures.Figure(0, 0, 0))]
        + [(float(strength), each[measure]["gain"]) for strength, each in rows.items()]
        for kind, rows in found.get("sweep", {}).items()
        for measure in _SWEPT
        if all(measure in each for each in rows.values())
    }
    verdicts = {
        name: file["confidence"].get("flow") or file["confidence"]["plain"]
        for name, file in found["files"].items()
        if file["confidence"].keys() & {"flow", "plain"}
    }
    judges = {each["plain"]: name for name, each in found["labels"].items() if each["plain"]}
    by_bundle = {
        f"{name}, plain, {bundle}": file["confidence"][label]
        for name, file in found["files"].items()
        for label, bundle in judges.items()
        if len(judges) > 1 and label in file["confidence"]
    }
    for title, curves, across, up in (
        ("Strength sweep", swept, "strength", "gain over plain"),
        ("Reliability", _of(verdicts, "reliability"), "probability", "share that is right"),
        ("Risk against coverage", _of(verdicts, "risk_coverage"), "coverage", "risk"),
        ("Reliability by bundle", _of(by_bundle, "reliability"), "probability", "share right"),
        ("Risk by bundle", _of(by_bundle, "risk_coverage"), "coverage", "risk"),
        ("Baselines' risk", _of(found.get("baselines", {}), "risk_coverage"), "coverage", "risk"),
    ):
        if curves:
            yield title, _draw(curves.items(), across, up, diagonal=across == "probability")


def _of(rows: dict[str, Any], key: str) -> Curves:
    return {name: row[key] for name, row in rows.items() if row["auroc"]}


@matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"})
def _draw(curves: Iterable[tuple[str, Any]], across: str, up: str, diagonal: bool) -> str:
    figure = Figure(figsize=(5.6, 4.6), layout="constrained")
    axes = figure.subplots()
    if diagonal:
        axes.axline((0, 0), (1, 1), color="grey", linestyle=":")
    lines, names = [], []
    for name, points in curves:
        places, (values, lows, highs) = [x for x, _ in points], np.array([y for _, y in points]).T
        lines += axes.plot(places, values, marker="o", markersize=3)
        names.append(name[-48:])
        axes.fill_between(places, lows, highs, alpha=0.08, color=lines[-1].get_color(), lw=0)
    axes.set(xlabel=across, ylabel=up)
    axes.grid(alpha=0.25)
    figure.legend(lines, names, loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    figure.savefig(image := io.BytesIO(), format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
