// Calls to the server. Routes are relative, so the page also works behind a proxy's prefix.

import { find } from "./dom.js";

const PROBE_MS = 4000;
const MOST_COPIED_BYTES = 64 << 20; // the server refuses a larger file by its length alone

export const apiKey = () => find("#key").value.trim();

/** `body` is a file or a value for JSON. Without one, this is a GET. */
export async function call(route, body, signal) {
  if (/[^ -~]/.test(apiKey())) throw outage("An API key has only plain ASCII characters.");
  const request = { signal, headers: apiKey() ? { authorization: `Bearer ${apiKey()}` } : {} };
  if (body) {
    request.method = "POST";
    request.body = body instanceof File ? await contentOf(body) : JSON.stringify(body);
  }
  const response = await fetch(route, request).catch(explain);
  if (response.ok) return response;
  const { status } = response;
  const keyTrouble = apiKey() ? "The server refused this API key." : "This server needs its API key. Enter it above.";
  if (status === 401) throw outage(keyTrouble, { status });
  const reply = await response.json().catch(() => null);
  if (!reply?.error) throw outage(`The server answered ${status}.`, { status, canPass: status > 500 }); // a proxy's page
  // The routes that Pipit shares with TEI have only the message under `error`.
  throw refusal(reply.error.message ? { ...reply.error, status } : { ...reply, message: reply.error, status });
}

/** Given a file that has changed, Chromium fails as if the server were down, and Firefox sends a wrong length. */
async function contentOf(file) {
  if (file.size > MOST_COPIED_BYTES) return file;
  const copy = await new Response(file.stream()).blob().catch(() => null);
  if (copy?.size === file.size) return new Blob([copy], { type: file.type });
  const advice = "If it has changed, choose it again. If it is a folder, choose the files in it.";
  throw refusal({ message: `${file.name} cannot be read. ${advice}`, status: 400 });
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
      if (event.error) throw refusal(event.error);
      yield event;
      if (event.finish_reason) return;
    }
  }
}

/** `canPass` marks the errors that are out of date once the server is ready again. */
const outage = (message, fields) => Object.assign(new Error(message), { canPass: true }, fields);

/** With a `param`, it is one model that failed to load, though the server is ready. */
function refusal(fields) {
  const isUnavailable = fields.status === 503 || fields.type === "unavailable";
  return outage(fields.message, { ...fields, canPass: isUnavailable && !fields.param });
}

function explain(error) {
  if (error.name === "TimeoutError") throw outage("The server is not answering. It may be paused or overloaded.");
  throw error.name === "AbortError" ? error : outage("The server cannot be reached.");
}
