"""Tells whether a bundle was made for a model: the right size in the wrong model fails silently."""

import hashlib
import json

from pydantic import BaseModel
from tokenizers import Tokenizer
from transformers import PreTrainedModel

_SAMPLED_ROWS = 16


class Identity(BaseModel):
    name: str
    layers: int
    width: int
    fingerprint: str


def identify(name: str, model: PreTrainedModel, tokenizer: Tokenizer) -> Identity:
    """Hash the vocabulary, and the signs of some rows of every matrix.

    Signs survive a change of dtype, and fine-tuning flips some. Stored bundles depend on this
    definition, so it uses no parameter's name or order, which transformers may change.
    """
    digests = [hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).digest()]
    for weight in model.parameters():
        if weight.ndim == 2:
            rows = weight.detach()[:: max(len(weight) // _SAMPLED_ROWS, 1)]
            digests.append(hashlib.sha256(rows.signbit().cpu().numpy().tobytes()).digest())
    return Identity(
        name=name,
        layers=model.config.num_hidden_layers,
        width=model.config.hidden_size,
        fingerprint=hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32],
    )
