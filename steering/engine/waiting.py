"""The sequences that have no seat: a line for each scope, and how long newcomers have waited."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from steering.errors import EngineError

if TYPE_CHECKING:
    from steering.engine.sequence import Sequence


class Overdue(EngineError):
    """A request waited too long for its first seat."""


class Waiting:
    def __init__(self) -> None:
        # Ordered dictionaries, as a hang-up takes a sequence out of the middle.
        self._lines: dict[str, OrderedDict[Sequence, None]] = {}
        self._arrivals: OrderedDict[Sequence, float] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def join(self, sequence: "Sequence", arrived: float | None = None) -> None:
        """With no time of arrival it has begun: it heads its line, and is never overdue."""
        line = self._lines.setdefault(sequence.scope, OrderedDict())
        line[sequence] = None
        self._length += 1
        if arrived is None:
            line.move_to_end(sequence, last=False)
        else:
            self._arrivals[sequence] = arrived

    def next(self, seats: Callable[[str], int]) -> "Sequence":
        """The head of the line whose scope has the fewest seats. Equals take turns."""
        return next(iter(self._lines[min(self._lines, key=seats)]))

    def leave(self, sequence: "Sequence") -> float | None:
        """The seconds that the sequence waited, unless it had a seat before."""
        line = self._lines.pop(sequence.scope)
        del line[sequence]
        if line:
            self._lines[sequence.scope] = line
        self._length -= 1
        arrived = self._arrivals.pop(sequence, None)
        return None if arrived is None else time.monotonic() - arrived

    def overdue(self, seconds: float) -> "Sequence | None":
        sequence = next(iter(self._arrivals), None)
        late = sequence and time.monotonic() - self._arrivals[sequence] > seconds
        return sequence if late else None
