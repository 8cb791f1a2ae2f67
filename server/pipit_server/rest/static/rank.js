// The Rank tab.

import { bar, find } from "./dom.js";
import { Results } from "./results.js";
import { chosenModel } from "./settings.js";

const form = find("#rank");
const results = new Results(form);
const texts = () => form.elements.texts.value.split("\n").filter((line) => line.trim());

/** The route and the body. */
function request() {
  const [{ name, kind }, query] = [chosenModel(), form.elements.query.value];
  const options = { model: name, truncate: form.elements.truncate.checked };
  if (kind === "reranker") return ["rerank", { ...options, query, texts: texts() }];
  return ["embed", { ...options, inputs: [query, ...texts()] }];
}

/** The server names a text by its place in the request, which has no blank lines. */
function placeNames() {
  const lines = form.elements.texts.value.split("\n").flatMap((line, at) => (line.trim() ? [`Line ${at + 1}`] : []));
  const names = { "inputs[0]": "The query" };
  for (const [at, line] of lines.entries()) {
    names[`inputs[${at + 1}]`] = line;
    names[`texts[${at}]`] = `${line} with the query`;
  }
  return names;
}

/** The vectors have a length of one, so their products are cosines. */
function byCosine([query, ...others]) {
  const score = (vector) => vector.reduce((sum, value, at) => sum + value * query[at], 0);
  return others.map((vector, index) => ({ index, score: score(vector) })).sort((a, b) => b.score - a.score);
}

function run() {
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
  return results.ask([route, body], render, placeNames()).then(() => results.reveal());
}

function use() {
  form.elements.truncate.checked = chosenModel().truncate;
  results.clear();
}

form.addEventListener("input", () => results.clear());

export const rank = {
  form,
  takes: (model) => ["reranker", "embedding"].includes(model.kind),
  lacking: "This server has no reranker or embedding model. Try: pipit serve cross-encoder/ms-marco-MiniLM-L6-v2",
  request,
  run,
  stop: results.stop,
  use,
};
