"""The flow's training examples, several to a row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steering.training.tree import Nodes, Tree

_PACK_TOKENS = 320


class Example(NamedTuple):
    """A prompt's replies: `right` right ones, then wrong ones, and last the plain model's own.

    An anchor has only its own. `sound` says whether that reply should stay as it is.
    """

    prompt: list[int]
    window_start: int
    replies: list[list[int]]
    right: int
    sound: bool = False


@dataclass
class Pack:
    """Replies share their prompt's nodes, and prompts share their unsteered prefix."""

    examples: list[Example]
    nodes: Nodes  # each one's owner is 1 + the example whose correction it gets; 0 for none
    sources: Tensor  # by example, its last prompt token's node
    predictors: Tensor  # by reply, its source and then each of its tokens' nodes, end to end
    targets: Tensor  # what each predictor is followed by

    @property
    def lengths(self) -> list[int]:
        """How many predictors each reply has."""
        return [len(reply) + 1 for example in self.examples for reply in example.replies]


def packs(examples: Iterable[Example], end_token: int, device: torch.device) -> Iterator[Pack]:
    group: list[Example] = []
    size = 0
    for example in examples:
        group.append(example)
        size += len(example.prompt) - example.window_start + sum(map(len, example.replies))
        if size >= _PACK_TOKENS:
            yield _pack(group, end_token, device)
            group, size = [], 0
    if group:
        yield _pack(group, end_token, device)


def _pack(examples: list[Example], end_token: int, device: torch.device) -> Pack:
    tree = Tree()
    sources, predictors, targets = [], [], []
    for owner, (prompt, start, replies, *_) in enumerate(examples, 1):
        prefix = tree.extend(-1, 0, prompt[:start])[-1]
        sources.append(tree.extend(prefix, start, prompt[start:], owner)[-1])
        for reply in replies:
            predictors += tree.extend(sources[-1], len(prompt), reply, owner)
            targets += [*reply, end_token]
    fields = (torch.as_tensor(each, device=device) for each in (sources, predictors, targets))
    return Pack(examples, tree.nodes(device), *fields)
