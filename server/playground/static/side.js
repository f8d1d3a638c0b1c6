// One of the two answers on the page. What the server sends is only ever put in text nodes.

const CHARACTERS_PER_MILLISECOND = 50;

export const percent = (share) => `${(share * 100).toFixed(1)}%`;

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

const chance = (share) => (share < 0.001 ? share.toExponential(1) : percent(share));

function element(name, ...children) {
  const made = document.createElement(name);
  made.append(...children);
  return made;
}

/** The text with its tokens shaded. What follows them, such as a `flag` line, stays plain. */
function shaded(text, tokens) {
  const nodes = new DocumentFragment();
  let done = 0;
  for (const token of tokens) {
    if (!text.startsWith(token.text, done)) break;
    done += token.text.length;
    const word = token.text.trimStart();
    nodes.append(token.text.slice(0, token.text.length - word.length));
    if (!word) continue;
    const span = nodes.appendChild(element("span", word));
    span.dataset.level = token.level;
    span.title = `Level ${token.level}, probability ${chance(token.probability)}`;
  }
  nodes.append(text.slice(done));
  return nodes;
}

function row(token) {
  const cells = [JSON.stringify(token.text), chance(token.probability), token.level];
  return element("tr", ...cells.map((cell) => element("td", cell)));
}

export class Side {
  #root;
  #unwritten = "";
  #timer = null;

  constructor(root) {
    this.#root = root;
    this.name = root.id;
  }

  part(selector) {
    return this.#root.querySelector(selector);
  }

  /** The server's messages put names between backticks. */
  #say(selector, text) {
    const pieces = text.split(/`([^`]+)`/).map((each, i) => (i % 2 ? element("code", each) : each));
    this.part(selector).replaceChildren(...pieces);
    this.part(selector).hidden = !text;
  }

  #enter(state, progress) {
    clearTimeout(this.#timer);
    this.part(".answer").append(this.#unwritten);
    [this.#unwritten, this.#timer] = ["", null];
    this.#root.dataset.state = state;
    this.#root.ariaBusy = state === "waiting" || state === "writing";
    this.#say(".progress", progress);
  }

  begin() {
    this.#enter("waiting", "Waiting for the model…");
    for (const selector of [".answer", ".costs", "tbody"]) this.part(selector).replaceChildren();
    for (const selector of [".curl", ".problem", ".verdict", ".unjudged", "details"]) {
      this.part(selector).hidden = true;
    }
  }

  /** Each change lays the whole answer out again, so a longer one changes less often. */
  write(text) {
    this.#unwritten += text;
    this.#timer ??= setTimeout(
      () => this.#enter("writing", ""),
      this.part(".answer").textContent.length / CHARACTERS_PER_MILLISECOND,
    );
  }

  stop() {
    this.#enter("stopped", "Stopped before the end, so there is no verdict.");
  }

  fail(message) {
    this.#enter("failed", "");
    this.#say(".problem", message);
  }

  goWithoutVerdict(why) {
    this.#say(".unjudged", `No verdict: ${why}`);
  }

  finish({ text, finish_reason, usage, steering, confidence }, seconds, raw) {
    const tokens = confidence?.tokens ?? [];
    let note = finish_reason === "length" ? "Cut at the token limit." : "";
    if (!text) note = `The answer is empty. ${note}`;
    else if (confidence && !tokens.length) note = "The server withheld the model’s answer.";
    this.#enter("done", note);
    this.part(".answer").replaceChildren(shaded(text, tokens));
    for (const token of tokens) this.part("tbody").append(row(token));
    this.part("details").hidden = !tokens.length;
    if (confidence) this.#judge(confidence, raw);
    const costs = {
      Correction: steering ? duration(steering.seconds) : "none",
      "Second pass": confidence ? duration(confidence.seconds) : "none",
      "In all": duration(seconds),
      Tokens: usage.completion_tokens,
    };
    for (const [name, value] of Object.entries(costs)) {
      this.part(".costs").append(element("div", element("dt", name), element("dd", value)));
    }
  }

  #judge({ label, probability, threshold, reason, method }, raw) {
    const verdict = this.part(".verdict");
    verdict.hidden = false;
    verdict.dataset.label = label;
    this.#say(".label", label);
    this.#say(".meaning", raw ? "(raw, not calibrated)" : "likely to be right");
    this.#say(".method", `${method}’s verdict`);
    for (const [name, share] of Object.entries({ probability, threshold })) {
      this.#say(`.${name}`, percent(share));
      verdict.style.setProperty(`--${name}`, percent(share));
    }
    for (const line of verdict.querySelectorAll("[data-reason]")) {
      line.hidden = line.dataset.reason !== reason;
    }
  }

  /** How it ended, for a screen reader, which hears no stream. */
  get summary() {
    const parts = ["h2", ".answer", ".progress", ".problem", ".verdict", ".unjudged"];
    const shown = parts.map((selector) => this.part(selector)).filter((part) => !part.hidden);
    return shown.map((part) => part.innerText).join("\n");
  }
}
