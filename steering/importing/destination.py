"""The model that a part is imported for, and the bundle that it is written to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from steering.bundle import Bundle, load_bundle, require_free, shipped_bundles
from steering.checkpoint import Checkpoint, load_checkpoint
from steering.engine.architecture import blocks, context_length, require_plain_attention
from steering.errors import DataError
from steering.flow.correction import Flow
from steering.identity import Identity, identify
from steering.prompt import Chat
from steering.skeptic.trained import Skeptic

SHIPPED = "shipped"


@dataclass
class Destination:
    """`keep` is a bundle whose other parts go into the new one: a folder, or `shipped`."""

    model: str
    out: Path
    keep: str | None = None
    overwrite: bool = False
    say: Callable[[str], None] = print

    def __post_init__(self) -> None:
        require_free(self.out, self.overwrite)

    @cached_property
    def served(self) -> Checkpoint:
        """Its weights are only compared, never run, so the smallest dtype does."""
        loaded = load_checkpoint(self.model, "cpu", "bfloat16")
        require_plain_attention(loaded.model)
        blocks(loaded.model)
        return loaded

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.served.tokenizer)

    @cached_property
    def identity(self) -> Identity:
        return identify(self.model, self.served.model, self.chat.tokenizer)

    @property
    def context(self) -> int:
        return context_length(self.served.model)

    @cached_property
    def kept(self) -> Bundle:
        if self.keep is None:
            return Bundle("", self.identity)
        if self.keep != SHIPPED:
            return load_bundle(Path(self.keep).expanduser(), self.identity)
        if not (shipped := shipped_bundles(self.identity)):
            raise DataError(f"No bundle is shipped for {self.model}: give --keep a folder.")
        return load_bundle(shipped[0], self.identity)

    def require_width(self, source: Path, width: int) -> None:
        if width != (own := self.identity.width):
            raise DataError(f"{source} is for a width of {width}, and {self.model} has {own}.")

    def write_flow(self, flow: Flow) -> None:
        kept = self.kept
        if self.keep and not kept.judge:
            raise DataError(f"The bundle {kept.name} has no head or skeptic to keep.")
        self._write(Bundle("", self.identity, flow, kept.head, kept.data, skeptic=kept.skeptic))
        if kept.judge:
            self.say(
                f"Kept the {'skeptic' if kept.skeptic else 'head'} of {kept.name}. It was not "
                "calibrated on answers that this correction steers: see `sextus calibrate`."
            )
        else:
            self.say("The bundle gives no confidence: --keep adds another's head or skeptic.")

    def write_skeptic(self, skeptic: Skeptic) -> None:
        kept = self.kept
        if self.keep and not kept.flow:
            raise DataError(f"The bundle {kept.name} has no flow to keep.")
        self._write(Bundle("", self.identity, kept.flow, data=kept.data, skeptic=skeptic))
        if kept.flow:
            self.say(f"Kept the flow of {kept.name}, and the skeptic alone gives the verdict.")
        else:
            self.say("The bundle cannot steer: --keep adds another's flow.")

    def _write(self, bundle: Bundle) -> None:
        """The kept bundle's validation figures are left out: they were measured on other parts."""
        try:
            bundle.save(self.out)
        except OSError as error:
            raise DataError(f"{self.out} cannot be written: {error.strerror or error}.") from error


def size(count: int) -> str:
    """A number of bytes, for people."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
