"""Gives each sequence what its run asked for out of a step: tokens, scores and states."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from steering.engine.batch import Batch
from steering.engine.decoder import Decoder
from steering.engine.graphs import Outputs
from steering.engine.sampling import sample, send
from steering.engine.sequence import Sequence

_LOGIT_ROWS = 512
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class _Prediction(NamedTuple):
    row: int
    sequence: Sequence
    position: int


class _Predicted(NamedTuple):
    """Still on the device. The last two have a row for each prediction that is scored."""

    predictions: list[_Prediction]
    tokens: Tensor
    finite: Tensor
    listed: Tensor | None = None  # the token, the likeliest ones, and last any rival
    logprobs: Tensor | None = None


def read_out(decoder: Decoder, vocabulary: int, batch: Batch, outputs: Outputs) -> set[Sequence]:
    """Extend the sequences' readouts. Returns those whose numbers are no longer finite."""
    final, tapped = outputs
    draws: list[_Prediction] = []
    scores: list[_Prediction] = []
    states: dict[tuple[int, ...], list[tuple[int, Sequence]]] = defaultdict(list)
    ends = []
    for offset, (sequence, start, stop) in zip(batch.offsets, batch.spans, strict=True):
        run, shift = sequence.run, offset - start
        ends.append(shift + stop - 1)
        for position in range(max(start, run.start), stop):
            number, between = divmod(position - run.start, run.stride)
            if number < run.predictions and not between:
                prediction = _Prediction(shift + position, sequence, position)
                (draws if run.sampler else scores).append(prediction)
            if sequence.taps:
                states[sequence.taps].append((shift + position, sequence))

    predictions = draws + scores
    results = [
        _predict(decoder, vocabulary, final, predictions[first : first + _LOGIT_ROWS])
        for first in range(0, len(predictions), _LOGIT_ROWS)
    ]
    # A fault anywhere in a span reaches its last token, through attention.
    sound = final[send(ends, final)].isfinite().all(1).tolist()
    broken = {span.sequence for span, ok in zip(batch.spans, sound, strict=True) if not ok}
    for result in results:
        broken.update(_hand_out(result))
    for taps, wanted in states.items():
        rows = [row for row, _ in wanted]
        stacked = torch.stack([tapped[n][send(rows, tapped[n])].cpu() for n in taps], 1)
        # Copies, or one long answer would keep every step's whole batch alive.
        copies = torch.ops.aten.unbind_copy(stacked)
        for (_, sequence), state in zip(wanted, copies, strict=True):
            sequence.readout.states.append(state)
    return broken


def _predict(
    decoder: Decoder, vocabulary: int, final: Tensor, predictions: list[_Prediction]
) -> _Predicted:
    """Log-probabilities are of the model's own softmax, before anything that a sampler does."""
    logits = decoder.logits(final[send([each.row for each in predictions], final)])
    finite = logits.amax(1).isfinite()
    rows = [row for row, each in enumerate(predictions) if each.sequence.scored]
    scored = slice(None) if len(rows) == len(predictions) else send(rows, logits)
    logprobs = logits[scored].log_softmax(1) if rows else None
    draws = [(s.run.sampler, s.tokens, at + 1) for _, s, at in predictions if s.run.sampler]
    tokens = send([s.tokens[at + 1] for _, s, at in predictions[len(draws) :]], logits)
    if draws:
        # Some models have more output rows than their tokenizer has tokens.
        logits[:, vocabulary:] = -torch.inf
        tokens = torch.cat([sample(logits[: len(draws)], draws), tokens])
    if logprobs is None:
        return _Predicted(predictions, tokens, finite)
    listed = tokens[scored][:, None]
    if ranked := min(max(each.sequence.ranked for each in predictions), vocabulary):
        listed = torch.cat([listed, logprobs[:, :vocabulary].topk(ranked).indices], 1)
    rivals = [predictions[row].sequence.run.rival for row in rows]
    if any(rival is not None for rival in rivals):
        listed = torch.cat([listed, send([rival or 0 for rival in rivals], logits)[:, None]], 1)
    chosen = logprobs.gather(1, listed).clamp_(min=_LOWEST_LOGPROB)
    return _Predicted(predictions, tokens, finite, listed, chosen)


def _hand_out(result: _Predicted) -> Iterator[Sequence]:
    """Extend the readouts, and yield each sequence whose logits were not finite."""
    predictions, tokens, finite, listed, logprobs = result
    for (_, sequence, _), token, ok in zip(
        predictions, tokens.tolist(), finite.tolist(), strict=True
    ):
        sequence.readout.tokens.append(token)
        if not ok:
            yield sequence
    if listed is not None and logprobs is not None:
        scored = [each.sequence for each in predictions if each.sequence.scored]
        for sequence, ids, values in zip(scored, listed.tolist(), logprobs.tolist(), strict=True):
            sequence.readout.logprobs.append(values[0])
            ranking = zip(ids[1 : 1 + sequence.ranked], values[1:], strict=False)
            sequence.readout.likeliest.append(list(ranking))
            if sequence.run.rival is not None:
                sequence.readout.rivals.append(values[-1])
