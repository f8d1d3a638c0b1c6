"""One assistant turn on the engine: write an answer, then read it back from the same cache."""

from collections.abc import Callable, Collection, Generator
from itertools import count
from typing import NamedTuple

from torch import Tensor

from steering.engine.drafting import Drafter
from steering.engine.engine import Engine, Step
from steering.engine.grammar import Guide
from steering.engine.pages import common_length
from steering.engine.sampling import Sampler
from steering.engine.sequence import Addition, Readout, Run, Sequence
from steering.prompt import Chat, Prompt
from steering.reply.transcript import Transcript
from steering.results import FinishReason, Piece, joined

Listener = Callable[[Piece], None]
"""Called on the engine's thread at every token, with what it released, which may be nothing."""


class Written(NamedTuple):
    whole: Piece
    finish_reason: FinishReason
    tokens: int

    @property
    def text(self) -> str:
        return self.whole.text


class Reading(NamedTuple):
    """An answer as the model sees it, tokenized from its text whoever wrote it."""

    prompt: Prompt
    text: str
    tokens: list[int]
    logprobs: list[float]
    ending: float  # the log-probability of the follow-up's first token, which ends the turn
    states: list[Tensor]  # from the prompt's last token to the follow-up's last
    cut: bool  # by the token limit


class Turn:
    """With `taps`, states and scores are kept while writing, so that reading adds little."""

    _stride = 1  # how many tokens of the sequence stand for one of the answer

    def __init__(
        self,
        engine: Engine,
        chat: Chat,
        prompt: Prompt,
        addition: Addition | None = None,
        taps: tuple[int, ...] = (),
        scope: str = "",
    ) -> None:
        self.prompt = prompt
        self.sequence = Sequence(list(prompt.tokens), addition, taps, bool(taps), scope)
        self._engine, self._chat = engine, chat
        self._seen = Readout()
        self._cut = False
        self._reasoned = 0  # how many of the tokens seen come before the answer's text

    @property
    def reused(self) -> int:
        """How many of the prompt's tokens came from the cache."""
        return self.sequence.reused or 0

    def score_prompt(self) -> Generator[Run, Readout, Readout]:
        """The scores of every token of the prompt but its first."""
        return (yield Run(0, len(self.prompt.tokens) - 1))

    def begin(self, tokens: list[int]) -> Generator[Step, Readout, None]:
        """Put `tokens` in the model's mouth: writing goes on from them."""
        self.sequence.tokens += tokens
        if tokens and self.sequence.scored:
            readout = yield Run(len(self.prompt.tokens) - 1, len(tokens))
            self._seen = Readout(list(tokens), readout.logprobs, states=readout.states[:-1])

    def write(
        self,
        sampler: Sampler,
        limit: int,
        end_tokens: Collection[int],
        transcript: Transcript | None = None,
        listener: Listener | None = None,
        guide: Guide | None = None,
    ) -> Generator[Run, Readout, Written]:
        sequence, seen, tokens = self.sequence, self._seen, self.sequence.tokens
        transcript = transcript or Transcript(self._chat.tokenizer, self.prompt.lead)
        drafter, reach, room = Drafter(), 2, 0
        stride, text = self._stride, [token for token in tokens if token >= 0]
        drawn: list[int] = []
        pieces: list[Piece] = []
        while len(pieces) < limit:
            known, draft = len(tokens), drafter.draft(text, room)
            if guide:
                planned = guide.plan(drawn, draft, room)
                while not planned.done():
                    yield Run(known - 1)  # idle, so that the batch need not wait for the mask
                draft, masks = planned.result()
                sampler.masks = dict(zip(count(known, stride), masks))
            tokens += (guessed := self._spelt(draft, [0.0] * len(draft)))
            readout = yield Run(known - 1, len(draft) + 1, sampler, stride)
            # A draw counts only if every drafted token before it is what the model drew.
            spelt = self._spelt(readout.tokens, readout.logprobs)
            accepted = common_length(guessed, spelt) // stride + 1
            text += (drawn := readout.tokens[:accepted])
            last = (accepted - 1) * stride
            sequence.rewind(known + last, spelt[last : last + stride])
            seen.logprobs += readout.logprobs[:accepted]
            seen.states += readout.states[:accepted]
            for index, token in enumerate(drawn):
                seen.tokens.append(token)
                ended = token in end_tokens
                pieces.append(transcript.add(readout, index, ended, len(pieces) + 1 == limit))
                if listener:
                    listener(pieces[-1])
                if finish_reason := transcript.finish_reason:
                    whole, self._cut = joined(pieces), finish_reason == "length"
                    self._reasoned = transcript.reasoning_tokens if whole.text else 0
                    return Written(whole, finish_reason, len(pieces))
            if draft:
                reach = reach + 2 if accepted > len(draft) else max(accepted, 2)
            spare = (self._engine.spare_rows + 1) // stride - 1
            room = min(reach, spare, limit - len(pieces) - 1)
        return Written(Piece(), "length", 0)

    def read(
        self, text: str, follow_up: list[int], tokens: list[int] | None = None
    ) -> Generator[Run, Readout, Reading]:
        """Score `text` as the answer and run `follow_up`, which gets no correction, after it.

        Reasoning that was written first counts as prompt. `tokens` spares tokenizing `text`.
        """
        sequence, seen, skipped = self.sequence, self._seen, self._reasoned
        prompt = self.prompt._replace(tokens=self.prompt.tokens + seen.tokens[:skipped])
        start = len(prompt.tokens)
        answer = self._chat.answer(prompt, text) if tokens is None else tokens
        # Text can come back as more tokens than wrote it.
        answer = answer[: self._engine.context - start - len(follow_up)]
        kept = common_length(answer, seen.tokens[skipped : len(seen.logprobs)])
        sequence.rewind(start + kept, answer[kept:] + follow_up)
        sequence.scored, sequence.ranked = True, 0
        if sequence.addition:
            sequence.addition.stop = start + len(answer)
        readout = yield Run(start + kept - 1, len(answer) - kept + bool(follow_up))
        logprobs = seen.logprobs[skipped : skipped + kept] + readout.logprobs
        ending = logprobs.pop() if follow_up else 0.0
        states = seen.states[skipped : skipped + kept] + readout.states
        return Reading(prompt, text, answer, logprobs, ending, states, self._cut)

    def _spelt(self, tokens: list[int], logprobs: list[float]) -> list[int]:
        """What stands in the sequence for tokens of the answer."""
        return tokens
