"""A Skepticism Modeling checkpoint: a whole model, or a peft adapter with its tokenizer."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from transformers import AutoTokenizer

from steering.checkpoint import Checkpoint, choose_device, choose_dtype, load_checkpoint
from steering.engine.architecture import blocks, require_plain_attention
from steering.engine.pages import common_length
from steering.errors import DataError, LoadError
from steering.importing.adapter import CONFIG, Adapter
from steering.importing.destination import Destination, size
from steering.prompt import Chat
from steering.skeptic.levels import LEVELS
from steering.skeptic.trained import Skeptic, SkepticSettings


def skeptic_settings(boundaries: str, tokens: str, **wording: Any) -> SkepticSettings:
    """From the command's lists. `tokens` is a list too, or a pattern with {} for the level."""
    try:
        limits = [float(each) for each in boundaries.split(",")]
    except ValueError as error:
        raise DataError(f"--boundaries takes numbers and commas, not {boundaries!r}.") from error
    count = len(limits) + 1
    numbered = [tokens.replace("{}", str(level)) for level in range(count)]
    names = numbered if "{}" in tokens else [name.strip() for name in tokens.split(",")]
    if len(set(names)) != count or len(names) != count:
        need = f"{len(limits)} boundaries make {count} levels"
        raise DataError(f"{need}, and --tokens names {len(set(names))} different tokens.")
    # Levels that the checkpoint lacks lie below any probability, and read as its last one.
    spare = range(len(LEVELS) - count, 0, -1)
    limits += [sys.float_info.min * each for each in spare]
    names += [names[-1] for _ in spare]
    try:
        return SkepticSettings(boundaries=tuple(limits), tokens=tuple(names), **wording)
    except ValidationError as error:
        raise DataError(
            f"--boundaries takes up to {len(LEVELS) - 1} probabilities between 0 and 1, "
            f"each below the one before, not {boundaries!r}."
        ) from error


def import_skeptic(
    to: Destination,
    source: str,
    settings: SkepticSettings,
    base: str | None = None,
    template: Path | None = None,
    dtype: str = "auto",
) -> None:
    """An adapter stays one where the served model can carry it, and else is merged."""
    dtype = str(choose_dtype(dtype, choose_device("auto"))).removeprefix("torch.")
    folder = Path(source).expanduser()
    adapter = Adapter(folder) if (folder / CONFIG).is_file() else None
    if base and not adapter:
        raise DataError(f"--base is for an adapter, and {source} has no {CONFIG}.")
    _ = to.kept  # its faults are found before the slow part
    if adapter:
        model, tokenizer = _base(adapter, base, dtype)
    else:
        model, tokenizer = load_checkpoint(source, "cpu", dtype)
    require_plain_attention(model)
    blocks(model)
    levels = _levels(source, tokenizer, settings)
    _give_template(source, tokenizer, template)
    chat = Chat(tokenizer)
    replies = _replies(chat, settings)
    pairs = None
    if adapter:
        model, pairs = adapter.merged(model, levels, to.served.model)
    elif max(levels) >= (rows := model.config.vocab_size):
        raise DataError(f"{source} has {rows} embeddings, and a level is {max(levels)}.")
    if pairs is not None and _reads_alike(chat, to) and replies == _replies(to.chat, settings):
        embedded = model.get_input_embeddings()(torch.tensor(levels)).detach()
        skeptic = Skeptic(settings, pairs | {"levels": embedded})
        to.say(f"An adapter on the served model's weights. It adds {size(skeptic.bytes)}.")
        to.write_skeptic(skeptic)
    else:
        if adapter:
            to.say("Merged the adapter into its base: it is not a plain LoRA of the served model.")
        _write_whole(to, Checkpoint(model, tokenizer), settings, dtype)
    to.say("Its probability is raw until `sextus calibrate` fits it to your traffic.")


def _base(adapter: Adapter, name: str | None, dtype: str) -> Checkpoint:
    """The model that the adapter was trained on, with the adapter's tokenizer if it has one."""
    folder, name = adapter.folder, name or adapter.config.base_model_name_or_path
    if not name:
        raise DataError(f"{folder} does not say which model it adapts: name it with --base.")
    try:
        model, tokenizer = load_checkpoint(name, "cpu", dtype)
    except LoadError as error:
        raise DataError(f"Name the adapter's base with --base. {error}") from error
    if not any(folder.glob("tokenizer*")):
        return Checkpoint(model, tokenizer)
    try:
        own = AutoTokenizer.from_pretrained(folder, config=model.config, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers share no base class
        raise DataError(f"The tokenizer in {folder} cannot be loaded.") from error
    own.chat_template = own.chat_template or tokenizer.chat_template
    return Checkpoint(model, own)


def _levels(source: str, tokenizer: Any, settings: SkepticSettings) -> list[int]:
    vocabulary = tokenizer.get_vocab()
    if missing := [name for name in settings.tokens if name not in vocabulary]:
        added = ", ".join(list(tokenizer.get_added_vocab())[-3:]) or "none"
        raise DataError(
            f"{source} has no token {missing[0]} (its last added ones: {added}): "
            "name the levels with --tokens, or save the trained tokenizer in that folder."
        )
    return [vocabulary[name] for name in settings.tokens]


def _give_template(source: str, tokenizer: Any, template: Path | None) -> None:
    if template:
        try:
            tokenizer.chat_template = template.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise DataError(f"{template} cannot be read as UTF-8 text.") from error
    if not tokenizer.chat_template:
        raise DataError(
            f"{source} has no chat template: give the form that it was trained on "
            "with --chat-template."
        )


def _replies(chat: Chat, settings: SkepticSettings) -> list[list[int]]:
    """The question's tokens with each of the two replies."""
    words = settings.sure, settings.unsure
    if controls := [word for word in words if word.strip() in chat.controls.values()]:
        raise DataError(f"A reply is read as text, and {controls[0]!r} is a special token.")
    replies = [chat.follow_up(settings.question, settings.opening + word) for word in words]
    if common_length(*replies) == min(map(len, replies)):
        raise DataError(f"The replies {words[0]!r} and {words[1]!r} must differ in a token.")
    return replies


def _reads_alike(chat: Chat, to: Destination) -> bool:
    known = to.chat.tokenizer.get_vocab().items() <= chat.tokenizer.get_vocab().items()
    return known and chat.template.source == to.chat.template.source


def _write_whole(to: Destination, whole: Checkpoint, settings: SkepticSettings, dtype: str) -> None:
    whole.model.to(getattr(torch, dtype))
    whole.model.generation_config = type(whole.model.generation_config)()  # it is never read
    try:
        to.out.parent.mkdir(parents=True, exist_ok=True)
        # Beside the bundle, as the system's folder for such files is often too small.
        with tempfile.TemporaryDirectory(dir=to.out.parent, prefix=f".{to.out.name}.") as scratch:
            folder = Path(scratch) / "model"
            for part in whole:
                part.save_pretrained(folder)
            for weights in folder.glob("*.safetensors"):  # written for their owner's eyes only
                shutil.copymode(folder / "config.json", weights)
            skeptic = Skeptic(settings, folder=folder)
            to.say(
                f"A whole model beside the served one. It adds {size(skeptic.bytes)} in {dtype}, "
                "and a KV cache of its own."
            )
            to.write_skeptic(skeptic)
    except OSError as error:
        raise DataError(f"{to.out} cannot be written: {error.strerror or error}.") from error
