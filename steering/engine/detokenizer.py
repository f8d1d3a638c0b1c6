"""Turns tokens into text as they come, in whole characters, and watches for stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """`context` is the tokens just before the answer: they decide its leading space."""

    def __init__(self, tokenizer: Tokenizer, context: list[int], stops: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stream = DecodeStream(ids=context, skip_special_tokens=True)
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now safe to send: none of it can become part of a stop string."""
        text = self._held + (self._stream.step(self._tokenizer, token) or "")
        if not self._stops:
            return text
        found = [index for stop in self._stops if (index := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = next(
            index
            for index in range(len(text) + 1)
            if any(stop.startswith(text[index:]) for stop in self._stops)
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held
