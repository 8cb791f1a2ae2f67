// The Classify tab.

import { copyAsCurl } from "./curl.js";
import { element, find, say } from "./dom.js";
import { Pad } from "./pad.js";
import { pastedRow } from "./pasted.js";
import { Results } from "./results.js";
import { renderScores } from "./scores.js";
import { chosenModel } from "./settings.js";

const EXAMPLES = {
  "text-classifier": "What a lovely little bird!",
  "token-classifier": "Ada Lovelace saw a pipit near London.",
};

const form = find("#classify");
const results = new Results(form);
const [cells, preview, padAnswer] = [".cells", ".drop img", ".pad output"].map((name) => find(name, form));
const inputs = () => [...cells.querySelectorAll("input")];
const pad = new Pad(find("canvas", form), (pixels) => {
  fillRow(pixels);
  classifyNow();
});
const typed = new Map(); // the cells of each model that was left
let model = null;
let file = null;

const rowKind = () => JSON.stringify([model.name, model.columns]);
const takesText = () => model.kind in EXAMPLES;

function use() {
  if (model?.name === chosenModel().name && model.version === chosenModel().version) return;
  if (model) typed.set(rowKind(), inputs().map((input) => input.value));
  model = chosenModel();
  const isDigits = model.source === "digits";
  find(".row", form).hidden = !model.columns;
  find(".text", form).hidden = !takesText();
  find(".truncate", form).hidden = !takesText();
  form.elements.truncate.checked = Boolean(model.truncate);
  // The box shows this until its user types in it.
  form.elements.text.defaultValue = EXAMPLES[model.kind] ?? "";
  find(".drop", form).hidden = takesText();
  find(".pad", form).hidden = !isDigits;
  find(".drop", form).classList.toggle("tall", !model.columns);
  form.elements.file.accept = model.columns ? ".csv,.tsv,.txt,.xlsx,.parquet" : "image/*,.heic";
  cells.classList.toggle("pixels", isDigits);
  cells.replaceChildren(
    ...(model.column_details ?? []).map(({ name, example }) => {
      const input = Object.assign(element("input"), { ariaLabel: name, autocomplete: "off" });
      return isDigits ? input : element("label", "", name, Object.assign(input, { placeholder: `such as ${example}` }));
    }),
  );
  clear();
  if (typed.has(rowKind())) fillRow(typed.get(rowKind()));
}

function clear() {
  fillRow(inputs().map(() => (model.source === "digits" ? 0 : "")));
  pad.clear();
}

function clearAnswer(status) {
  results.clear(status);
  say(padAnswer);
}

function fillRow(values) {
  inputs().forEach((input, at) => (input.value = values[at]));
  noteRowChange();
}

function noteRowChange() {
  for (const input of inputs()) {
    input.style.setProperty("--shade", `${Math.min(4 * Number(input.value) || 0, 64)}%`);
  }
  holdFile(null);
}

function holdFile(chosen) {
  file = chosen;
  clearAnswer();
  form.elements.file.value = ""; // so that choosing the same file again counts as a change
  URL.revokeObjectURL(preview.src);
  preview.hidden = true;
  if (file && !model.columns) preview.src = URL.createObjectURL(file);
  const invitation = model.columns
    ? "Drop or choose a table, or fill in a row below"
    : "Drop, paste or choose a picture";
  find(".drop span", form).textContent = file?.name ?? invitation;
}

/** The route and the body. Cells go as typed, since the server reads numbers in text too. */
function request() {
  if (takesText()) {
    const { text, truncate } = form.elements;
    return ["classify", { model: model.name, texts: [text.value], truncate: truncate.checked }];
  }
  if (file || !model.columns) {
    const skipping = model.columns ? "&on_error=skip" : ""; // a bad row shows its error in its place
    return [`classify?model=${encodeURIComponent(model.name)}${skipping}`, file ?? new File([], "picture.jpg")];
  }
  return ["classify", { model: model.name, features: [inputs().map((input) => input.value.trim() || null)] }];
}

/** Even an empty input would get a label, and often a confident one. */
function whatIsMissing() {
  if (takesText()) return form.elements.text.value.trim() ? "" : "Enter a text first.";
  if (file) return "";
  if (model.source === "digits") return inputs().some((input) => Number(input.value) !== 0) ? "" : "Draw a digit first.";
  return inputs().some((input) => input.value.trim()) ? "" : "Fill in a row, or choose a table.";
}

function classifyNow() {
  if (whatIsMissing()) return results.refuse(whatIsMissing());
  const asked = { text: form.elements.text.value, fileName: file?.name };
  const isDrawn = pad.hasStrokes;
  clearAnswer("Classifying…");
  return results.ask(request(), (reply) => {
    const [{ label, score }] = reply.results;
    // The pad must not scroll away between two strokes, so it shows the answer itself.
    if (isDrawn) say(padAnswer, `${label} · ${(100 * score).toFixed()}%`);
    else requestAnimationFrame(() => results.reveal());
    return renderScores(reply, asked);
  });
}

/** Why the model cannot read this file, where its name or type tells. */
function whatIsWrongWith({ name, type }) {
  if (takesText()) return `${model.name} reads text, not files. Type or paste a text, or choose another model.`;
  const isDocument = /\.(jsonl?|svg|xml|html?|pdf|docx?)$/i.test(name);
  if (model.columns && (isDocument || type.startsWith("image/"))) {
    return `${model.name} cannot read ${name}. Choose a table: a CSV, TSV, Excel (.xlsx) or Parquet file.`;
  }
  if (!model.columns && (isDocument || type.startsWith("text/"))) {
    return `${model.name} cannot read ${name}. Choose a picture, such as a JPEG, PNG or WebP file.`;
  }
  return "";
}

function classifyFile([chosen]) {
  if (!chosen) return;
  const fault = whatIsWrongWith(chosen);
  pad.clear();
  holdFile(fault ? null : chosen);
  if (fault) results.refuse(fault);
  else classifyNow();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (file || model.columns || takesText()) classifyNow();
  else form.elements.file.click();
});
form.elements.file.addEventListener("change", (event) => classifyFile(event.target.files));
form.elements.clear.addEventListener("click", () => {
  if (takesText()) form.elements.text.value = "";
  clear();
});
form.elements.curl.addEventListener("click", () => copyAsCurl(...request()));
form.elements.text.addEventListener("input", () => clearAnswer());
form.elements.truncate.addEventListener("input", () => clearAnswer());
preview.addEventListener("load", () => {
  preview.hidden = !file;
  results.reveal();
});
cells.addEventListener("input", () => {
  pad.clear();
  noteRowChange();
});
cells.addEventListener("paste", (event) => {
  const row = pastedRow(event.clipboardData.getData("text"), model.column_details);
  if (!row) return;
  event.preventDefault();
  pad.clear();
  fillRow(row.cells);
  if (row.extra.length) results.summary.textContent = `Left out, since no column takes it: ${row.extra.join(", ")}`;
});
addEventListener("paste", (event) => !form.hidden && model.image_shape && classifyFile(event.clipboardData.files));

export const classify = {
  form,
  takes: (model) => model.label_count && model.kind !== "reranker",
  lacking: "This server has no classifier. Try: pipit serve microsoft/resnet-50 digits",
  use,
  takeFiles: classifyFile,
};
