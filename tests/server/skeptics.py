"""Bundles with random skeptics, for a tiny model."""

from dataclasses import replace

from steering import Model
from steering.skeptic.levels import LEVELS
from steering.skeptic.trained import Skeptic
from tests import tiny


def with_adapter(stock, seed=0, **settings):
    return replace(tiny.bundle(stock), head=None, skeptic=tiny.skeptic(stock, seed, **settings))


def with_whole_model(stock, scratch, seed=1, family="llama", **settings):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(LEVELS))
    tiny.stock(family, seed=seed, vocab_size=len(tokenizer)).save_pretrained(scratch)
    tokenizer.save_pretrained(scratch)
    skeptic = Skeptic(tiny.skeptic(stock, **settings).settings, folder=scratch)
    return replace(tiny.bundle(stock), head=None, skeptic=skeptic)


def load(stock, root, bundles, **options):
    for name, bundle in bundles.items():
        bundle.save(root / name)
    folders = [root / name for name in bundles]
    return Model.load(stock, tiny.tokenizer(), bundles=folders, kv_cache_gib=0.01, **options)
