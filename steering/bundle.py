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

import artifacts
from steering.engine.sequence import Addition
from steering.errors import LoadError
from steering.flow.correction import Flow, FlowSettings
from steering.identity import Identity
from steering.prompt import Prompt
from steering.skeptic.head import Head, HeadSettings

FORMAT = 2
"""Format 1 lacks only settings whose defaults are what it meant."""
MANIFEST = "bundle.json"

Part = TypeVar("Part", Flow, Head)


class Manifest(BaseModel, extra="forbid"):
    format: int
    model: Identity
    flow: FlowSettings | None = None
    head: HeadSettings | None = None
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

    def addition(self, prompt: Prompt, strength: float) -> Addition:
        """The correction for `prompt`, for the engine to solve and add."""
        assert self.flow
        settings = self.flow.settings
        if settings.across_messages:
            prompt = prompt._replace(last_message=0)
        start, last = prompt.window_start(settings.window), len(prompt.tokens) - 1
        scale = strength * settings.strength
        return Addition(settings.layer, start, last, self.flow, scale, settings.lag)

    def save(self, folder: Path) -> None:
        """Write the bundle beside `folder`, then rename it into place."""
        parts = {"flow": self.flow, "head": self.head}
        files = {
            f"{name}.safetensors": safetensors.torch.save(
                {key: tensor.contiguous() for key, tensor in part.state_dict().items()}
            )
            for name, part in parts.items()
            if part
        }
        manifest = Manifest(
            format=FORMAT,
            model=self.model,
            flow=self.flow.settings if self.flow else None,
            head=self.head.settings if self.head else None,
            sha256={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
            data=self.data,
            validation=self.validation,
        )
        files[MANIFEST] = (manifest.model_dump_json(indent=2) + "\n").encode()
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=folder.parent, prefix=f".{folder.name}."))
        (scratch / "new").mkdir()
        for name, content in files.items():
            (scratch / "new" / name).write_bytes(content)
        if (folder / MANIFEST).exists():
            for other in folder.iterdir():
                if other.is_dir():
                    shutil.copytree(other, scratch / "new" / other.name)
                elif other.name not in (MANIFEST, *(f"{name}.safetensors" for name in parts)):
                    shutil.copy2(other, scratch / "new")
            folder.rename(scratch / "old")
        (scratch / "new").rename(folder)
        shutil.rmtree(scratch)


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
        layers.append(flow.settings.layer)
    if head:
        bundle.head = _fill(head, folder / "head.safetensors", manifest)
        layers += head.settings.layers
    if not layers:
        raise _damaged(folder, "it holds neither a flow nor a head")
    if max(layers) >= model.layers:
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
        if isinstance(fields, dict) and (version := fields.get("format", 1)) not in (1, FORMAT):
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
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _damaged(path.parent, f"{path.name} cannot be read") from error
    if hashlib.sha256(content).hexdigest() != manifest.sha256.get(path.name):
        raise _damaged(path.parent, f"{path.name} does not match its checksum")
    try:
        tensors = {key: each.float() for key, each in safetensors.torch.load(content).items()}
        part.load_state_dict(tensors, assign=True)
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise _damaged(path.parent, f"{path.name} does not fit {MANIFEST}") from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise _damaged(path.parent, f"{path.name} holds numbers that are not finite")
    return part.requires_grad_(False)


def _damaged(folder: Path, reason: str) -> LoadError:
    return LoadError(f"The bundle {folder} is damaged: {reason}.")
