"""A trained skeptic over HTTP: as the judge of the model's answers, and writing its own."""

import gc
import json
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest

from server import reloading
from server.banner import banner
from steering.request import Defaults
from steering.skeptic.trained import Calibration
from tests import tiny
from tests.server import skeptics
from tests.server.live import Steps, live
from tests.server.process import eventually, serving
from tests.server.redis import running_redis

QUESTION = "Who lit the lamp?"
ASK = {"prompt": QUESTION, "max_tokens": 12, "confidence": True}
FITTED = Calibration(threshold=0.25)


@pytest.fixture(scope="module")
def stock():
    return tiny.stock()


@pytest.fixture(
    scope="module",
    params=[(kind, role) for kind in ("adapter", "whole") for role in ("model", "skeptic")],
    ids="{0[0]}, answering with the {0[1]}".format,
)
def model(request, stock, tmp_path_factory):
    (kind, role), root = request.param, tmp_path_factory.mktemp("skeptic")
    whole = kind == "whole" and skeptics.with_whole_model(stock, root / "scratch")
    bundles = {"doubt": whole or skeptics.with_adapter(stock)}
    with skeptics.load(stock, root, bundles, answer_with=role) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(model):
    with live(model) as running:
        yield running


@pytest.fixture(scope="module")
def ask(server):
    def create(content=QUESTION, **options):
        messages = [{"role": "user", "content": content}]
        options = {"model": "tiny", "max_tokens": 12, "extra_body": {"confidence": True}} | options
        return client.chat.completions.create(messages=messages, **options)

    with openai.OpenAI(base_url=f"{server.http.base_url}/v1", api_key="-", max_retries=0) as client:
        yield create


def generate(server, **options):
    reply = server.http.post("/generate", json=ASK | options)
    assert reply.is_success, reply.text
    return reply.json()


def chance(server, **options):
    return round(generate(server, **options)["confidence"]["probability"], 4)


def test_a_judge_leaves_the_answer_alone_and_a_writer_writes_its_own(model, ask, small):
    plain, reply = small.generate(QUESTION, max_tokens=12), ask()
    writes = model.served.answer_with == "skeptic"
    assert (reply.choices[0].message.content != plain.text) == writes
    assert reply.choices[0].confidence["method"] == "skeptic"
    assert reply.usage.prompt_tokens == plain.usage.prompt_tokens
    assert ask(extra_body={}).choices[0].message.content == reply.choices[0].message.content


def test_levels_come_back_only_in_the_verdict(ask):
    reply = ask(logprobs=True, top_logprobs=20, temperature=2, seed=1, max_tokens=40)
    choice = reply.choices[0]
    scored, tokens = choice.logprobs.content, choice.confidence["tokens"]
    assert reply.usage.completion_tokens == len(scored) + (choice.finish_reason == "stop")
    spelt = b"".join(bytes(each.bytes) for each in scored).decode("ascii", "ignore")
    assert spelt == choice.message.content.encode("ascii", "ignore").decode()
    assert len({each["level"] for each in tokens}) > 1
    assert "<s_" not in reply.model_dump_json()


def test_a_stream_says_what_the_whole_answer_does(ask):
    whole = ask(logprobs=True)
    *chunks, last = ask(logprobs=True, stream=True, stream_options={"include_usage": True})
    choices, expected = [each.choices[0] for each in chunks], whole.choices[0]
    assert "".join(each.delta.content or "" for each in choices) == expected.message.content
    scores = [entry.logprob for each in choices if each.logprobs for entry in each.logprobs.content]
    assert scores == pytest.approx([each.logprob for each in expected.logprobs.content], abs=1e-4)
    verdict = choices[-1].confidence["probability"]
    assert verdict == pytest.approx(expected.confidence["probability"], abs=1e-4)
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens < last.usage.prompt_tokens


def test_choices_differ_and_the_first_is_the_single_answer(ask):
    options = {"temperature": 1, "seed": 3, "presence_penalty": 1}
    one, three = ask(**options), ask(n=3, **options)
    texts = [each.message.content for each in three.choices]
    assert (len(set(texts)), texts[0]) == (3, one.choices[0].message.content)
    verdicts = [each.confidence["probability"] for each in three.choices]
    assert verdicts[0] == pytest.approx(one.choices[0].confidence["probability"], abs=1e-4)
    assert three.usage.prompt_tokens == one.usage.prompt_tokens


def test_a_stop_string_ends_the_answer_and_what_is_judged(ask):
    options = {"max_tokens": 40, "temperature": 2, "seed": 1}
    text = ask(**options).choices[0].message.content
    stop = next(each for each in text[4:] if each.isalpha() and each not in text[:4])
    choice = ask(stop=stop, **options).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")
    assert stop not in "".join(each["text"] for each in choice.confidence["tokens"])


def test_json_fits_its_schema(ask):
    properties = {"keeper": {"enum": ["the old one", "nobody"]}, "lit": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    form = {"name": "lamp", "schema": schema | {"additionalProperties": False}}
    shaped = {"type": "json_schema", "json_schema": form}
    choice = ask(response_format=shaped, max_tokens=100, temperature=1, seed=0).choices[0]
    assert json.loads(choice.message.content).keys() == properties.keys()
    assert choice.confidence["method"] == "skeptic"


def test_a_typed_level_stays_text(server):
    def spelling(text):
        return len(tiny.tokenizer().encode(text))

    typed = generate(server, prompt="<s_3>")["usage"]["prompt_tokens"]
    assert typed == generate(server, prompt="?")["usage"]["prompt_tokens"] + spelling("<s_3>") - 1
    verified = server.http.post("/verify", json={"prompt": "Who?", "answer": "<s_3>"}).json()
    pieces = [each["text"] for each in verified["confidence"]["tokens"]]
    assert ("".join(pieces), len(pieces)) == ("<s_3>", spelling("<s_3>"))


def test_an_answer_with_no_limit_fills_the_context_and_a_longer_one_is_refused(server):
    long = {"prompt": "lamp " * 100, "ignore_eos": True}
    answer = generate(server, **long, max_tokens=None)
    assert (answer["finish_reason"], answer["confidence"]["method"]) == ("length", "skeptic")
    over = ASK | long | {"max_tokens": answer["usage"]["completion_tokens"] + 1}
    error = server.http.post("/generate", json=over).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_every_listed_name_works_and_checked_flags(server, ask):
    names = [each["id"] for each in server.http.get("/v1/models").json()["data"]]
    texts = [ask(model=n, extra_body={"threshold": 1}).choices[0].message.content for n in names]
    assert texts[names.index("tiny:checked")].endswith(Defaults().flag_text)


def test_it_has_the_heads_metrics(model):
    with live(model) as server:
        usage = generate(server)["usage"]
        server.wait_for("verdicts_total", 1, bundle="doubt")
        assert server.metric("confidence_probability_count", bundle="doubt") == 1
        assert server.metric("intervention_seconds_count", stage="second_pass") == 1
        assert server.metric("generation_tokens_total") == usage["completion_tokens"]
        assert server.metric("prompt_tokens_total") == usage["prompt_tokens"]


def test_a_whole_models_engine_counts_in_the_gauges_and_the_probes(stock, tmp_path, monkeypatch):
    bundles = {"doubt": skeptics.with_whole_model(stock, tmp_path / "scratch")}
    with skeptics.load(stock, tmp_path, bundles) as model, live(model) as server:
        reader = model.served.bundles["doubt"].reader
        steps = Steps(SimpleNamespace(served=reader), monkeypatch)
        with ThreadPoolExecutor() as pool, steps.held():
            running = pool.submit(chance, server)
            eventually(lambda: steps.begun)
            server.wait_for("num_requests_running", 1)
        assert 0 < running.result() < 1
        reader.engine.close()
        assert server.http.get("/livez").status_code == 503


def test_replicas_that_answer_with_another_model_share_no_answers(stock, tmp_path):
    texts, bundles = set(), {"doubt": skeptics.with_adapter(stock)}
    with running_redis() as redis:
        for role in ("model", "skeptic"):
            with (
                skeptics.load(stock, tmp_path, bundles, answer_with=role) as model,
                live(model, redis_url=redis.url) as server,
            ):
                texts.add(generate(server)["text"])
        assert len(texts) == len(redis.client.keys("sextus:answer:*")) == 2


@pytest.mark.parametrize(
    ("role", "fitted", "warning"),
    [
        ("model", {}, "not calibrated, so"),
        ("model", {"writing": FITTED}, "not calibrated for another model's answers, so"),
        ("model", {"judging": FITTED}, None),
        ("skeptic", {"judging": FITTED}, "not calibrated for its own answers, so"),
        ("skeptic", {"writing": FITTED}, "not calibrated for /verify, so"),
        ("skeptic", {"judging": FITTED, "writing": FITTED}, None),
    ],
)
def test_start_up_says_where_a_probability_is_raw(stock, tmp_path, role, fitted, warning):
    bundles = {"doubt": skeptics.with_adapter(stock, **fitted)}
    with skeptics.load(stock, tmp_path, bundles, answer_with=role) as model, socket.socket() as at:
        said = banner("tiny", model.served, at, keyed=False)
    assert f"{warning} its probability is raw" in said if warning else "raw" not in said


def test_the_command_states_each_skeptics_memory_and_answers_with_it(stock, tmp_path):
    skeptics.with_adapter(stock).save(tmp_path / "lora")
    skeptics.with_whole_model(stock, tmp_path / "scratch").save(tmp_path / "full")
    flags = ["--bundle", tmp_path / "full", "--bundle", tmp_path / "lora", "--dtype=float32"]
    with serving(tiny.save(stock, tmp_path / "model"), *flags, "--answer-with=skeptic") as server:
        weights = sum(each.nbytes for each in stock.parameters()) / 2**20
        assert f"a whole model, which adds {weights:.1f} MiB of weights and a KV" in server.banner
        assert "lora answers and judges. It is an adapter, which adds 0.1 MiB" in server.banner
        suggested = json.loads(server.banner.split("'")[-2])
        assert generate(server, **suggested)["confidence"]["bundle"] == "full"


@pytest.fixture
def watchful(monkeypatch):
    monkeypatch.setattr(reloading, "_POLL_SECONDS", 0.02)
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("watchful")
def test_a_changed_adapter_is_taken_up_and_a_writer_cannot_be_removed(stock, tmp_path, caplog):
    bundles = {"first": skeptics.with_adapter(stock), "second": skeptics.with_adapter(stock, 1)}
    with (
        skeptics.load(stock, tmp_path, bundles, answer_with="skeptic") as model,
        live(model) as server,
    ):
        new = chance(server, bundle="second")
        assert chance(server) != new
        bundles["second"].save(tmp_path / "first")
        server.wait_for("bundle_reloads_total", 1, bundle="first", result="loaded")
        replace(bundles["second"], skeptic=None).save(tmp_path / "second")
        server.wait_for("bundle_damaged", 1, bundle="second")
        assert chance(server) == chance(server, bundle="second") == new
    assert "its probability is raw" in caplog.text
    assert "has no skeptic" in caplog.text


@pytest.mark.usefixtures("watchful")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_replaced_whole_model_ends_its_requests_and_is_then_freed(
    stock, tmp_path, monkeypatch, family
):
    bundles = {"doubt": skeptics.with_whole_model(stock, tmp_path / "old", family=family)}
    with skeptics.load(stock, tmp_path, bundles) as model, live(model) as server:
        gc.freeze()  # as start-up does
        old = chance(server)
        decoder = weakref.ref(model.served.bundles["doubt"].reader.engine._runner.decoder)
        with ThreadPoolExecutor() as pool, Steps(model, monkeypatch).held():
            running = pool.submit(chance, server)
            server.wait_for("num_requests_running", 1)
            skeptics.with_whole_model(stock, tmp_path / "new", seed=2).save(tmp_path / "doubt")
            server.wait_for("bundle_reloads_total", 1, result="loaded")
        assert running.result() == old
        eventually(lambda: decoder() is None)
        assert chance(server) != old
        (tmp_path / "doubt" / "skeptic" / "model.safetensors").write_bytes(b"cut")
        server.wait_for("bundle_damaged", 1)
