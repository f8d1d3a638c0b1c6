"""A request, checked against a model and turned into a program for its engine."""

import math
import time
from collections.abc import Collection, Generator
from dataclasses import dataclass
from functools import cache

from steering.bundle import Bundle, fit_command
from steering.engine.detokenizer import Detokenizer
from steering.engine.engine import Engine, Step
from steering.engine.grammar import Lexicon
from steering.engine.sequence import Readout
from steering.errors import RequestError
from steering.identity import Identity
from steering.prompt import Chat, too_long
from steering.request import AnswerWith, Claim, Defaults, Generation
from steering.results import Confidence, Steering, Token, Usage, Verification
from steering.skeptic.head import Head
from steering.skeptic.leveled import LeveledTurn
from steering.skeptic.levels import level
from steering.skeptic.reader import Reader
from steering.skeptic.trained import Calibration
from steering.skeptic.verdict import Verdict, judge, rule
from steering.turn import Reading, Turn
from steering.unsure import unflagged


@dataclass(eq=False)
class Served:
    """A running model, with everything that requests draw on."""

    engine: Engine
    chat: Chat
    identity: Identity
    end_tokens: frozenset[int]
    bundles: dict[str, Bundle]
    answer_with: AnswerWith = "model"

    def __post_init__(self) -> None:
        self.follow_up = cache(self.chat.follow_up)
        # Building it holds the GIL, so it cannot wait for the first request that needs it.
        self.lexicon = Lexicon(self.chat.tokenizer, self.engine.vocabulary, self.end_tokens)

    def close(self) -> None:
        self.engine.close()
        for bundle in self.bundles.values():
            if bundle.reader:
                bundle.reader.close()


class Job:
    """What writing an answer and verifying one share. A refusal comes before any work."""

    def __init__(
        self,
        served: Served,
        request: Generation | Claim,
        defaults: Defaults,
        judged: bool,
        scope: str,
    ) -> None:
        self._served, self._request = served, unflagged(request, defaults)
        self._strength = 1.0 if request.strength is None else request.strength
        steer = request.steers(defaults.steer)
        self._bundle = bundle = self._choose_bundle(steer, judged)
        self._judge = bundle.judge if bundle and judged else None
        writes, leveled = isinstance(request, Generation), self._is_skeptics_answer()
        self._reader = reader = bundle.reader if bundle and (judged or leveled) else None
        self._follow_up: list[int] = []
        taps: tuple[int, ...] = ()
        if self._judge:
            settings = self._judge.settings
            self._follow_up = served.follow_up(settings.question, settings.opening)
            if isinstance(self._judge, Head):
                taps = self._judge.settings.layers
            else:  # a skeptic asks in a sequence of its own, and this one only ends the turn
                self._follow_up = self._follow_up[:1]
        prompt = served.chat.prompt(self._request, served.engine.context, reasons=writes)
        if not prompt.tokens:
            raise RequestError("The prompt has no tokens.", request.field)
        self._require_known(prompt.tokens, request.field)
        addition = bundle.addition(prompt, self._strength) if bundle and steer else None
        self._skeptic_prompt = prompt
        if reader and reader.is_foreign:
            self._skeptic_prompt = reader.chat.prompt(self._request, reader.engine.context)
        if reader and leveled:
            if addition and reader.skeptic.folder:
                why = "the skeptic that answers is another model than the flow was fitted on"
                raise RequestError(f"`steer` cannot be used here: {why}.", "steer")
            self.turn: Turn = LeveledTurn(reader, prompt, addition, scope)
        else:
            self.turn = Turn(served.engine, served.chat, prompt, addition, taps, scope)
            self.turn.sequence.scored = judged

    def _is_skeptics_answer(self) -> bool:
        return isinstance(self._request, Generation) and self._served.answer_with == "skeptic"

    def _choose_bundle(self, steer: bool, judged: bool) -> Bundle | None:
        bundles, name = self._served.bundles, self._request.bundle
        if name is not None and name not in bundles:
            loaded = ", ".join(bundles) or "none"
            raise RequestError(f"`bundle` names no loaded bundle. Loaded: {loaded}.", "bundle")
        bundle = next(iter(bundles.values()), None) if name is None else bundles[name]
        if judged and not self._served.chat.has_template:
            raise RequestError("`confidence` needs a model with a chat template.", "confidence")
        for field, wanted, part, held in (
            ("steer", steer, "flow", bundle and bundle.flow),
            ("confidence", judged, "head", bundle and bundle.judge),
        ):
            if wanted and not held:
                lack = f"the bundle {bundle.name} has none" if bundle else "no bundle is loaded"
                command = fit_command(self._served.identity)
                advice = f"Make one with `{command}` and load it with `--bundle DIR`."
                raise RequestError(f"`{field}` needs a trained {part}, and {lack}. {advice}", field)
        return bundle

    def _require_known(self, tokens: Collection[int], field: str) -> None:
        count = self._served.engine.vocabulary
        if tokens and not 0 <= min(tokens) <= max(tokens) < count:
            raise RequestError(f"`{field}` takes token ids from 0 to {count - 1}.", field)

    def _room(self, wanted: int, field: str, begun: int = 0) -> int:
        """The most tokens that the answer can have, which must be at least `wanted`."""
        context, length = self._served.engine.context, len(self.turn.prompt.tokens) + begun
        room = context - length - len(self._follow_up)
        if room < wanted:
            second = f" and {len(self._follow_up)} for the second pass" if self._judge else ""
            need = f"this needs {length} for the prompt, {wanted} for the answer{second}"
            raise too_long(context, need, field if room > 0 else self._request.field)
        if reader := self._reader:
            room = min(room, reader.room(self._skeptic_prompt) - begun)
            if room < wanted:
                need = (
                    "the skeptic reads a level after each token, which leaves it room for an "
                    f"answer of {max(room, 0)}, and this needs {wanted}"
                )
                raise too_long(
                    reader.engine.context, need, field if room > 0 else self._request.field
                )
        return room

    def _read(
        self, text: str, known: list[int] | None = None
    ) -> Generator[Step, Readout, tuple[Reading, Confidence | None]]:
        began = time.perf_counter()
        reading = yield from self.turn.read(text, self._follow_up, known)
        if not (self._judge and self._bundle):
            return reading, None
        settings = self._judge.settings
        pieces = list(
            map(Detokenizer(self._served.chat.tokenizer, reading.prompt.lead).add, reading.tokens)
        )
        if isinstance(self._judge, Head):
            verdict = judge(self._judge, reading, pieces, self._request.threshold)
        else:
            assert self._reader
            verdict = yield from self._ask_skeptic(self._reader, reading)
        probability, threshold, reason = verdict
        tokens = [
            Token(text=piece, probability=chance, level=level(chance, settings.boundaries))
            for piece, chance in zip(pieces, map(math.exp, reading.logprobs), strict=True)
        ]
        return reading, Confidence(
            label="unsure" if reason else "sure",
            probability=probability,
            threshold=threshold,
            reason=reason,
            method="skeptic" if self._reader else "head",
            bundle=self._bundle.name,
            seconds=time.perf_counter() - began,
            tokens=tokens,
        )

    def _ask_skeptic(self, reader: Reader, reading: Reading) -> Generator[Step, Readout, Verdict]:
        scope, calibration = self.turn.sequence.scope, reader.settings.judging
        if isinstance(self.turn, LeveledTurn):
            calibration, log_odds = reader.settings.writing, (yield from self.turn.log_odds())
        else:
            prompt, logprobs = reading.prompt, reading.logprobs
            tokens = reading.tokens
            if reader.is_foreign:
                prompt, logprobs = self._skeptic_prompt, []
                tokens = reader.chat.answer(prompt, reading.text)
            room = max(reader.room(prompt), 0)  # text can come back as more tokens than wrote it
            log_odds = yield from reader.log_odds(prompt, tokens[:room], logprobs[:room], scope)
        calibration, asked = calibration or Calibration(), self._request.threshold
        threshold = calibration.threshold if asked is None else asked
        return rule(reading, calibration.probability(log_odds), threshold)

    def _steering(self) -> Steering | None:
        addition = self.turn.sequence.addition
        if not (addition and self._bundle):
            return None
        return Steering(
            bundle=self._bundle.name,
            layer=addition.layer,
            strength=self._strength,
            norm=addition.norm,
            seconds=addition.seconds,
        )


class Verifying(Job):
    def __init__(self, served: Served, request: Claim, defaults: Defaults, scope: str) -> None:
        super().__init__(served, request, defaults, request.judges(True), scope)
        self._answer = request.answer
        served.chat.refuse_oversized(len(request.answer), served.engine.context, "answer")
        self._tokens = served.chat.answer(self.turn.prompt, request.answer)
        self._room(len(self._tokens), "answer")

    def run(self) -> Generator[Step, Readout, Verification]:
        reading, confidence = yield from self._read(self._answer, self._tokens)
        return Verification(
            logprob=sum(reading.logprobs),
            usage=Usage(
                prompt_tokens=len(reading.prompt.tokens), completion_tokens=len(reading.tokens)
            ),
            steering=self._steering(),
            confidence=confidence,
        )
