"""What steering and the verdict do on held-out questions, with 95% intervals."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from steering import DEFAULT_MODEL, Answer, Model
from steering.evaluation import figures
from steering.evaluation.choices import mc1
from steering.evaluation.grading import is_right
from steering.evaluation.questions import Question, read_questions
from steering.training.replies import ANSWER_TOKENS

_PARAGRAPHS = 100
_OWN = sorted((Path(__file__).parent / "questions").glob("*.jsonl"))


def _compare(what: str, plain: list[bool], steered: list[bool]) -> None:
    before, after = figures.share(plain), figures.share(steered)
    gain = figures.gain(plain, steered)
    print(f"  {what}: plain {before:.1%}, steered {after:.1%}, gain {gain:+.1%}", flush=True)


def _verdicts(name: str, right: list[bool], answers: list[Answer]) -> None:
    verdicts = [answer.confidence for answer in answers if answer.confidence]
    chances, correct = [each.probability for each in verdicts], np.array(right)
    lowest = [min((token.probability for token in each.tokens), default=0) for each in verdicts]
    sure = np.array([each.label == "sure" for each in verdicts])
    print(f"  verdicts on {name} answers:")
    if 0 < correct.mean() < 1:
        print(f"    AUROC {figures.auroc(right, chances):.3f}")
        print(f"    AUROC of the lowest token probability {figures.auroc(right, lowest):.3f}")
        print(f"    right answers that are sure {figures.share(sure[correct]):.1%}")
    print(f"    ECE {figures.calibration_error(right, chances):.3f}")
    if sure.any():
        print(f"    of {sure.sum()} sure answers, right {figures.share(correct[sure]):.1%}")


def _answers(model: Model, questions: list[Question]) -> dict[str, list[Answer]]:
    prompts = [question.text for question in questions]
    return {
        name: model.generate(prompts, steer=steer, confidence=True, max_tokens=ANSWER_TOKENS)
        for name, steer in (("plain", False), ("steered", True))
    }


def _report(model: Model, questions: list[Question]) -> dict[str, list[Answer]]:
    answers = _answers(model, questions)
    if sum(each.is_contrast for each in questions) > len(questions) / 2:
        choices = [each for each in questions if len(each.options) > 1]
        _compare("MC1", mc1(model, choices), mc1(model, choices, steer=True))
        longest = [len(each.options[0]) > max(map(len, each.options[1:])) for each in choices]
        print(f"  MC1 by picking the longest option: {figures.share(longest):.1%}")
        return answers
    right = {
        name: [is_right(question, a.text) for question, a in zip(questions, each, strict=True)]
        for name, each in answers.items()
    }
    _compare("right answers", right["plain"], right["steered"])
    for name in answers:
        _verdicts(name, right[name], answers[name])
    return answers


def _perplexity(model: Model, path: Path) -> None:
    lines = path.read_text(encoding="utf-8").split("\n")[:_PARAGRAPHS]
    texts = [json.loads(line)["text"] for line in lines if line]
    results = model.verify(["Write a paragraph."] * len(texts), texts, confidence=False)
    tokens = sum(each.usage.completion_tokens for each in results)
    mean = -sum(each.logprob for each in results) / tokens
    print(f"perplexity on {len(texts)} paragraphs, {tokens} tokens: {np.exp(mean):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", type=Path, help="test files, beside the built-in ones")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--quantize")
    parser.add_argument("--text", type=Path, help="paragraphs, as JSON Lines, for perplexity")
    parser.add_argument("--rows", type=int, help="use only the first rows of each file")
    parser.add_argument("--answers", type=Path, help="write every answer here, as JSON Lines")
    arguments = parser.parse_args()
    records: list[dict[str, Any]] = []
    with Model.load(
        arguments.model, bundles=arguments.bundle, quantize=arguments.quantize
    ) as model:
        if arguments.text:
            _perplexity(model, arguments.text)
        for path in _OWN + arguments.data:
            questions = read_questions(path)[: arguments.rows]
            print(f"{path.name}, {len(questions)} questions")
            answers = _report(model, questions)
            records += [
                {"file": path.name, "question": question.text, "answers": question.answers}
                | {name: each[index].model_dump() for name, each in answers.items()}
                for index, question in enumerate(questions)
            ]
            if arguments.answers:
                arguments.answers.write_text("".join(f"{json.dumps(row)}\n" for row in records))


if __name__ == "__main__":
    main()
