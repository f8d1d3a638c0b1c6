"""The stages of Skepticism Modeling. Each is kept on disk, and done once for the same inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch

from steering.bundle import FORMAT, Bundle
from steering.checkpoint import choose_dtype, load_checkpoint
from steering.errors import DataError, LoadError
from steering.evaluation.grader import Grader
from steering.evaluation.manners import ANSWER_TOKENS, Manner
from steering.evaluation.question import Question
from steering.heap import trim_heap
from steering.job import Served
from steering.model import Model
from steering.skeptic.levels import LEVELS
from steering.skeptic.reader import Reader
from steering.skeptic.trained import Skeptic, SkepticSettings
from steering.training.skepticism import gauging
from steering.training.skepticism.examples import Dialogues, text_example
from steering.training.skepticism.loop import Course, learn
from steering.training.skepticism.processes import Processes
from steering.training.skepticism.recipe import Recipe
from steering.training.skepticism.student import Student
from steering.training.skepticism.texts import read_texts
from steering.training.stages import Stages, keep, load

_WARM_UP_SHARE = 0.25
_MOST_WARM_UP = 512


class Trainer:
    """Trained weights are passed from stage to stage as the path of their file."""

    def __init__(self, source: str, folder: Path, recipe: Recipe, processes: Processes) -> None:
        self.source, self.recipe, self.processes = source, recipe, processes
        self.settings = SkepticSettings(window=recipe.window, plain_prefix=True)
        self._device = str(processes.device)
        self._lineage: dict[Path | None, list[Path]] = {None: []}  # a file holds only changes
        self.grader = Grader(recipe.judge, self._device)
        self._dtype = choose_dtype(recipe.dtype, processes.device)
        if recipe.dtype == "float16":
            raise LoadError("Gradients underflow in float16: train in bfloat16 or float32.")
        if self._dtype == torch.float16:
            self._dtype = torch.float32
        self.chat, self.identity = self.served.chat, self.served.identity
        if not self.chat.has_template:
            raise LoadError(f"{source} has no chat template, in which to ask whether it is sure.")
        if self.chat.tokenizer.token_to_id(LEVELS[0]) is not None:
            raise LoadError(f"{source} has level tokens already: give the model it was made from.")
        if 2 * recipe.length >= self.served.engine.context:
            raise LoadError(f"--length must be under half of {self.served.engine.context} tokens.")
        self.stages = Stages(folder, (FORMAT, self.identity.fingerprint, self._dtype))

    @cached_property
    def _model(self) -> Model:
        dtype = str(self._dtype).removeprefix("torch.")
        return Model.load(
            self.source, bundles=[], device=self._device, dtype=dtype, shares_device=True
        )

    @property
    def served(self) -> Served:
        return self._model.served

    def close(self) -> None:
        """Free the last stage's memory. The engine starts again when it is next needed."""
        if model := vars(self).pop("_model", None):
            model.close()
            del model
        self.processes.accelerator.free_memory()
        trim_heap()

    def require_room(self, questions: Sequence[Question]) -> None:
        """Levels can double a prompt and its answer."""
        served, window = self.served, self.settings.window
        manner = Manner(tokens=2 * ANSWER_TOKENS + min(window, served.engine.context // 4))
        if long := [each for each in questions if not manner.fits(served, each)]:
            shown = "; ".join(f"{each.file}: {each.text[:60]!r}" for each in long[:5])
            raise DataError(f"{len(long)} question(s) are too long for this model. {shown}.")

    def level(self, files: Sequence[Path], total: int) -> list[Path]:
        texts = chain.from_iterable(read_texts(path, self.recipe.text_rows) for path in files)
        length = self.recipe.length
        return self.share(
            "Leveling", length, texts, total, lambda x: gauging.level_texts(self.served, length, x)
        )

    def pretrain(self, shards: list[Path], replay: float) -> Path:
        example = partial(text_example, replay)
        return self._learn(Course("Pre-training", shards, example, self.recipe.pretraining), replay)

    def label(
        self, weights: Path | None, files: Sequence[Sequence[Question]]
    ) -> tuple[Path, list[Path]]:
        """The weights to tune, and the labelled rows. With no `weights`, there are no levels.

        A chat model gives a bare answer no chance, however well it knows it. So some rows of each
        file first teach the form of its answers, and only the others are labelled.
        """
        leveled, solved, rest = weights is not None, [], []
        for file in files:
            count = min(math.ceil(len(file) * _WARM_UP_SHARE), _MOST_WARM_UP)
            shown = dict.fromkeys([each for each in file if each.answers][:count])
            bare = [replace(each, choices=()) for each in shown]
            solved += self._label("Reading", weights, leveled, False, bare)
            rest.append([each for each in file if each not in shown])
        schedule = replace(self.recipe.pretraining, batch=self.recipe.tuning.batch)
        example = Dialogues(self.chat, None, asks=False).example
        warm = self._learn(Course("Warming up", solved, example, schedule), None, weights)
        own = self.recipe.own_answers
        return warm, [s for f in rest for s in self._label("Labelling", warm, leveled, own, f)]

    def tune(self, weights: Path, shards: list[Path], dialogues: Dialogues) -> Path:
        course = Course("Fine-tuning", shards, dialogues.example, self.recipe.tuning)
        return self._learn(course, (dialogues.threshold, dialogues.asks, dialogues.twins), weights)

    def gauge(
        self,
        label: str,
        inputs: object,
        weights: Path | None,
        questions: Sequence[Question],
        compute: Callable[[Any, list[Question]], list[Any]],
    ) -> list[Path]:
        """`compute` is given the skeptic of `weights`, on the engine, and a shard of questions."""
        choices = [each.choices for each in questions if each.choices]
        inputs = inputs, choices, weights and weights.name, self.settings, self.recipe.judge
        with self._reading(weights) as reader:
            return self.share(
                label, inputs, questions, len(questions), lambda shard: compute(reader(), shard)
            )

    def share(self, label: str, *work: Any) -> list[Path]:
        return self.processes.share(self.stages, label, *work)

    def skeptic(self, weights: Path) -> Skeptic:
        if self.recipe.rank is not None:
            return Skeptic(self.settings, load(weights.with_suffix(".adapter")))
        return Skeptic(self.settings, folder=weights.with_suffix(".model"))

    def _label(
        self, label: str, weights: Path | None, leveled: bool, own: bool, rows: list[Question]
    ) -> list[Path]:
        def compute(reader: Reader | None, shard: list[Question]) -> list[Any]:
            golds = gauging.golds(self.served, self.settings, reader, leveled, shard)
            replies = gauging.own_replies(self.served, self.grader, shard) if own else []
            return list(zip_longest(golds, replies))

        return self.gauge(label, (leveled, own), weights, rows, compute)

    @contextmanager
    def _reading(self, weights: Path | None) -> Iterator[Callable[[], Reader | None]]:
        """The reader starts only if some shard is not on disk."""
        started: list[Reader] = []

        def reader() -> Reader | None:
            if weights and not started:
                bundle = self._model.place(Bundle("", self.identity, skeptic=self.skeptic(weights)))
                started.extend(filter(None, [bundle.reader]))
            return next(iter(started), None)

        try:
            yield reader
        finally:
            for each in started:
                each.close()

    def _learn(self, course: Course, inputs: object, start: Path | None = None) -> Path:
        recipe, names = self.recipe, [each.name for each in course.shards]
        inputs = inputs, names, course.schedule, start and start.name, recipe.rank, recipe.seed
        weights = self.stages.path(course.label, inputs)
        self._lineage[weights] = [*self._lineage[start], weights]
        if not weights.exists():
            self.close()
            learn(self._student(start, self._device), course, recipe, self.processes, weights)
            self.close()
        self.processes.once(lambda: self._export(weights))
        return weights

    def _student(self, weights: Path | None, device: str) -> Student:
        dtype = torch.float32 if self.recipe.rank is None else self._dtype
        loaded = load_checkpoint(self.source, device, str(dtype).removeprefix("torch."))
        torch.manual_seed(self.recipe.seed)
        student = Student(loaded, self.recipe.rank, self._dtype)
        for stage in self._lineage[weights]:
            student.load_state_dict(load(stage), strict=False)
        return student

    def _export(self, weights: Path) -> None:
        if self.recipe.rank is not None:
            keep(weights.with_suffix(".adapter"), lambda: self._student(weights, "cpu").adapter())
        elif not (folder := weights.with_suffix(".model")).exists():
            self._student(weights, "cpu").save_model(weights.with_suffix(".writing"))
            weights.with_suffix(".writing").rename(folder)
