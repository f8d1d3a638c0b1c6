"""The job of writing an answer: its shape, its sampling, and what its verdict does to it."""

from collections.abc import Generator

from steering.engine.engine import Step
from steering.engine.grammar import Guide
from steering.engine.sampling import LAST_RESORT, Sampler
from steering.engine.sequence import Readout
from steering.errors import RequestError
from steering.job import Job, Served
from steering.reply.lark import grammar
from steering.reply.syntax import HERMES, Shape
from steering.reply.transcript import Scorer, Transcript, echoed
from steering.request import Defaults, Generation
from steering.results import Answer, Piece, ToolCall, Usage, joined
from steering.turn import Listener
from steering.unsure import flag_line, is_json, wants_no_facts


class Writing(Job):
    _request: Generation

    def __init__(self, served: Served, request: Generation, defaults: Defaults, scope: str) -> None:
        self._defaults, self._on_unsure = defaults, request.on_unsure or defaults.on_unsure
        if request.echo and request.logprobs and request.steers(defaults.steer):
            why = "the correction would see the text that is being scored"
            raise RequestError(f"`steer` cannot go with echoed logprobs: {why}.", "steer")
        if request.echo and request.logprobs and served.answer_with == "skeptic":
            why = "the skeptic that answers is told how probable each token of a prompt is"
            raise RequestError(f"`echo` cannot go with logprobs here: {why}.", "echo")
        judged = request.judges(defaults.confidence or self._on_unsure != "answer")
        super().__init__(served, request, defaults, judged, scope)
        chat, prompt, sequence = served.chat, self.turn.prompt, self.turn.sequence
        self._begun = ""
        if request.continue_final_message and (text := self._request.conversation[-1].text):
            self._begun = chat.template.reply_indent + text
        self._begun_tokens = chat.answer(prompt, self._begun) if self._begun else []
        self._given = prompt._replace(tokens=prompt.tokens + self._begun_tokens)
        limit = request.max_tokens
        room = self._room(1 if limit is None else limit, "max_tokens", len(self._begun_tokens))
        self._limit = room if limit is None else limit
        self._sampler, shape = self._make_sampler(), self._shape()
        self._guide = self._make_guide(shape, scope)
        self._echo, self._scorer = self._echoed_text(), None
        if request.logprobs:
            self._scorer = Scorer(served.lexicon.spelling, request.raw, len(self._echo))
            sequence.scored, sequence.ranked = True, request.top_logprobs
        lead = self._given.lead
        self._transcript = Transcript(chat.tokenizer, lead, shape, request.stop, self._scorer)
        self._small_talk = judged and wants_no_facts(request)

    def run(self, listener: Listener | None) -> Generator[Step, Readout, Answer]:
        """`listener` hears a prefix of the answer: never what a verdict adds or holds."""
        turn, served, echo = self.turn, self._served, Piece(self._echo)
        if self._echo and self._scorer:
            scores = yield from turn.score_prompt()
            tokenizer, tokens = served.chat.tokenizer, turn.prompt.tokens
            echo = echo._replace(
                logprobs=echoed(tokenizer, tokens, echo.text, self._scorer, scores)
            )
        if listener and self._judge and self._on_unsure == "abstain":
            listener = _muted(listener)
        elif listener and self._echo:
            listener = _preceded(listener, echo)
        yield from turn.begin(self._begun_tokens)
        written = yield from turn.write(
            self._sampler, self._limit, served.end_tokens, self._transcript, listener, self._guide
        )
        said = self._begun + written.text
        verdict = (yield from self._read(said))[1] if self._judge else None
        whole = joined([echo, written.whole])
        answer = Answer(
            text=whole.text,
            finish_reason=written.finish_reason,
            reasoning=whole.reasoning or None,
            tool_calls=[ToolCall(name=c.name, arguments=c.arguments) for c in whole.tool_calls],
            logprobs=list(whole.logprobs) if self._scorer else None,
            usage=Usage(prompt_tokens=len(self._given.tokens), completion_tokens=written.tokens),
            cached_tokens=turn.reused,
            reasoning_tokens=self._transcript.reasoning_tokens,
            steering=self._steering(),
            confidence=verdict,
        )
        hollow = self._request.json_format and not said.strip('{}[]" ')
        if verdict and (answer.tool_calls or self._small_talk or hollow):
            verdict.label, verdict.reason = "unsure", "no_claim"
        elif verdict and verdict.reason not in (None, "no_claim"):
            self._act(answer, said, echo)
        return answer

    def _act(self, answer: Answer, said: str, echo: Piece) -> None:
        """Do to an unsure answer what `on_unsure` says."""
        assert answer.confidence
        in_json, instead = self._request.json_format, self._defaults.abstain_text
        if self._on_unsure == "flag" and not (in_json or is_json(said)):
            answer.text += flag_line(self._defaults)
        elif self._on_unsure == "abstain":
            answer.text, answer.refusal = ("", instead) if in_json else (echo.text + instead, None)
            answer.finish_reason, answer.reasoning, answer.confidence.tokens = "stop", None, []
            answer.logprobs = answer.logprobs and list(echo.logprobs)

    def _make_sampler(self) -> Sampler:
        request, served = self._request, self._served
        self._require_known(request.logit_bias, "logit_bias")
        settings = {
            name: getattr(self._defaults if getattr(request, name) is None else request, name)
            for name in ("temperature", "top_p", "top_k", "repetition_penalty")
        }
        settings["top_k"] = min(max(settings["top_k"], 0), served.engine.vocabulary)
        banned = dict.fromkeys(served.end_tokens if request.ignore_eos else (), LAST_RESORT)
        return Sampler(
            len(self._given.tokens),
            seed=request.seed,
            bias=request.logit_bias | banned,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            **settings,
        )

    def _shape(self) -> Shape:
        request, chat = self._request, self._served.chat
        fresh = not (request.raw or request.continue_final_message)
        native = chat.template.syntax(request)
        return Shape(
            reasoning=chat.reasoning(self.turn.prompt) if fresh else "none",
            json=request.json_format,
            functions=request.allowed,
            must_call=request.must_call,
            # A model that was never taught tools goes on calling until the token limit.
            several_calls=request.may_call_several and native is not None,
            syntax=native or HERMES,
        )

    def _make_guide(self, shape: Shape, scope: str) -> Guide | None:
        lexicon = self._served.lexicon
        if not (shape.json or shape.functions):
            return None
        if shape.json and shape.functions:  # alone first, so that a refusal names the right field
            self._make_guide(shape._replace(functions=(), must_call=False), scope)
        field = "tools" if shape.functions else "response_format"
        return lexicon.guide(grammar(shape, lexicon.special), field, scope)

    def _echoed_text(self) -> str:
        prompt = self._request.prompt if self._request.echo else None
        if isinstance(prompt, list):
            return self._served.chat.tokenizer.decode(prompt, skip_special_tokens=False)
        return prompt or ""


def _muted(listener: Listener) -> Listener:
    return lambda piece: listener(Piece())


def _preceded(listener: Listener, first: Piece) -> Listener:
    unsent = [first]
    return lambda piece: listener(joined([unsent.pop(), piece]) if unsent else piece)
