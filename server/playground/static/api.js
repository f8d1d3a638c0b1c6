// The server's endpoints, relative to the page so that a path prefix works.

export const address = (path) => new URL(path, location.origin + location.pathname).href;

export class Failure extends Error {
  constructor(message, status = 0, param = null) {
    super(message);
    this.status = status;
    this.param = param;
  }
}

function authorization(key) {
  if (!key) return {};
  if (/\p{Cc}/u.test(key)) throw new Failure("The API key holds a control character.", 401);
  // A header takes bytes.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

async function send(path, key, options = {}) {
  const headers = { ...options.headers, ...authorization(key) };
  const response = await fetch(address(path), { ...options, headers }).catch(() => {
    throw new Failure("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Failure(key ? "The API key is wrong." : "This server needs an API key.", 401);
  }
  // A proxy's error page has no envelope.
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server answered with HTTP ${response.status}.`;
  throw new Failure(message, response.status, error?.param);
}

export async function modelName(key) {
  const response = await send("v1/models", key);
  return (await response.json()).data[0].id;
}

export async function bundles(key) {
  const response = await send("v1/bundles", key);
  return (await response.json()).data;
}

/** Gives each piece of text to `hear`, and returns the whole response. */
export async function generate(request, key, signal, hear) {
  const response = await send("generate", key, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...request, stream: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Failure("The connection was lost before the answer ended.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Failure(event.error.message, 500);
      if (!("delta" in event)) return event;
      if (event.delta) hear(event.delta);
    }
  }
}
