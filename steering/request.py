"""What callers ask for. Every interface validates through these values."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from steering.errors import RequestError

OnUnsure = Literal["answer", "flag", "abstain"]


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("must not hold half of a surrogate pair") from None
    return text


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text"):
            raise ValueError("only text parts are supported")
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string in `text`")
    return "".join(part["text"] for part in content)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Real = Annotated[float, BeforeValidator(_not_boolean)]
Text = Annotated[str, AfterValidator(_whole_characters)]
Stops = Annotated[
    list[Annotated[Text, Field(min_length=1, max_length=1000)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Fields(BaseModel):
    """Refuses an unknown field, and reads a null as a field left out."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, Mapping):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise refusal(error.errors()) from None


def refusal(errors: Sequence[Mapping[str, Any]]) -> RequestError:
    """The first of pydantic's errors, as a sentence that names the field."""
    error = errors[0]
    if isinstance(cause := error.get("ctx", {}).get("error"), RequestError):
        return cause
    field = ".".join(str(part) for part in error["loc"])
    if error["type"] == "extra_forbidden":
        return RequestError(f"`{field}` is not a supported field.", field)
    problem = error["msg"].removeprefix("Value error, ").rstrip(".")
    return RequestError(f"`{field or 'body'}`: {problem}.", field or None)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text, BeforeValidator(_joined_parts)]
    name: Text | None = None
    # OpenAI's clients send these back, empty, with an earlier reply.
    annotations: list[Any] = Field(default=[], max_length=0)
    tool_calls: list[Any] = Field(default=[], max_length=0)


Conversation = Annotated[list[Message], Field(min_length=1, max_length=10_000)]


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
    max_tokens: Whole | None = Field(default=None, ge=1)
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


class Question(Fields):
    prompt: Text | None = Field(default=None, min_length=1, description="Sent as one user message.")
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
        return self

    @property
    def field(self) -> str:
        return "messages" if self.prompt is None else "prompt"


class Generation(Question, Options):
    """A request to write an answer."""


class Claim(Question, Interventions):
    """A request to judge an answer written elsewhere."""

    answer: Text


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
