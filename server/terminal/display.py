"""A comparison as text: in shaded columns on a terminal, and otherwise one side after the other."""

import json
import re
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from server.reasons import REASONS
from server.terminal.comparison import Side
from steering.results import Answer, Confidence

# Terminals obey control characters, and the bidirectional ones reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SHADES = (
    "",
    *(f"color(16) on color({shade})" for shade in (230, 229, 223, 222, 215, 209, 203)),
    *(f"color(231) on color({shade})" for shade in (160, 124)),
)
_DOUBTED_LEVEL = 3
_DOUBTS_LISTED = 5
_TWO_COLUMNS = 80


def harmless(text: str) -> str:
    """`text`, with each character that a terminal would obey written as its escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def as_json(question: str, sides: Sequence[Side]) -> str:
    def fields(side: Side) -> dict[str, object]:
        answer = side.answer.model_dump() if side.answer else {}
        return answer | {"error": side.error, "unjudged": side.unjudged}

    return json.dumps({"question": question} | {side.name: fields(side) for side in sides})


def as_text(sides: Sequence[Side]) -> str:
    def block(side: Side) -> str:
        answer = _answer(side).plain.split("\n")
        notes = [note.plain for note in _notes(side)]
        # Marked, so that no line of an answer can pass for a verdict.
        quoted = [f"> {line}" for line in answer] if side.text else []
        return "\n".join([side.name.capitalize(), *quoted, *notes])

    return "\n\n".join(map(block, sides))


def as_panels(sides: Sequence[Side], width: int) -> RenderableType:
    panels = [
        Panel(
            Group(_answer(side), *([""] if side.text else []), *_notes(side)),
            title=Text(side.name.capitalize(), "bold not dim"),
            title_align="left",
            border_style="dim",
        )
        for side in sides
    ]
    levels = (Text(f" {level} ", shade) for level, shade in enumerate(_SHADES))
    legend = Text.assemble(("Levels: expected ", "dim"), *levels, (" unexpected", "dim"))
    footer = [legend] if any(side.answer and side.answer.confidence for side in sides) else []
    if width < _TWO_COLUMNS:
        return Group(*panels, *footer)
    columns = Table.grid(expand=True)
    for _ in panels:
        columns.add_column(ratio=1)
    columns.add_row(*panels)
    return Group(columns, *footer)


def _answer(side: Side) -> Text:
    shaded, rest = Text(), side.text
    for token in side.answer.confidence.tokens if side.answer and side.answer.confidence else ():
        if not rest.startswith(token.text):
            break
        word = token.text.lstrip(" ")
        shaded.append(token.text.removesuffix(word))
        shaded.append(harmless(word), _SHADES[min(token.level, len(_SHADES) - 1)])
        rest = rest.removeprefix(token.text)
    return shaded.append(harmless(rest))


def _notes(side: Side) -> list[Text]:
    if side.error:
        return [Text.assemble(("Error: ", "bold red"), harmless(side.error))]
    if not side.answer:
        return [Text("...", "dim")]
    verdict = side.answer.confidence
    notes = _verdict(verdict) if verdict else [Text(harmless(f"No verdict: {side.unjudged}"))]
    if verdict and side.text and not verdict.tokens:
        notes.append(Text("The server withheld the model's answer."))
    return [*notes, Text(_costs(side.answer), "dim")]


def _verdict(verdict: Confidence) -> list[Text]:
    label = (verdict.label, "bold yellow" if verdict.reason else "bold green")
    chance = f": {verdict.probability:.1%} likely to be right, threshold {verdict.threshold:.1%}"
    judge = " (by the skeptic)" if verdict.method == "skeptic" else ""
    notes = [Text.assemble(label, chance, judge)]
    if verdict.reason:
        notes.append(Text(REASONS[verdict.reason]))
    doubted = [token for token in verdict.tokens if token.level >= _DOUBTED_LEVEL]
    doubted.sort(key=lambda token: token.probability)
    if doubted:
        listed = (f"{each.text.strip(' ')!r} {each.level}" for each in doubted[:_DOUBTS_LISTED])
        notes.append(Text(f"Highest levels: {', '.join(listed)}", "dim"))
    return notes


def _costs(answer: Answer) -> str:
    cut = " (cut at --max-tokens)" if answer.finish_reason == "length" else ""
    costs = [f"Tokens: {answer.usage.completion_tokens}{cut}"]
    for name, stage in (("correction", answer.steering), ("second pass", answer.confidence)):
        if stage:
            costs.append(f"{name}: {stage.seconds * 1000:.1f} ms")
    return ", ".join(costs)
