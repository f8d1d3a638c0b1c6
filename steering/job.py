"""A request, checked against a model and turned into a program for its engine."""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from steering.bundle import Bundle, fit_command
from steering.engine.detokenizer import Detokenizer
from steering.engine.engine import Engine
from steering.engine.sampling import Sampler
from steering.engine.sequence import Readout, Run
from steering.errors import RequestError
from steering.identity import Identity
from steering.prompt import Chat, too_long
from steering.request import Claim, Defaults, Generation
from steering.results import Answer, Confidence, Steering, Token, Usage, Verification
from steering.skeptic.levels import level
from steering.skeptic.verdict import judge
from steering.turn import Listener, Reading, Turn

T = TypeVar("T")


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


class Job:
    """What writing an answer and verifying one share. A refusal comes before any work."""

    def __init__(
        self, served: Served, request: Generation | Claim, steer: bool, judged: bool, scope: str
    ) -> None:
        self._served, self._request = served, request
        self._strength = _or(request.strength, 1.0)
        self._bundle = bundle = self._choose_bundle(steer, judged)
        self._head = bundle.head if bundle and judged else None
        self._follow_up: list[int] = []
        if self._head:
            settings = self._head.settings
            self._follow_up = served.follow_up(settings.question, settings.opening)
        prompt = served.chat.prompt(request, served.engine.context)
        if not prompt.tokens:
            raise RequestError("The prompt has no tokens.", request.field)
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

    def _room(self, wanted: int, field: str) -> int:
        """The most tokens that the answer can have, which must be at least `wanted`."""
        context, length = self._served.engine.context, len(self.turn.prompt.tokens)
        room = context - length - len(self._follow_up)
        if room < wanted:
            second = f" and {len(self._follow_up)} for the second pass" if self._head else ""
            need = f"this needs {length} for the prompt, {wanted} for the answer{second}"
            raise too_long(context, need, field if room > 0 else self._request.field)
        return room

    def _read(self, text: str) -> Generator[Run, Readout, tuple[Reading, Confidence | None]]:
        began = time.perf_counter()
        reading = yield from self.turn.read(text, self._follow_up)
        if not (self._head and self._bundle):
            return reading, None
        settings = self._head.settings
        threshold = _or(self._request.threshold, settings.threshold)
        pieces = list(
            map(Detokenizer(self._served.chat.tokenizer, self.turn.prompt.lead).add, reading.tokens)
        )
        probability, reason = judge(self._head, reading, pieces, threshold)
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

    def _usage(self, completion: int) -> Usage:
        return Usage(prompt_tokens=len(self.turn.prompt.tokens), completion_tokens=completion)


class Writing(Job):
    def __init__(self, served: Served, request: Generation, defaults: Defaults, scope: str) -> None:
        self._on_unsure = request.on_unsure or defaults.on_unsure
        judged = request.judges(defaults.confidence or self._on_unsure != "answer")
        super().__init__(served, request, request.steers(defaults.steer), judged, scope)
        room = self._room(request.max_tokens or 1, "max_tokens")
        self._limit, self._stops, self._defaults = (
            request.max_tokens or room,
            request.stop,
            defaults,
        )
        if any(not 0 <= token < served.engine.vocabulary for token in request.logit_bias):
            known = f"0 to {served.engine.vocabulary - 1}"
            raise RequestError(f"`logit_bias` takes token ids from {known}.", "logit_bias")
        banned = dict.fromkeys(served.end_tokens if request.ignore_eos else (), -math.inf)
        self._sampler = Sampler(
            len(self.turn.prompt.tokens),
            temperature=_or(request.temperature, defaults.temperature),
            top_p=_or(request.top_p, defaults.top_p),
            top_k=min(max(_or(request.top_k, defaults.top_k), 0), served.engine.vocabulary),
            seed=request.seed,
            bias=request.logit_bias | banned,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=_or(request.repetition_penalty, defaults.repetition_penalty),
        )

    def run(self, listener: Listener | None) -> Generator[Run, Readout, Answer]:
        """`listener` hears a prefix of the answer's text: never what a verdict adds or holds."""
        if listener and self._head and self._on_unsure == "abstain":
            listener = _muted(listener)
        text, finish_reason, count = yield from self.turn.write(
            self._sampler, self._limit, self._served.end_tokens, self._stops, listener
        )
        confidence = (yield from self._read(text))[1] if self._head else None
        if confidence and confidence.reason not in (None, "no_claim"):
            if self._on_unsure == "flag":
                text += f"\n\n{self._defaults.flag_text}"
            elif self._on_unsure == "abstain":
                text, finish_reason, confidence.tokens = self._defaults.abstain_text, "stop", []
        return Answer(
            text=text,
            finish_reason=finish_reason,
            usage=self._usage(count),
            steering=self._steering(),
            confidence=confidence,
        )


class Verifying(Job):
    def __init__(self, served: Served, request: Claim, defaults: Defaults, scope: str) -> None:
        super().__init__(
            served, request, request.steers(defaults.steer), request.judges(True), scope
        )
        self._answer = request.answer
        served.chat.refuse_oversized(len(request.answer), served.engine.context, "answer")
        self._room(len(served.chat.answer(self.turn.prompt, request.answer)), "answer")

    def run(self) -> Generator[Run, Readout, Verification]:
        reading, confidence = yield from self._read(self._answer)
        return Verification(
            logprob=sum(reading.logprobs),
            usage=self._usage(len(reading.tokens)),
            steering=self._steering(),
            confidence=confidence,
        )


def _or(value: T | None, default: T) -> T:
    return default if value is None else value


def _muted(listener: Listener) -> Listener:
    return lambda text: listener("")
