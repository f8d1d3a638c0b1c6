"""Chooses the tokens of each step, within the budgets of pages, seats and tokens."""

from collections import deque

from steering.engine.pages import Pages, pages_for
from steering.engine.sequence import SHORT_SPAN, Readout, Sequence, Span


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence goes back to wait."""

    def __init__(self, pages: Pages, seats: int, step_tokens: int) -> None:
        self.pages = pages
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._seats = list(range(seats, 0, -1))
        self._step_tokens = step_tokens

    def schedule(self) -> list[Span]:
        """The next step: every decoding sequence, and as many prompt tokens as fit."""
        spans, room = [], self._step_tokens
        index = 0
        while index < len(self.running) or (room > 0 and self._admit()):
            sequence = self.running[index]
            if not self._grow(sequence):
                self._preempt(self.running[-1])
                continue
            index += 1
            start, stop = sequence.cached, len(sequence.tokens)
            if stop - start > SHORT_SPAN:
                if room <= 0:
                    continue
                stop = self._chunk_end(sequence, min(stop, start + room))
                room -= stop - start
            spans.append(Span(sequence, start, stop))
        return spans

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
            self.waiting.remove(sequence)

    @staticmethod
    def _chunk_end(sequence: Sequence, stop: int) -> int:
        """Keep the tokens that wait for an unsolved vector in one chunk with its source."""
        addition = sequence.addition
        if addition and addition.vector is None and addition.start < stop <= addition.source:
            return addition.source + 1
        return stop

    def _admit(self) -> bool:
        if not self.waiting or not self._seats:
            return False
        sequence = self.waiting[0]
        reusable = sequence.tokens[: sequence.plain(sequence.run.start)]
        pages, cached = self.pages.reuse(sequence.scope, reusable)
        # A spare page for each running sequence keeps admission from causing a preemption.
        if pages_for(len(sequence.tokens)) - len(pages) + len(self.running) > self.pages.available:
            self.pages.release(pages)
            return False
        sequence.pages, sequence.cached, sequence.seat = pages, cached, self._seats.pop()
        if sequence.reused is None:
            sequence.reused = cached
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        missing = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if missing > self.pages.available:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pages.take())
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        sequence.readout = Readout()
        self.waiting.appendleft(sequence)

    def _remember(self, sequence: Sequence, length: int) -> None:
        tokens = sequence.tokens[: sequence.plain(length)]
        self.pages.remember(sequence.scope, tokens, sequence.pages)

    def _unseat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pages.release(sequence.pages)
        self._seats.append(sequence.seat)
        sequence.pages, sequence.cached, sequence.seat = [], 0, 0
