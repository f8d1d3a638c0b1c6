import json
import os
import re
import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

from server.playground import is_static
from server.reasons import REASONS
from tests import tiny
from tests.server import parrot, skeptics
from tests.server.live import live
from tests.server.process import serving

PATIENCE = 60_000
FLAGS = ["--disable-gpu", "--disable-quic"]
SIDES = ("plain", "steered")
PASTE = "navigator.clipboard.readText()"

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    arguments = parrot.save(tmp_path_factory.mktemp("parrot"))
    with serving(*arguments, "--api-key", parrot.KEY, "--served-model-name", "<i>p</i>") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need Chromium on the PATH."
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser):
    """Fails its test on a script's error or on anything that the page's policy blocks."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE)
        page, messages, errors = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: messages.append(message.text))
        yield page
        assert not errors
        assert not [text for text in messages if "Failed to load resource" not in text]


def visit(page, server, key=parrot.KEY, limit=2, path=""):
    page.goto(str(server.http.base_url.join(path)))
    page.get_by_label("API key").fill(key)
    page.get_by_label("Token limit").fill(str(limit))


def ask(page, question="Why?"):
    page.get_by_label("Question", exact=True).fill(question)
    page.get_by_role("button", name="Ask", exact=True).click()


def reach(page, state):
    for side in SIDES:
        expect(page.locator(f"#{side}")).to_have_attribute("data-state", state)


def bodies(page):
    """A list that collects what the page sends."""
    sent = []
    page.on("request", lambda each: each.post_data and sent.append(each.post_data_json))
    return sent


def copied(page, side):
    page.locator(f"#{side}").get_by_role("button", name="Copy as curl").click()
    expect(page.locator(f"#{side} .curl")).to_contain_text("Copied.")
    return page.evaluate(PASTE)


def run(command, **variables):
    variables |= {"PATH": os.environ["PATH"]}
    done = subprocess.run(["sh", "-c", command], capture_output=True, env=variables, check=True)
    return json.loads(done.stdout)


def tab_to(page, selector):
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.locator(f"{selector}:focus-visible").count():
            return
    pytest.fail(f"Tab never reaches {selector}.")


def test_an_example_shows_what_the_server_answers(page, server):
    visit(page, server, key="", limit=24)
    expect(page.locator("#server")).to_contain_text("SmolLM2")
    page.get_by_role("button", name="capital of France").click()
    reach(page, "done")
    expect(page.locator("#plain .answer")).to_have_text("The capital of France is Paris.")
    expect(page.locator("#plain .label")).to_have_text("sure")
    assert not page.locator("#plain [data-reason]:visible").count()
    assert "sure" in page.locator("#announcer").text_content()
    costs = {side: page.locator(f"#{side} .costs dd").all_inner_texts() for side in SIDES}
    assert costs["plain"][0] == "none"
    assert all(re.fullmatch(r"[\d.]+ m?s", cost) for cost in costs["steered"][:3])


def test_the_page_and_its_files_need_no_key_and_nothing_else_is_opened(keyed):
    response = keyed.http.get("/")
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    for path in re.findall(r'"(playground/[^"]+)"', response.text):
        assert keyed.http.get(path).status_code == 200
    for path in ("/generate", "/playground/", "/playground/page.html", "/playground/../v1/models"):
        assert not is_static(path)
        assert keyed.http.get(path).status_code == 401


def test_markup_stays_text_and_the_verdict_is_the_servers(page, keyed):
    visit(page, keyed)
    ask(page, parrot.MARKUP)
    reach(page, "done")
    body = {"prompt": parrot.MARKUP, "steer": True, "confidence": True, "max_tokens": 2}
    key = {"authorization": f"Bearer {parrot.KEY}".encode()}
    verdict = keyed.http.post("/generate", json=body, headers=key).json()["confidence"]
    side = page.locator("#steered")
    assert side.locator(".answer").text_content() == parrot.PHRASE * 2
    assert side.locator(".label").text_content() == verdict["label"]
    assert side.locator(".probability").text_content() == f"{verdict['probability']:.1%}"
    levels = [str(token["level"]) for token in verdict["tokens"]]
    assert "0" not in levels
    digits = "spans => spans.map(span => getComputedStyle(span, '::after').content[1])"
    assert side.locator(".answer span").evaluate_all(digits) == levels
    side.get_by_text("Token by token").click()
    assert side.locator("td:last-child").all_inner_texts() == levels
    expect(page.locator("#server")).to_have_text("<i>p</i>")
    assert not page.locator("main img, .answer b, i").count()
    assert page.title() == "Sextus playground"


def test_a_keyboard_does_it_all_and_only_moved_sliders_are_sent(page, keyed):
    page.goto(str(keyed.http.base_url))
    sent, keys = bodies(page), page.keyboard
    expect(page.locator("#question")).to_be_focused()
    for key in ("A", "Shift+Enter", "B"):
        keys.press(key)
    for selector, text in (("#limit", "2"), ("#key", parrot.KEY)):
        tab_to(page, selector)
        keys.type(text)
    keys.press("Enter")
    reach(page, "done")
    common = {"prompt": "A\nB", "confidence": True, "max_tokens": 2, "stream": True}
    assert sent == [common | {"steer": False}, common | {"steer": True}]
    default = page.locator("#plain .threshold").inner_text()
    expect(page.locator("#threshold")).to_have_attribute("aria-valuetext", f"{default}, default")

    for selector, key in (("#strength", "ArrowRight"), ("#threshold", "End")):
        tab_to(page, selector)
        keys.press(key)
    expect(page.get_by_text("Ask again")).to_be_visible()
    tab_to(page, "#question")
    keys.press("Enter")
    reach(page, "done")
    assert [(each.get("strength"), each["threshold"]) for each in sent[2:]] == [
        (None, 1),
        (1.25, 1),
    ]
    expect(page.locator("#plain .label")).to_have_text("unsure")
    assert page.locator("#plain [data-reason]:visible").inner_text() in REASONS.values()

    tab_to(page, "#reset")
    keys.press("Enter")
    expect(page.locator("#threshold")).to_have_attribute("aria-valuetext", f"{default}, default")
    tab_to(page, "#steered .copy")
    keys.press("Enter")
    expect(page.locator("#steered .curl")).to_contain_text("Copied.")


def test_a_missing_or_wrong_key_is_named_and_no_key_is_stored(page, keyed):
    for key, message in (("", "needs an API key"), ("wrong 雪", "key is wrong")):
        visit(page, keyed, key)
        ask(page)
        reach(page, "failed")
        for selector in ("#server", "#plain .problem", "#announcer"):
            expect(page.locator(selector)).to_contain_text(message)
        expect(page.locator("#key[aria-invalid=true]")).to_be_focused()
    page.get_by_label("API key").fill(parrot.KEY)
    ask(page)
    reach(page, "done")
    expect(page.locator("#key")).to_have_attribute("aria-invalid", "false")
    expect(page.locator("#plain .problem")).to_be_hidden()
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert "?" not in page.url


def test_stopping_or_asking_again_ends_the_servers_work(page, keyed):
    visit(page, keyed, limit="")
    # The parrot's own token is a whole line, and comes faster than any browser lays text out.
    words = {"logit_bias": {tiny.tokenizer().encode(" the")[0]: 100}}
    page.route("**/generate", lambda r: r.continue_(post_data=r.request.post_data_json | words))
    for stop in (page.get_by_role("button", name="Stop").click, lambda: page.press("*", "Escape")):
        ask(page)
        reach(page, "writing")
        stop()
        reach(page, "stopped")
        keyed.wait_for("num_requests_running", 0)
        expect(page.locator("#ask")).to_be_focused()
        expect(page.locator("#plain .verdict")).to_be_hidden()
    ask(page)
    reach(page, "writing")
    page.get_by_label("Token limit").fill("1")
    ask(page)
    reach(page, "done")
    keyed.wait_for("num_requests_running", 0)
    assert page.locator(".answer").all_text_contents() == [" the"] * 2


def test_a_refusal_shows_the_servers_message(page, keyed):
    visit(page, keyed, limit=1_000_000)
    ask(page)
    reach(page, "failed")
    expect(page.locator("#steered .problem")).to_contain_text("maximum context length")


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (502, "<h1>Bad gateway</h1>", "HTTP 502"),
        (200, 'data: {"delta": "<b>Half"}\n\n', "connection was lost"),
        (200, 'data: {"error": {"message": "It <b>broke</b>."}}\n\n', "It <b>broke</b>."),
        (None, None, "cannot be reached"),
    ],
)
def test_a_broken_response_is_an_error_and_no_answer(page, keyed, status, body, message):
    visit(page, keyed)
    page.route("**/generate", lambda r: r.fulfill(status=status, body=body) if body else r.abort())
    ask(page)
    reach(page, "failed")
    expect(page.locator("#plain .problem")).to_contain_text(message)
    assert page.locator("#plain .answer").text_content() == ("<b>Half" if "lost" in message else "")


def test_it_waits_for_a_model_that_is_loading(page, keyed):
    loading = {"error": {"message": "The model is still loading."}}
    page.route("**/v1/models", lambda route: route.fulfill(status=503, json=loading))
    page.goto(str(keyed.http.base_url))
    expect(page.locator("#server")).to_have_text("The model is still loading.")
    page.unroute("**/v1/models")
    expect(page.locator("#server")).to_contain_text("needs an API key")


def test_a_model_with_no_bundle_or_template_does_what_it_can(page, tmp_path):
    with serving(tiny.save(tiny.stock(), tmp_path, template=None)) as bare:
        visit(page, bare, key="")
        ask(page)
        reach(page, "failed")
        expect(page.locator("#plain .problem")).to_contain_text("Raw text")
        page.get_by_label("Raw text").check()
        ask(page)
        expect(page.locator("#plain")).to_have_attribute("data-state", "done")
        expect(page.locator("#plain .unjudged")).to_contain_text("chat template")
        expect(page.locator("#steered .problem")).to_contain_text("sextus fit")
        command = copied(page, "plain")
        assert "Authorization" not in command
        assert run(command)["text"] == page.locator("#plain .answer").text_content()


def test_another_bundle_can_be_chosen_and_a_raw_probability_is_called_so(page, tmp_path):
    stock = tiny.stock()
    bundles = {"first": tiny.bundle(stock), "<b>doubt": skeptics.with_adapter(stock)}
    with skeptics.load(stock, tmp_path, bundles) as model, live(model) as server:
        visit(page, server, key="")
        sent = bodies(page)
        ask(page)
        reach(page, "done")
        expect(page.locator("#plain .verdict")).to_contain_text("to be right head’s verdict")
        page.get_by_label("Bundle").select_option(label="<b>doubt")
        expect(page.locator("#bundle-hint")).to_contain_text("an uncalibrated skeptic")
        expect(page.get_by_text("Ask again")).to_be_visible()
        ask(page)
        reach(page, "done")
        expect(page.locator("#plain .verdict")).to_contain_text("not calibrated) skeptic’s verdict")
        assert [each.get("bundle") for each in sent] == [None, None, "<b>doubt", "<b>doubt"]
        page.close()


def test_under_locked_options_it_shows_what_the_operator_allows(page, tmp_path):
    flags = ("--lock-options", "--steer", "--on-unsure", "abstain", "--abstain-text", "No idea.")
    with serving(*parrot.save(tmp_path), *flags) as locked:
        visit(page, locked, key="", limit=40)  # enough to loop, which is always unsure
        ask(page)
        expect(page.locator("#plain .problem")).to_contain_text("steer is locked")
        expect(page.locator("#steered .progress")).to_contain_text("withheld")
        expect(page.locator("#steered .answer")).to_have_text("No idea.")
        expect(page.locator("#steered [data-reason]:visible")).to_have_text(REASONS["out_of_scope"])


def test_the_curl_command_repeats_the_request_without_holding_the_key(page, keyed, tmp_path):
    visit(page, keyed)
    ask(page, f"it's '; touch {tmp_path}/a; '$(touch {tmp_path}/b)\n\\\\' 雪")
    reach(page, "done")
    command = copied(page, "steered")
    assert "cret-key" not in command + page.content()
    answer = run(command, SEXTUS_API_KEY=parrot.KEY)
    assert answer["text"] == parrot.PHRASE * 2
    assert answer["steering"]["strength"] == 1
    shown = page.locator("#steered .probability").inner_text()
    assert f"{answer['confidence']['probability']:.1%}" == shown
    assert not list(tmp_path.iterdir())


def test_any_question_reaches_curl_unchanged(page, keyed):
    visit(page, keyed)
    write = "async prompt => (await import('./playground/curl.js')).asCurl({prompt}, true)"

    @settings(max_examples=40)
    @example("\\\\'\\\"\\u0027\x1b[201~\U0001f600")
    @given(st.text("'\"\\$`!;\n a") | st.text())
    def check(question):
        command = page.evaluate(write, question)
        assert re.fullmatch("[ -~]+", command)
        last_argument = 'curl() { shift $(($# - 1)); printf %s "$1"; }; '
        assert run(last_argument + command) == {"prompt": question}

    check()


def test_copying_works_where_the_browser_has_no_clipboard_api(page, keyed):
    visit(page, keyed)
    page.get_by_label("Question", exact=True).fill("Not asked yet?")
    page.evaluate("Object.defineProperty(navigator.clipboard, 'writeText', {value: undefined})")
    assert copied(page, "plain") == page.locator("#plain pre").text_content()


def test_behind_a_path_prefix_it_asks_for_nothing_outside_it(page, keyed):
    root = str(keyed.http.base_url.join("/"))
    prefix, outside = f"{root}team/sextus/", []

    def proxy(route):
        if route.request.url.startswith(prefix):
            return route.continue_(url=route.request.url.replace(prefix, root))
        outside.append(route.request.url)
        return route.abort()

    page.route("**", proxy)
    visit(page, keyed, path=prefix)
    ask(page)
    reach(page, "done")
    assert f"'{prefix}generate'" in copied(page, "plain")
    assert not outside


def test_a_phone_stacks_the_answers_and_never_scrolls_sideways(page, keyed):
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, keyed)
    ask(page, "x" * 300)
    reach(page, "done")
    expect(page.locator("#plain .answer")).to_be_in_viewport()
    copied(page, "plain")
    page.locator("#plain summary").click()
    plain, steered = (page.locator(f"#{side}").bounding_box() for side in SIDES)
    assert steered["y"] >= plain["y"] + plain["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == 320


LUMINANCES = """element => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const style = getComputedStyle(element);
  const under = getComputedStyle(document.querySelector(".card")).backgroundColor;
  return [style.color, style.backgroundColor].map(colour => {
    for (canvas.fillStyle of [under, colour]) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(
      value => value <= 10 ? value / 3295 : ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  });
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_legible_on_every_level_in_both_schemes(page, keyed, scheme):
    page.emulate_media(color_scheme=scheme)
    visit(page, keyed)
    ink, paper = page.locator("body").evaluate(LUMINANCES)
    assert (ink > paper) == (scheme == "dark")
    texts = ".scale span, #ask, #keys, #plain .label, #plain .problem"
    pairs = page.locator(texts).evaluate_all(f"elements => elements.map({LUMINANCES})")
    assert len({paper for _, paper in pairs[-10:]}) == 10
    assert min((max(pair) + 0.05) / (min(pair) + 0.05) for pair in pairs) >= 4.5
