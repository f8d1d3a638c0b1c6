"""A trained skeptic on an engine: it reads a question and an answer, each token with its level."""

import weakref
from collections.abc import Generator
from dataclasses import replace

import torch

from steering.checkpoint import load_checkpoint
from steering.engine.architecture import context_length
from steering.engine.engine import Engine, Move, Step
from steering.engine.pages import common_length
from steering.engine.sequence import Readout, Run, Sequence
from steering.engine.startup import Limits, start_engine
from steering.errors import LoadError
from steering.prompt import Chat, Prompt
from steering.skeptic.levels import interleaved
from steering.skeptic.trained import Skeptic


class Reader:
    """Levels are the served model's, unless the skeptic reads other tokens than that one does."""

    def __init__(
        self, skeptic: Skeptic, engine: Engine, chat: Chat, limits: Limits, quantize: str | None
    ) -> None:
        """All but `skeptic` are the served model's. A whole model gets an engine of its own."""
        self.skeptic, self.settings = skeptic, skeptic.settings
        self.engine = self._scorer = engine
        self.chat = chat
        tensors = dict(skeptic.tensors)
        self.bytes = sum(each.nbytes for each in tensors.values())  # the memory its weights add
        if skeptic.folder:
            tensors["levels"] = self._start_model(limits, quantize)
        self.adapter = self.engine.adapter(tensors, tensors.pop("levels"))
        self.bytes += self.adapter.bytes
        self.is_foreign = self.chat is not chat
        if not self.chat.has_template:
            raise LoadError("The skeptic has no chat template, in which to ask whether it is sure.")
        settings = self.settings
        sure, unsure = (
            self.chat.follow_up(settings.question, settings.opening + word)
            for word in (settings.sure, settings.unsure)
        )
        shared = common_length(sure, unsure)
        if shared == min(len(sure), len(unsure)):
            words = f"{settings.sure!r} and {settings.unsure!r}"
            raise LoadError(f"The skeptic's replies {words} must differ in a token.")
        self.follow_up, self._sure, self._unsure = sure[:shared], sure[shared], unsure[shared]

    def close(self) -> None:
        if self.skeptic.folder:
            self.engine.close()

    def room(self, prompt: Prompt) -> int:
        """The longest answer that it can read after `prompt`."""
        leveled = len(prompt.tokens) - self.settings.start(prompt)
        follow_up = len(self.follow_up) * (1 + self.settings.leveled_follow_up) + 1
        return (self.engine.context - len(prompt.tokens) - leveled - follow_up) // 2

    def scores(
        self, prompt: Prompt, rest: list[int], scope: str, taps: tuple[int, ...] = ()
    ) -> Generator[Step, Readout, Readout]:
        """A plain pass over `prompt` and `rest`, which scores the tokens that get levels."""
        tokens, start = prompt.tokens + rest, self.settings.start(prompt)
        yield Move(self._scorer, Sequence(tokens, taps=taps, scored=True, scope=scope))
        return (yield Run(start - 1, len(tokens) - start))

    def spelt(self, prompt: Prompt, rest: list[int], scores: list[float]) -> list[int]:
        """`prompt` and `rest` as the skeptic reads them. The template's own tokens go bare."""
        start, boundaries = self.settings.start(prompt), self.settings.boundaries
        leveled = interleaved(prompt.tokens[start:] + rest, scores, boundaries, self.chat.controls)
        return prompt.tokens[:start] + leveled

    def sequence(self, prompt: Prompt, tokens: list[int], scope: str) -> Sequence:
        """Of `tokens`, which begin as `prompt` does. A plain prefix is found in the cache."""
        sequence = Sequence(tokens, scored=True, scope=scope, adapter=self.adapter)
        if self.settings.plain_prefix or self.skeptic.folder:
            sequence.adapter_start = self.settings.start(prompt)
        return sequence

    def log_odds(
        self, prompt: Prompt, answer: list[int], logprobs: list[float], scope: str
    ) -> Generator[Step, Readout, float]:
        """Of sure against unsure, for another model's answer. With no `logprobs` it is scored."""
        rest, bare = answer, self.follow_up
        if self.settings.leveled_follow_up:
            rest, bare, logprobs = rest + bare, [], []
        scores = (yield from self.scores(prompt, [] if logprobs else rest, scope)).logprobs
        sequence = self.sequence(prompt, self.spelt(prompt, rest, scores + logprobs), scope)
        yield Move(self.engine, sequence)
        return (yield from self.ask(sequence, bare))

    def ask(self, sequence: Sequence, follow_up: list[int]) -> Generator[Run, Readout, float]:
        """The log-odds of sure against unsure, once `follow_up` is added to the sequence."""
        sequence.tokens += [*follow_up, self._sure]
        readout = yield Run(len(sequence.tokens) - 2, 1, rival=self._unsure)
        return readout.logprobs[0] - readout.rivals[0]

    def feed(self, sequence: Sequence, tokens: list[int]) -> Generator[Run, Readout, Readout]:
        """Add tokens with its own levels: a step each, as a probability depends on the last."""
        fed = Readout()
        for token in tokens:
            readout = yield from self.score(sequence, token)
            sequence.tokens += interleaved([token], readout.logprobs, self.settings.boundaries)
            fed.logprobs += readout.logprobs
            fed.likeliest += readout.likeliest
        return fed

    def score(self, sequence: Sequence, token: int) -> Generator[Run, Readout, Readout]:
        """Of `token` as the next one. The sequence is left as it was."""
        length = len(sequence.tokens)
        sequence.tokens.append(token)
        readout = yield Run(length - 1, 1)
        sequence.rewind(length, [])
        return readout

    def _start_model(self, limits: Limits, quantize: str | None) -> torch.Tensor:
        """Returns the levels' embeddings."""
        served, folder = self.engine, self.skeptic.folder
        assert folder
        dtype = str(served.dtype).removeprefix("torch.")
        model, tokenizer = load_checkpoint(folder, str(served.devices[0]), dtype)
        vocabulary, names = tokenizer.get_vocab(), self.settings.tokens
        rows = model.config.vocab_size
        if missing := [name for name in names if vocabulary.get(name, rows) >= rows]:
            raise LoadError(f"The skeptic in {folder} has no embedding for {missing[0]}.")
        ids = torch.tensor([vocabulary[name] for name in names], device=model.device)
        levels = model.get_input_embeddings()(ids).detach()
        tokenizer.add_tokens(list(names), special_tokens=True)  # so that no user can type one
        chat = Chat(tokenizer)
        differing = dict(vocabulary.items() ^ self.chat.tokenizer.get_vocab().items())
        same_tokens = differing.keys() <= {*names, tokenizer.pad_token}
        if not (same_tokens and chat.template.source == self.chat.template.source):
            self.chat = chat
        size = min(self.chat.vocabulary, rows)
        self.bytes += model.get_memory_footprint()
        longest = limits.max_model_len and min(limits.max_model_len, context_length(model))
        limits = replace(limits, max_model_len=longest, shares_device=True)
        self.engine = start_engine(model, size, limits, quantize, consume=True)
        weakref.finalize(self, self.engine.close)
        if self.chat is chat:
            self._scorer = self.engine
        return levels
