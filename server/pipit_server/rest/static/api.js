// Calls to the server. Routes are relative, so the page also works behind a proxy's prefix.

import { find } from "./dom.js";

const PROBE_MS = 4000;

export const apiKey = () => find("#key").value.trim();

/** `body` is a file or a value for JSON. Without one, this is a GET. */
export async function call(route, body, signal) {
  if (/[^ -~]/.test(apiKey())) throw outage("An API key has only plain ASCII characters.");
  const request = { signal, headers: apiKey() ? { authorization: `Bearer ${apiKey()}` } : {} };
  if (body) {
    request.method = "POST";
    request.body = body instanceof Blob ? body : JSON.stringify(body);
  }
  const response = await fetch(route, request).catch(explain);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const keyTrouble = apiKey() ? "The server refused this API key." : "This server needs its API key. Enter it above.";
  const cause = reply?.error?.message ?? reply?.error ?? `The server answered ${response.status}.`;
  const message = response.status === 401 ? keyTrouble : cause;
  const isKeyOrProxy = response.status === 401 || (response.status > 500 && !reply);
  throw Object.assign(new Error(message), { status: response.status, canPass: isKeyOrProxy });
}

/** A GET that should be answered at once. */
export const probe = (route) => call(route, undefined, AbortSignal.timeout(PROBE_MS));

/** The events of a streamed reply. One that holds an error is thrown. */
export async function* events(route, body, signal) {
  const response = await call(route, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(explain);
    if (done) throw outage("The connection ended before the reply was finished.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (event.finish_reason) return;
    }
  }
}

/** `canPass` marks the errors that are out of date once the server answers again. */
const outage = (message) => Object.assign(new Error(message), { canPass: true });

function explain(error) {
  if (error.name === "TimeoutError") throw outage("The server is not answering. It may be paused or overloaded.");
  throw error.name === "AbortError" ? error : outage("The server cannot be reached.");
}
