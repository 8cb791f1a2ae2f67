// What Generate and Chat share: one running request, its Stop button and its summary.

import { events } from "./api.js";
import { alarm, find, say } from "./dom.js";
import { loadingNews } from "./settings.js";

export class Streamer {
  #request = null;
  #latest = {};
  #isFollowing = true; // the end of the output stays in view, until its reader scrolls up

  constructor(form) {
    this.buttons = form.elements;
    [this.output, this.summary, this.error] = [".output", ".summary", ".error"].map((name) => find(name, form));
    this.buttons.stop.addEventListener("click", this.stop);
    let lastTop = 0;
    this.output.addEventListener("scroll", () => {
      const { clientHeight, scrollHeight, scrollTop } = this.output;
      if (!clientHeight) return; // its tab is hidden
      const isAtEnd = scrollHeight - scrollTop - clientHeight < 40;
      this.#isFollowing = isAtEnd || (this.#isFollowing && scrollTop >= lastTop);
      lastTop = scrollTop;
    });
    new ResizeObserver(this.#follow).observe(this.output); // for when its tab comes back
  }

  #follow = () => {
    if (this.#isFollowing) this.output.scrollTop = this.output.scrollHeight;
  };

  get isRunning() {
    return !this.buttons.stop.disabled;
  }

  stop = () => this.#request?.abort();

  clear(status = "") {
    this.summary.textContent = status;
    say(this.error);
  }

  /** With the seed that it last ran with, if it has none, so that it gives the text on screen. */
  repeatable(body) {
    return this.#latest.asked === JSON.stringify(body) ? { ...body, seed: this.#latest.seed } : body;
  }

  /** Streams a request into `reply`, and gives its ending: "finished", "stopped" or "failed". */
  async run(body, reply) {
    const { signal } = (this.#request = new AbortController());
    // Drawn here, since the server would not report it for a reply that is stopped.
    const seed = body.seed ?? crypto.getRandomValues(new Uint32Array(1))[0];
    this.#latest = { asked: JSON.stringify(body), seed };
    this.clear(loadingNews());
    reply.view.dataset.news = loadingNews(); // on a phone, the summary may be out of view
    handOver(this.buttons.run, this.buttons.stop);
    this.#isFollowing = true;
    this.#follow();
    try {
      for await (const event of events("generate", { ...body, seed, logprobs: 5, stream: true }, signal)) {
        reply.add(event);
        this.#follow();
        this.clear(event.finish_reason && describe(event));
      }
      reply.finish(reply.isBlank ? "The model's reply is empty." : "");
      return "finished";
    } catch (failure) {
      this.clear(signal.aborted ? `${body.model} · Stopped` : "");
      reply.finish(signal.aborted || reply.isBlank ? "" : "An error cut this reply short.");
      if (!signal.aborted) alarm(this.error, inOurTerms(failure, body), failure);
      return signal.aborted ? "stopped" : "failed";
    } finally {
      this.stop();
      this.#follow();
      handOver(this.buttons.stop, this.buttons.run);
    }
  }
}

/** A button that is disabled would drop the keyboard's focus. */
function handOver(from, to) {
  to.disabled = false;
  if (document.activeElement === from) to.focus({ preventScroll: true });
  from.disabled = true;
}

/** The server names fields that this page does not have. */
function inOurTerms({ message, context_length }, body) {
  if (!context_length) return message;
  const advice = body.messages ? "Start a new chat, shorten the message" : "Shorten the prompt";
  return `This and its reply do not fit the model's context of ${context_length} tokens. ${advice}, or lower Max tokens.`;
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
