// The place where a tab shows the answer to its latest request, or why there is none.

import { call } from "./api.js";
import { alarm, find, say } from "./dom.js";

export class Results {
  #latest = null;

  constructor(form) {
    [this.output, this.summary, this.error] = [".output", ".summary", ".error"].map((name) => find(name, form));
  }

  /** Also drops the request that is under way. `status` says that a new one is. */
  clear(status = "") {
    this.#latest?.abort();
    this.#show([status], []);
    this.output.ariaBusy = String(Boolean(status));
  }

  /** Shows why nothing was sent. */
  refuse(message) {
    this.clear();
    alarm(this.error, message);
  }

  /** On a small screen the answer lies below the input. */
  reveal() {
    (this.output.querySelector(".bar") ?? this.output).scrollIntoView({ block: "nearest" });
  }

  /** `render` makes the response into facts and elements, and `reword` suits an error to the page. */
  ask([route, body], render, reword) {
    return this.#run(async (signal) => {
      const response = await call(route, body, signal);
      return render(await response.json(), response.headers);
    }, reword);
  }

  /** A request for each file, since a few photos would pass the limit of one. A bad file gets an `error`. */
  askEach([route, ...files], render) {
    return this.#run(async (signal) => {
      const replies = [];
      for (const file of files) {
        this.summary.textContent = `Classifying ${replies.length + 1} of ${files.length}…`;
        try {
          replies.push(await (await call(route, file, signal)).json());
        } catch (error) {
          if (![400, 413].includes(error.status)) throw error;
          replies.push({ results: [{ error }] });
        }
      }
      return render(replies);
    });
  }

  async #run(work, reword = (message) => message) {
    this.#latest?.abort();
    const { signal } = (this.#latest = new AbortController());
    try {
      this.#show(...(await work(signal)));
    } catch (failure) {
      if (signal.aborted) return;
      this.clear();
      // An encoder advises a field and a flag, for which this page has a box.
      alarm(this.error, reword(failure.message).replace(/allow a cut with .*/, "tick Truncate."), failure);
    }
  }

  #show(facts, elements) {
    this.output.replaceChildren(...elements);
    this.output.ariaBusy = "false";
    this.summary.textContent = facts.filter(Boolean).join(" · ");
    say(this.error);
  }
}
