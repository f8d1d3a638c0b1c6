"""The requests themselves, and what holds where they are silent."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from steering.errors import RequestError
from steering.request.fields import Fields, Real, Text, Whole, expecting
from steering.request.framing import Framing
from steering.request.messages import Conversation, Message

MAX_TOP_LOGPROBS = 20
PROMPT_FORMS = "text of whole characters or a list of token ids, and not empty"

AnswerWith = Literal["model", "skeptic"]
OnUnsure = Literal["answer", "flag", "abstain"]
PromptText = Annotated[Text, Field(min_length=1)]
TokenIds = Annotated[
    list[Annotated[int, Field(strict=True, ge=0)]], Field(min_length=1, fail_fast=True)
]
Stops = Annotated[
    list[Annotated[Text, Field(min_length=1, max_length=1000)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Interventions(Fields):
    """What Sextus adds to a plain answer. `None` leaves the choice to the defaults."""

    steer: bool | None = Field(default=None, description="Add the per-query correction.")
    strength: Real | None = Field(
        default=None,
        ge=-10,
        le=10,
        description="A multiple of the bundle's strength. Implies `steer`.",
    )
    confidence: bool | None = Field(default=None, description="Run the second pass.")
    threshold: Real | None = Field(
        default=None, ge=0, le=1, description="The probability from which the label is `sure`."
    )
    bundle: Text | None = Field(default=None, description="The name of a loaded bundle.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steer is False and self.strength not in (None, 0, 1):
            raise RequestError("`strength` has no effect while `steer` is false.", "strength")
        if self.confidence is False and self.threshold is not None:
            raise RequestError(
                "`threshold` has no effect while `confidence` is false.", "threshold"
            )
        return self

    def steers(self, default: bool) -> bool:
        return default or self.strength is not None if self.steer is None else self.steer

    def judges(self, default: bool) -> bool:
        return default or self.threshold is not None if self.confidence is None else self.confidence


class Options(Interventions):
    """The options of every generating endpoint."""

    on_unsure: OnUnsure | None = Field(
        default=None, description="What to do with an unsure answer."
    )
    ignore_eos: bool = Field(default=False, description="Write exactly the token limit.")
    max_tokens: Whole | None = Field(default=None, ge=0)
    temperature: Real | None = Field(default=None, ge=0, le=100)
    top_p: Real | None = Field(default=None, ge=0, le=1)
    top_k: Whole | None = Field(default=None, ge=-1, description="0 and -1 mean no limit.")
    seed: Whole | None = None
    stop: Stops = []
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=1024
    )
    presence_penalty: Real = Field(default=0, ge=-2, le=2)
    frequency_penalty: Real = Field(default=0, ge=-2, le=2)
    repetition_penalty: Real | None = Field(default=None, ge=0.01, le=10)

    @model_validator(mode="after")
    def _acts_on_a_verdict(self) -> Self:
        if self.confidence is False and self.on_unsure not in (None, "answer"):
            raise RequestError("`on_unsure` cannot act while `confidence` is false.", "on_unsure")
        return self


class Scoring(Fields):
    logprobs: bool = Field(default=False, description="Give each token's log-probability.")
    top_logprobs: Whole = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _ranks_what_it_scores(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        return self


class Question(Framing):
    prompt: Annotated[PromptText | TokenIds, expecting(PROMPT_FORMS)] | None = Field(
        default=None, description="Sent as one user message. With `raw`, it can be token ids."
    )
    messages: Conversation | None = None
    raw: bool = Field(
        default=False, description="Send `prompt` as it is, without the chat template."
    )

    @model_validator(mode="after")
    def _asked_once(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("Give either `prompt` or `messages`.", "prompt")
        if self.raw and self.prompt is None:
            raise RequestError("`raw` needs `prompt`, not `messages`.", "raw")
        if isinstance(self.prompt, list) and not self.raw:
            raise RequestError("A `prompt` of token ids needs `raw: true`.", "prompt")
        for name in ("tools", "chat_template_kwargs"):
            if self.raw and getattr(self, name):
                raise RequestError(f"`{name}` needs the chat template, which `raw` skips.", name)
        if self.continue_final_message:
            last = self.conversation[-1:]
            if not last or last[0].role != "assistant" or last[0].calls:
                message = "`continue_final_message` needs the assistant's text as the last message."
                raise RequestError(message, "continue_final_message")
        return self

    @property
    def field(self) -> str:
        return "messages" if self.prompt is None else "prompt"

    @property
    def conversation(self) -> list[Message]:
        """The messages that the template is given: none, for a raw prompt."""
        if isinstance(self.prompt, str) and not self.raw:
            return [Message(role="user", content=self.prompt)]
        return self.messages or []


class Generation(Question, Options, Scoring):
    """A request to write an answer."""

    echo: bool = Field(default=False, description="Begin the text with the raw prompt.")

    @model_validator(mode="after")
    def _has_something_to_return(self) -> Self:
        if self.echo and not self.raw:
            raise RequestError("`echo` needs `raw: true`.", "echo")
        if self.echo and self.json_format:
            raise RequestError("`echo` would put text before the JSON.", "echo")
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("`max_tokens` must be at least 1 without `echo`.", "max_tokens")
        return self


class Claim(Question, Interventions):
    """A request to judge an answer written elsewhere."""

    answer: Text

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.continue_final_message:
            raise RequestError("Send all of the message as `answer`.", "continue_final_message")
        return self


class Defaults(Fields):
    """What holds where a request is silent."""

    steer: bool = False
    confidence: bool = False
    on_unsure: OnUnsure = "answer"
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    flag_text: str = "(I am not sure of this answer. Please check it.)"
    abstain_text: str = "I am not sure enough to answer that."

    @property
    def judges(self) -> bool:
        return self.confidence or self.on_unsure != "answer"
