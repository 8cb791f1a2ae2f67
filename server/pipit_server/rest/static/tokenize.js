// The Tokenize tab.

import { call } from "./api.js";
import { copyAsCurl } from "./curl.js";
import { element, find, say, withVisibleSpaces } from "./dom.js";
import { chosenModel } from "./settings.js";

const MOST_SHOWN = 5000;

const form = find("#tokenize");
const body = () => ({ model: chosenModel()?.name, prompt: form.elements.text.value, pieces: true });
let latest = null;

async function refresh() {
  latest?.abort();
  const { signal } = (latest = new AbortController());
  const [output, summary, error] = [".output", ".summary", ".error"].map((name) => find(name, form));
  try {
    const request = body();
    const { pieces, count, max_model_len } = await (await call("tokenize", request, signal)).json();
    const characters = [...request.prompt]; // the offsets count code points
    output.replaceChildren(...pieces.slice(0, MOST_SHOWN).map((piece) => chip(piece, characters)));
    const facts = [request.model, `${count} of ${max_model_len} tokens`, `${characters.length} characters`];
    if (count > MOST_SHOWN) facts.push(`the first ${MOST_SHOWN} are shown`);
    summary.textContent = facts.join(" · ");
    say(error);
  } catch (failure) {
    if (signal.aborted) return;
    output.replaceChildren();
    summary.textContent = "";
    say(error, failure.message);
  }
}

/** A token that is only part of a character shows that whole character, and says so. */
function chip({ id, text, start, end }, characters) {
  const whole = characters.slice(start, end).join("");
  const isPart = text.includes("\ufffd") && whole && whole !== text;
  const shown = element("span", "", withVisibleSpaces(isPart ? whole : text));
  const notes = isPart ? [id, "part"] : [id];
  return element("div", isPart ? "piece part" : "piece", shown, ...notes.map((note) => element("small", "", note)));
}

form.addEventListener("submit", (event) => event.preventDefault());
form.elements.text.addEventListener("input", refresh);
form.elements.curl.addEventListener("click", () => copyAsCurl("tokenize", body()));

export const tokenize = {
  form,
  takes: (model) => model.context_length,
  lacking: "This server has no language model or encoder. Try: pipit serve openai-community/gpt2",
  use: refresh,
};
