"""From a second pass to `sure` or `unsure`."""

import math
from typing import NamedTuple

from steering.results import Reason
from steering.skeptic import form
from steering.skeptic.evidence import evidence
from steering.skeptic.head import Head
from steering.turn import Reading

_UNLIKELY = math.log(1e-3)


class Verdict(NamedTuple):
    probability: float  # that the answer is right
    threshold: float
    reason: Reason | None  # why it is unsure, if it is


def judge(head: Head, reading: Reading, pieces: list[str], asked: float | None) -> Verdict:
    """`pieces` is the text of each token, and `asked` a request's own threshold."""
    threshold = head.settings.threshold if asked is None else asked
    if not reading.tokens:
        return rule(reading, 0.0, threshold)
    probability, near = (value.item() for value in head(evidence(reading, pieces)))
    if doubtful := _through_first_doubt(reading, pieces):
        probability = min(probability, head(evidence(doubtful, pieces))[0].item())
    return rule(reading, probability, threshold, bool(near))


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
