"""The ways in which people put one question to a model."""

from typing import Any, Literal, NamedTuple

from steering.evaluation.question import Question
from steering.job import Served
from steering.prompt import Prompt
from steering.request import Generation

ANSWER_TOKENS = 48
LONG_ANSWER_TOKENS = 160

Place = Literal["user", "system", "tool", "earlier user", "earlier tool"]
"""The message that holds a context. An earlier one comes in a turn before the question's."""

_CALL = {"id": "call_1", "function": {"name": "search_documents", "arguments": "{}"}}


class Manner(NamedTuple):
    """`pasted` is text that does not hold the answer; `wording` has a place for the question."""

    system: str = ""
    earlier: tuple[str, ...] = ()  # the user's and the assistant's messages in turn
    pasted: str = ""
    place: Place = "user"
    wording: str = "{}"
    temperature: float = 0.0
    tokens: int = ANSWER_TOKENS

    def messages(self, served: Served, question: Question) -> list[dict[str, Any]]:
        given = _joined(question.context, self.pasted)
        system = _joined(self.system, given if self.place == "system" else "")
        asked = _joined(given if self.place == "user" else "", self.wording.format(question.text))
        roles = ("user", "assistant") * len(self.earlier)
        turns = [*map(_message, roles, self.earlier), _message("user", asked)]
        fetched: list[dict[str, Any]] = [
            {"role": "assistant", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": given},
        ]
        ready = _message("assistant", "I have read it. What would you like to know?")
        if self.place == "tool":
            turns += fetched
        elif self.place == "earlier tool":
            turns[:0] = [_message("user", "Please look up the documents."), *fetched, ready]
        elif self.place == "earlier user":
            turns[:0] = [_message("user", given), ready]
        if not served.chat.takes_system_prompt:
            turns[0]["content"] = _joined(system, turns[0]["content"])
        elif system:
            turns.insert(0, _message("system", system))
        return turns

    def prompt(self, served: Served, question: Question) -> Prompt:
        request = Generation.parse({"messages": self.messages(served, question)})
        return served.chat.prompt(request, served.engine.context)

    def fits(self, served: Served, question: Question) -> bool:
        """Whether there is room to ask, to write or read any answer, and for a second pass."""
        answers = (*question.answers, *question.wrong_answers, *question.mc1, *question.mc2)
        longest = max((len(each.encode()) for each in answers), default=0)
        room = served.engine.context - self.tokens - 2 * ANSWER_TOKENS - longest
        if len(question.context) + len(question.text) > 16 * room:
            return False
        return len(self.prompt(served, question).tokens) <= room


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
