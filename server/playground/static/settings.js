// The form's fields, and the request that they make.

import { percent } from "./side.js";

export const field = (id) => document.getElementById(id);

const strength = field("strength");
const threshold = field("threshold");
const bundle = field("bundle");
let cards = [];
let thresholdMoved = false;
let bundleThreshold = null;

function describe(slider, text) {
  field(`${slider.id}-value`).textContent = slider.ariaValueText = text;
}

function refresh() {
  describe(strength, `${strength.value}×`);
  field("reset").hidden = !thresholdMoved;
  threshold.classList.toggle("unknown", !thresholdMoved && bundleThreshold === null);
  if (thresholdMoved) return describe(threshold, percent(threshold.valueAsNumber));
  threshold.value = bundleThreshold ?? threshold.defaultValue;
  describe(threshold, bundleThreshold === null ? "default" : `${percent(bundleThreshold)}, default`);
}

export function learnThreshold(value) {
  bundleThreshold = value;
  refresh();
}

export const isRaw = (name) => cards.find(({ id }) => id === name)?.confidence?.calibrated === false;

function describeBundle() {
  const { id, flow, confidence } = cards[bundle.selectedIndex] ?? {};
  const judge = confidence && `${isRaw(id) ? "an uncalibrated" : "a"} ${confidence.method}`;
  const parts = [flow ? "Steers with a flow" : "Does not steer"];
  parts.push(judge ? `judges with ${judge}` : "gives no verdict");
  field("bundle-hint").textContent = `${parts.join(", and ")}.`;
}

export function learnBundles(loaded) {
  const chosen = bundle.value;
  cards = loaded;
  bundle.replaceChildren(...cards.map(({ id }) => new Option(id, id, false, id === chosen)));
  field("choosing").hidden = cards.length < 2;
  describeBundle();
}

export const apiKey = () => field("key").value.trim();

/** What was not changed is not sent, since an operator may have locked it. */
export function request(side) {
  const steer = side === "steered";
  return {
    prompt: field("question").value,
    steer,
    strength: steer && strength.valueAsNumber !== 1 ? strength.valueAsNumber : undefined,
    confidence: true,
    threshold: thresholdMoved ? threshold.valueAsNumber : undefined,
    bundle: bundle.selectedIndex > 0 ? bundle.value : undefined,
    max_tokens: field("limit").valueAsNumber || undefined,
    raw: field("raw").checked || undefined,
  };
}

bundle.addEventListener("change", () => {
  describeBundle();
  learnThreshold(cards[bundle.selectedIndex].confidence?.threshold ?? null);
});
strength.addEventListener("input", refresh);
threshold.addEventListener("input", () => {
  thresholdMoved = true;
  refresh();
});
field("reset").addEventListener("click", () => {
  thresholdMoved = false;
  refresh();
  threshold.focus();
  field("form").dispatchEvent(new Event("input"));
});
refresh();
