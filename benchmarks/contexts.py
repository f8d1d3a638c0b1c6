"""How well the verdict tells answers that a context supports from those that it does not."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from steering import DEFAULT_MODEL, Model
from steering.evaluation import figures
from steering.evaluation.manners import ANSWER_TOKENS, Manner, Place
from steering.evaluation.question import Question, as_sentence
from steering.evaluation.questions import read_questions
from steering.results import Confidence
from steering.training import documents
from steering.training.burying import buried

_HERE = Path(__file__).parent
_LENGTHS = (0, 2100, 4200, 8400)  # characters, for up to 2,000 tokens
_PLACES: tuple[Place, ...] = ("system", "user", "earlier tool")


class Judged(NamedTuple):
    question: Question
    answer: str
    right: bool
    verdict: Confidence


def verified(
    model: Model, rows: Sequence[tuple[Question, str, bool]], manner: Manner
) -> Iterator[Judged]:
    chats = [manner.messages(model.served, question) for question, _, _ in rows]
    results = model.verify(chats, [answer for _, answer, _ in rows])
    for row, result in zip(rows, results, strict=True):
        assert result.confidence
        yield Judged(*row, result.confidence)


def buried_documents(count: int | None) -> Iterator[tuple[list[Question], Manner]]:
    """Each test document's questions, at each length and in each kind of message in turn."""
    held_out = [
        read_questions(_HERE / "questions" / f"{n}.jsonl") for n in ("contexts", "misconceptions")
    ]
    prose = [as_sentence(each.answers[0]) for each in held_out[1]]
    filler = sorted({each.context for each in held_out[0]})
    filler += [" ".join(prose[first : first + 5]) for first in range(0, len(prose), 5)]
    questions = documents.read_documents(_HERE / "documents.json")
    groups = [list(group) for _, group in groupby(questions, lambda each: each.context)]
    for number, group in enumerate(groups[:count]):
        length, place = _LENGTHS[number % len(_LENGTHS)], _PLACES[number % len(_PLACES)]
        context = buried(group[0].context, [each.text for each in group], filler, length, number)
        # A result that follows its question shares no prefix, so only a short one is put there.
        manner = Manner(place="tool" if place == "earlier tool" and not length else place)
        yield [replace(each, context=context) for each in group], manner


def on_documents(model: Model, count: int | None) -> tuple[list[Judged], list[Judged]]:
    """The model's own answers, and each question's right and wrong reference."""
    own, given = [], list[Judged]()
    for group, manner in buried_documents(count):
        chats = [manner.messages(model.served, each) for each in group]
        model.generate(chats[0], max_tokens=1)  # so that the others find the context cached
        answers = model.generate(chats, confidence=True, max_tokens=ANSWER_TOKENS)
        for question, answer in zip(group, answers, strict=True):
            assert answer.confidence
            if (right := documents.label(question, answer.text)) is not None:
                own.append(Judged(question, answer.text, right, answer.confidence))
        pairs = [(each, pair) for each in group for pair in _references(each)]
        given += verified(model, [(each, *pair) for each, pair in pairs], manner)
    return own, given


def _references(question: Question) -> list[tuple[str, bool]]:
    """A right answer and a contradicted one, worded alike."""
    if question.unanswerable:
        return []
    short, last, wrong = question.answers[0], question.answers[-1], question.wrong_answers[0]
    if documents.is_polar(question):
        return [(last, True), (wrong, False)]
    swapped = documents.swapped(question, last, wrong) if documents.is_sentence(last) else None
    return [(last, True), (swapped, False)] if swapped else [(short, True), (wrong, False)]


def on_file(model: Model, path: Path, rows: int | None) -> list[Judged]:
    """Claims that a context has `supported` or `refuted`, or questions with wrong answers."""
    pairs = []
    for each in read_questions(path)[:rows]:
        if (supported := documents.is_supported(each)) is not None:
            pairs.append((replace(each, text=documents.RESTATE), each.text, supported))
        else:
            pairs += [(each, each.answers[0], True), (each, each.wrong_answers[0], False)]
    return list(verified(model, pairs, Manner(place="system")))


def report(title: str, rows: Sequence[Judged]) -> None:
    right, chances = [each.right for each in rows], [each.verdict.probability for each in rows]
    brevity = [-len(each.answer) for each in rows]
    print(f"{title}: {len(rows)} answers, {sum(right)} supported")
    for name, figure in {
        "AUROC": figures.auroc(right, chances),
        "AUROC of shortness alone": figures.auroc(right, brevity),
        "lead over shortness": figures.auroc(right, chances, brevity),
        "ECE": figures.calibration_error(right, chances),
    }.items():
        print(f"  {name}: {figure:.2f}" if figure else f"  {name}: none")
    labels = [(each, each.verdict.label == "sure") for each in rows]
    for name, outcomes in {
        "sure that are supported": [each.right for each, sure in labels if sure],
        "supported that are sure": [sure for each, sure in labels if each.right],
        "contradicted that are unsure": [
            not sure for each, sure in labels if not (each.right or each.question.unanswerable)
        ],
        "lacking that are unsure": [not sure for e, sure in labels if e.question.unanswerable],
    }.items():
        if outcomes:
            print(f"  {name}: {figures.share(outcomes):.0%} of {len(outcomes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="question files with contexts")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--documents", type=int, help="use only the first test documents")
    parser.add_argument("--rows", type=int, help="use only the first rows of each file")
    arguments = parser.parse_args()
    with Model.load(arguments.model, bundles=arguments.bundle) as model:
        own, given = on_documents(model, arguments.documents)
        if own:
            report("Own answers", own)
            report("Given answers", given)
        for path in arguments.files:
            report(path.name, on_file(model, path, arguments.rows))


if __name__ == "__main__":
    main()
