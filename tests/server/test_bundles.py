"""Several bundles on one server: their list, and the model names that select them."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steering.request import Defaults
from tests import tiny
from tests.server import skeptics
from tests.server.live import live
from tests.server.process import eventually
from tests.server.redis import running_redis

NAME = "org/tiny:v1@main"
CHAT = {"messages": [{"role": "user", "content": "Who?"}], "max_tokens": 8}
VALIDATION = {"auroc": [0.8, 0.7, 0.9], "verdict_answers": 40}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    stock = tiny.stock()
    bundles = {
        "first": replace(tiny.bundle(stock), validation=VALIDATION, data={"mine.csv": 3}),
        "b@2:x": tiny.bundle(stock, seed=1),
        "flow": replace(tiny.bundle(stock, seed=2), head=None),
        "skeptic": replace(skeptics.with_adapter(stock), flow=None),
    }
    with skeptics.load(stock, tmp_path_factory.mktemp("bundles"), bundles) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(model):
    with live(model, name=NAME) as running:
        yield running


def chat(server, suffix, **fields):
    body = CHAT | {"model": NAME + suffix} | fields
    return server.http.post("/v1/chat/completions", json=body)


def used(reply):
    choice = reply.json()["choices"][0]
    return tuple(choice[part] and choice[part]["bundle"] for part in ("steering", "confidence"))


def suffixes(server):
    return [each["id"].removeprefix(NAME) for each in server.http.get("/v1/models").json()["data"]]


def test_the_list_tells_what_each_bundle_holds_and_no_path(server, model):
    reply = server.http.get("/v1/bundles")
    first, _, flow, skeptic = cards = reply.json()["data"]
    assert [each["id"] for each in cards] == list(model.served.bundles)
    assert [each["default"] for each in cards] == [True, False, False, False]
    assert (first["validation"], first["data"]) == (VALIDATION, {"mine.csv": 3})
    assert (first["flow"]["layer"], first["confidence"]["method"]) == (1, "head")
    assert (flow["confidence"], flow["models"]) == (None, [f"{NAME}:steered@flow"])
    assert skeptic["confidence"] == {"method": "skeptic", "threshold": 0.5, "calibrated": False}
    assert (skeptic["flow"], skeptic["skeptic"]["kind"]) == (None, "adapter")
    assert str(model.served.bundles["first"].folder.parent) not in reply.text


def test_every_listed_name_is_served_by_its_bundle(server):
    expected = {
        "": (None, None),
        ":steered": ("first", None),
        ":checked": ("first", "first"),
        ":steered@first": ("first", None),
        ":checked@first": ("first", "first"),
        ":steered@b@2:x": ("b@2:x", None),
        ":checked@b@2:x": ("b@2:x", "b@2:x"),
        ":steered@flow": ("flow", None),
        ":checked@skeptic": (None, "skeptic"),
    }
    assert suffixes(server) == list(expected)
    for suffix, bundles in expected.items():
        reply = chat(server, suffix)
        assert (used(reply), reply.json()["model"]) == (bundles, NAME + suffix)
        assert server.http.get(f"/v1/models/{NAME}{suffix}").json()["id"] == NAME + suffix


def test_a_name_does_what_the_field_does_and_the_field_beats_it(server):
    def text(suffix, **fields):
        return chat(server, suffix, **fields).json()["choices"][0]["message"]["content"]

    assert text(":steered@flow") == text("", steer=True, bundle="flow") != text(":steered")
    assert used(chat(server, ":checked@skeptic", bundle="first")) == ("first", "first")
    assert used(chat(server, "@skeptic", confidence=True)) == (None, "skeptic")
    raw = {"model": f"{NAME}:steered@flow", "prompt": "Who?", "max_tokens": 2}
    assert used(server.http.post("/v1/completions", json=raw)) == ("flow", None)


def test_a_bundle_that_lacks_the_part_is_named(server):
    for suffix, param in ((":steered@skeptic", "steer"), (":checked@flow", "confidence")):
        error = chat(server, suffix).json()["error"]
        assert error["param"] == param
        assert f"bundle {suffix.partition('@')[2]} has none" in error["message"]


@given(st.lists(st.sampled_from(["@", ":", ":steered", "flow", "../first", " "]), max_size=4))
def test_any_other_name_is_a_404(server, parts):
    suffix = "".join(parts)
    known = suffix in ("", ":steered", "@flow", ":steered@flow")
    assert chat(server, suffix, max_tokens=1).status_code == (200 if known else 404)


def test_names_follow_the_servers_flags(model):
    with live(model, name=NAME, defaults=Defaults(confidence=True)) as server:
        assert "@skeptic" in suffixes(server)
        assert ":steered@flow" not in suffixes(server)
        assert all(chat(server, each).is_success for each in suffixes(server))


def test_a_lock_holds_names_to_the_first_bundle_and_the_list_needs_a_key(model):
    with live(model, ["key"], Defaults(steer=True), NAME, locked=True) as server:
        assert server.http.get("/v1/bundles").status_code == 401
        server.http.headers["authorization"] = "Bearer key"
        assert suffixes(server) == ["", ":steered", "@first", ":steered@first"]
        assert used(chat(server, ":steered@first")) == ("first", None)
        error = chat(server, ":steered@flow").json()["error"]
        assert (error["code"], error["param"]) == ("option_locked", "model")
        assert chat(server, ":steered", bundle="flow").json()["error"]["param"] == "bundle"


def test_each_bundle_has_its_own_cached_answers_and_metrics(model):
    with running_redis() as redis, live(model, name=NAME, redis_url=redis.url) as server:
        for bundle in ("first", "b@2:x"):
            assert used(chat(server, f":checked@{bundle}")) == (bundle, bundle)
            server.wait_for("verdicts_total", 1, bundle=bundle)
        eventually(lambda: len(redis.client.keys("sextus:answer:*")) == 2)
        assert used(chat(server, ":checked@b@2:x")) == ("b@2:x", "b@2:x")
        assert server.metric("answer_cache_total", result="hit") == 1
