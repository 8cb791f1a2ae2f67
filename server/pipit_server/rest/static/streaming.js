// What Generate and Chat share: one running request, its Stop button and its summary.

import { events } from "./api.js";
import { find, say } from "./dom.js";

/** Streams a request into `reply`, until it ends, fails or is stopped. */
export async function streamInto(form, body, reply, onGrowth = () => {}) {
  const { run, stop } = form.elements;
  const [summary, error] = [find(".summary", form), find(".error", form)];
  const request = new AbortController();
  const listening = { signal: request.signal };
  stop.addEventListener("click", () => request.abort(), listening);
  addEventListener("keydown", (event) => meansStop(event) && request.abort(), listening);
  summary.textContent = "";
  say(error);
  handOver(run, stop);
  try {
    for await (const event of events("generate", body, request.signal)) {
      reply.add(event);
      onGrowth();
      if (event.finish_reason) summary.textContent = describe(event);
    }
  } catch (failure) {
    if (request.signal.aborted) summary.textContent = "Stopped";
    else say(error, failure.message);
  } finally {
    request.abort();
    reply.finish();
    handOver(stop, run);
  }
}

export const isStreaming = (form) => !form.elements.stop.disabled;

/** Esc in a dialog only closes it, even if the key is held a little long. */
const meansStop = (event) => event.key === "Escape" && !event.repeat && !find("dialog[open]");

/** A button that is disabled would drop the keyboard's focus. */
function handOver(from, to) {
  to.disabled = false;
  if (document.activeElement === from) to.focus();
  from.disabled = true;
}

function describe({ usage, timing, seed, finish_reason }) {
  const count = usage.completion_tokens;
  return [
    `${count} ${count === 1 ? "token" : "tokens"}${finish_reason === "length" ? ", the limit" : ""}`,
    `${((1000 * count) / timing.total_ms).toFixed()} tokens/s`,
    `first in ${timing.first_token_ms.toFixed()} ms`,
    `seed ${seed}`,
  ].join(" · ");
}
