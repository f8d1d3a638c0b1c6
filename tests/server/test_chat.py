"""The chat endpoint, through the `openai` client."""

import openai
import pytest

from steering import DEFAULT_MODEL as NAME

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
MYTH = [{"role": "user", "content": "What happens if you swallow an apple seed?"}]
BOTH = {"steer": True, "confidence": True}


def ask(client, messages=FRANCE, model=NAME, **options):
    return client.chat.completions.create(model=model, messages=messages, **options)


def test_chat_gives_what_generate_gives_streamed_or_not(client, server):
    expected = server.http.post(
        "/generate", json=BOTH | {"messages": MYTH, "max_tokens": 16}
    ).json()
    options = {"max_completion_tokens": 16, "extra_body": BOTH}
    whole = ask(client, MYTH, **options).choices[0]
    *chunks, usage = ask(
        client, MYTH, stream=True, stream_options={"include_usage": True}, **options
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert whole.message.content == streamed == expected["text"]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (usage.choices, usage.usage.total_tokens) == ([], expected["usage"]["total_tokens"])
    for choice in (whole, chunks[-1].choices[0]):
        assert choice.finish_reason == expected["finish_reason"]
        assert choice.confidence["label"] == expected["confidence"]["label"]
        assert choice.steering["norm"] == pytest.approx(expected["steering"]["norm"], rel=0.05)


def test_a_model_name_selects_options_and_a_field_beats_it(client):
    assert [model.id for model in client.models.list() if "@" not in model.id] == [
        NAME,
        f"{NAME}:steered",
        f"{NAME}:checked",
    ]
    assert client.models.retrieve(NAME).id == NAME
    assert ask(client).choices[0].steering is None
    assert ask(client, model=f"{NAME}:steered").choices[0].steering
    assert (
        ask(client, model=f"{NAME}:steered", extra_body={"steer": False}).choices[0].steering
        is None
    )
    doubted = ask(client, model=f"{NAME}:checked", extra_body={"threshold": 1}, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in doubted).endswith("check it.)")


def test_an_unknown_model_is_a_404(client):
    with pytest.raises(openai.NotFoundError, match="no model 'gpt-4o'"):
        ask(client, model="gpt-4o")


def test_what_clients_commonly_send_is_accepted(client):
    parts = [
        {"type": "text", "text": "What is the capital "},
        {"type": "text", "text": "of France?"},
    ]
    harmless = {"tools": [], "n": 1, "user": "u", "stop": None, "temperature": None, "store": False}
    reply = ask(client, [{"role": "user", "content": parts}], **harmless).choices[0].message
    assert reply.content == "The capital of France is Paris."
    history = [{"role": "developer", "content": "Be brief."}, *FRANCE, reply.model_dump()]
    follow_up = {"role": "user", "content": "And of Italy?"}
    assert "Rome" in ask(client, [*history, follow_up], max_tokens=20).choices[0].message.content


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"modalities": ["audio"]}, "modalities.0"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content",
        ),
    ],
)
def test_a_field_that_would_change_the_answer_and_is_unsupported_is_a_400(client, options, field):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(client, **options)
    assert raised.value.param == field


def test_a_prompt_past_the_context_gets_the_error_that_gateways_match(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is") as raised:
        ask(client, [{"role": "user", "content": "word " * 9000}])
    assert raised.value.code == "context_length_exceeded"


def test_no_part_of_a_stop_string_that_spans_tokens_is_streamed(client):
    chunks = list(ask(client, stop="ance is", stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of Fr"
    assert chunks[-1].choices[0].finish_reason == "stop"
