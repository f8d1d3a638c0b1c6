"""What the engine must equal: the published two passes, on the stock model with a forward hook."""

from contextlib import contextmanager

import torch

from steering.engine.architecture import blocks


def encode(tokenizer, prompt):
    """The chat's tokens, and where its last message starts."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    encoding = tokenizer(text, add_special_tokens=False)
    return encoding.input_ids, encoding.char_to_token(text.rindex(messages[-1]["content"]))


@contextmanager
def steered(model, tokens, last_message, flow, strength):
    block, states = blocks(model)[flow.settings.layer], []
    with block.register_forward_hook(lambda _, __, output: states.append(output[:, -1])):
        model(torch.tensor([tokens], device=model.device))
    vector = strength * flow.settings.strength * flow(states[0].float().to(flow.basis.device))
    start = max(last_message, len(tokens) - flow.settings.window)

    def add(_, __, output):
        output[:, start if output.shape[1] > 1 else 0 :] += vector.to(output.device)

    with block.register_forward_hook(add):
        yield


@torch.no_grad()
def generate(model, tokenizer, prompt, flow, strength, count):
    """Greedy text, and how many tokens wrote it."""
    tokens, last_message = encode(tokenizer, prompt)
    inputs = torch.tensor([tokens], device=model.device)
    with steered(model, tokens, last_message, flow, strength):
        output = model.generate(
            inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, do_sample=False
        )[0, len(tokens) :]
    return visible(tokenizer.decode(output, skip_special_tokens=True)), len(output)


@torch.no_grad()
def logprob(model, tokenizer, prompt, answer, flow, strength):
    tokens, last_message = encode(tokenizer, prompt)
    reply = torch.tensor(tokenizer.encode(answer, add_special_tokens=False))
    with steered(model, tokens, last_message, flow, strength):
        logits = model(torch.tensor([tokens + reply.tolist()], device=model.device)).logits
    logprobs = logits[0, len(tokens) - 1 : -1].float().log_softmax(-1).cpu()
    return logprobs.gather(1, reply[:, None]).sum().item()


def visible(text):
    """Sextus drops the bytes of a character that an answer leaves unfinished."""
    return text.rstrip("\ufffd")


def written(answer):
    return visible(answer.text), answer.usage.completion_tokens
