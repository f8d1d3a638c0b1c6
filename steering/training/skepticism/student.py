"""The model in training: the stock one, with LoRA or whole, and the level tokens."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers.pytorch_utils import Conv1D

from steering.checkpoint import Checkpoint
from steering.engine import architecture
from steering.engine.stock import projections
from steering.skeptic.levels import LEVELS
from steering.training.tree import Tree

_SCALE = 2
_DEGREES = (-1.0, -0.8, -0.4, 0.0, 0.25, 0.5, 0.7, 0.8, 0.9, 1.0)
_ROUTERS = ("gate", "router")


class Branch(NamedTuple):
    """A sequence, and how much predicting each of its tokens counts in the loss."""

    tokens: list[int]
    weights: list[float]
    start: int = 0  # the first token that an adapter changes


class Student(nn.Module):
    """A level's token is below 0, as in the engine, so its rows are kept in tables of their own."""

    def __init__(self, loaded: Checkpoint, rank: int | None, compute: torch.dtype) -> None:
        super().__init__()
        self.model: Any = loaded.model
        self._tokenizer: Any = loaded.tokenizer
        self._whole, self._compute = rank is None, compute
        inputs: Any = self.model.get_input_embeddings()
        outputs = self.model.get_output_embeddings()
        self._embed_scale = float(getattr(inputs, "embed_scale", 1))
        line_break = self._tokenizer.encode("\n", add_special_tokens=False)[-1]
        self.levels = nn.Parameter(_ordered(inputs.weight.detach().float(), line_break))
        self.guesses: nn.Parameter | None = None
        if rank is not None:
            self.guesses = nn.Parameter(torch.zeros_like(self.levels))
            self._adapt(rank)
        elif outputs.weight is not inputs.weight:
            self.guesses = nn.Parameter(outputs.weight.detach().mean(0).repeat(len(LEVELS), 1))
        self.order = nn.Parameter(torch.zeros_like(self.levels[0]))

    @property
    def rows(self) -> Tensor:
        """The levels' embeddings. What `order` learns of one level holds for all, by degree."""
        return self.levels + self.order.new_tensor(_DEGREES)[:, None] * self.order

    def forward(self, branches: list[Branch]) -> Tensor:
        """The weighted sum of the losses.

        Only a whole model learns when a level comes next, as it may be run by other programs.
        The engine knows, so an adapter predicts text among text and levels among levels.
        """
        tree, device = Tree(), self.levels.device
        scored: list[tuple[int, int, float]] = []
        for tokens, weights, start in branches:
            path = tree.extend(-1, 0, tokens[:start])
            path = path[1:] + tree.extend(path[-1], start, tokens[start:-1], owner=1)[1:]
            scored += [each for each in zip(path, tokens[1:], weights[1:], strict=True) if each[2]]
        nodes = tree.nodes(device)
        self._is_adapted = nodes.owners[:, None] > 0
        places, targets, shares = (
            torch.tensor([each[column] for each in scored], dtype=dtype, device=device)
            for column, dtype in enumerate((torch.long, torch.long, torch.float32))
        )
        is_text = (targets >= 0) | self._whole
        with torch.autocast(device.type, self._compute, self._compute != torch.float32):
            stock = self.model.get_input_embeddings()(nodes.tokens.clamp(min=0))
            levels = self.rows[nodes.tokens.clamp(max=-1)] * self._embed_scale
            output = self.model(
                inputs_embeds=stock.where(nodes.tokens[:, None] >= 0, levels.to(stock.dtype))[None],
                logits_to_keep=places[is_text],
                output_hidden_states=True,
                **nodes.placing(self.model),
            )
            rows = self.rows if self.guesses is None else self.guesses
            text, guessed = output.logits[0], output.hidden_states[-1][0, places] @ rows.T
        groups = [(text, is_text), (guessed[~is_text], ~is_text)]
        if self._whole:
            groups = [(torch.cat([text, guessed], 1), is_text)]
        losses = [
            cross_entropy(logits.float(), targets[own] % logits.shape[1], reduction="none")
            @ shares[own]
            for logits, own in groups
        ]
        return torch.stack(losses).sum()

    def save_model(self, folder: Path) -> None:
        """As a stock model whose tokenizer has the levels. The student is then of no more use."""
        model, tokenizer = self.model, self._tokenizer
        tokenizer.add_tokens(list(LEVELS), special_tokens=True)
        ids = tokenizer.convert_tokens_to_ids(list(LEVELS))
        if max(ids) >= model.config.vocab_size:
            model.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
        model.get_input_embeddings().weight.data[ids] = self.rows.data
        if self.guesses is not None:
            model.get_output_embeddings().weight.data[ids] = self.guesses.data
        model.to(self._compute).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    def _adapt(self, rank: int) -> None:
        blocks = set(architecture.blocks(self.model).modules())
        adapted = {
            name: module
            for name, module in projections(self.model).items()
            if module in blocks and name.rpartition(".")[2] not in _ROUTERS and "expert" not in name
        }
        config = LoraConfig(
            r=rank,
            lora_alpha=rank * _SCALE,
            target_modules=list(adapted),
            fan_in_fan_out=any(type(module) is Conv1D for module in adapted.values()),
        )
        inject_adapter_in_model(config, self.model)
        for name, module in self.model.named_modules():
            if ".lora_A." in name:
                module.register_forward_hook(lambda *io: io[2] * self._is_adapted)
        for weight in self.model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()

    def learnt(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def adapter(self) -> dict[str, Tensor]:
        """What it has learnt, as a bundle holds it."""
        tensors = {"levels": self.rows * self._embed_scale}
        for name, weight in self.model.named_parameters():
            projection, _, half = name.partition(".lora_")
            if half:
                part, scale = ("down", 1) if half.startswith("A") else ("up", _SCALE)
                tensors[f"{projection}.{part}"] = weight * scale
        return {name: each.detach().to("cpu", torch.bfloat16) for name, each in tensors.items()}


def _ordered(embeddings: Tensor, line_break: int) -> Tensor:
    """Levels start in order, so that few steps can use them, and near a line break.

    A model reads one word to a line far better than it reads past a new or an average token.
    """
    mean = embeddings.mean(0)
    spread = (embeddings[:: max(len(embeddings) // 1024, 1)] - mean).std()
    direction, *noise = torch.randn(1 + len(LEVELS), len(mean)).to(mean) * spread
    places = torch.linspace(-1, 1, len(LEVELS)).to(mean)[:, None]
    return embeddings[line_break] + 0.5 * places * direction + 0.1 * torch.stack(noise)
