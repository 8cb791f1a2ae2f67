// A classifier's reply on the page: scores, the counts of rows or pictures, or a text's entities.

import { bar, element } from "./dom.js";
import { picturesCsv, save, tableCsv } from "./saved.js";

const MOST_SHOWN = 50;
const MOST_LABELS_COUNTED = 10;

// The exported functions give the facts for the summary, and the elements.

/** `text` is the one that was classified, if any. Each of a table's rows has its `origin`. */
export function renderScores({ results: rows, notes = [] }, { text, fileName }) {
  if (rows.length === 1) return [notes, renderOne(rows[0], text)];
  const download = () => save(tableCsv(rows), `${fileName.replace(/\.[^.]*$/, "")}-labels.csv`);
  const [counts, elements] = renderMany(rows, "rows", ({ origin }) => [`Row ${origin.row}`], download);
  return [[...counts, ...notes], elements];
}

export function renderTables(replies, files) {
  const sections = replies.flatMap((reply, at) => {
    const [facts, elements] = renderScores(reply, { fileName: files[at].name });
    return [element("h2", "", files[at].name), element("p", "hint", facts.filter(Boolean).join(" · ")), ...elements];
  });
  return [[`${files.length} tables`], sections];
}

export function renderPictures(replies, files) {
  const pictures = replies.map(({ results: [result] }, at) => ({ ...result, file: files[at] }));
  const download = () => save(picturesCsv(pictures), "labels.csv");
  return renderMany(pictures, "pictures", ({ file }) => [thumbnail(file), file.name], download);
}

function renderMany(items, noun, heading, download) {
  const failed = items.filter((item) => item.error).length;
  const warned = items.filter((item) => item.warnings?.length).length;
  if (failed === items.length && noun === "rows") {
    const advice = `None of the ${failed} rows fits this model, so the table may be for another.`;
    return [[], [element("p", "notice", `${advice} ${heading(items[0])}: ${items[0].error.message}`)]];
  }
  const trouble = ({ error, warnings }) => (error ? 2 : Number(Boolean(warnings?.length)));
  const shown = items.toSorted((a, b) => trouble(b) - trouble(a)).slice(0, MOST_SHOWN);
  const button = element("button", "", `Download all ${items.length} ${noun} as CSV`);
  button.type = "button";
  button.addEventListener("click", download);
  const hint = shown.length < items.length ? `${shown.length} are shown below, and any with a problem come first.` : "";
  return [
    [`${items.length} ${noun}`, failed && `${failed} without a result`, warned && `${warned} with warnings`],
    [
      element("div", "totals", ...labelCounts(items, noun), element("div", "actions", button, element("span", "hint", hint))),
      ...shown.flatMap((item) => [element("p", "hint", ...heading(item)), ...renderOne(item)]),
    ],
  ];
}

function thumbnail(file) {
  const image = Object.assign(element("img", "thumbnail"), { alt: "", src: URL.createObjectURL(file) });
  // The browser cannot show every picture that the server can read.
  image.decode().catch(() => image.remove()).finally(() => URL.revokeObjectURL(image.src));
  return image;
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

function labelCounts(items, noun) {
  const groups = Map.groupBy(items.filter((item) => !item.error), (item) => item.label);
  const commonest = [...groups].sort((a, b) => b[1].length - a[1].length).slice(0, MOST_LABELS_COUNTED);
  const labels = commonest.length < groups.size ? `the ${commonest.length} commonest labels` : "each label";
  const bars = commonest.map(([label, { length }]) => bar(label, length / items.length, false, length));
  return [element("p", "hint", `How many ${noun} have ${labels}`), ...bars];
}
