"""From a question to tokens: the steered window, and users' text kept as text."""

import json
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from steering.errors import LoadError, RequestError
from steering.reply.syntax import END_THINK, THINK, Reasoning
from steering.request import Message, Question
from steering.template import Template

_LEAD_TOKENS = 4


class Prompt(NamedTuple):
    tokens: list[int]
    last_message: int  # the first token of the last user message; 0 if there is none
    messages: Sequence[Message] = ()

    def window_start(self, window: int) -> int:
        return max(min(self.last_message, len(self.tokens) - 1), len(self.tokens) - window)

    @property
    def lead(self) -> list[int]:
        """The tokens just before the answer, on which its first token depends."""
        return self.tokens[-_LEAD_TOKENS:]


class Chat:
    """A tokenizer and chat template. Only the template and raw prompts yield control tokens."""

    def __init__(self, stock: Any) -> None:
        if not hasattr(stock, "backend_tokenizer"):
            raise LoadError(
                "This model has no fast tokenizer (tokenizer.json), which Sextus needs."
            )
        self._stock = stock
        self.has_template = bool(stock.chat_template)
        self.tokenizer = Tokenizer.from_str(stock.backend_tokenizer.to_str())
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        vocabulary = self.tokenizer.get_vocab()
        self.vocabulary = max(vocabulary.values()) + 1
        self._longest_token = max(map(len, vocabulary))
        self.controls = {
            token: added.content
            for token, added in self.tokenizer.get_added_tokens_decoder().items()
            if added.special
            or (added.content.strip() and added.content in str(stock.chat_template))
        }
        longest_first = sorted(self.controls.values(), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._mark = secrets.token_hex(12)
        self._escaped = re.compile(f"{self._mark}([0-9a-f]+)x")
        self.template = Template(stock, self._escape)
        self._reasons = THINK in vocabulary or "think>" in self.template.source

    def prompt(self, question: Question, context: int, reasons: bool = False) -> Prompt:
        """Unless the reply `reasons`, reasoning that the template opens is closed again.

        A final message that is to be continued is the answer's beginning, and is left out.
        """
        if isinstance(question.prompt, list):
            return Prompt(question.prompt, 0)
        if question.raw and question.prompt:
            self.refuse_oversized(len(question.prompt), context, question.field)
            return Prompt(self._raw(question.prompt), 0)
        if not self.has_template:
            advice = "This model has no chat template: send `prompt` with `raw: true`."
            raise RequestError(advice, question.field)
        characters = sum(each.characters for each in question.conversation)
        self.refuse_oversized(characters, context, question.field)
        text, start = self.template.frame(question)
        if not reasons and text.rstrip().endswith(THINK):
            text += f"\n{END_THINK}\n\n"
        return self._encode_rendered(text, start)._replace(messages=question.conversation)

    def reasoning(self, prompt: Prompt) -> Reasoning:
        """Whether the reply to a templated `prompt` begins with reasoning."""
        if not self._reasons:
            return "none"
        end = self.tokenizer.decode(prompt.tokens[-16:], skip_special_tokens=False).rstrip()
        return "open" if end.endswith(THINK) else "none" if end.endswith(END_THINK) else "optional"

    def answer(self, prompt: Prompt, text: str) -> list[int]:
        """`text` tokenized as the reply to `prompt`."""
        lead = self.tokenizer.decode(prompt.lead, skip_special_tokens=False)
        before = self._encode_rendered(lead).tokens
        joined = self._encode_rendered(lead + self._escape(text)).tokens
        if joined[: len(before)] == before:
            return joined[len(before) :]
        return self._encode_rendered(self._escape(text)).tokens

    def follow_up(self, question: str, opening: str | None) -> list[int]:
        """The tokens that end an answer's turn, ask `question` and begin a reply with `opening`.

        With no `opening` the question follows the turn's end at once, without the template's frame.
        """
        turns = [("user", "?"), ("assistant", "\0"), ("user", self._escape(question))]
        text = self.template.render([{"role": role, "content": said} for role, said in turns])
        framed = self._encode_rendered(text.partition("\0")[2] + self._escape(opening or "")).tokens
        if opening is None:
            return framed[:1] + self._encode_rendered(self._escape(question)).tokens
        return framed

    @property
    def takes_system_prompt(self) -> bool:
        return self.template.takes_system_prompt

    def refuse_oversized(self, characters: int, context: int, field: str) -> None:
        """Refuse, without tokenizing it, a text that cannot possibly fit."""
        if characters > context * self._longest_token:
            raise too_long(context, f"`{field}` has {characters} characters", field)

    def _raw(self, text: str) -> list[int]:
        bos = self._stock.bos_token
        return _encode(self.tokenizer, text, not (bos and text.startswith(bos))).ids

    def _escape(self, text: str) -> str:
        return self._control.sub(lambda found: f"{self._mark}{found[0].encode().hex()}x", text)

    def _unescape(self, text: str) -> str:
        return self._escaped.sub(lambda found: bytes.fromhex(found[1]).decode(), text)

    def _encode_rendered(self, text: str, start: int = 0) -> Prompt:
        """Tokenize, and find the token that holds character `start`."""
        encoding = _encode(self.tokenizer, text)
        ids, offsets = encoding.ids, encoding.offsets
        if self._mark not in text:
            return Prompt(ids, sum(end <= start for _, end in offsets))
        # Between the template's own control tokens, encode again whatever holds an escaped one.
        tokens: list[int] = []
        before = first = begin = 0
        controls = [index for index, token in enumerate(ids) if token in self.controls]
        for last in [*controls, len(ids)]:
            end = offsets[last][0] if last < len(ids) else len(text)
            piece, ends = ids[first:last], [offset[1] for offset in offsets[first:last]]
            if self._mark in text[begin:end]:
                literal = _encode(self._literal, self._unescape(text[begin:end]))
                shift = start - len(self._unescape(text[begin:start])) if begin <= start else begin
                piece, ends = literal.ids, [shift + offset[1] for offset in literal.offsets]
            tokens += piece + ids[last : last + 1]
            first, begin = last + 1, offsets[last][1] if last < len(ids) else end
            before += sum(each <= start for each in ends) + (last < len(ids) and begin <= start)
        return Prompt(tokens, before)

    @cached_property
    def _literal(self) -> Tokenizer:
        """The same tokenizer, blind to control tokens."""
        layout = json.loads(self.tokenizer.to_str())
        # Added tokens are numbered in order, so each keeps its place under a name nobody can type.
        vocabulary = layout["model"]["vocab"]
        for added in layout["added_tokens"]:
            if added["id"] in self.controls:
                name, added["content"] = added["content"], f"{self._mark}<{added['id']}>"
                if isinstance(vocabulary, dict) and name in vocabulary:
                    vocabulary[added["content"]] = vocabulary.pop(name)
                elif isinstance(vocabulary, list) and added["id"] < len(vocabulary):
                    vocabulary[added["id"]][0] = added["content"]
                if layout["model"].get("unk_token") == name:
                    layout["model"]["unk_token"] = added["content"]
        if "merges" in layout["model"]:
            names = set(self.controls.values())
            merges = layout["model"]["merges"]
            layout["model"]["merges"] = [m for m in merges if names.isdisjoint([*m, "".join(m)])]
        return Tokenizer.from_str(json.dumps(layout))


def _encode(tokenizer: Tokenizer, text: str, special: bool = False) -> Encoding:
    # Only the batch call releases the GIL, which the engine's thread needs.
    return tokenizer.encode_batch([text], add_special_tokens=special)[0]


def too_long(context: int, need: str, field: str) -> RequestError:
    message = f"This model's maximum context length is {context} tokens, but {need}."
    return RequestError(message, field, "context_length_exceeded")
