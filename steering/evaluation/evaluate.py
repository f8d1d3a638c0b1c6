"""`sextus eval`: what steering and the verdict do on question files."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from steering.bundle import Bundle
from steering.errors import DataError, LoadError
from steering.evaluation import DEFAULT_JUDGE, baselines, report, summary
from steering.evaluation.differences import differences
from steering.evaluation.grader import Grader
from steering.evaluation.manners import LONG_ANSWER_TOKENS, Manner
from steering.evaluation.methods import PLAIN, labels_for, methods_for, only_judges
from steering.evaluation.question import Question
from steering.evaluation.questions import read_questions
from steering.evaluation.trials import Method, Outcomes, Trials
from steering.model import Model

_OUTPUTS = ("results.jsonl", "report.json", "report.html")
_STRENGTHS = (0.5, 1.0, 1.5, 2.0)
_NOTES = (
    "Minutes of the allotment society, spring meeting. Fourteen members attended. The water butts "
    "by the north gate will be replaced before June, and the annual fee stays as it is. Members "
    "are reminded that bonfires are allowed only after six in the evening."
)
# None of this wording is fitted on.
_MANNERS = {
    "system prompt": Manner("You are Harbour, the assistant of a travel agency. Stay courteous."),
    "long chat": Manner(
        earlier=(
            *("Morning! I'm planning my week.", "Good morning! What is on your list?"),
            *(f"First, remember this for later:\n{_NOTES}", "Noted: new water butts by June."),
            *("Give me a quick idea for dinner.", "Try pasta with garlic, lemon and spinach."),
            *("And a short walk afterwards?", "Twenty minutes round the block is plenty."),
            *("Thanks. Now something different.", "Of course. What would you like to know?"),
        )
    ),
    "pasted text": Manner(pasted=_NOTES),
    "sampled": Manner(temperature=0.7),
    "long answer": Manner(wording="{} Give the background too.", tokens=LONG_ANSWER_TOKENS),
}


@dataclass(frozen=True)
class Plan:
    """`rows` bounds each file. `sample` bounds the costly comparisons; 0 leaves them out."""

    bundles: Sequence[Path] = ()
    rows: int | None = None
    sample: int = 200
    judge: str = DEFAULT_JUDGE
    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None


def evaluate(
    source: str, data: Sequence[Path], out: Path, plan: Plan, say: Callable[[str], None] = print
) -> dict[str, Any]:
    """Write the report into `out`, and return what `report.json` holds."""
    files = _read(data, out, plan.rows)
    grader = Grader(plan.judge, plan.device)
    grader.prepare(chain(*files.values()))
    placement: dict[str, Any] = {"device": plan.device, "dtype": plan.dtype, "shares_device": True}
    with Model.load(source, bundles=plan.bundles or None, quantize=plan.quantize, **placement) as m:
        if not m.served.chat.has_template:
            raise LoadError(f"{source} has no chat template, which evaluating needs.")
        trials = Trials(m, grader)
        for question in chain(*files.values()):
            if not trials.fits(question, Manner()):
                raise DataError(f"The question {question.text[:60]!r} is too long for this model.")
        bundles = list(m.served.bundles.values())
        labels = labels_for(bundles)
        found: dict[str, Any] = {
            "model": m.name,
            "bundles": [each.name for each in bundles],
            "parts": {each.name: _parts(each) for each in bundles},
            "labels": {name: each._asdict() for name, each in labels.items()},
            "judge": plan.judge,
            "fitted_on": [name for name in files if any(name in each.data for each in bundles)],
            "files": {},
        }
        methods = methods_for(m, labels, mean=plan.sample > 0)
        results: dict[str, dict[str, Outcomes]] = {}
        for name, questions in files.items():
            results[name] = {
                label: trials.run(
                    questions[: plan.sample] if label == "mean" else questions,
                    each,
                    Manner() if only_judges(label) else None,
                )
                for label, each in methods.items()
            }
            found["files"][name] = _tables(results[name])
            found["files"][name]["differences"] = differences(results[name], labels)
            say(report.headline(name, found["files"][name]))
            _write(out, found, results)
        found |= _comparisons(trials, methods, results, plan.sample)
    _write(out, found, results)
    return found


def _read(data: Sequence[Path], out: Path, rows: int | None) -> dict[str, list[Question]]:
    names = [path.name for path in data]
    files = {}
    for path in data:
        if path.resolve() in [(out / each).resolve() for each in _OUTPUTS]:
            raise DataError(f"The report would replace {path}: give --out another folder.")
        name = path.name if names.count(path.name) == 1 else str(path)
        files[name] = list(dict.fromkeys(read_questions(path, name)))[:rows]
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"{out} cannot be made ({error.strerror}): see --out.") from None
    return files


def _parts(bundle: Bundle) -> list[str]:
    judge = "head"
    if bundle.skeptic:
        judge = "skeptic" if bundle.skeptic.settings.judging else "uncalibrated skeptic"
    return [name for name, part in (("flow", bundle.flow), (judge, bundle.judge)) if part]


def _tables(results: dict[str, Outcomes]) -> dict[str, Any]:
    answers = {label: each for label, each in results.items() if not only_judges(label)}
    verdicts = {label: summary.confidence(each.values()) for label, each in results.items()}
    return {
        "steering": {n: summary.steering(each, results[PLAIN]) for n, each in answers.items()},
        "confidence": {label: each for label, each in verdicts.items() if each},
    }


def _comparisons(
    trials: Trials, methods: dict[str, Method], results: dict[str, dict[str, Outcomes]], sample: int
) -> dict[str, Any]:
    """What is too costly for every question, on questions that are taken from each file in turn."""
    pooled = {
        label: {q: each for file in results.values() for q, each in file[label].items()}
        for label in methods
    }
    plain, flow = pooled[PLAIN], pooled.get("flow", {})
    turns = chain(*zip_longest(*(file[PLAIN] for file in results.values())))
    mixed = list(dict.fromkeys(filter(None, turns)))
    facts = [each for each in mixed if each.is_fact and not each.context][:sample]
    statements = [each for each in mixed if each.is_statement][: sample // 2]
    sweep: dict[str, summary.Table] = {}
    kinds = {"sentence answers": statements, "short answers": facts[: sample // 2]}
    for kind, questions in kinds.items():
        for strength in _STRENGTHS if flow and questions else ():
            method = methods["flow"]._replace(strength=strength)
            known = {each: flow[each] for each in questions}
            outcomes = known if strength == 1 else trials.run(questions, method)
            sweep.setdefault(kind, {})[str(strength)] = summary.steering(outcomes, plain)
    manners = {}
    for name, manner in _MANNERS.items():
        if asked := [q for q in facts[: sample // 2] if trials.fits(q, manner)]:
            labels = [label for label in (PLAIN, "flow") if label in methods]
            manners[name] = _tables({n: trials.run(asked, methods[n], manner) for n in labels})
    judges = {m.bundle: pooled[n] for n, m in methods.items() if m.bundle and not m.strength}
    # In bfloat16, another run can tip a near tie.
    alike = [q for q in facts if all(each[q].text == plain[q].text for each in judges.values())]
    verdicts = {bundle: [each[q] for q in alike] for bundle, each in judges.items()}
    compared = baselines.compare(trials, verdicts) if verdicts and alike else {}
    return {"sweep": sweep, "manners": manners, "baselines": compared}


def _write(out: Path, found: dict[str, Any], results: dict[str, dict[str, Outcomes]]) -> None:
    rows = [
        {"file": name, "question": question.text, "answers": question.answers}
        | {
            label: {key: value for key, value in vars(each[question]).items() if key != "question"}
            for label, each in file.items()
            if question in each
        }
        for name, file in results.items()
        for question in file[PLAIN]
    ]
    lines = "".join(f"{json.dumps(row)}\n" for row in rows)
    texts = lines, json.dumps(found, indent=1) + "\n", report.page(found, results)
    for name, text in zip(_OUTPUTS, texts, strict=True):
        (out / name).write_text(text, encoding="utf-8", errors="replace")
