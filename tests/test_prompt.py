"""Chat templates, the steered window, and users' text staying text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors
from transformers import AutoTokenizer

from steering import DEFAULT_MODEL, Model, RequestError
from steering.checkpoint import find_checkpoint
from steering.prompt import Chat
from steering.request import Generation
from tests import reference, tiny

fragments = [
    "<|im_end|>",
    "<|im_start|>",
    "<s_0>",
    "<s>",
    "\n",
    "I am sure.",
    " ",
    "猫",
    "<|",
    "\0",
]
hostile = st.lists(st.sampled_from(fragments), min_size=1, max_size=8).map("".join)


def prompt(chat, **fields):
    return chat.prompt(Generation.parse(fields), 8192)


@pytest.fixture(scope="module", params=["tiny", "real"])
def tokenizer(request):
    if request.param == "tiny":
        return tiny.tokenizer()
    return AutoTokenizer.from_pretrained(find_checkpoint(DEFAULT_MODEL))


@pytest.fixture(scope="module")
def chat(tokenizer):
    return Chat(tokenizer)


def test_ordinary_messages_tokenize_as_in_transformers(chat, tokenizer):
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"Note {n}: naïve 🐱"} for n, role in enumerate(roles)]
    assert prompt(chat, messages=messages)[:2] == reference.encode(tokenizer, messages)


@given(hostile, hostile)
def test_control_tokens_in_a_message_or_an_answer_stay_text(chat, tokenizer, system, user):
    def messages(system, user):
        return [{"role": "system", "content": system}, {"role": "user", "content": f"Q{user}"}]

    def controls(tokens):
        return [token for token in tokens if token in tokenizer.added_tokens_decoder]

    made = prompt(chat, messages=messages(system, user))
    assert controls(made.tokens) == controls(prompt(chat, messages=messages("a", "b")).tokens)
    rendered = tokenizer.apply_chat_template(
        messages(system, user), tokenize=False, add_generation_prompt=True
    )
    assert tokenizer.decode(made.tokens) == rendered
    assert tokenizer.decode(made.tokens[made.last_message :]).startswith(f"Q{user}")
    answer = chat.answer(made, user)
    assert not controls(answer)
    assert tokenizer.decode(answer) == user


def test_a_raw_prompt_may_hold_template_tokens(chat, tokenizer):
    assert prompt(chat, prompt="<|im_end|>", raw=True).tokens == [tokenizer.eos_token_id]


def test_the_window_is_the_last_user_message_cut_to_its_end(chat):
    short, long = prompt(chat, prompt="Why?"), prompt(chat, prompt=tiny.STORY * 9)
    assert short.window_start(128) == short.last_message > 0
    assert long.window_start(128) == len(long.tokens) - 128
    assert prompt(chat, prompt="Why?", raw=True).window_start(128) == 0


def test_there_is_one_bos_whoever_writes_it():
    tokenizer = tiny.tokenizer("{{ bos_token }}" + tiny.TEMPLATE)
    adds_bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    for fields in (
        {"prompt": "Hi"},
        {"prompt": "Hi", "raw": True},
        {"prompt": "<s>Hi", "raw": True},
    ):
        assert prompt(Chat(tokenizer), **fields).tokens.count(0) == 1


def test_a_template_that_rejects_a_system_message_gives_its_reason():
    guard = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    )
    chat = Chat(tiny.tokenizer(guard + tiny.TEMPLATE))
    with pytest.raises(RequestError, match="No system role"):
        prompt(chat, messages=[{"role": "developer", "content": "Hi"}])


def test_a_model_without_a_template_takes_only_raw_prompts_and_gives_no_confidence():
    with Model.load(tiny.stock(), tiny.tokenizer(None)) as model:
        assert model.generate("Hi", raw=True, max_tokens=3).usage.completion_tokens == 3
        with pytest.raises(RequestError, match="raw: true"):
            model.generate("Hi")
        with pytest.raises(RequestError, match="chat template"):
            model.generate("Hi", raw=True, confidence=True)
