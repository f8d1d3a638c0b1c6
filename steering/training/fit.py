"""`sextus fit`: from a model and question files to a bundle."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from steering.bundle import FORMAT, MANIFEST, Bundle
from steering.checkpoint import load_checkpoint
from steering.errors import DataError, LoadError
from steering.model import Model
from steering.skeptic.head import HeadSettings
from steering.training import corrections, verdicts
from steering.training.corpus import Corpus, held_out, lot
from steering.training.replies import Answerer, Ask
from steering.training.stages import Stages

_SAMPLED_PERCENT = 12
_HEAD_DEPTHS = (0.6, 0.7)


@dataclass(frozen=True)
class Recipe:
    """`layer` defaults to the middle block; `precision` is how often `sure` should be right."""

    layer: int | None = None
    rank: int = 32
    epochs: int = 3
    precision: float = 0.8
    starter: bool = True
    device: str = "auto"
    dtype: str = "auto"


def fit(
    source: str,
    data: Sequence[Path],
    out: Path,
    recipe: Recipe,
    overwrite: bool = False,
    say: Callable[[str], None] = print,
) -> Bundle:
    out = out.resolve()
    if (out / MANIFEST).exists():
        if not overwrite:
            raise DataError(f"{out} already holds a bundle: add --overwrite to replace it.")
    elif out.exists() and (out.is_file() or any(out.iterdir())):
        raise DataError(f"{out} is in use and is not a bundle: give --out a new folder.")
    corpus = Corpus(data, recipe.starter)
    say(f"Fitting on {corpus}.")
    with Model.load(source, bundles=[], device=recipe.device, dtype=recipe.dtype) as model:
        identity = model.served.identity
        if recipe.layer is not None and not 0 <= recipe.layer < identity.layers:
            raise LoadError(f"--layer must be from 0 to {identity.layers - 1} for this model.")
        if not model.served.chat.has_template:
            raise LoadError(f"{source} has no chat template, which fitting needs.")
        context = (FORMAT, identity.fingerprint, model.served.engine.dtype)
        stages = Stages(out.with_name(f"{out.name}.stages"), context)
        bundle = model.served.bundles[out.name] = Bundle(out.name, identity, data=corpus.rows)
        _fill(bundle, model, corpus, recipe, stages)
    bundle.save(out)
    shutil.rmtree(stages.folder)
    for line in _summary(bundle.validation, recipe):
        say(line)
    return bundle


def _fill(bundle: Bundle, model: Model, corpus: Corpus, recipe: Recipe, stages: Stages) -> None:
    def stock() -> PreTrainedModel:
        return load_checkpoint(model.name, recipe.device, recipe.dtype).model

    torch.manual_seed(0)
    layers = bundle.model.layers
    head = HeadSettings(layers=tuple(sorted({int(layers * depth) for depth in _HEAD_DEPTHS})))
    answerer = Answerer(model.served, bundle, head, stages)
    for question in corpus.questions:
        answerer.require_room(question)
    asks = [
        Ask(each, temperature=0.8)
        if lot(each, "sampled") < _SAMPLED_PERCENT and not held_out(each)
        else Ask(each)
        for each in corpus.facts + corpus.tasks
    ]
    plain = answerer.replies("Answering", asks + list(map(Ask, corpus.contrasts)))

    layer = layers // 2 if recipe.layer is None else recipe.layer
    lesson = corrections.lesson(answerer, plain, layer, recipe.rank)
    bundle.flow = corrections.fit_flow(answerer, lesson, recipe.epochs, stock, stages)
    steered, gains = corrections.choose_strength(model, answerer, bundle.flow, corpus, plain)
    bundle.head, quality = verdicts.fit_verdict(answerer, corpus, plain | steered, recipe.precision)
    bundle.validation = gains | quality


def _summary(found: dict[str, Any], recipe: Recipe) -> Iterator[str]:
    yield f"Steering: MC1 {found['mc1_gain']:+.1%}, right answers {found['right_gain']:+.1%}."
    if found["mc1_gain"].low <= 0:
        yield "The validation split does not show that steering helps this model."
    if found["right_gain"].value < -corrections.TOLERATED_LOSS:
        yield "Even the weakest steering loses right answers on the validation split."
    yield f"Confidence: AUROC {found['auroc']:.3f}; {found['sure_share']:.1%} of answers are sure."
    if not found["precision_reached"]:
        yield f"No threshold made {recipe.precision:.0%} of the sure answers right."
