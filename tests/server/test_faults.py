"""Clients that vanish, stall or crowd in, and steps that hang or fail."""

import io
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
import torch
from joblib.externals.loky.backend import context as loky

from server import body, connection, serving, transport
from steering import Model
from steering.request import Generation
from tests import tiny
from tests.server.live import Steps, connect, live, send
from tests.server.process import eventually

SHORT = {"prompt": "Who?", "max_tokens": 4, "ignore_eos": True}
ENDLESS = {"prompt": "Who?", "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two seats, and a context that no test has the time to fill."""
    stock = tiny.stock(max_position_embeddings=1 << 17)
    limits = {"max_running": 2, "draft_rows": 0, "kv_cache_gib": 0.1}
    with tiny.serve(stock, tiny.bundle(stock), tmp_path_factory.mktemp("two"), **limits) as served:
        yield served


@pytest.fixture
def steps(model, monkeypatch):
    return Steps(model, monkeypatch)


def wait_until_idle(server):
    for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        server.wait_for(gauge, 0)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_running_and_queued_work_within_a_step(model, steps, stream):
    with live(model) as server:
        clients = [send(server, ENDLESS | {"stream": stream}) for _ in range(4)]
        server.wait_for("num_requests_running", 2)
        server.wait_for("num_requests_waiting", 2)
        with steps.held():
            for client in clients:
                client.close()
            server.wait_for("http_requests_total", 4, status="499")
            begun = steps.begun
        wait_until_idle(server)
        assert steps.begun <= begun + 1


def test_probes_and_metrics_wait_for_neither_a_step_nor_the_queue(model, steps):
    with live(model, max_waiting=200) as server, steps.held(), ExitStack() as clients:
        for _ in range(210):
            clients.enter_context(send(server, ENDLESS))
        eventually(lambda: server.metric("http_requests_total", status="429"))
        for path in ("/health", "/readyz", "/livez", "/metrics"):
            assert server.http.get(path).status_code == 200


def test_a_step_out_of_memory_fails_its_requests_and_the_next_is_served(model, steps):
    with live(model) as server:
        expected = server.http.post("/generate", json=SHORT).json()["text"]
        steps.fault = torch.OutOfMemoryError()
        failed = server.http.post("/generate", json=SHORT)
        assert (failed.status_code, "OutOfMemoryError" in failed.text) == (500, True)
        assert "server_error" in server.http.post("/generate?stream=true", json=SHORT).text
        server.wait_for("http_requests_total", 2, endpoint="/generate", status="500")
        steps.fault = None
        assert server.http.post("/generate", json=SHORT).json()["text"] == expected
        wait_until_idle(server)


def test_a_fault_in_an_endpoint_is_a_500_with_a_request_id(model, monkeypatch):
    monkeypatch.setattr(model, "start", lambda *_: 1 / 0)
    with live(model, max_waiting=1) as server:
        for _ in range(2):
            response = server.http.post("/generate", json=SHORT, headers={"x-request-id": "a b"})
            assert (response.status_code, len(response.headers["x-request-id"])) == (500, 32)
            assert response.json()["error"]["type"] == "server_error"


def test_10_000_model_names_and_paths_make_no_metric_series(model):
    def series(names):
        for name in names:
            asked = f'{{"model": "{name}", "messages": [{{"role": "user", "content": "Hi"}}]}}'
            call = ("POST", "/v1/chat/completions", asked)
            http.request(
                *{0: ("GET", f"/v1/models/{name}"), 1: ("GET", f"/{name}")}.get(name % 99, call)
            )
            response = http.getresponse()
            assert (response.status, bool(response.read())) == (404, True)
        return {line.rpartition(" ")[0] for line in server.http.get("/metrics").iter_lines()}

    with (
        live(model) as server,
        closing(HTTPConnection(server.http.base_url.netloc.decode())) as http,
    ):
        first = series(range(3))
        assert series(range(3, 10_000)) == first
        assert server.metric("http_requests_total", endpoint="/v1/models/{name:path}") == 102


@pytest.mark.parametrize(
    "ended_by",
    [(transport, "_SEND_SECONDS"), *[(connection, "_UNREAD_SECONDS")] * (sys.platform == "linux")],
    ids=lambda limit: limit[1],
)
def test_a_client_that_stops_reading_loses_its_seat(model, monkeypatch, ended_by):
    def small_buffers(*address):
        listener = serving.listen(*address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        return listener

    monkeypatch.setattr(*ended_by, 1)
    monkeypatch.setattr("tests.server.live.listen", small_buffers)
    name = "in every event " * 200
    with live(model, name=name) as server, send(server, ENDLESS | {"stream": True}):
        server.wait_for("http_requests_total", 1, status="499")
        wait_until_idle(server)


def test_a_trickled_body_is_a_408_and_a_closed_connection(model, monkeypatch):
    monkeypatch.setattr(body, "_BODY_SECONDS", 0.1)
    with live(model) as server, connect(server) as client:
        client.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    "sent", [b"", b"GET /livez HT", b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\nGET /"]
)
def test_headers_that_never_end_lose_their_connection(model, monkeypatch, sent):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.5)
    with live(model) as server, connect(server) as client:
        client.sendall(sent)
        assert client.makefile("rb").read().count(b"200 OK") == sent.count(b"\r\n\r\n")


def test_headers_and_bodies_past_their_size_are_refused_unread(model):
    with live(model) as server:
        for head, status in (
            (b"X: ".ljust(128 << 10, b"x"), b"400"),
            (b"Content-Length: 9999999999\r\n\r\n", b"413"),
        ):
            with connect(server) as client:
                client.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\n" + head)
                assert client.makefile("rb").readline().split()[1] == status


def test_a_request_that_could_never_fit_the_cache_is_a_400_even_behind_a_held_step(model, steps):
    with live(model) as server, steps.held():
        too_long = SHORT | {"max_tokens": model.served.engine.cache_tokens}
        error = server.http.post("/generate", json=too_long).json()["error"]
        assert error["code"] == "context_length_exceeded"


def test_a_wait_in_the_queue_ends_in_a_429(model):
    with live(model, queue_seconds=1) as server, send(server, ENDLESS), send(server, ENDLESS):
        server.wait_for("queue_seconds_count", 2)
        assert "queue_timeout" in server.http.post("/generate?stream=true", json=SHORT).text
        late = server.http.post("/generate", json=SHORT)
        assert (late.status_code, late.headers["retry-after"]) == (429, "1")
        assert server.metric("num_requests_running") == 2


def test_a_key_that_fills_the_seats_and_the_queue_keeps_no_other_out(model):
    with live(model, ["busy", "other"], max_waiting=4) as server, ExitStack() as clients:
        for number in range(1, 7):
            clients.enter_context(send(server, ENDLESS, "busy"))
            server.wait_for("num_requests_running", min(number, 2))
            server.wait_for("num_requests_waiting", max(number - 2, 0))
        refused = server.http.post("/generate", json=SHORT, headers=bearer("busy"))
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert server.http.post("/generate", json=SHORT, headers=bearer("other")).is_success
        assert server.metric("num_preemptions_total") == 1


def test_requests_that_outgrow_the_cache_resume_to_the_answer_they_get_alone(tmp_path, monkeypatch):
    def answer(strength):
        asked = SHORT | {"max_tokens": 120, "strength": strength, "confidence": True}
        reply = server.http.post("/generate", json=asked).json()
        return reply["text"], pytest.approx(reply["confidence"]["probability"], abs=1e-3)

    stock, strengths = tiny.stock(), [2, -2, 0, 1]
    with (
        tiny.serve(stock, tiny.bundle(stock), tmp_path, kv_cache_gib=0.0003) as cramped,
        live(cramped) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        alone = [answer(strength) for strength in strengths]
        with Steps(cramped, monkeypatch).held():
            together = pool.map(answer, strengths)
            eventually(lambda: sum(cramped.served.engine.load[:2]) == 4)
        assert [(text, chance.expected) for text, chance in together] == alone
        assert server.metric("num_preemptions_total") > 0
        wait_until_idle(server)


def test_a_container_with_2_of_64_cpus_steps_on_2_threads(folders, monkeypatch):
    quota, exists, threads = "/sys/fs/cgroup/cpu.max", os.path.exists, []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr(loky, "open", lambda _: io.StringIO("200000 100000"), raising=False)
    usual = torch.get_num_threads()
    torch.set_num_threads(64)
    try:
        with Model.load(folders[0], device="cpu", kv_cache_gib=0.01) as model:
            request = Generation(prompt="Hi", max_tokens=1)
            model.start(
                request, listener=lambda _: threads.append(torch.get_num_threads())
            ).result()
    finally:
        torch.set_num_threads(usual)
    assert threads == [2]
