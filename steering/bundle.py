"""The stored format: a directory of `bundle.json` and one safetensors file for each part."""

import hashlib
import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

import artifacts
from steering.engine.sequence import Addition
from steering.errors import DataError, LoadError
from steering.flow.correction import Flow, FlowSettings
from steering.identity import Identity
from steering.prompt import Prompt
from steering.skeptic.head import Head, HeadSettings
from steering.skeptic.levels import LEVELS
from steering.skeptic.reader import Reader
from steering.skeptic.trained import Skeptic, SkepticSettings

FORMAT = 3
"""Earlier formats lack only parts, and settings whose defaults are what they meant."""
MANIFEST = "bundle.json"
_SKEPTIC = "skeptic"
_OWN = (MANIFEST, _SKEPTIC, *(f"{part}.safetensors" for part in ("flow", "head", _SKEPTIC)))

Part = TypeVar("Part", Flow, Head)


class Manifest(BaseModel, extra="forbid"):
    format: int
    model: Identity
    flow: FlowSettings | None = None
    head: HeadSettings | None = None
    skeptic: SkepticSettings | None = None
    sha256: dict[str, str]
    data: dict[str, int] = {}
    validation: dict[str, Any] = {}


@dataclass(eq=False)
class Bundle:
    """What was fitted for one model. `data` counts the rows of each file that it was fitted on."""

    name: str
    model: Identity
    flow: Flow | None = None
    head: Head | None = None
    data: dict[str, int] = field(default_factory=dict)
    validation: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None  # where it was loaded from
    digest: str = ""  # of everything that was stored there
    skeptic: Skeptic | None = None
    reader: Reader | None = None  # the skeptic, once it is on an engine

    @property
    def judge(self) -> Skeptic | Head | None:
        return self.skeptic or self.head

    def addition(self, prompt: Prompt, strength: float) -> Addition:
        """The correction for `prompt`, for the engine to solve and add."""
        assert self.flow
        settings = self.flow.settings
        if settings.across_messages:
            prompt = prompt._replace(last_message=0)
        start = prompt.window_start(settings.window)
        # A constant is known at once, so its window, however long, can be prefilled in chunks.
        source = start if settings.constant else len(prompt.tokens) - 1
        scale, layer = strength * settings.strength, settings.layer
        return Addition(layer, start, source, self.flow, scale, settings.lag, settings.blocks)

    def save(self, folder: Path) -> None:
        """Write the bundle beside `folder`, then rename it into place."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=folder.parent, prefix=f".{folder.name}."))
        new = scratch / "new"
        new.mkdir()
        parts = {
            "flow": self.flow and self.flow.state_dict(),
            "head": self.head and self.head.state_dict(),
            _SKEPTIC: self.skeptic and self.skeptic.tensors,
        }
        for name, tensors in parts.items():
            if tensors:
                whole = {key: tensor.contiguous() for key, tensor in tensors.items()}
                (new / f"{name}.safetensors").write_bytes(safetensors.torch.save(whole))
        if self.skeptic and self.skeptic.folder:
            shutil.copytree(self.skeptic.folder, new / _SKEPTIC)
        manifest = Manifest(
            format=FORMAT,
            model=self.model,
            flow=self.flow.settings if self.flow else None,
            head=self.head.settings if self.head else None,
            skeptic=self.skeptic.settings if self.skeptic else None,
            sha256=_checksums(new, "**/*"),
            data=self.data,
            validation=self.validation,
        )
        (new / MANIFEST).write_bytes((manifest.model_dump_json(indent=2) + "\n").encode())
        if (folder / MANIFEST).exists():
            for other in folder.iterdir():
                if other.name not in _OWN:
                    (shutil.copytree if other.is_dir() else shutil.copy2)(other, new / other.name)
            folder.rename(scratch / "old")
        new.rename(folder)
        shutil.rmtree(scratch)


def require_free(folder: Path, overwrite: bool) -> None:
    """Refuse, before any work, a folder that a new bundle must not take."""
    if (folder / MANIFEST).exists():
        if not overwrite:
            raise DataError(f"{folder} already holds a bundle: add --overwrite to replace it.")
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise DataError(f"{folder} is in use and is not a bundle: give --out a new folder.")


def load_bundle(folder: Path, model: Identity) -> Bundle:
    manifest = _manifest(folder)
    if manifest.model.fingerprint != model.fingerprint:
        same_name = manifest.model.name == model.name
        other = "other weights of that name" if same_name else model.name
        raise LoadError(
            f"The bundle {folder} was made for {manifest.model.name}, not for {other}: "
            f"make one with `{fit_command(model)}`."
        )
    bundle = Bundle(
        folder.resolve().name,
        model,
        data=manifest.data,
        validation=manifest.validation,
        folder=folder.absolute(),
        digest=hashlib.sha256(manifest.model_dump_json().encode()).hexdigest(),
    )
    layers: list[int] = []
    # The parts start without weights, so that loading one draws no random numbers.
    with torch.device("meta"):
        flow = Flow(manifest.flow, model.width) if manifest.flow else None
        head = Head(manifest.head, model.width) if manifest.head else None
    if flow:
        bundle.flow = _fill(flow, folder / "flow.safetensors", manifest)
        layers.append(flow.settings.last_layer)
    if head:
        bundle.head = _fill(head, folder / "head.safetensors", manifest)
        layers += head.settings.layers
    if manifest.skeptic:
        bundle.skeptic = _skeptic(manifest.skeptic, folder, manifest)
    elif not layers:
        raise _damaged(folder, "it holds neither a flow nor a head nor a skeptic")
    if max(layers, default=0) >= model.layers:
        raise _damaged(folder, f"it names layer {max(layers)} of a model with {model.layers}")
    return bundle


def shipped_bundles(model: Identity) -> list[Path]:
    """The bundles in the package that were made for `model`."""
    folders = sorted(path.parent for path in Path(artifacts.__file__).parent.glob(f"*/{MANIFEST}"))
    return [each for each in folders if _manifest(each).model.fingerprint == model.fingerprint]


def fit_command(model: Identity) -> str:
    return f"sextus fit {model.name} --out DIR"


def _manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise LoadError(f"{folder} is not a bundle: there is no {MANIFEST} in it.")
    try:
        fields = json.loads(path.read_bytes())
        version = fields.get("format", 1) if isinstance(fields, dict) else 1
        if version not in range(1, FORMAT + 1):
            advice = f"this Sextus reads formats up to {FORMAT}, so upgrade it"
            raise LoadError(f"The bundle {folder} has format {version}, and {advice}.")
        return Manifest.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise _damaged(folder, f"in {MANIFEST}, {where}: {fault['msg']}") from error
    except (OSError, ValueError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read as JSON") from error


def _fill(part: Part, path: Path, manifest: Manifest) -> Part:
    tensors = {key: each.float() for key, each in _tensors(path, manifest).items()}
    try:
        part.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        raise _damaged(path.parent, f"{path.name} does not fit {MANIFEST}") from error
    return part.requires_grad_(False)


def _skeptic(settings: SkepticSettings, folder: Path, manifest: Manifest) -> Skeptic:
    listed = {name: own for name, own in manifest.sha256.items() if name.startswith(f"{_SKEPTIC}/")}
    if listed:
        if changed := listed.items() - _checksums(folder, f"{_SKEPTIC}/**/*").items():
            raise _damaged(folder, f"{min(changed)[0]} does not match its checksum")
        return Skeptic(settings, folder=folder.absolute() / _SKEPTIC)
    tensors = _tensors(folder / f"{_SKEPTIC}.safetensors", manifest)
    if "levels" not in tensors or tensors["levels"].shape != (len(LEVELS), manifest.model.width):
        raise _damaged(folder, f"{_SKEPTIC}.safetensors does not fit {MANIFEST}")
    return Skeptic(settings, tensors)


def _tensors(path: Path, manifest: Manifest) -> dict[str, Tensor]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _damaged(path.parent, f"{path.name} cannot be read") from error
    if hashlib.sha256(content).hexdigest() != manifest.sha256.get(path.name):
        raise _damaged(path.parent, f"{path.name} does not match its checksum")
    try:
        tensors = safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise _damaged(path.parent, f"{path.name} does not fit {MANIFEST}") from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise _damaged(path.parent, f"{path.name} holds numbers that are not finite")
    return tensors


def _checksums(folder: Path, pattern: str) -> dict[str, str]:
    sums = {}
    for path in sorted(filter(Path.is_file, folder.glob(pattern))):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        sums[path.relative_to(folder).as_posix()] = digest
    return sums


def _damaged(folder: Path, reason: str) -> LoadError:
    return LoadError(f"The bundle {folder} is damaged: {reason}.")
