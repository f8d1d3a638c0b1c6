"""Speed on a GPU, with a random-weight model of Qwen2-7B's shape, so that nothing is downloaded."""

import argparse
import gc
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from benchmarks.untrained import untrained
from steering import Model
from steering.identity import identify

_VOCABULARY, _WIDTH = 152_064, 3584
_TEMPLATE = (
    "{% for m in messages %}w1 w2 w3 {{ m.content }} w4 w5 {% endfor %}"
    "{% if add_generation_prompt %}w1 w6 w3 {% endif %}"
)
_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "steered": {"steer": True},
    "steered, with confidence": {"steer": True, "confidence": True},
    "steered, sampled": {"steer": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20},
}
_random = random.Random(0)


def random_model(folder: Path) -> tuple[Model, int]:
    """The model, and the bytes of weights that one step reads."""
    config = Qwen2Config(
        vocab_size=_VOCABULARY,
        hidden_size=_WIDTH,
        intermediate_size=18_944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
    )
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(_VOCABULARY)}, "w7"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", chat_template=_TEMPLATE
    )
    untrained(identify("random", stock, words)).save(folder)
    read = 2 * (stock.num_parameters() - _VOCABULARY * _WIDTH)
    # Random weights loop, which would make every drafted token right.
    return Model.load(stock, tokenizer, bundles=[folder], draft_rows=0), read


def bandwidth() -> float:
    """Bytes a second, read plus written, of a large copy."""
    source = torch.randn(1 << 28, device="cuda")
    target, times = torch.empty_like(source), []
    for _ in range(10):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(10):
            target.copy_(source)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / 10)
    return 2 * source.nbytes / statistics.median(times)


def seconds(model: Model, streams: int, given: int, written: int, **options: Any) -> float:
    draw = partial(_random.randrange, 8, _VOCABULARY)
    prompts = [" ".join(f"w{draw()}" for _ in range(given)) for _ in range(streams)]
    began = time.perf_counter()
    model.generate(prompts, max_tokens=written, ignore_eos=True, **options)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    rate = bandwidth()
    with tempfile.TemporaryDirectory() as folder:
        model, read = random_model(Path(folder) / "random")
    gc.freeze()  # as the server does
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: {rate / 1e12:.2f} TB/s,")
    print(f"which bounds one stream at {rate / read:.0f} tokens a second.\n")
    print("| streams | tokens in, out |", " | ".join(_VARIANTS), "|")
    print("| --- " * (2 + len(_VARIANTS)) + "|")
    for load in ((1, 64, 256), (16, 64, 64), (256, 64, 64), (4, 2000, 64), (1, 8000, 64)):
        rates: dict[str, list[float]] = {name: [] for name in _VARIANTS}
        for _ in range(rounds + 1):
            for name, options in _VARIANTS.items():
                rates[name].append(load[0] * load[2] / seconds(model, *load, **options))
        warm = [each[1:] for each in rates.values()]
        cells = [f"{statistics.median(r):,.0f} ({min(r):,.0f} to {max(r):,.0f})" for r in warm]
        print(f"| {load[0]} | {load[1]}, {load[2]} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
