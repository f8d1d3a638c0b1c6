"""The processes of a run, which is one unless `accelerate launch` started it."""

from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from tqdm import tqdm

from steering.checkpoint import choose_device
from steering.errors import LoadError
from steering.training.stages import Stages, keep

T = TypeVar("T")

_SHARD = 64
_PATIENCE = timedelta(hours=6)


class Processes:
    def __init__(self, device: str) -> None:
        chosen = choose_device(device)
        self.accelerator: Any = Accelerator(
            cpu=chosen.type == "cpu", kwargs_handlers=[InitProcessGroupKwargs(timeout=_PATIENCE)]
        )
        if self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            raise LoadError("DeepSpeed is not supported: launch with FSDP, which shards the same.")
        self.rank: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        if self.count > 1 and ":" in device:
            raise LoadError("Each process takes its own GPU: choose them with `--gpu_ids`.")
        self.device = self.accelerator.device if self.count > 1 and chosen.index == 0 else chosen

    def progress(self, label: str, total: int, unit: str, done: int = 0) -> Any:
        return tqdm(desc=label, total=total, unit=unit, initial=done, disable=self.rank > 0)

    def once(self, work: Callable[[], object]) -> None:
        """The first process does `work` while the others wait."""
        self.accelerator.wait_for_everyone()
        if self.rank == 0:
            work()
        self.accelerator.wait_for_everyone()

    def share(
        self,
        stages: Stages,
        label: str,
        inputs: object,
        rows: Iterable[T],
        total: int,
        compute: Callable[[list[T]], list[Any]],
    ) -> list[Path]:
        """The files that hold what `compute` makes of each shard. The processes take turns."""
        paths = []
        with self.progress(label, total, "row") as bar:
            for number, shard in enumerate(_shards(rows)):
                paths.append(stages.path(label, (inputs, number, shard)))
                if number % self.count == self.rank:
                    keep(paths[-1], lambda: compute(shard))  # noqa: B023
                bar.update(len(shard))
        self.accelerator.wait_for_everyone()
        return paths


def _shards(rows: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(rows)
    return iter(lambda: list(islice(rest, _SHARD)), [])
