"""One stage of training. Killed at any point and run again, it ends with the same weights."""

import math
import random
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict

from steering.engine.pages import common_length
from steering.errors import DataError
from steering.training.gradients import backward
from steering.training.skepticism.processes import Processes
from steering.training.skepticism.recipe import Recipe, Schedule
from steering.training.skepticism.student import Branch, Student
from steering.training.stages import keep, load

Example = list[Branch]

_WARM_UP = 0.05
_MIXED_SHARDS = 16
_IDLE = Branch([0, 0], [0.0, 0.0])


class Course(NamedTuple):
    """`example` makes one of each row in the `shards`, given its number in the epoch."""

    label: str
    shards: Sequence[Path]
    example: Callable[[Any, int], Example]
    schedule: Schedule


def learn(
    student: Student, course: Course, recipe: Recipe, processes: Processes, result: Path
) -> None:
    """Write the weights that changed to `result`. Checkpoints are kept beside it until then."""
    schedule, accelerator = course.schedule, processes.accelerator
    rows = sum(len(load(shard)) for shard in course.shards)
    if not (steps := math.ceil(rows * schedule.epochs / schedule.batch)):
        raise DataError(f"{course.label} has nothing to learn from.")
    model: Any = student
    optimiser = _optimiser(student, schedule)
    names = set(student.learnt())
    if processes.count > 1:
        model, optimiser = accelerator.prepare(student, optimiser)
    saved = _Checkpoints(result.with_suffix(".checkpoints"), model, optimiser, names, processes)
    done = saved.restore()
    examples = islice(_examples(course, recipe.seed), done * schedule.batch, None)
    pack_tokens = recipe.pack_tokens or (512 if processes.device.type == "cpu" else 2048)
    with processes.progress(course.label, steps, "step", done) as bar:
        for step in range(done, steps):
            batch = list(islice(examples, schedule.batch))
            weight = sum(sum(branch.weights) for branch in chain(*batch)) / processes.count
            loss = torch.zeros((), device=processes.device)
            for pack in _packs(batch, pack_tokens, processes.count)[
                processes.rank :: processes.count
            ]:
                backward(part := model(pack) / weight)
                loss += part.detach()
            if not accelerator.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise DataError(f"{course.label} diverged at step {step}: lower its rate.")
            for group in optimiser.param_groups:
                rising, falling = (step + 1) / max(steps * _WARM_UP, 1), 1 - step / steps
                group["lr"] = schedule.rate * group["boost"] * min(rising, 2 * falling, 1)
            optimiser.step()
            optimiser.zero_grad()
            bar.set_postfix(loss=f"{accelerator.reduce(loss, 'mean').item():.3f}", refresh=False)
            bar.update()
            if (step + 1) % recipe.checkpoint_steps == 0 and step + 1 < steps:
                saved.save(step + 1)
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = state_dict.get_model_state_dict(model, options=options)
    processes.once(lambda: keep(result, lambda: {name: weights[name] for name in sorted(names)}))
    processes.once(lambda: shutil.rmtree(saved.folder, ignore_errors=True))


def _optimiser(student: Student, schedule: Schedule) -> torch.optim.Optimizer:
    student.order.requires_grad_(schedule.level_boost > 0)
    others = [weight for name, weight in student.learnt().items() if name != "order"]
    groups = [{"params": others, "boost": 1.0}]
    if schedule.level_boost:
        groups.append({"params": [student.order], "boost": schedule.level_boost})
    return torch.optim.AdamW(groups, schedule.rate, weight_decay=schedule.weight_decay, fused=True)


def _examples(course: Course, seed: int) -> Iterator[Example]:
    """Shuffled by shard, and then within a few shards at a time."""
    chance = random.Random(seed)
    for _ in range(course.schedule.epochs):
        shards, count = chance.sample(course.shards, len(course.shards)), 0
        for first in range(0, len(shards), _MIXED_SHARDS):
            rows = list(chain.from_iterable(map(load, shards[first : first + _MIXED_SHARDS])))
            for row in chance.sample(rows, len(rows)):
                yield course.example(row, count := count + 1)


def _packs(batch: list[Example], tokens: int, processes: int) -> list[list[Branch]]:
    """As many for each process, since each forward and backward waits for all of them."""
    sequences = sorted(branch.tokens for branch in chain(*batch))
    nodes = sum(map(len, sequences)) - sum(map(common_length, sequences, sequences[1:]))
    count = math.ceil(min(nodes / tokens, len(batch)) / processes) * processes
    return [list(chain(*batch[first::count])) or [_IDLE] for first in range(count)]


class _Checkpoints:
    """Each process writes its own share of the weights that change, and of Adam's state."""

    def __init__(
        self, folder: Path, model: Any, optimiser: Any, names: set[str], processes: Processes
    ) -> None:
        self.folder, self._names, self._processes = folder, sorted(names), processes
        self._parts = model, getattr(optimiser, "optimizer", optimiser)
        self._options = state_dict.StateDictOptions(strict=False)
        warnings.filterwarnings("ignore", "torch.distributed is disabled")

    def save(self, step: int) -> None:
        scratch = self.folder / "partial"
        checkpoint.state_dict_saver.save(self._state(), checkpoint_id=scratch)

        def replace() -> None:
            older = self._steps()
            scratch.rename(self.folder / str(step))
            for each in older:
                shutil.rmtree(self.folder / str(each))

        self._processes.once(replace)

    def restore(self) -> int:
        """Returns how many steps were done."""
        if step := max(self._steps(), default=0):
            state = self._state()
            checkpoint.state_dict_loader.load(state, checkpoint_id=self.folder / str(step))
            state_dict.set_state_dict(*self._parts, **state, options=self._options)
        return step

    def _state(self) -> dict[str, Any]:
        weights, moments = state_dict.get_state_dict(*self._parts, options=self._options)
        weights = {name: weights[name] for name in self._names}
        return {"model_state_dict": weights, "optim_state_dict": moments}

    def _steps(self) -> list[int]:
        return [int(each.name) for each in self.folder.glob("[0-9]*")]
