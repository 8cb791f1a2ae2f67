// What Generate and Chat share: one running request, its Stop button and its summary.

import { events } from "./api.js";
import { alarm, find, say } from "./dom.js";
import { chosenModel } from "./settings.js";

const latestRuns = new WeakMap();

/** With the seed that it last ran with, if it has none, so that it gives the text on screen. */
export function repeatable(form, body) {
  const latest = latestRuns.get(form);
  return latest?.asked === JSON.stringify(body) ? { ...body, seed: latest.seed } : body;
}

/** Streams a request into `reply`, until it ends, fails or is stopped. */
export async function streamInto(form, body, reply, follower) {
  const { run, stop } = form.elements;
  const [summary, error] = [find(".summary", form), find(".error", form)];
  const request = new AbortController();
  // Drawn here, since the server would not report it for a reply that is stopped.
  const seed = body.seed ?? crypto.getRandomValues(new Uint32Array(1))[0];
  latestRuns.set(form, { asked: JSON.stringify(body), seed });
  const { context_length } = chosenModel();
  const listening = { signal: request.signal };
  stop.addEventListener("click", () => request.abort(), listening);
  addEventListener("keydown", (event) => meansStop(event, form) && request.abort(), listening);
  summary.textContent = "";
  say(error);
  handOver(run, stop);
  follower.start();
  try {
    for await (const event of events("generate", { ...body, seed, logprobs: 5, stream: true }, request.signal)) {
      reply.add(event);
      follower.follow();
      if (event.finish_reason) summary.textContent = describe(event);
    }
  } catch (failure) {
    if (request.signal.aborted) summary.textContent = `${body.model} · Stopped`;
    else alarm(error, inOurTerms(failure.message, body, context_length), failure);
  } finally {
    request.abort();
    reply.finish();
    handOver(stop, run);
  }
}

export const isStreaming = (form) => !form.elements.stop.disabled;

/** Esc only closes a dialog or a popup, if one is open, even if the key is held a little long. */
function meansStop(event, form) {
  return event.key === "Escape" && !event.repeat && !event.defaultPrevented && !form.hidden && !find("dialog[open]");
}

/** Keeps the end of a scrolling box in view, until its reader scrolls up. */
export class Follower {
  #box;
  #isFollowing = true;

  constructor(box) {
    this.#box = box;
    let lastTop = 0;
    box.addEventListener("scroll", () => {
      if (!box.clientHeight) return; // its tab is hidden
      const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
      this.#isFollowing = isAtEnd || (this.#isFollowing && box.scrollTop >= lastTop);
      lastTop = box.scrollTop;
    });
  }

  start() {
    this.#isFollowing = true;
    this.follow();
  }

  follow = () => {
    if (this.#isFollowing) this.#box.scrollTop = this.#box.scrollHeight;
  };
}

/** A button that is disabled would drop the keyboard's focus. */
function handOver(from, to) {
  to.disabled = false;
  if (document.activeElement === from) to.focus();
  from.disabled = true;
}

/** The server names fields that this page does not have. */
function inOurTerms(message, body, context) {
  if (!/`truncate`|must fit the context/.test(message)) return message;
  const advice = body.messages ? "Start a new chat, shorten the message" : "Shorten the prompt";
  return `This and its reply do not fit the model's context of ${context} tokens. ${advice}, or lower Max tokens.`;
}

function describe({ model, usage, timing, seed, finish_reason }) {
  const count = usage.completion_tokens;
  return [
    model,
    `${count} ${count === 1 ? "token" : "tokens"}${finish_reason === "length" ? ", the limit" : ""}`,
    `${((1000 * count) / timing.total_ms).toFixed()} tokens/s`,
    `first in ${timing.first_token_ms.toFixed()} ms`,
    `seed ${seed}`,
  ].join(" · ");
}
