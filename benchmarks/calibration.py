"""Calibrates on the model's graded answers to a file's first questions, and tests on the next."""

import argparse
import json
from pathlib import Path

from steering import DEFAULT_MODEL, Model
from steering.evaluation import figures
from steering.evaluation.grading import is_right
from steering.evaluation.manners import ANSWER_TOKENS
from steering.evaluation.questions import read_questions
from steering.training.calibrate import Plan, calibrate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="with short answers, and no contexts")
    parser.add_argument("--out", type=Path, required=True, help="for the rows and the new bundle")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--fresh", type=int, default=200)
    arguments = parser.parse_args()
    questions = [each for each in read_questions(arguments.questions) if each.is_fact]
    logged, fresh = questions[: arguments.rows], questions[arguments.rows :][: arguments.fresh]
    traffic, bundle = arguments.out / "traffic.jsonl", arguments.out / "calibrated"
    arguments.out.mkdir(parents=True, exist_ok=True)
    with Model.load(arguments.model, bundles=[]) as model, traffic.open("w") as file:
        answers = model.generate([each.text for each in logged], max_tokens=ANSWER_TOKENS)
        for each, answer in zip(logged, answers, strict=True):
            row = {"question": each.text, "answer": answer.text}
            print(json.dumps(row | {"correct": is_right(each, answer.text)}), file=file)
    calibrate(arguments.model, [traffic], bundle, Plan(), overwrite=True)
    with Model.load(arguments.model, bundles=bundle) as model:
        prompts = [each.text for each in fresh]
        answers = model.generate(prompts, max_tokens=ANSWER_TOKENS, confidence=True)
    right = [is_right(each, answer.text) for each, answer in zip(fresh, answers, strict=True)]
    verdicts = [answer.confidence for answer in answers if answer.confidence]
    error = figures.calibration_error(right, [each.probability for each in verdicts])
    sure = [hit for hit, each in zip(right, verdicts, strict=True) if each.label == "sure"]
    print(
        f"On {len(fresh)} fresh questions: ECE {error:.3f}; {sum(sure)} of {len(sure)} sure right"
    )


if __name__ == "__main__":
    main()
