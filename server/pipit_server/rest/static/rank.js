// The Rank tab.

import { call, withOurAdvice } from "./api.js";
import { copyAsCurl } from "./curl.js";
import { alarm, bar, find, say } from "./dom.js";
import { chosenModel } from "./settings.js";

const form = find("#rank");
const [output, summary, error] = [".output", ".summary", ".error"].map((name) => find(name, form));
const texts = () => form.elements.texts.value.split("\n").filter((line) => line.trim());
let latest = null;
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

async function rankNow() {
  use();
  const [{ signal }, [route, body], ranked] = [(latest = new AbortController()), request(), texts()];
  try {
    const response = await call(route, body, signal);
    const results = route === "embed" ? byCosine(await response.json()) : await response.json();
    const label = ({ index, truncated }) => (truncated ? `(cut to fit) ${ranked[index]}` : ranked[index]);
    output.replaceChildren(...results.map((result, at) => bar(label(result), result.score, !at, result.score.toFixed(3))));
    const cut = Number(response.headers.get("x-truncated-texts"));
    const measure = route === "embed" ? "by cosine" : "by relevance";
    summary.textContent = `${body.model} · ${measure}${cut ? ` · ${cut} cut to fit` : ""}`;
  } catch (failure) {
    if (!signal.aborted) alarm(error, withOurAdvice(byLine(failure.message)));
  }
}

function use() {
  if (modelName !== chosenModel().name) form.elements.truncate.checked = chosenModel().truncate;
  modelName = chosenModel().name;
  latest?.abort();
  output.replaceChildren();
  summary.textContent = "";
  say(error);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  rankNow();
});
form.elements.curl.addEventListener("click", () => copyAsCurl(...request()));

export const rank = {
  form,
  takes: (model) => ["reranker", "embedding"].includes(model.kind),
  lacking: "This server has no reranker or embedding model. Try: pipit serve cross-encoder/ms-marco-MiniLM-L6-v2",
  use,
};
