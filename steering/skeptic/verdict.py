"""From a second pass to `sure` or `unsure`."""

import math

from steering.results import Reason
from steering.skeptic import form
from steering.skeptic.head import Head, evidence
from steering.turn import Reading


def judge(head: Head, reading: Reading, threshold: float) -> tuple[float, Reason | None]:
    """The probability that the answer is right, and why it is unsure, if it is."""
    if not reading.tokens:
        return 0.0, "no_claim"
    probability, near = (value.item() for value in head(evidence(reading)))
    if not math.isfinite(probability):
        return 0.0, "out_of_scope"
    if form.loops(reading.tokens):
        return probability, "out_of_scope"
    if form.claims_nothing(reading.text):
        return probability, "no_claim"
    if not near or form.breaks_off(reading.text, reading.ending, reading.cut):
        return probability, "out_of_scope"
    return probability, None if probability >= threshold else "low_probability"
