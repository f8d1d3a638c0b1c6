"""What the engine needs to know of a transformers model, and which ones it must refuse."""

from torch import nn
from transformers import PreTrainedModel

from steering.engine.cache import Shape
from steering.errors import LoadError


def blocks(model: PreTrainedModel) -> nn.ModuleList:
    """The model's stack of blocks. A bundle's `layer` is an index into it."""
    for child in model.base_model.children():
        if isinstance(child, nn.ModuleList) and len(child) == model.config.num_hidden_layers:
            return child
    raise unsupported(model, "it is not a single stack of decoder blocks")


def unsupported(model: PreTrainedModel, reason: str) -> LoadError:
    return LoadError(f"This {model.config.model_type} model cannot be served: {reason}.")


def require_plain_attention(model: PreTrainedModel) -> None:
    config = model.config
    if config.get_text_config() is not config:
        raise unsupported(model, "it is multimodal, and only text models are supported")
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise unsupported(model, f"its {min(others)} layers do not run on a packed batch")
    if not model._supports_attention_backend:
        raise unsupported(model, "its attention cannot be replaced by one over a packed batch")
    if getattr(config, "use_bidirectional_attention", False):
        raise unsupported(model, "its attention is not causal")


def attention_shape(model: PreTrainedModel) -> Shape:
    config = model.config
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Shape(heads, kv_heads, size, model.dtype)


def windows(model: PreTrainedModel) -> list[int | None]:
    """How far back each layer sees."""
    config = model.config
    # Llama checkpoints can carry a `sliding_window` that the model does not use.
    window = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def context_length(model: PreTrainedModel) -> int:
    rope = getattr(model.config, "rope_parameters", None) or {}
    # LongRoPE switches on the largest position of a batch, which would let one request change
    # another's answer, so only its short range is served.
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(model.config.max_position_embeddings)
