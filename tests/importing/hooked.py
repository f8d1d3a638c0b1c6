"""What an imported correction must equal: the stock model, with vectors added by hooks."""

from contextlib import ExitStack
from functools import partial

import torch

from steering.engine.architecture import blocks
from tests import reference, tiny

CHAT = [{"role": "system", "content": tiny.STORY}, {"role": "user", "content": "Who lit it?"}]
ANSWER = "The old keeper lit the lamp."


def prompt_tokens():
    return reference.encode(tiny.tokenizer(), CHAT)[0]


@torch.no_grad()
def logprob(stock, vectors, start=0):
    """Of ANSWER to CHAT, with each layer's vector added from position `start` on."""
    prompt, answer = prompt_tokens(), tiny.tokenizer().encode(ANSWER)

    def add(vector, block, inputs, output):
        output[:, start:] += vector

    with ExitStack() as hooks:
        for layer, vector in vectors.items():
            hooks.enter_context(blocks(stock)[layer].register_forward_hook(partial(add, vector)))
        logits = stock(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum().item()
