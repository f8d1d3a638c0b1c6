"""A turn that the skeptic writes itself, with a level after each token of question and answer."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

from steering.engine.engine import Move, Step
from steering.engine.pages import common_length
from steering.engine.sampling import Sampler
from steering.engine.sequence import Addition, Readout, Run
from steering.prompt import Prompt
from steering.skeptic.levels import interleaved
from steering.skeptic.reader import Reader
from steering.turn import Reading, Turn, Written


class LeveledTurn(Turn):
    """The question's levels are the plain model's, and the answer's are the skeptic's own."""

    _stride = 2

    def __init__(
        self, reader: Reader, prompt: Prompt, addition: Addition | None = None, scope: str = ""
    ) -> None:
        super().__init__(reader.engine, reader.chat, prompt, scope=scope)
        self._reader, self._addition = reader, addition
        self._opened = 0  # the length of the prompt with its levels

    @property
    def reused(self) -> int:
        return min(super().reused, self._reader.settings.start(self.prompt) - 1)

    def begin(self, tokens: list[int]) -> Generator[Step, Readout, None]:
        reader, plain, addition = self._reader, self.sequence, self._addition
        taps = (addition.layer - addition.lag,) if addition else ()
        scores = yield from reader.scores(self.prompt, [], plain.scope, taps)
        spelt = reader.spelt(self.prompt, [], scores.logprobs)
        self.sequence = reader.sequence(self.prompt, spelt, plain.scope)
        self.sequence.ranked, self._opened = plain.ranked, len(self.sequence.tokens)
        if addition:
            # The flow was fitted on the plain model's state, so that is the one it reads.
            solve, state = addition.solve, scores.states[-1].float()
            places = [at for at, token in enumerate(self.sequence.tokens) if token >= 0]
            self.sequence.addition = replace(
                addition,
                start=places[addition.start],
                source=self._opened - 1,
                solve=lambda own: solve(state.to(own.device)),
            )
        yield Move(reader.engine, self.sequence)
        self._seen = Readout(list(tokens), (yield from reader.feed(self.sequence, tokens)).logprobs)

    def write(self, sampler: Sampler, *rest: Any, **named: Any) -> Generator[Run, Readout, Written]:
        sampler.prompt_length = len(self.sequence.tokens)
        return super().write(sampler, *rest, **named)

    def read(
        self, text: str, follow_up: list[int], tokens: list[int] | None = None
    ) -> Generator[Run, Readout, Reading]:
        """Of `follow_up` it only scores the first token: `log_odds` asks the question."""
        seen, skipped = self._seen, self._reasoned
        prompt = self.prompt._replace(tokens=self.prompt.tokens + seen.tokens[:skipped])
        answer = self._chat.answer(prompt, text) if tokens is None else tokens
        answer = answer[: self._reader.room(self.prompt) - skipped]
        kept = common_length(answer + follow_up[:1], seen.tokens[skipped:])
        self.sequence.rewind(self._opened + 2 * (skipped + min(kept, len(answer))), [])
        logprobs = seen.logprobs[skipped : skipped + kept]
        self._seen = Readout(seen.tokens[:skipped], seen.logprobs[:skipped])
        logprobs += (yield from self._reader.feed(self.sequence, answer[kept:])).logprobs
        if follow_up and kept <= len(answer):
            logprobs += (yield from self._reader.score(self.sequence, follow_up[0])).logprobs
        ending = logprobs.pop() if follow_up else 0.0
        return Reading(prompt, text, answer, logprobs, ending, [], self._cut)

    def log_odds(self) -> Generator[Run, Readout, float]:
        """Of sure against unsure, for the answer that was last read."""
        reader, sequence = self._reader, self.sequence
        if sequence.addition:
            sequence.addition.stop = len(sequence.tokens)
        if not reader.settings.leveled_follow_up:
            return (yield from reader.ask(sequence, reader.follow_up))
        for token in reader.follow_up:
            if token in self._chat.controls:
                sequence.tokens.append(token)
            else:
                yield from reader.feed(sequence, [token])
        return (yield from reader.ask(sequence, []))

    def _spelt(self, tokens: list[int], logprobs: list[float]) -> list[int]:
        return interleaved(tokens, logprobs, self._reader.settings.boundaries)
