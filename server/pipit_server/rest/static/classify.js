// The Classify tab.

import { element, find, say } from "./dom.js";
import { Pad } from "./pad.js";
import { pastedRows } from "./pasted.js";
import { Results } from "./results.js";
import { renderPictures, renderScores, renderTables } from "./scores.js";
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
let files = [];
let pasted = []; // rows, if there are several

const rowKind = () => JSON.stringify([model.name, model.columns]);
const takesText = () => model.kind in EXAMPLES;

function use() {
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
  hold({});
}

/** Keeps the input that the cells cannot show. */
function hold(input) {
  ({ files = [], pasted = [] } = input);
  clearAnswer();
  form.elements.file.value = ""; // so that choosing the same file again counts as a change
  URL.revokeObjectURL(preview.src);
  preview.hidden = true;
  if (files.length === 1 && !model.columns) preview.src = URL.createObjectURL(files[0]);
  const invitation = model.columns
    ? "Drop or choose a table, or fill in or paste rows below"
    : "Drop, paste or choose pictures";
  const chosen = files.length > 1 ? `${files.length} files` : files[0]?.name;
  find(".drop span", form).textContent = pasted.length ? `${pasted.length} pasted rows` : (chosen ?? invitation);
}

/** The route, and each request's body. Cells go as typed, since the server reads numbers in text too. */
function request() {
  if (takesText()) {
    const { text, truncate } = form.elements;
    return ["classify", { model: model.name, texts: [text.value], truncate: truncate.checked }];
  }
  if (files.length || !model.columns) {
    const skipping = model.columns || files.length > 1 ? "&on_error=skip" : ""; // a bad item shows its error in its place
    const origins = model.columns ? "&origins=true" : "";
    const bodies = files.length ? files : [new File([], "picture.jpg")];
    return [`classify?model=${encodeURIComponent(model.name)}${skipping}${origins}`, ...bodies];
  }
  const rows = pasted.length ? pasted.map((row) => row.cells) : [inputs().map((input) => input.value)];
  const features = rows.map((row) => row.map((cell) => cell.trim() || null));
  return ["classify", { model: model.name, features, ...(pasted.length && { on_error: "skip" }) }];
}

/** Even an empty input would get a label, and often a confident one. */
function whatIsMissing() {
  if (takesText()) return form.elements.text.value.trim() ? "" : "Enter a text first.";
  if (files.length || pasted.length) return "";
  if (model.source === "digits") return inputs().some((input) => Number(input.value) !== 0) ? "" : "Draw a digit first.";
  return inputs().some((input) => input.value.trim()) ? "" : "Fill in a row, or choose a table.";
}

function classifyNow() {
  if (whatIsMissing()) return results.refuse(whatIsMissing());
  const asked = { text: form.elements.text.value, fileName: files[0]?.name ?? "pasted" };
  const isDrawn = pad.hasStrokes;
  const withFacts = ([facts, elements]) => {
    if (!isDrawn) requestAnimationFrame(() => results.reveal());
    return [[model.name, ...facts, leftOut(pasted[0])], elements];
  };
  clearAnswer("Classifying…");
  if (files.length > 1) {
    return results.askEach(request(), (replies) => withFacts((model.columns ? renderTables : renderPictures)(replies, files)));
  }
  return results.ask(request(), (reply) => {
    pasted.forEach(({ origin }, at) => (reply.results[at].origin = origin));
    const [{ label, score }] = reply.results;
    // The pad must not scroll away between two strokes, so it shows the answer itself.
    if (isDrawn) say(padAnswer, `${label} · ${(100 * score).toFixed()}%`);
    return withFacts(renderScores(reply, asked));
  });
}

const leftOut = (row) => (row?.extra.length ? `Left out, since no column takes it: ${row.extra.join(", ")}` : "");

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

function classifyFiles([...chosen]) {
  if (!chosen.length) return;
  const faults = chosen.map(whatIsWrongWith);
  const fault = faults.every(Boolean) && faults[0]; // among good files, a bad one gets an error in its place
  pad.clear();
  hold(fault ? {} : { files: chosen });
  if (fault) results.refuse(fault);
  else classifyNow();
}

function run() {
  if (files.length || model.columns || takesText()) classifyNow();
  else form.elements.file.click();
}

form.elements.file.addEventListener("change", (event) => classifyFiles(event.target.files));
form.elements.clear.addEventListener("click", () => {
  if (takesText()) form.elements.text.value = "";
  clear();
});
for (const name of ["text", "truncate"]) form.elements[name].addEventListener("input", () => clearAnswer());
preview.addEventListener("load", () => {
  preview.hidden = files.length !== 1;
  results.reveal();
});
cells.addEventListener("input", () => {
  pad.clear();
  noteRowChange();
});
cells.addEventListener("paste", (event) => {
  const { rows, fault } = pastedRows(event.clipboardData.getData("text"), model.column_details) ?? {};
  if (!rows && !fault) return;
  event.preventDefault();
  if (fault) return results.refuse(fault);
  clear();
  if (rows.length > 1) {
    hold({ pasted: rows });
    return classifyNow();
  }
  fillRow(rows[0].cells);
  results.summary.textContent = leftOut(rows[0]);
});
addEventListener("paste", (event) => !form.hidden && model.image_shape && classifyFiles(event.clipboardData.files));

export const classify = {
  form,
  takes: (model) => model.label_count && model.kind !== "reranker",
  lacking: "This server has no classifier. Try: pipit serve microsoft/resnet-50 digits",
  request,
  run,
  stop: results.stop,
  use,
  takeFiles: classifyFiles,
};
