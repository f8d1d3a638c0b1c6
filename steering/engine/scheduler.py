"""Chooses the tokens of each step, within the budgets of pages, seats and tokens."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from steering.engine.pages import Pages, pages_for
from steering.engine.sequence import SHORT_SPAN, Readout, Sequence, Span
from steering.engine.waiting import Waiting


class Watcher(NamedTuple):
    """Hears the seconds that each sequence waited for its first seat, and each preemption."""

    waited: Callable[[float], None] = lambda seconds: None
    preempted: Callable[[], None] = lambda: None


class Scheduler:
    """Scopes share the seats evenly, and within a scope the first to come is served first.

    To make room, the youngest sequence of the scope with the most seats goes back to wait.
    The oldest of all never does, so every sequence finishes.
    """

    def __init__(self, pages: Pages, seats: int, step_tokens: int) -> None:
        self.pages = pages
        self.waiting = Waiting()
        self.running: list[Sequence] = []
        self.watcher = Watcher()
        self._seats = list(range(seats, 0, -1))
        self._held: Counter[str] = Counter()
        self._step_tokens = step_tokens

    def schedule(self) -> list[Span]:
        """The next step: every decoding sequence, and as many prompt tokens as fit."""
        for sequence in list(self.running):
            while sequence.seat and not self._grow(sequence):
                self._preempt()
        spans: dict[Sequence, Span] = {}
        room, unplanned = self._step_tokens, self.running[::-1]
        while unplanned or (room > 0 and self._admit()):
            sequence = unplanned.pop() if unplanned else self.running[-1]
            start, stop = sequence.cached, len(sequence.tokens)
            if stop - start > SHORT_SPAN:
                if room <= 0:
                    continue
                stop = self._chunk_end(sequence, min(stop, start + room))
                room -= stop - start
            spans[sequence] = Span(sequence, start, stop)
        return [spans[sequence] for sequence in self.running if sequence in spans]

    def record(self, span: Span) -> None:
        """Note that a span was computed, and share what it added to the plain prompt."""
        sequence = span.sequence
        sequence.cached = span.stop
        if span.start < sequence.fixed:
            self._remember(sequence, min(span.stop, sequence.fixed))

    def remove(self, sequence: Sequence) -> None:
        if sequence.seat:
            self._remember(sequence, sequence.cached)
            self._unseat(sequence)
        else:
            self.waiting.leave(sequence)

    @staticmethod
    def _chunk_end(sequence: Sequence, stop: int) -> int:
        """Keep the tokens that wait for an unsolved vector in one chunk with its source."""
        addition = sequence.addition
        if addition and addition.vector is None and addition.start < stop <= addition.source:
            return addition.source + 1
        return stop

    def _admit(self) -> bool:
        if not self.waiting:
            return False
        sequence = self.waiting.next(self._held.__getitem__)
        if self.running and _prefills_for(self.running[-1], sequence):
            return False
        while not self._seat(sequence):
            # With a lead of one, the two scopes would only change places.
            if max(self._held.values(), default=0) < self._held[sequence.scope] + 2:
                return False
            self._preempt()
        if (seconds := self.waiting.leave(sequence)) is not None:
            self.watcher.waited(seconds)
        return True

    def _seat(self, sequence: Sequence) -> bool:
        if not self._seats:
            return False
        start = sequence.run.start
        # A second pass rewrites the answer's pages, so those must be the sequence's own.
        shareable = min(start, sequence.fixed) if sequence.scored else start
        reusable = sequence.tokens[: sequence.plain(shareable)]
        # A spare page for each running sequence keeps admission from causing a preemption.
        needed = pages_for(len(sequence.tokens)) + len(self.running)
        if not (reused := self.pages.reuse(sequence.sharers, reusable, needed)):
            return False
        sequence.pages, sequence.cached = reused
        sequence.seat = self._seats.pop()
        if sequence.reused is None:
            sequence.reused = sequence.cached
        self.running.append(sequence)
        self._held[sequence.scope] += 1
        return self._grow(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        missing = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if missing > self.pages.available:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pages.take())
        return True

    def _preempt(self) -> None:
        sequence = max(reversed(self.running), key=lambda each: self._held[each.scope])
        self._unseat(sequence)
        sequence.readout = Readout()
        self.waiting.join(sequence)
        self.watcher.preempted()

    def _remember(self, sequence: Sequence, length: int) -> None:
        tokens = sequence.tokens[: sequence.plain(length)]
        self.pages.remember(sequence.sharers, tokens, sequence.pages)

    def _unseat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._held -= Counter([sequence.scope])
        self.pages.release(sequence.pages)
        self._seats.append(sequence.seat)
        sequence.pages, sequence.cached, sequence.seat = [], 0, 0


def _prefills_for(first: Sequence, second: Sequence) -> bool:
    """Whether `first` is about to cache the prompt of `second`, as among a request's choices."""
    shared = min(first.plain(first.fixed), second.plain(second.run.start))
    same = first.sharers == second.sharers and first.tokens == second.tokens
    return same and shared - first.cached > SHORT_SPAN
