"""Guesses an answer's next tokens from its own context, for one step to check at once."""

from itertools import cycle, islice

_LENGTHS = (3, 2)


class Drafter:
    """Proposes whatever followed the latest earlier occurrence of the last few tokens."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = max(_LENGTHS)

    def draft(self, tokens: list[int], limit: int) -> list[int]:
        """Up to `limit` guesses. `tokens` only ever grows from one call to the next."""
        if limit <= 0:
            return []
        for position in range(self._indexed, len(tokens)):
            for length in _LENGTHS:
                self._followers[tuple(tokens[position - length : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        for length in _LENGTHS:
            if follower := self._followers.get(tuple(tokens[-length:])):
                return list(islice(cycle(tokens[follower : follower + limit]), limit))
        return []
