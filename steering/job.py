"""A request, checked against a model and turned into a program for its engine."""

import math
import time
from collections.abc import Collection, Generator
from dataclasses import dataclass
from functools import cache

from steering.bundle import Bundle, fit_command
from steering.engine.detokenizer import Detokenizer
from steering.engine.engine import Engine
from steering.engine.grammar import Lexicon
from steering.engine.sequence import Readout, Run
from steering.errors import RequestError
from steering.identity import Identity
from steering.prompt import Chat, too_long
from steering.request import Claim, Defaults, Generation
from steering.results import Confidence, Steering, Token, Usage, Verification
from steering.skeptic.levels import level
from steering.skeptic.verdict import judge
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

    def __post_init__(self) -> None:
        self.follow_up = cache(self.chat.follow_up)
        # Building it holds the GIL, so it cannot wait for the first request that needs it.
        self.lexicon = Lexicon(self.chat.tokenizer, self.engine.vocabulary, self.end_tokens)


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
        self._head = bundle.head if bundle and judged else None
        self._follow_up: list[int] = []
        if self._head:
            settings = self._head.settings
            self._follow_up = served.follow_up(settings.question, settings.opening)
        writes = isinstance(request, Generation)
        prompt = served.chat.prompt(self._request, served.engine.context, reasons=writes)
        if not prompt.tokens:
            raise RequestError("The prompt has no tokens.", request.field)
        self._require_known(prompt.tokens, request.field)
        addition = bundle.addition(prompt, self._strength) if bundle and steer else None
        taps = self._head.settings.layers if self._head else ()
        self.turn = Turn(served.engine, served.chat, prompt, addition, taps, scope)

    def _choose_bundle(self, steer: bool, judged: bool) -> Bundle | None:
        bundles, name = self._served.bundles, self._request.bundle
        if name is not None and name not in bundles:
            loaded = ", ".join(bundles) or "none"
            raise RequestError(f"`bundle` names no loaded bundle. Loaded: {loaded}.", "bundle")
        bundle = next(iter(bundles.values()), None) if name is None else bundles[name]
        if judged and not self._served.chat.has_template:
            raise RequestError("`confidence` needs a model with a chat template.", "confidence")
        for field, wanted, part in (("steer", steer, "flow"), ("confidence", judged, "head")):
            if wanted and not getattr(bundle, part, None):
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
            second = f" and {len(self._follow_up)} for the second pass" if self._head else ""
            need = f"this needs {length} for the prompt, {wanted} for the answer{second}"
            raise too_long(context, need, field if room > 0 else self._request.field)
        return room

    def _read(
        self, text: str, known: list[int] | None = None
    ) -> Generator[Run, Readout, tuple[Reading, Confidence | None]]:
        began = time.perf_counter()
        reading = yield from self.turn.read(text, self._follow_up, known)
        if not (self._head and self._bundle):
            return reading, None
        settings = self._head.settings
        pieces = list(
            map(Detokenizer(self._served.chat.tokenizer, reading.prompt.lead).add, reading.tokens)
        )
        probability, threshold, reason = judge(self._head, reading, pieces, self._request.threshold)
        tokens = [
            Token(text=piece, probability=chance, level=level(chance, settings.boundaries))
            for piece, chance in zip(pieces, map(math.exp, reading.logprobs), strict=True)
        ]
        return reading, Confidence(
            label="unsure" if reason else "sure",
            probability=probability,
            threshold=threshold,
            reason=reason,
            bundle=self._bundle.name,
            seconds=time.perf_counter() - began,
            tokens=tokens,
        )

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

    def run(self) -> Generator[Run, Readout, Verification]:
        reading, confidence = yield from self._read(self._answer, self._tokens)
        return Verification(
            logprob=sum(reading.logprobs),
            usage=Usage(
                prompt_tokens=len(reading.prompt.tokens), completion_tokens=len(reading.tokens)
            ),
            steering=self._steering(),
            confidence=confidence,
        )
