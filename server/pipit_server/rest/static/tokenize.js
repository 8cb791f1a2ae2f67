// The Tokenize tab.

import { element, find, madeVisible } from "./dom.js";
import { Results } from "./results.js";
import { chosenModel } from "./settings.js";

const MOST_SHOWN = 5000;

const form = find("#tokenize");
const request = () => ["tokenize", { model: chosenModel().name, prompt: form.elements.text.value, pieces: true }];
const results = new Results(form);

function run() {
  const [route, body] = request();
  const characters = [...body.prompt]; // the offsets count code points
  results.ask([route, body], ({ pieces, count, max_model_len }) => [
    [
      body.model,
      `${count} of ${max_model_len} tokens`,
      `${characters.length} characters`,
      count > MOST_SHOWN && `the first ${MOST_SHOWN} are shown`,
    ],
    pieces.slice(0, MOST_SHOWN).map((piece) => chip(piece, characters)),
  ]);
}

/** A token that is only part of a character shows that whole character, and says so. */
function chip({ id, text, start, end }, characters) {
  const whole = characters.slice(start, end).join("");
  const isPart = text.includes("\ufffd") && whole && whole !== text;
  const shown = element("span", "", madeVisible(isPart ? whole : text));
  const notes = isPart ? [id, "part"] : [id];
  return element("div", isPart ? "piece part" : "piece", shown, ...notes.map((note) => element("small", "", note)));
}

form.elements.text.addEventListener("input", run);

export const tokenize = {
  form,
  takes: (model) => model.context_length,
  lacking: "This server has no language model or encoder. Try: pipit serve openai-community/gpt2",
  request,
  run,
  stop: results.stop,
  use: () => (chosenModel().loaded ? run() : results.clear()), // a look at the tab should load no model
};
