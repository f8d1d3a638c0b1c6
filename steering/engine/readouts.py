"""Gives each sequence what its run asked for out of a step: tokens, scores and states."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from steering.engine.batch import Batch
from steering.engine.decoder import Decoder
from steering.engine.graphs import Outputs
from steering.engine.sampling import sample
from steering.engine.sequence import Sequence

_LOGIT_ROWS = 512


class _Prediction(NamedTuple):
    row: int
    sequence: Sequence
    position: int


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
            if position < run.start + run.predictions:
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
    sound = final[_index(ends, final)].isfinite().all(1).tolist()
    broken = {span.sequence for span, ok in zip(batch.spans, sound, strict=True) if not ok}
    if results:
        tokens, logprobs, finite = (
            torch.cat(parts).tolist() for parts in zip(*results, strict=True)
        )
        for (_, sequence, _), token, logprob, ok in zip(
            predictions, tokens, logprobs, finite, strict=True
        ):
            sequence.readout.tokens.append(token)
            if sequence.scored:
                sequence.readout.logprobs.append(logprob)
            if not ok:
                broken.add(sequence)
    for taps, wanted in states.items():
        rows = [row for row, _ in wanted]
        stacked = torch.stack([tapped[n][_index(rows, tapped[n])].cpu() for n in taps], 1)
        # Copies, or one long answer would keep every step's whole batch alive.
        copies = torch.ops.aten.unbind_copy(stacked)
        for (_, sequence), state in zip(wanted, copies, strict=True):
            sequence.readout.states.append(state)
    return broken


def _index(values: list[int], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.long).to(like.device, non_blocking=True)


def _predict(
    decoder: Decoder, vocabulary: int, final: Tensor, predictions: list[_Prediction]
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, its log-probability under the model's own softmax, and its soundness."""
    logits = decoder.logits(final[_index([each.row for each in predictions], final)])
    highest = logits.amax(1)
    scored = any(each.sequence.scored for each in predictions)
    logprobs = logits.log_softmax(1) if scored else logits
    draws = [(s.run.sampler, s.tokens, at + 1) for _, s, at in predictions if s.run.sampler]
    tokens = _index([s.tokens[at + 1] for _, s, at in predictions[len(draws) :]], logits)
    if draws:
        # Some models have more output rows than their tokenizer has tokens.
        logits[:, vocabulary:] = -torch.inf
        tokens = torch.cat([sample(logits[: len(draws)], draws), tokens])
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0], highest.isfinite()
