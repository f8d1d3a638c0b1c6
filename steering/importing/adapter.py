"""A peft adapter, put on its base by peft itself and then taken apart."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel

from steering.engine.architecture import blocks
from steering.engine.stock import projections
from steering.errors import DataError
from steering.importing.tensors import read_tensors

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPED = "base_model.model."
_NAME = "sextus"  # marks the adapter's own weights among the base's


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.config: Any = peft.PeftConfig.from_pretrained(str(folder))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise DataError(f"{folder / CONFIG} is not a peft configuration.") from error
        if self.config.is_prompt_learning:
            raise DataError(f"{folder} holds a learned prompt, and only weights can be imported.")
        files = [folder / name for name in _WEIGHTS if (folder / name).is_file()]
        if not files:
            raise DataError(f"{folder} has no {_WEIGHTS[0]}.")
        self._state = read_tensors(files[0])

    def merged(
        self, base: PreTrainedModel, levels: list[int], served: PreTrainedModel
    ) -> tuple[PreTrainedModel, dict[str, Tensor] | None]:
        """`base` with the adapter merged in, and the low-rank pairs that make it of `served`.

        There are none if it differs from `served` by more than those and the `levels` rows.
        """
        self._resize(base, levels)
        embeddings = _tables(base)[0]
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            adapted = self._attached(base)
            pairs = _pairs(adapted, served)
            for module in adapted.modules():
                # What is merged into one of two tied tables must not change the other.
                if isinstance(module, nn.Linear) and module.weight is embeddings:
                    module.weight = nn.Parameter(embeddings.clone())
            try:
                model: Any = adapted.merge_and_unload()
            except (NotImplementedError, AttributeError, ValueError) as error:
                raise DataError(f"peft cannot merge the adapter {self.folder}: {error}") from error
            inputs, outputs = _tables(model)
            if inputs[levels].isnan().any():
                raise DataError(
                    f"{self.folder} lacks its level tokens' embeddings: save it with "
                    "trainable_token_indices, modules_to_save or save_embedding_layers=True."
                )
            for table in (inputs, outputs):
                table.nan_to_num_(0)
        model.config.tie_word_embeddings = torch.equal(inputs, outputs)
        if model.config.tie_word_embeddings:
            model.get_output_embeddings().weight = inputs
        return model, pairs if _same_but_for(model, served, pairs, levels) else None

    def _resize(self, base: PreTrainedModel, levels: list[int]) -> None:
        """Give the embeddings the rows that they had in training. A new row is NaN until loaded."""
        names = _table_names(base)
        saved = [
            len(tensor)
            for key, tensor in self._state.items()
            if key.startswith(names) and key.endswith(".weight") and ".lora_A." not in key
        ]
        saved += [each.shape[1] for key, each in self._state.items() if "lora_embedding_A" in key]
        trained = getattr(self.config, "trainable_token_indices", None) or []
        if isinstance(trained, dict):
            trained = [token for tokens in trained.values() for token in tokens]
        before = len(_tables(base)[0])
        rows = saved[0] if saved else max(before - 1, *levels, *trained) + 1
        if max(levels) >= rows:
            raise DataError(f"{self.folder} has {rows} embeddings, and a level is {max(levels)}.")
        base.resize_token_embeddings(rows, mean_resizing=False)
        inputs, outputs = _tables(base)
        outputs.data[before:] = 0
        inputs.data[before:] = torch.nan
        for table in (inputs, outputs):  # so that the levels' rows are not rounded
            table.data = table.data.float()

    def _attached(self, base: PreTrainedModel) -> Any:
        """peft would skip, in silence, the weights that it finds no place for."""
        unfit = f"The adapter {self.folder} does not fit {base.name_or_path}"
        tables = _table_names(base)
        try:
            adapted = peft.get_peft_model(base, self.config, _NAME)
            report: Any = peft.set_peft_model_state_dict(adapted, self._state, _NAME)
        except KeyError as error:
            raise DataError(f"{unfit}: it lacks {error.args[0]}.") from error
        except (RuntimeError, ValueError, TypeError) as error:
            lines = str(error).splitlines()
            reason = next((line for line in lines if "size mismatch" in line), lines[0])
            raise DataError(f"{unfit}: {_plain(reason).strip().rstrip('.')}.") from error
        # It may save a table under two names, and leaves out the second name of a tied weight.
        if stray := [key for key in report.unexpected_keys if not key.startswith(tables)]:
            raise DataError(f"{unfit}, which has no {_plain(min(stray))}.")
        own = {key for key, _ in adapted.named_parameters() if _NAME in key.split(".")}
        if missing := own.intersection(report.missing_keys):
            raise DataError(f"{unfit}: it lacks {_plain(min(missing))}.")
        return adapted


def _tables(model: Any) -> tuple[Tensor, Tensor]:
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


def _table_names(model: PreTrainedModel) -> tuple[str, ...]:
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    return tuple(f"{_WRAPPED}{name}." for name, each in model.named_modules() if each in tables)


def _plain(text: str) -> str:
    return text.replace(_WRAPPED, "").replace(f".{_NAME}", "")


def _pairs(adapted: Any, served: PreTrainedModel) -> dict[str, Tensor]:
    """Each plain LoRA that sits on an unchanged projection of `served`'s blocks."""
    inside = set(blocks(served).modules())
    sites: dict[str, Any] = {n: each for n, each in projections(served).items() if each in inside}
    pairs = {}
    module: Any
    for name, module in adapted.get_base_model().named_modules():
        if name not in sites or not _is_plain_lora(module):
            continue
        if _same(module.get_base_layer().weight, sites[name].weight):
            down, up = module.lora_A[_NAME].weight, module.lora_B[_NAME].weight
            pairs[f"{name}.down"] = down.float().clone()
            pairs[f"{name}.up"] = up.float() * module.scaling[_NAME]
    return pairs


def _is_plain_lora(module: nn.Module) -> bool:
    """A variant, such as DoRA, does more than add its pair's product."""
    return type(module) is lora.Linear and not module.lora_variant


def _same_but_for(
    model: PreTrainedModel, served: PreTrainedModel, pairs: dict[str, Tensor], levels: list[int]
) -> bool:
    ours, theirs = (dict(each.named_parameters(remove_duplicate=False)) for each in (model, served))
    if ours.keys() != theirs.keys():
        return False
    for name, weight in ours.items():
        if any(weight is table for table in _tables(model)):
            # Rows that only one of them has are padding, or tokens that the other never reads.
            rows = sorted(set(range(min(len(weight), len(theirs[name])))) - set(levels))
            if not _same(weight[rows], theirs[name][rows]):
                return False
        elif name.removesuffix("weight") + "up" not in pairs and not _same(weight, theirs[name]):
            return False
    return True


def _same(first: Tensor, second: Tensor) -> bool:
    """Whether they differ by no more than rounding to 16 bits does."""
    return first.shape == second.shape and first.float().allclose(second.float(), 2**-7, 1e-7)
