"""From a second pass to `sure` or `unsure`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from steering.results import Reason
from steering.skeptic import form
from steering.skeptic.evidence import evidence
from steering.skeptic.head import Head
from steering.skeptic.source import find_source
from steering.skeptic.support import support
from steering.turn import Reading

_UNLIKELY = math.log(1e-3)
_TINY = 1e-7


class Verdict(NamedTuple):
    probability: float  # that the answer is right
    threshold: float
    reason: Reason | None  # why it is unsure, if it is


class Weighed(NamedTuple):
    """What the head makes of an answer."""

    grounded: bool  # whether it was judged by a context
    log_odds: float
    features: Tensor  # those that an adjustment reads
    distance: float  # of its states from the fitted ones


def judge(head: Head, reading: Reading, pieces: list[str], asked: float | None) -> Verdict:
    """`pieces` is the text of each token, and `asked` a request's own threshold."""
    if not reading.tokens:
        return rule(reading, 0.0, head.settings.threshold if asked is None else asked)
    weighed = weigh(head, reading, pieces)
    threshold, reach = head.settings.threshold, head.reach
    if weighed.grounded and head.grounded and head.settings.grounded:
        threshold, reach = head.settings.grounded.threshold, head.grounded.reach
    probability = torch.tensor(weighed.log_odds).sigmoid().item()
    near = weighed.distance <= reach.item()
    return rule(reading, probability, threshold if asked is None else asked, near)


def weigh(head: Head, reading: Reading, pieces: list[str]) -> Weighed:
    """For an answer of at least one token."""
    seen, settings = evidence(reading, pieces), head.settings.grounded
    features, distance = head.features(seen)
    source = find_source(reading.prompt.messages, reading.text) if settings else None
    if source and settings and head.grounded:
        measures = torch.tensor(support(source, reading.text)[: settings.measures])
        log_odds = head.grounded.adjustment(head.grounded.log_odds(measures), features)
        return Weighed(True, log_odds.item(), features, distance.item())
    probability = head(seen)[0]
    if doubtful := _through_first_doubt(reading, pieces):
        part = evidence(doubtful, pieces)
        if (lower := head(part)[0]) < probability:
            probability, features = lower, head.features(part)[0]
    log_odds = probability.logit(_TINY)
    if head.adjustment:
        log_odds = head.adjustment(log_odds, features)
    return Weighed(False, log_odds.item(), features, distance.item())


def rule(reading: Reading, probability: float, threshold: float, near: bool = True) -> Verdict:
    """Whatever the probability, an answer's form or a state that is not `near` makes it unsure."""
    if not reading.tokens:
        return Verdict(0.0, threshold, "no_claim")
    if not math.isfinite(probability):
        return Verdict(0.0, threshold, "out_of_scope")
    if form.loops(reading.tokens):
        return Verdict(probability, threshold, "out_of_scope")
    if form.claims_nothing(reading.text):
        return Verdict(probability, threshold, "no_claim")
    if not near or form.breaks_off(reading.text, reading.ending, reading.cut):
        return Verdict(probability, threshold, "out_of_scope")
    return Verdict(probability, threshold, None if probability >= threshold else "low_probability")


def _through_first_doubt(reading: Reading, pieces: list[str]) -> Reading | None:
    """The answer up to the end of the first sentence with a token that the model would not write.

    The head averages over tokens, so more text, even "I am sure.", would dilute that sentence.
    """
    doubted = False
    for count, logprob in enumerate(reading.logprobs[1:-1], 2):
        doubted = doubted or logprob < _UNLIKELY
        if doubted and form.ends_sentence(pieces[count - 1], pieces[count]):
            tokens, logprobs = reading.tokens[:count], reading.logprobs[:count]
            return reading._replace(tokens=tokens, logprobs=logprobs, ending=0.0)
    return None
