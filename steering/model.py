"""The public face of the library: load a model, then generate and verify."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar, get_args, overload

from transformers import PreTrainedModel

from steering import DEFAULT_MODEL
from steering.bundle import Bundle, load_bundle, shipped_bundles
from steering.checkpoint import Checkpoint, find_checkpoint, load_checkpoint
from steering.engine.startup import Limits, start_engine
from steering.errors import LoadError, RequestError
from steering.identity import Identity, identify
from steering.job import Served, Verifying
from steering.prompt import Chat
from steering.request import AnswerWith, Claim, Defaults, Generation
from steering.results import Answer, Piece, Verification
from steering.skeptic.reader import Reader
from steering.turn import Listener
from steering.writing import Writing

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]
Prompts = list[str] | list[list[dict[str, Any]]]

_DEFAULTS = Defaults()


class Model:
    """A model on its own engine. Calls from any number of threads are batched together."""

    def __init__(
        self, served: Served, sampling: dict[str, Any], limits: Limits, quantize: str | None
    ) -> None:
        self.served, self._budgets = served, (limits, quantize)
        self.name = served.identity.name
        self.recommended_sampling = sampling
        self._finalizer = weakref.finalize(self, served.close)

    @classmethod
    def load(
        cls,
        model: str | Path | PreTrainedModel = DEFAULT_MODEL,
        tokenizer: Any = None,
        *,
        bundles: Iterable[str | Path] | str | Path | None = None,
        device: str = "auto",
        dtype: str = "auto",
        device_map: str | None = None,
        quantize: str | None = None,
        answer_with: AnswerWith = "model",
        **limits: Any,
    ) -> Self:
        """Load a hub name or a folder, or serve a loaded model, which is left as it was.

        With no `bundles`, any shipped bundle that was made for this model is used. `limits` are
        `max_model_len`, `kv_cache_gib`, `max_running`, `step_tokens` and `draft_rows`.
        """
        budgets = Limits(**limits)
        if answer_with not in get_args(AnswerWith):
            raise LoadError(f"answer_with is `model` or `skeptic`, not {answer_with!r}.")
        named = isinstance(model, str | Path)
        if named == (tokenizer is not None):
            raise LoadError("Give a name or folder alone, or a loaded model with its tokenizer.")
        if not named and (device, dtype, device_map) != ("auto", "auto", None):
            raise LoadError("A loaded model keeps its own device and dtype: move it first.")
        if named:
            find_checkpoint(str(model))  # here, where Ctrl-C can stop a download

        def start() -> Any:
            if isinstance(model, str | Path):
                name, loaded = str(model), load_checkpoint(model, device, dtype, device_map)
            else:
                name, loaded = model.name_or_path or "MODEL", Checkpoint(model, tokenizer)
            chat = Chat(loaded.tokenizer)
            identity = identify(name, loaded.model, chat.tokenizer)
            opened = _load_bundles(bundles, identity, answer_with)
            shared = budgets.shares_device or any(b.skeptic and b.skeptic.folder for b in opened)
            vocabulary = min(chat.vocabulary, loaded.model.config.vocab_size)
            own = replace(budgets, shares_device=shared)
            engine = start_engine(loaded.model, vocabulary, own, quantize, consume=named)
            served = Served(engine, chat, identity, _end_tokens(loaded), {}, answer_with)
            started = cls(served, _recommended_sampling(loaded.model), budgets, quantize)
            served.bundles.update({bundle.name: started.place(bundle) for bundle in opened})
            return started

        # On a thread that then ends: while two threads each keep an OpenMP team, the workers sleep
        # between operators instead of spinning, and every step is slower.
        with ThreadPoolExecutor(1) as loader:
            return loader.submit(start).result()

    def place(self, bundle: Bundle) -> Bundle:
        """Put a bundle's parts where they run. Requests can name it once it is in `served`."""
        served = self.served
        if bundle.flow:
            bundle.flow.to(served.engine.devices[bundle.flow.settings.layer])
        if bundle.skeptic:
            bundle.reader = Reader(bundle.skeptic, served.engine, served.chat, *self._budgets)
            if served.answer_with == "skeptic" and bundle.reader.is_foreign:
                why = "its tokenizer or chat template is not the served model's"
                raise LoadError(f"The skeptic of {bundle.name} can judge but not answer: {why}.")
        return bundle

    @overload
    def generate(self, prompt: str | Messages, **options: Any) -> Answer: ...
    @overload
    def generate(self, prompt: Prompts, **options: Any) -> list[Answer]: ...
    def generate(self, prompt: Any, **options: Any) -> Answer | list[Answer]:
        """Answer a prompt or a list of messages; a list of either is batched.

        `options` are those of `POST /generate`.
        """
        prompts = _many(prompt)
        asked = [prompt] if prompts is None else prompts
        requests = [Generation.parse(_asked(each) | options) for each in asked]
        answers = _gather(self.start(request) for request in requests)
        return answers[0] if prompts is None else answers

    def stream(self, prompt: str | Messages, **options: Any) -> Iterator[str | Answer]:
        """Pieces of text as they are written, and last the whole `Answer`."""
        pieces: SimpleQueue[Piece | None] = SimpleQueue()
        future = self.start(Generation.parse(_asked(prompt) | options), listener=pieces.put)
        future.add_done_callback(lambda _: pieces.put(None))
        sent: list[Piece] = []
        try:
            while piece := pieces.get():
                sent.append(piece)
                yield from filter(None, [piece.text])
            answer = future.result()
            yield from filter(None, [answer.after(sent).text])
            yield answer
        finally:
            future.cancel()

    @overload
    def verify(self, prompt: str | Messages, answer: str, **options: Any) -> Verification: ...
    @overload
    def verify(self, prompt: Prompts, answer: list[str], **options: Any) -> list[Verification]: ...
    def verify(self, prompt: Any, answer: Any, **options: Any) -> Verification | list[Verification]:
        """Judge an answer written elsewhere; equally long lists are batched."""
        prompts = _many(prompt)
        if prompts is not None and not (isinstance(answer, list) and len(answer) == len(prompts)):
            raise RequestError("A list of prompts needs an equally long list of answers.", "answer")
        pairs = [(prompt, answer)] if prompts is None else zip(prompts, answer, strict=True)
        claims = [Claim.parse(_asked(each) | {"answer": text} | options) for each, text in pairs]
        results = _gather(self.start_verifying(claim) for claim in claims)
        return results[0] if prompts is None else results

    def start(
        self,
        request: Generation,
        defaults: Defaults = _DEFAULTS,
        listener: Listener | None = None,
        scope: str = "",
    ) -> Future[Answer]:
        """Queue a request. Only requests of one `scope` share cached prefixes."""
        job = Writing(self.served, request, defaults, scope)
        return self.served.engine.submit(job.turn.sequence, job.run(listener))

    def start_verifying(
        self, request: Claim, defaults: Defaults = _DEFAULTS, scope: str = ""
    ) -> Future[Verification]:
        job = Verifying(self.served, request, defaults, scope)
        return self.served.engine.submit(job.turn.sequence, job.run())

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _many(prompt: Any) -> Sequence[Any] | None:
    """The prompts of a batch, or None for a single prompt or conversation."""
    listed = isinstance(prompt, list | tuple)
    return prompt if listed and not (prompt and isinstance(prompt[0], Mapping | int)) else None


def _asked(prompt: Any) -> dict[str, Any]:
    talk = isinstance(prompt, list | tuple) and not (prompt and isinstance(prompt[0], int))
    return {"messages" if talk else "prompt": prompt}


def _gather(starts: Iterable[Future[T]]) -> list[T]:
    """All the results; after a refusal, a failure or an interrupt, nothing is left running."""
    futures: list[Future[T]] = []
    try:
        futures.extend(starts)
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _load_bundles(
    folders: Iterable[str | Path] | str | Path | None, identity: Identity, answer_with: AnswerWith
) -> list[Bundle]:
    if folders is None:
        bundles = [load_bundle(folder, identity) for folder in shipped_bundles(identity)]
        bundles = [each for each in bundles if each.skeptic or answer_with == "model"]
    else:
        listed = [folders] if isinstance(folders, str | Path) else folders
        bundles = [load_bundle(Path(folder).expanduser(), identity) for folder in listed]
    for name, count in Counter(bundle.name for bundle in bundles).items():
        if count > 1:
            raise LoadError(f"Two bundles are named {name}: rename one's folder.")
    if answer_with == "skeptic" and not (bundles and all(each.skeptic for each in bundles)):
        lacking = (f"the bundle {each.name} has none" for each in bundles if not each.skeptic)
        raise LoadError(
            f"Answering with a skeptic needs one in every bundle, and "
            f"{next(lacking, 'no bundle is loaded')}: make one with `sextus train-skeptic`."
        )
    return bundles


def _end_tokens(loaded: Checkpoint) -> frozenset[int]:
    configured = loaded.model.generation_config.eos_token_id
    listed = configured if isinstance(configured, list) else [configured]
    return frozenset(each for each in [*listed, loaded.tokenizer.eos_token_id] if each is not None)


def _recommended_sampling(model: PreTrainedModel) -> dict[str, Any]:
    """What the model's `generation_config.json` sets."""
    configured = model.generation_config.to_diff_dict()
    names = ("temperature", "top_p", "top_k", "repetition_penalty")
    sampling = {name: configured[name] for name in names if configured.get(name) is not None}
    return {"temperature": 1.0 if configured.get("do_sample") else 0.0} | sampling
