// The Rank tab.

import { copyAsCurl } from "./curl.js";
import { bar, find } from "./dom.js";
import { Results } from "./results.js";
import { chosenModel } from "./settings.js";

const form = find("#rank");
const results = new Results(form);
const texts = () => form.elements.texts.value.split("\n").filter((line) => line.trim());
let modelName = null;

/** The route and the body. */
function request() {
  const [{ name, kind }, query] = [chosenModel(), form.elements.query.value];
  const options = { model: name, truncate: form.elements.truncate.checked };
  if (kind === "reranker") return ["rerank", { ...options, query, texts: texts() }];
  return ["embed", { ...options, inputs: [query, ...texts()] }];
}

/** The server names a text by its index in the request, which has no blank lines. */
function byLine(message) {
  const lines = form.elements.texts.value.split("\n").flatMap((line, at) => (line.trim() ? [`Line ${at + 1}`] : []));
  const places = { texts: lines, inputs: ["The query", ...lines] };
  return message.replace(/^`(texts|inputs)\[(\d+)\]`/, (whole, field, at) => places[field][at] ?? whole);
}

/** The vectors have a length of one, so their products are cosines. */
function byCosine([query, ...others]) {
  const score = (vector) => vector.reduce((sum, value, at) => sum + value * query[at], 0);
  return others.map((vector, index) => ({ index, score: score(vector) })).sort((a, b) => b.score - a.score);
}

function rankNow() {
  const [[route, body], ranked] = [request(), texts()];
  const label = ({ index, truncated }) => (truncated ? `(cut to fit) ${ranked[index]}` : ranked[index]);
  const render = (reply, headers) => {
    const [scores, measure] = route === "embed" ? [byCosine(reply), "by cosine"] : [reply, "by relevance"];
    const cut = Number(headers.get("x-truncated-texts"));
    const bars = scores.map((result, at) => bar(label(result), result.score, !at, result.score.toFixed(3)));
    return [[body.model, measure, cut && `${cut} cut to fit`], bars];
  };
  if (!ranked.length || !form.elements.query.value.trim()) return results.refuse("Enter a query and some texts first.");
  results.clear("Ranking…");
  return results.ask([route, body], render, byLine).then(() => results.reveal());
}

function use() {
  if (modelName !== chosenModel().name) form.elements.truncate.checked = chosenModel().truncate;
  modelName = chosenModel().name;
  results.clear();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  rankNow();
});
form.addEventListener("input", () => results.clear());
form.elements.curl.addEventListener("click", () => copyAsCurl(...request()));

export const rank = {
  form,
  takes: (model) => ["reranker", "embedding"].includes(model.kind),
  lacking: "This server has no reranker or embedding model. Try: pipit serve cross-encoder/ms-marco-MiniLM-L6-v2",
  use,
};
