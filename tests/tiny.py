"""Tiny models of real architectures with random weights, and bundles for them."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from steering import Model
from steering.bundle import Bundle
from steering.engine.stock import projections
from steering.flow.correction import Flow, FlowSettings
from steering.identity import identify
from steering.skeptic.head import Head, HeadSettings
from steering.skeptic.trained import Skeptic, SkepticSettings

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STORY = (
    "The old keeper climbed the tower each evening and lit the lamp, and the ships that passed "
    "in the night knew where the rocks were. Are you sure? I am sure. user assistant system "
)
WIDTH = 64
LAYERS = 4
WINDOW = {"sliding_window": 24}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {**WINDOW, "use_sliding_window": True, "max_window_layers": 2},
    "qwen3": {"head_dim": 32},
    "mistral": WINDOW,
    "phi3": {**WINDOW, "partial_rotary_factor": 0.5},
    "gemma2": {**WINDOW, "head_dim": 16, "attn_logit_softcapping": 0.5},
    "gemma3_text": {**WINDOW, "head_dim": 16, "sliding_window_pattern": 2},
    "mixtral": {**WINDOW, "num_local_experts": 4},
    "gpt_oss": {**WINDOW, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"num_key_value_heads": 4},
}


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([STORY], trainer)
    return backend.to_str()


def tokenizer(template=TEMPLATE):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=template,
    )


def stock(family="llama", device="cpu", dtype=torch.float32, seed=0, **changes):
    settings = {
        "vocab_size": len(tokenizer()),
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    config = AutoConfig.for_model(family, **settings | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=dtype)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # norms and biases start at values that would hide a mistake
                weight += 0.1 * torch.randn_like(weight)
    return model.to(device).eval()


def bundle(model, layer=1, window=40, seed=0, name="tiny"):
    torch.manual_seed(seed)
    flow = Flow(FlowSettings(layer=layer, window=window, rank=4, code=8, hidden=16), WIDTH)
    head = Head(HeadSettings(layers=(1, LAYERS - 1)), WIDTH)
    with torch.no_grad():
        flow.encoder.normal_(std=0.05)
        flow.basis.normal_(std=2)
        flow.limit.fill_(100)
        head.probes.normal_(std=0.02)
        head.reach.fill_(1e6)
        head.direct.weight.mul_(0.2)
        head.direct.bias.zero_()
    identity = identify("tiny", model, tokenizer().backend_tokenizer)
    return Bundle(name, identity, flow.requires_grad_(False), head.requires_grad_(False))


def skeptic(model, seed=0, **settings):
    """An adapter on every projection. Its boundaries spread a random model's tokens over levels."""
    torch.manual_seed(seed)
    tensors = {"levels": 0.15 * torch.randn(10, WIDTH)}
    for name, module in projections(model).items():
        if module is not model.get_output_embeddings():
            shape = module.weight.shape
            outputs, inputs = shape if isinstance(module, torch.nn.Linear) else shape[::-1]
            tensors[f"{name}.down"] = 0.2 * torch.randn(2, inputs)
            tensors[f"{name}.up"] = 0.2 * torch.randn(outputs, 2)
    settings.setdefault("boundaries", (0.05, 0.04, 0.03, 0.02, 0.01, 4e-3, 2e-3, 1e-3, 5e-4))
    return Skeptic(SkepticSettings(question="Are you sure?", **settings), tensors)


def serve(model, fitted, folder, **limits):
    fitted.save(folder / fitted.name)
    limits.setdefault("kv_cache_gib", 0.02)
    return Model.load(model, tokenizer(), bundles=[folder / fitted.name], **limits)


def save(model, folder, template=TEMPLATE):
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def save_judge(folder):
    """An entailment model that is undecided on every pair, so that no reply is right."""
    labels = {0: "contradiction", 1: "neutral", 2: "entailment"}
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = AutoConfig.for_model(
        "bert", vocab_size=len(tokenizer()), num_hidden_layers=1, id2label=labels, **sizes
    )
    judge, padded = AutoModelForSequenceClassification.from_config(config), tokenizer()
    judge.classifier.weight.data.zero_()
    judge.save_pretrained(folder)
    padded.pad_token = padded.eos_token
    padded.save_pretrained(folder)
    return str(folder)
