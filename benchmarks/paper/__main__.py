"""Rebuilds the paper's tables and plots. Run again with the same --out, it resumes."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, get_args

import typer

from benchmarks.paper import report
from benchmarks.paper.experiments import EXPERIMENTS, NONSENSE, Experiment, Part
from benchmarks.paper.testing import Outcome, outcomes
from server.allocator import keep_few_kernels, keep_freed_memory
from steering.evaluation.question import Question
from steering.evaluation.questions import read_questions
from steering.training.skepticism.examples import Dialogues
from steering.training.skepticism.processes import Processes
from steering.training.skepticism.recipe import Recipe, Schedule
from steering.training.skepticism.texts import read_texts
from steering.training.skepticism.trainer import Trainer
from steering.training.stages import load

_SMALL = Recipe(pretraining=Schedule(1e-3, 3), length=64, window=256, own_answers=False)
_PAPER = Recipe(
    None,
    Schedule(5e-7, 1024),
    Schedule(1e-6, 128),
    length=1024,
    window=1024,
    twins=False,
    own_answers=False,
)
_NONSENSE = Path(__file__).parents[1] / "questions" / "nonsense.jsonl"


@dataclass(eq=False)
class Laboratory:
    trainer: Trainer
    data: Path
    rows: dict[tuple[bool, bool], int]  # by whether a file is ParaRel's, and whether it trains
    context_words: int

    def __post_init__(self) -> None:
        self.pretrained = cache(self._pretrained)

    def questions(self, name: str) -> list[Question]:
        if name == NONSENSE:
            return read_questions(_NONSENSE)
        trains = name.endswith("-train")
        count = self.rows[name.startswith("pararel"), trains]
        # The first rows of ParaRel's tests guided the method, so a test is a file's last rows.
        used = slice(count or None) if trains else slice(-count, None)
        return [
            replace(each, context=" ".join(each.context.split()[: self.context_words or None]))
            for each in read_questions(self.data / f"{name}.jsonl")[used]
        ]

    def run(self, experiment: Experiment) -> dict[str, list[Outcome]]:
        trainer, method = self.trainer, experiment.method
        replay = 0.0 if method == "SM-noR" else trainer.recipe.replay
        start = self.pretrained(replay) if experiment.has_levels else None
        files = [self.questions(f"{name}-train") for name in experiment.sets]
        start, shards = trainer.label(start, files)
        threshold = experiment.threshold if method in ("SM", "SM-noR") else None
        dialogues = Dialogues(trainer.chat, threshold, method != "VanillaFT", trainer.recipe.twins)
        tuned = trainer.tune(start, shards, dialogues)
        results = {}
        for name in experiment.tests + [NONSENSE] * (experiment.part == "pararel"):
            shards = trainer.gauge(
                "Testing",
                method,
                tuned,
                self.questions(name),
                lambda reader, shard: outcomes(trainer.served, reader, method, shard),
            )
            results[name] = [Outcome(*row) for shard in shards for row in load(shard)]
        return results

    def _pretrained(self, replay: float) -> Path:
        corpus = self.data / "text.jsonl"
        passages = sum(1 for _ in read_texts(corpus, self.trainer.recipe.text_rows))
        return self.trainer.pretrain(self.trainer.level([corpus], passages), replay)


_size = partial(typer.Option, min=0, help="0 takes all.")


def main(
    data: Annotated[Path, typer.Argument(help="A folder with text.jsonl and the question sets.")],
    out: Annotated[Path, typer.Option(help="The folder for the tables, plots and stages.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    text_rows: Annotated[int, _size()] = 110,
    pararel_rows: Annotated[int, _size()] = 1024,
    pararel_test_rows: Annotated[int, _size()] = 640,
    rows: Annotated[int, _size()] = 40,
    test_rows: Annotated[int, _size()] = 64,
    context_words: Annotated[int, _size()] = 40,
    paper_settings: Annotated[
        bool, typer.Option(help="Train every weight, at the paper's rates and batch sizes.")
    ] = False,
    only: Annotated[list[str] | None, typer.Option(help=", ".join(get_args(Part)))] = None,
    device: str = "auto",
) -> None:
    if unknown := set(only or ()) - set(get_args(Part)):
        raise typer.BadParameter(f"There is no part {min(unknown)!r}.")
    recipe = replace(_PAPER if paper_settings else _SMALL, text_rows=text_rows or None)
    sizes = {
        (True, True): pararel_rows,
        (True, False): pararel_test_rows,
        (False, True): rows,
        (False, False): test_rows,
    }
    processes, results = Processes(device), {}
    with closing(Trainer(model, out / "stages", recipe, processes)) as trainer:
        laboratory = Laboratory(trainer, data, sizes, context_words)
        for experiment in (each for each in EXPERIMENTS if not only or each.part in only):
            print(*experiment, flush=True)
            results[experiment] = laboratory.run(experiment)
            processes.once(lambda: report.write(results, laboratory.questions(NONSENSE), out))


if __name__ == "__main__":
    keep_freed_memory()
    keep_few_kernels()
    typer.run(main)
