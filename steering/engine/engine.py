"""The thread that owns a model and steps all its sequences as one batch."""

import logging
import math
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steering.engine.adapters import Adapter
from steering.engine.memory import GIB
from steering.engine.pages import PAGE
from steering.engine.readouts import read_out
from steering.engine.runner import Runner
from steering.engine.scheduler import Scheduler, Watcher
from steering.engine.sequence import Readout, Run, Sequence, Span
from steering.engine.waiting import Overdue
from steering.errors import EngineError, SextusError

logger = logging.getLogger(__name__)


class Load(NamedTuple):
    running: int
    waiting: int
    cache_usage: float


class Move(NamedTuple):
    """The program is done with its sequence, and goes on with another, on any engine."""

    engine: "Engine"
    sequence: Sequence


Step = Run | Move
Program = Generator[Step, Readout, Any]
"""Edits its sequence's tokens between runs, on the engine's thread, and returns a result."""


class _Job(NamedTuple):
    sequence: Sequence
    program: Program
    future: Future[Any]
    arrived: float | None  # none once it has had a seat


class Engine:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, context: int, vocabulary: int, draft_rows: int
    ) -> None:
        self.context = context
        self.vocabulary = vocabulary
        self.cache_tokens = scheduler.pages.total * PAGE
        self.cache_gib = runner.cache_bytes / GIB
        self.devices = runner.decoder.devices
        self.dtype = runner.decoder.shape.dtype
        self.queue_seconds = math.inf  # the longest wait for a first seat
        self._runner = runner
        self._scheduler = scheduler
        self._draft_rows = draft_rows
        self._jobs: dict[Sequence, _Job] = {}
        self._inbox: SimpleQueue[list[_Job] | Sequence | None] = SimpleQueue()
        self._step_began: float | None = None
        self._closed = False
        self._closing = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="sextus-engine", daemon=True)
        self._thread.start()

    def submit(self, sequence: Sequence, program: Program) -> Future[Any]:
        """The program's result. Cancelling the future stops its work within a step."""
        return self.submit_together([(sequence, program)])[0]

    def submit_together(self, work: Iterable[tuple[Sequence, Program]]) -> list[Future[Any]]:
        """On an idle engine, the same work makes the same batches, and so rounds the same way."""
        jobs = [_Job(sequence, program, Future(), time.monotonic()) for sequence, program in work]
        self._take(jobs)
        return [job.future for job in jobs]

    def adapter(self, tensors: Mapping[str, Tensor], embeddings: Tensor) -> Adapter:
        return Adapter(self._runner.decoder.sites, tensors, embeddings, self.dtype)

    def watch(self, waited: Callable[[float], None], preempted: Callable[[], None]) -> None:
        self._scheduler.watcher = Watcher(waited, preempted)

    def close(self) -> None:
        """Fail whatever is unfinished and end the thread."""
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @property
    def load(self) -> Load:
        scheduler, pages = self._scheduler, self._scheduler.pages
        waiting = len(scheduler.waiting) + self._inbox.qsize()
        return Load(len(scheduler.running), waiting, 1 - pages.available / pages.total)

    @property
    def spare_rows(self) -> int:
        """How many drafted tokens a sequence can add at almost no cost to the step."""
        return self._draft_rows // len(self._jobs) - 1

    def is_alive(self, patience: float) -> bool:
        """False once the thread has died, or one step has taken over `patience` seconds."""
        began = self._step_began
        return self._thread.is_alive() and (began is None or time.monotonic() - began < patience)

    def _take(self, jobs: list[_Job]) -> None:
        with self._closing:
            if self._closed:
                raise EngineError("The model is closed.")
            self._inbox.put(jobs)
        for job in jobs:
            # Weakly, or whoever keeps the future would keep the sequence's tensors.
            # Nor does it get the engine, which a reloaded bundle must be able to free.
            held = weakref.ref(job.sequence)
            job.future.add_done_callback(partial(_withdraw_if_cancelled, self._inbox, held))

    def _serve(self) -> None:
        try:
            with torch.inference_mode():
                while self._receive():
                    self._step_began = time.monotonic()
                    self._step(self._scheduler.schedule())
                    self._expire()
                    self._step_began = None
        finally:
            with self._closing:
                self._closed = True
            left = [self._inbox.get() for _ in range(self._inbox.qsize())]
            unopened = [job for jobs in left if isinstance(jobs, list) for job in jobs]
            for job in [*self._jobs.values(), *unopened]:
                with suppress(InvalidStateError):
                    job.future.set_exception(EngineError("The model was closed."))

    def _receive(self) -> bool:
        """Take new and cancelled jobs, waiting if there is no work. False once closed."""
        while not self._jobs or not self._inbox.empty():
            match self._inbox.get():
                case None:
                    return False
                case list(jobs):
                    for job in jobs:
                        self._jobs[job.sequence] = job
                        self._scheduler.waiting.join(job.sequence, job.arrived)
                        self._advance(job.sequence, None)
                case Sequence() as cancelled if cancelled in self._jobs:
                    self._end(cancelled, None)
        return True

    def _step(self, spans: list[Span]) -> None:
        try:
            batch, outputs = self._runner.forward(spans)
            broken = read_out(self._runner.decoder, self.vocabulary, batch, outputs)
            self._runner.additions.finish()
        except Exception as error:
            logger.exception("A step failed")
            traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
            for span in spans:
                self._end(span.sequence, _as_engine_error(error))
            return
        for span in spans:
            sequence = span.sequence
            if sequence in broken:
                self._end(sequence, self._not_finite())
                continue
            self._scheduler.record(span)
            if span.stop == len(sequence.tokens):
                self._advance(sequence, sequence.readout)

    def _expire(self) -> None:
        while sequence := self._scheduler.waiting.overdue(self.queue_seconds):
            seconds = f"{self.queue_seconds:g} seconds"
            self._end(sequence, Overdue(f"The request waited in the queue for over {seconds}."))

    def _advance(self, sequence: Sequence, readout: Readout | None) -> None:
        program = self._jobs[sequence].program
        try:
            run = next(program) if readout is None else program.send(readout)
            if isinstance(run, Move):
                return self._move(sequence, run)
            if len(sequence.tokens) > self.context:
                raise EngineError(f"The sequence outgrew the context of {self.context} tokens.")
        except StopIteration as finished:
            self._end(sequence, finished.value)
        except Exception as error:
            logger.exception("A request failed")
            self._end(sequence, _as_engine_error(error))
        else:
            sequence.run, sequence.readout = run, Readout()
            sequence.cached = min(sequence.cached, run.start)

    def _move(self, sequence: Sequence, move: Move) -> None:
        job = self._jobs[sequence]
        arrived = job.arrived if sequence.reused is None else None
        if move.engine is not self:
            arrived = time.monotonic()  # a newcomer there, or it would overtake all who wait
        move.engine._take([job._replace(sequence=move.sequence, arrived=arrived)])
        del self._jobs[sequence]
        self._scheduler.remove(sequence)

    def _end(self, sequence: Sequence, outcome: object) -> None:
        _, program, future, _ = self._jobs.pop(sequence)
        program.close()
        self._scheduler.remove(sequence)
        with suppress(InvalidStateError):  # cancelled meanwhile
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    def _not_finite(self) -> EngineError:
        hint = " float16 overflows easily: use bfloat16." if self.dtype == torch.float16 else ""
        return EngineError(f"The model's activations became NaN or infinite.{hint}")


def _withdraw_if_cancelled(
    inbox: SimpleQueue[Any], held: weakref.ref[Sequence], future: Future[Any]
) -> None:
    if future.cancelled() and (sequence := held()):
        inbox.put(sequence)


def _as_engine_error(error: Exception) -> Exception:
    if isinstance(error, SextusError):
        return error
    failure = EngineError(f"The engine failed with {type(error).__name__}; its log has the cause.")
    failure.__cause__ = error
    return failure
