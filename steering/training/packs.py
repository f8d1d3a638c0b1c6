"""Training examples packed as a tree in one row, for the stock model, which has gradients."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from steering.engine import architecture

_PACK_TOKENS = 320


class Example(NamedTuple):
    """A prompt's replies: `right` right ones, then wrong ones, and last the plain model's own.

    An anchor has only its own.
    """

    prompt: list[int]
    window_start: int
    replies: list[list[int]]
    right: int


@dataclass
class Pack:
    """Replies share their prompt's nodes, and prompts share their unsteered prefix."""

    examples: list[Example]
    tokens: Tensor
    positions: Tensor
    visible: Tensor  # [nodes, nodes]: each node sees itself and its ancestors
    owners: Tensor  # by node, 1 + the example whose correction it gets; 0 for none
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
    nodes: dict[tuple[int, int, int, int], int] = {}

    def extend(parent: int, start: int, tokens: list[int], owner: int) -> list[int]:
        path = [parent]
        for position, token in enumerate(tokens, start):
            path.append(nodes.setdefault((path[-1], position, token, owner), len(nodes)))
        return path

    sources, predictors, targets = [], [], []
    for owner, (prompt, start, replies, _) in enumerate(examples, 1):
        prefix = extend(-1, 0, prompt[:start], 0)[-1]
        sources.append(extend(prefix, start, prompt[start:], owner)[-1])
        for reply in replies:
            predictors += extend(sources[-1], len(prompt), reply, owner)
            targets += [*reply, end_token]
    parents, positions, tokens, owners = zip(*nodes, strict=True)
    visible = torch.eye(len(nodes), dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            visible[node] |= visible[parent]
    fields = (tokens, positions, visible, owners, sources, predictors, targets)
    return Pack(examples, *(torch.as_tensor(each, device=device) for each in fields))


class _Given(nn.Module):
    """Stands in for a block whose output is already known."""

    def __init__(self, states: Tensor) -> None:
        super().__init__()
        self.states = states

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        return self.states[None]


class Frozen:
    """The stock model with its weights fixed, split after one block."""

    def __init__(self, model: PreTrainedModel, layer: int) -> None:
        model.set_attn_implementation("eager")
        self.model = model.requires_grad_(False)
        self._blocks, self._layer = architecture.blocks(model), layer

    @torch.no_grad()
    def plain(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """The split block's output at every node, and each predictor's log-probabilities."""
        outputs: list[Tensor] = []
        with self._blocks[self._layer].register_forward_hook(lambda *io: outputs.append(io[2][0])):
            logprobs = self._logprobs(pack)
        return outputs[0], logprobs

    def steered(self, pack: Pack, states: Tensor, corrections: Tensor) -> Tensor:
        """The log-probabilities with a correction for each example, running only later blocks."""
        added = nn.functional.pad(corrections, (0, 0, 1, 0))[pack.owners]
        with self._starting_from((states + added).to(states.dtype)):
            return self._logprobs(pack)

    @contextmanager
    def _starting_from(self, states: Tensor) -> Iterator[None]:
        earlier = list(self._blocks[: self._layer + 1])
        try:
            for index in range(len(earlier)):
                self._blocks[index] = _Given(states)
            yield
        finally:
            for index, block in enumerate(earlier):
                self._blocks[index] = block

    def _logprobs(self, pack: Pack) -> Tensor:
        def mask(window: int | None) -> Tensor:
            near = pack.positions[:, None] - pack.positions < (window or len(pack.tokens))
            hidden = torch.finfo(self.model.dtype).min
            return torch.where(pack.visible & near, 0.0, hidden).to(self.model.dtype)[None, None]

        windows = architecture.windows(self.model)
        masks: Any = mask(windows[0])
        if len(set(windows)) > 1:
            kinds = self.model.config.layer_types
            masks = {kind: mask(window) for kind, window in set(zip(kinds, windows, strict=True))}
        output = self.model(
            input_ids=pack.tokens[None],
            position_ids=pack.positions[None],
            attention_mask=masks,
            logits_to_keep=pack.predictors,
            use_cache=False,
        )
        return output.logits[0].log_softmax(-1, dtype=torch.float32)
