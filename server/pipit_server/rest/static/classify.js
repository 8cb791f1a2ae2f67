// The Classify tab.

import { call, withOurAdvice } from "./api.js";
import { copyAsCurl } from "./curl.js";
import { alarm, bar, element, find, say } from "./dom.js";
import { Pad } from "./pad.js";
import { chosenModel } from "./settings.js";

const MOST_ROWS_SHOWN = 50;

const form = find("#classify");
const parts = [".output", ".summary", ".error", ".cells", ".drop img"];
const [output, summary, error, cells, preview] = parts.map((name) => find(name, form));
const inputs = () => [...cells.querySelectorAll("input")];
const pad = new Pad(find("canvas", form), (pixels) => {
  fillRow(pixels);
  classifyNow();
});
const typed = new Map(); // the cells of each model that was left
let model = null;
let file = null;
let latest = null;

const rowKind = () => JSON.stringify([model.name, model.columns]);
const takesText = () => model.kind === "text-classifier";

function use() {
  if (model?.name === chosenModel().name && model.version === chosenModel().version) return;
  if (model) typed.set(rowKind(), inputs().map((input) => input.value));
  model = chosenModel();
  const isDigits = model.source === "digits";
  find(".row", form).hidden = !model.columns;
  find(".text", form).hidden = !takesText();
  find(".truncate", form).hidden = !takesText();
  form.elements.truncate.checked = Boolean(model.truncate);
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
  clearResults();
}

function clearResults(status = "") {
  latest?.abort();
  output.replaceChildren();
  output.ariaBusy = String(Boolean(status));
  summary.textContent = status;
  say(error);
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

async function classifyNow() {
  clearResults("Classifying…");
  const { signal } = (latest = new AbortController());
  try {
    const { model: name, results, notes = [] } = await (await call(...request(), signal)).json();
    const many = `the first ${MOST_ROWS_SHOWN} of ${results.length} rows are shown; pipit classify --out writes them all`;
    clearResults();
    const failed = results.filter((result) => result.error).length;
    const counts = [results.length > MOST_ROWS_SHOWN && many, failed && `${failed} without a result`];
    summary.textContent = [name, ...counts.filter(Boolean), ...notes].join(" · ");
    output.replaceChildren(
      ...results.slice(0, MOST_ROWS_SHOWN).flatMap(({ top = [], index, truncated, warnings = [], error: fault }, at) => [
        ...(truncated ? [element("p", "hint", "The text was cut to fit the model.")] : []),
        ...(results.length > 1 ? [element("p", "hint", `Row ${at + 1} of ${results.length}`)] : []),
        ...(fault ? [element("p", "notice", `No result: ${fault.message}`)] : []),
        ...warnings.map((warning) => element("p", "notice", warning)),
        ...top.map((own) => bar(own.label, own.score, own.index === index)),
      ]),
    );
  } catch (failure) {
    if (signal.aborted) return;
    clearResults();
    alarm(error, withOurAdvice(failure.message));
  }
}

function classifyFile([chosen]) {
  if (!chosen || form.hidden || takesText()) return;
  holdFile(chosen);
  classifyNow();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (file || model.columns || takesText()) classifyNow();
  else form.elements.file.click();
});
form.elements.file.addEventListener("change", (event) => classifyFile(event.target.files));
form.elements.clear.addEventListener("click", clear);
form.elements.curl.addEventListener("click", () => copyAsCurl(...request()));
preview.addEventListener("load", () => (preview.hidden = !file));
cells.addEventListener("input", noteRowChange);
cells.addEventListener("paste", (event) => {
  // A whole row, as a spreadsheet or a CSV file has it, is spread over the cells.
  const text = event.clipboardData.getData("text").replace(/[\r\n]+$/, "");
  const values = text.split(["\t", ";"].find((mark) => text.includes(mark)) ?? ",");
  if (values.length < 2 || values.length !== inputs().length) return;
  event.preventDefault();
  fillRow(values);
});

// On the whole page, because a file that missed its target would replace the page.
const holdsFiles = (event) => event.dataTransfer.types.includes("Files");
addEventListener("dragover", (event) => {
  if (!holdsFiles(event)) return;
  event.preventDefault();
  form.classList.add("dragging");
});
addEventListener("dragleave", () => form.classList.remove("dragging"));
addEventListener("drop", (event) => {
  if (!holdsFiles(event)) return;
  event.preventDefault();
  form.classList.remove("dragging");
  classifyFile(event.dataTransfer.files);
});
addEventListener("paste", (event) => model?.image_shape && classifyFile(event.clipboardData.files));

export const classify = {
  form,
  takes: (model) => model.label_count && model.kind !== "reranker",
  lacking: "This server has no classifier. Try: pipit serve microsoft/resnet-50 digits",
  use,
};
