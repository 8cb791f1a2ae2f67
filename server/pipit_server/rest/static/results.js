// The place where a tab shows the answer to its latest request, or why there is none.

import { call } from "./api.js";
import { alarm, find, say } from "./dom.js";
import { loadingNews } from "./settings.js";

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

  stop = () => {
    if (this.output.ariaBusy !== "true") return;
    this.clear();
    this.summary.textContent = "Stopped";
  };

  /** Shows why nothing was sent. */
  refuse(message) {
    this.clear();
    alarm(this.error, message);
  }

  /** On a small screen the answer lies below the input. */
  reveal() {
    (this.output.querySelector(".bar") ?? this.output).scrollIntoView({ block: "nearest" });
  }

  /** `render` makes the response into facts and elements, and `placeNames` has the page's name for each text sent. */
  ask([route, body], render, placeNames) {
    return this.#run(async (signal) => {
      const response = await call(route, body, signal);
      return render(await response.json(), response.headers);
    }, placeNames);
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
          replies.push({ results: [{ error: { message: inOurTerms(error) } }] });
        }
      }
      return render(replies);
    });
  }

  async #run(work, placeNames) {
    this.#latest?.abort();
    const { signal } = (this.#latest = new AbortController());
    try {
      const answer = work(signal);
      if (loadingNews()) this.summary.textContent = loadingNews();
      this.#show(...(await answer));
    } catch (failure) {
      if (signal.aborted) return;
      this.clear();
      alarm(this.error, inOurTerms(failure, placeNames), failure);
    }
  }

  #show(facts, elements) {
    this.output.replaceChildren(...elements);
    this.output.ariaBusy = "false";
    this.summary.textContent = facts.filter(Boolean).join(" · ");
    say(this.error);
  }
}

/** The server names fields and flags that this page does not have. */
function inOurTerms({ message, param, item, cause, context_length }, placeNames = {}) {
  const place = placeNames[item] ?? "The text";
  if (context_length) return `${place} is over the model's limit of ${context_length} tokens. Shorten it, or tick Truncate.`;
  if (param === "encoding") return "The file is not in UTF-8. Open it in a spreadsheet, and save it as “CSV UTF-8” or as .xlsx.";
  return item ? `${place} cannot be used: ${cause}.` : message;
}
