// A classifier's reply on the page: scores, a table's counts and file, or a text's entities.

import { bar, element } from "./dom.js";

const MOST_ROWS_SHOWN = 50;
const MOST_LABELS_COUNTED = 10;

/** The facts for the summary, and the elements. `text` is the one that was classified, if any. */
export function renderScores({ model, results: rows, notes = [] }, { text, fileName }) {
  if (rows.length === 1) return [[model, ...notes], renderOne(rows[0], text)];
  const failed = rows.filter((row) => row.error).length;
  const warned = rows.filter((row) => row.warnings?.length).length;
  const counts = [`${rows.length} rows`, failed && `${failed} without a result`, warned && `${warned} with warnings`];
  const shown = rows.slice(0, MOST_ROWS_SHOWN);
  const download = element("button", "", `Download all ${rows.length} rows as CSV`);
  download.type = "button";
  download.addEventListener("click", () => save(rows, `${fileName.replace(/\.[^.]*$/, "")}-labels.csv`));
  const hint = shown.length < rows.length ? `The first ${shown.length} are shown below.` : "";
  return [
    [model, ...counts, ...notes],
    [
      element("div", "totals", ...labelCounts(rows), element("div", "actions", download, element("span", "hint", hint))),
      ...shown.flatMap((row, at) => [element("p", "hint", `Row ${at + 1}`), ...renderOne(row)]),
    ],
  ];
}

function renderOne({ top = [], index, entities, truncated, warnings = [], error }, text) {
  return [
    ...(truncated ? [element("p", "hint", "The text was cut to fit the model.")] : []),
    ...(error ? [element("p", "notice", `No result: ${error.message}`)] : []),
    ...warnings.map((warning) => element("p", "notice", warning)),
    ...(entities ? renderEntities(entities, text) : []),
    ...top.map((scored) => bar(scored.label, scored.score, scored.index === index)),
  ];
}

function renderEntities(entities, text) {
  if (!entities.length) return [element("p", "hint", "The model found no entities in this text.")];
  const characters = [...text]; // the offsets count code points
  const between = (start, end) => characters.slice(start, end).join("");
  const marked = element("p", "entities", between(0, entities[0].start));
  for (const [at, { label, start, end }] of entities.entries()) {
    marked.append(element("mark", "", between(start, end), element("small", "", label)), between(end, entities[at + 1]?.start));
  }
  return [marked, ...entities.map((entity) => bar(`${entity.text} (${entity.label})`, entity.score, false))];
}

function labelCounts(rows) {
  const counts = new Map();
  for (const { label, error } of rows) if (!error) counts.set(label, (counts.get(label) ?? 0) + 1);
  const commonest = [...counts].sort((a, b) => b[1] - a[1]).slice(0, MOST_LABELS_COUNTED);
  const title = commonest.length < counts.size ? `Rows with the ${commonest.length} commonest labels` : "Rows with each label";
  return [element("p", "hint", title), ...commonest.map(([label, count]) => bar(label, count / rows.length, false, count))];
}

function save(rows, name) {
  const lines = rows.map(({ label = "", score = "", warnings = [], error }, at) =>
    [at + 1, cell(label), score, cell(warnings.join("; ")), cell(error?.message ?? "")].join(","),
  );
  // Without the byte order mark, Excel would not read it as UTF-8.
  const file = new Blob(["\ufeffrow,label,score,warnings,error\r\n", lines.join("\r\n"), "\r\n"], { type: "text/csv" });
  const link = Object.assign(element("a"), { href: URL.createObjectURL(file), download: name });
  link.click();
  URL.revokeObjectURL(link.href);
}

/** A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first. */
function cell(text) {
  const isFormula = /^\s*[=+\-@]/.test(text) && Number.isNaN(Number(text));
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}
