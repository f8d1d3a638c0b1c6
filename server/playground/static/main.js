// Asks both ways at once, and keeps the page's state.

import { bundles, generate, modelName } from "./api.js";
import { asCurl, copy } from "./curl.js";
import { apiKey, field, isRaw, learnBundles, learnThreshold, request } from "./settings.js";
import { Side } from "./side.js";

const RETRY_MILLISECONDS = 2000;

const form = field("form");
const sides = ["plain", "steered"].map((name) => new Side(field(name)));
const sent = new Map();
let asked = null;
let running = null;
let keyRefused = false;
let checks = 0;
let checked = null;

const settings = () => JSON.stringify(request("steered"));

async function checkServer() {
  const check = ++checks;
  const found = await modelName(apiKey()).catch((error) => error);
  const cards = found instanceof Error ? null : await bundles(apiKey()).catch(() => null);
  if (check !== checks) return;
  if (cards) learnBundles(cards);
  keyRefused = found.status === 401;
  field("key").ariaInvalid = keyRefused;
  const state = keyRefused ? "refused" : found instanceof Error ? "waiting" : "ready";
  const [line, text] = [field("server"), found.message ?? found];
  line.dataset.state = state;
  // Writing the same text again would have it announced again.
  if (line.textContent !== text) line.textContent = text;
  if (state === "waiting") setTimeout(() => check === checks && checkServer(), RETRY_MILLISECONDS);
}

/** Returns the error, if there was one. */
async function answer(side, body, signal) {
  const began = performance.now();
  sent.set(side, body);
  try {
    const response = await generate(body, apiKey(), signal, (text) => side.write(text));
    const seconds = (performance.now() - began) / 1000;
    await checked;
    signal.throwIfAborted();
    side.finish(response, seconds, isRaw(response.confidence?.bundle));
    const current = body.bundle === request(side.name).bundle;
    if (response.confidence && body.threshold === undefined && current) {
      learnThreshold(response.confidence.threshold);
    }
  } catch (error) {
    if (signal.aborted) {
      if (signal === running?.signal) side.stop();
    } else if (error.param === "confidence" && body.confidence) {
      side.goWithoutVerdict(error.message);
      return answer(side, { ...body, confidence: undefined, threshold: undefined }, signal);
    } else {
      const advice = error.message.includes("`raw: true`") ? " Tick “Raw text” to do so." : "";
      side.fail(error.message + advice);
      return error;
    }
  }
}

async function ask() {
  running?.abort();
  const mine = (running = new AbortController());
  asked = settings();
  checked = checkServer(); // a reloaded bundle may have gained or lost its calibration
  field("stale").textContent = "";
  field("announcer").textContent = "Asking…";
  field("stop").disabled = false;
  for (const side of sides) side.begin();
  // On a phone the form fills the screen.
  const first = sides[0].part(".body");
  if (first.getBoundingClientRect().top > innerHeight) first.scrollIntoView({ block: "center" });
  const errors = await Promise.all(sides.map((s) => answer(s, request(s.name), mine.signal)));
  if (running !== mine) return;
  running = null;
  if (document.activeElement === field("stop")) field("ask").focus();
  field("stop").disabled = true;
  field("announcer").textContent = sides.map((side) => side.summary).join("\n");
  if (errors.some((error) => error?.status === 401)) field("key").focus();
  if (errors.some(Boolean) || field("server").dataset.state !== "ready") checkServer();
}

async function copyAsCurl(side) {
  if (!sent.has(side) && !form.reportValidity()) return;
  const [command, note] = [side.part(".curl pre"), side.part(".curl p")];
  const keyed = keyRefused || apiKey() !== "";
  note.textContent = "";
  command.textContent = asCurl(sent.get(side) ?? request(side.name), keyed);
  side.part(".curl").hidden = false;
  const outcome = (await copy(command)) ? "Copied." : "Copying was blocked; it is selected.";
  note.textContent = outcome + (keyed ? " Set SEXTUS_API_KEY to your key before you run it." : "");
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
form.addEventListener("input", () => {
  const text = asked && asked !== settings() ? "Ask again to apply your changes." : "";
  if (field("stale").textContent !== text) field("stale").textContent = text;
});
field("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
for (const example of field("examples").children) {
  example.addEventListener("click", () => {
    field("question").value = example.value;
    form.requestSubmit();
  });
}
for (const side of sides) side.part(".copy").addEventListener("click", () => copyAsCurl(side));
field("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
field("key").addEventListener("change", checkServer);
checkServer();
