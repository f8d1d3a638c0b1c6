"""What throughput hides: start-up, long contexts, a long prompt's arrival, and verifying."""

import argparse
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import httpx
from transformers import AutoTokenizer

from benchmarks.loads import Writer
from benchmarks.servers import running
from steering import DEFAULT_MODEL, Model
from steering.request import Generation

Text = Callable[[int], str]


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _token_times(model: Model, prompt: str, count: int, times: list[float]) -> None:
    request = Generation(prompt=prompt, steer=True, max_tokens=count, ignore_eos=True)
    model.start(request, listener=lambda _: times.append(time.perf_counter())).result()


def _over_http(name: str, text: Text) -> None:
    began = time.perf_counter()
    with running("server", "serve", name) as url, httpx.Client(base_url=url, timeout=600) as http:

        def post(path: str, **body: Any) -> None:
            http.post(path, json=body | {"steer": True}).raise_for_status()

        post("/generate", prompt="What is the capital of France?", confidence=True)
        print(f"start-up to first answer: {time.perf_counter() - began:.1f} s")
        for asked, said in ((16, 16), (2000, 500)):
            calls = [partial(post, "/verify", prompt=text(asked), answer=text(said)) for _ in "abc"]
            print(f"/verify, {asked} + {said} tokens: {median(map(_seconds, calls)):.3f} s")


def _in_process(model: Model, text: Text) -> None:
    for context in (800, 8000):
        times: list[float] = []
        began = time.perf_counter()
        _token_times(model, text(context), 33, times)
        each = median(later - earlier for earlier, later in pairwise(times))
        prefill = (times[0] - began) / context
        print(
            f"at {context} tokens: {prefill * 1e3:.2f} ms a prompt token, {each * 1e3:.1f} ms out"
        )

    times = []
    stream = threading.Thread(target=_token_times, args=(model, text(64), 100, times))
    stream.start()
    while not times:
        time.sleep(0.01)
    model.generate(text(2000), steer=True, max_tokens=1)
    stream.join()
    pause = max(later - earlier for earlier, later in pairwise(times))
    print(f"a stream's longest pause while a 2000-token prompt arrives: {pause:.2f} s")

    for count in (1, 16, 256):
        prompts, answers = ([text(16) for _ in range(count)] for _ in "ab")
        options: dict[str, Any] = {"steer": True, "confidence": True}
        verifying = _seconds(partial(model.verify, prompts, answers, **options))
        prompts = [text(16) for _ in range(count)]
        writing = _seconds(
            partial(model.generate, prompts, max_tokens=24, ignore_eos=True, **options)
        )
        print(f"a list of {count}: verify {verifying:.2f} s, generate 24 tokens {writing:.2f} s")
    alone = [model.generate(text(16), max_tokens=8, **options) for _ in range(20)]
    correction = median(each.steering.seconds for each in alone if each.steering)
    second_pass = median(each.confidence.seconds for each in alone if each.confidence)
    print(f"alone: correction {correction * 1e3:.2f} ms, second pass {second_pass * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    name = parser.parse_args().model
    text = Writer(AutoTokenizer.from_pretrained(name)).source(0)
    _over_http(name, text)
    with Model.load(name, draft_rows=0) as model:
        _in_process(model, text)


if __name__ == "__main__":
    main()
